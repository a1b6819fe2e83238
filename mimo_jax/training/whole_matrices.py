"""Runs a function of whole matrices on a stack that is split over the devices (report, section 6.4).

The devices that hold pieces or copies of the same matrices form a group. In each round they deal out
a few matrices to each member by `all_to_all`, work on them, and deal the results back.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

ROUND_BYTES = 64 << 20  # Of whole matrices on one device at a time; a larger matrix goes alone.

Stack = Float[Array, "*stack rows columns"]
Axes = tuple[str, ...]


def map_whole_matrices(
    function: Callable[[Stack], Stack], stack: Stack, layout: NamedSharding, round_bytes: int = ROUND_BYTES
) -> Stack:
    """`function(stack)`, for a function that treats each matrix alone, with the work shared by all devices.

    `stack` and the result both lie as `layout` says.
    """
    mesh = layout.mesh

    def split_by(entry: str | Axes | None) -> Axes:
        names = (entry,) if isinstance(entry, str) else entry or ()
        return tuple(name for name in names if mesh.shape[name] > 1)

    split = [split_by(entry) for entry in (*layout.spec, *[None] * (stack.ndim - len(layout.spec)))]
    copies = tuple(name for name in split_by(mesh.axis_names) if not any(name in axes for axes in split))
    at_once = max(1, round_bytes // (math.prod(stack.shape[-2:]) * stack.dtype.itemsize))

    def per_device(pieces: Stack) -> Stack:
        flat = pieces.reshape(-1, *pieces.shape[-2:])
        return _in_rounds(function, flat, split[-2], split[-1], copies, at_once).reshape(pieces.shape)

    if mesh.size == 1:
        return per_device(stack)
    return jax.shard_map(per_device, mesh=mesh, in_specs=layout.spec, out_specs=layout.spec, check_vma=False)(
        stack
    )


def _in_rounds(
    function: Callable[[Stack], Stack], pieces: Stack, rows: Axes, columns: Axes, copies: Axes, at_once: int
) -> Stack:
    count, group = len(pieces), _size(rows + columns + copies)
    rounds = math.ceil(count / (group * at_once))
    each = math.ceil(count / (group * rounds))
    size = min(count, group * each)
    whole = functools.partial(_assembled, function, rows=rows, columns=columns)
    run = functools.partial(_shared_by_copies, whole, share=each * _size(rows + columns), copies=copies)
    if rounds == 1:
        return run(pieces)

    def run_round(index: Array, pieces: Stack) -> Stack:
        # In place. The last round reaches back to fill its size, and keeps what is already done.
        start = jnp.minimum(index * size, count - size)
        old = jax.lax.dynamic_slice_in_dim(pieces, start, size)
        done = start + jnp.arange(size) < index * size
        new = jnp.where(done[:, None, None], old, run(old))
        return jax.lax.dynamic_update_slice_in_dim(pieces, new, start, 0)

    return jax.lax.fori_loop(0, rounds, run_round, pieces)


def _shared_by_copies(function: Callable[[Stack], Stack], pieces: Stack, share: int, copies: Axes) -> Stack:
    """Splits the work among devices that hold the same pieces: each takes a `share`, padded with zeros."""
    padded = jnp.pad(pieces, ((0, -len(pieces) % share), (0, 0), (0, 0)))
    if not copies:
        return function(padded)[: len(pieces)]
    shares, own = padded.reshape(-1, share, *pieces.shape[1:]), jax.lax.axis_index(copies)
    result = function(jax.lax.dynamic_index_in_dim(shares, own, keepdims=False))
    # A sum, since a gather would also hold the results of the copies that had no share.
    placed = jnp.where((jnp.arange(len(shares)) == own)[:, None, None, None], result, 0)
    return jax.lax.psum(placed.reshape(padded.shape)[: len(pieces)], copies)


def _assembled(function: Callable[[Stack], Stack], pieces: Stack, rows: Axes, columns: Axes) -> Stack:
    """Runs the function between two all-to-alls, which give each device a few whole matrices."""
    if not rows + columns:
        return function(pieces)
    swap = functools.partial(
        jax.lax.all_to_all, axis_name=rows + columns, split_axis=0, concat_axis=0, tiled=True
    )
    down, across, (_, height, width) = _size(rows), _size(columns), pieces.shape
    blocks = swap(pieces).reshape(down, across, -1, height, width).transpose(2, 0, 3, 1, 4)
    result = function(blocks.reshape(-1, down * height, across * width))
    return swap(result.reshape(blocks.shape).transpose(1, 3, 0, 2, 4).reshape(pieces.shape))


def _size(axes: Axes) -> int:
    return math.prod(jax.lax.axis_size(name) for name in axes)
