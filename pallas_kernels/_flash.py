"""The grids and block specs of FlashAttention and its gradient. They visit only a `Mask`'s visible tiles.

Queries are [B, H, D, T], and keys and values [B, Hkv, D, S], in whole blocks. Block i of queries and
block j of keys make a tile. Pallas fetches a block only when its index changes, so a step that has nothing
to do stays on one block.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import _flash_kernels

Index = jax.Array
# What a mask needs to know of each query [B, n, T] and of each key [B, S, 1], such as segment ids.
Marks = tuple[jax.Array, jax.Array | None]

# These bound the vector memory that a step needs.
_MAX_HEADS_PER_STEP = 8
_MAX_BYTES_PER_STEP = 2**20  # Of queries.


class Mask(Protocol):
    """Which keys each query sees. It is a pytree, whose arrays the kernels prefetch into scalar memory."""

    @property
    def blocks(self) -> tuple[int, int]:
        """How many queries, and how many keys, a tile has."""

    def longest_ranges(self) -> tuple[int | jax.Array, int | jax.Array]:
        """The most blocks in any `key_range`, and in any `query_range`; at least 1."""

    def key_range(self, row: Index, i: Index) -> tuple[Index, Index]:
        """The first and last block of keys that block i sees. The last is −1 if there is none."""

    def query_range(self, row: Index, j: Index) -> tuple[Index, Index]:
        """The same for the blocks of queries that see block j."""

    def meets(self, row: Index, i: Index, j: Index) -> jax.Array | bool:
        """False for a tile within those ranges that may be skipped."""

    def visible(self, i: Index, j: Index, query_marks: Any, key_marks: Any) -> jax.Array:
        """The tile's boolean mask [keys, queries], computed from its blocks of the `Marks`."""


class _Tile(NamedTuple):
    row: Index
    chunk: Index  # Of query heads.
    i: Index
    kv_head: Index
    j: Index
    live: jax.Array


def _advance(
    bounds: tuple[Index, Index], step: Index, meets: Callable[[Index], jax.Array | bool]
) -> tuple[Index, jax.Array]:
    """The block that a step fetches, and whether it has work. Idle steps wait on the last block."""
    first, last = bounds
    rest = jnp.maximum(last, 0)
    live = (first + step <= last) & meets(jnp.minimum(first + step, rest))
    return jnp.where(live, first + step, rest), live


def _by_query(chunks: int, mask: Mask, row: Index, chunk: Index, i: Index, step: Index) -> _Tile:
    j, live = _advance(mask.key_range(row, i), step, lambda j: mask.meets(row, i, j))
    return _Tile(row, chunk, i, lax.div(chunk, jnp.int32(chunks)), j, live)


def _by_key(
    chunks: int, mask: Mask, row: Index, kv_head: Index, j: Index, chunk: Index, step: Index
) -> _Tile:
    bounds = mask.query_range(row, j)
    i, live = _advance(bounds, step, lambda i: mask.meets(row, i, j))
    chunk, j = (jnp.where(bounds[1] >= 0, x, 0) for x in (chunk, j))  # Unseen keys are not fetched.
    return _Tile(row, kv_head * chunks + chunk, i, kv_head, j, live)


@dataclasses.dataclass(frozen=True)
class Attention:
    """The static settings of a call."""

    name: str
    interpret: bool

    def run(
        self, kernel: Callable[..., None], mask: Mask, marks: Marks, inputs: list[jax.Array], outputs: list
    ) -> list[jax.Array]:
        """Launches one kernel on q, k, v and any further per-query `inputs`. The first three grid axes
        select a block of `outputs`, and the kernel sums over the others."""
        q, k, v, *rest = inputs
        (queries, keys), (key_steps, query_steps) = mask.blocks, mask.longest_ranges()
        batch, kv_heads, group = q.shape[0], k.shape[1], q.shape[1] // k.shape[1]
        head_bytes = max(q.shape[2], v.shape[2]) * queries * q.dtype.itemsize
        most = min(_MAX_HEADS_PER_STEP, _MAX_BYTES_PER_STEP // head_bytes)
        heads = max(n for n in range(1, max(most, 1) + 1) if group % n == 0)
        chunks = group // heads

        walk: Callable[..., _Tile]
        grid: tuple[Any, ...]
        if kernel is _flash_kernels.dkv:
            walk, grid = _by_key, (batch, kv_heads, k.shape[3] // keys, chunks, query_steps)
            blocks: list[tuple] = [(None, x.shape[2], keys) for x in outputs]
        else:
            walk, grid = _by_query, (batch, kv_heads * chunks, q.shape[3] // queries, key_steps)
            blocks = [(heads, x.shape[2], queries) for x in outputs]
        # A float32 sum for each output, and in the forward pass a second softmax statistic.
        sums = [*blocks, blocks[-1]] if kernel is _flash_kernels.forward else blocks
        tables, structure = jax.tree.flatten(mask)

        def spec(shape: tuple, index: Callable[[_Tile], tuple]) -> pl.BlockSpec:
            def index_map(*args: Any) -> tuple:
                place, refs = args[: len(grid)], args[len(grid) :]
                return index(walk(chunks, jax.tree.unflatten(structure, refs), *place))

            return pl.BlockSpec((None, *shape), index_map)

        def per_query(x: jax.Array) -> pl.BlockSpec:
            return spec((heads, x.shape[2], queries), lambda t: (t.row, t.chunk, 0, t.i))

        def per_key(x: jax.Array) -> pl.BlockSpec:
            return spec((None, x.shape[2], keys), lambda t: (t.row, t.kv_head, 0, t.j))

        def body(*refs: Any) -> None:
            mask = jax.tree.unflatten(structure, refs[: len(tables)])
            marks, *arrays = refs[len(tables) :]
            place = [pl.program_id(axis) for axis in range(len(grid))]
            tile, summed = walk(chunks, mask, *place), range(3, len(grid))
            step = _flash_kernels.Step(
                starts=jnp.equal(sum(place[axis] for axis in summed), 0),
                finishes=jnp.equal(sum(pl.num_programs(axis) - 1 - place[axis] for axis in summed), 0),
                live=tile.live,
                visible=lambda: mask.visible(tile.i, tile.j, *marks),
                interpret=self.interpret,
            )
            kernel(step, *arrays)

        mark_specs = (
            spec((marks[0].shape[1], queries), lambda t: (t.row, 0, t.i)),
            None if marks[1] is None else spec((keys, 1), lambda t: (t.row, t.j, 0)),
        )
        results = [pl.BlockSpec((None, *block), lambda b, h, n, *_: (b, h, 0, n)) for block in blocks]
        semantics: Any = ("parallel",) * 3 + ("arbitrary",) * (len(grid) - 3)
        return pl.pallas_call(
            body,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=len(tables),
                grid=grid,
                in_specs=[mark_specs, [per_query(q), per_key(k), per_key(v), *map(per_query, rest)]],
                out_specs=[results],
                scratch_shapes=[[pltpu.VMEM(tuple(filter(None, shape)), jnp.float32) for shape in sums]],
            ),
            out_shape=[[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs]],
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
            interpret=self.interpret,
            name=f"{self.name}_{kernel.__name__}_kernel",
        )(*tables, marks, inputs)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(attention: Attention, *operands: Any) -> jax.Array:
    """The output [B, H, Dv, T], given a `Mask`, its `Marks`, q, k, v and finite sinks [H]."""
    return _forward(attention, *operands)[0]


def _forward(attention: Attention, *operands: Any) -> tuple[jax.Array, tuple]:
    mask, marks, q, k, v, sinks = operands
    batch, heads, _, length = q.shape
    like_out = jax.ShapeDtypeStruct((batch, heads, v.shape[2], length), q.dtype)
    per_query = jnp.broadcast_to(sinks[:, None, None], (batch, heads, 1, length))
    inputs = [q, k, v, per_query]
    out, log_sum = attention.run(_flash_kernels.forward, mask, marks, inputs, [like_out, per_query])
    return out, (*operands, out, log_sum)


def _backward(attention: Attention, saved: tuple, d_out: jax.Array) -> tuple[jax.Array | None, ...]:
    mask, marks, q, k, v, sinks, out, log_sum = saved
    out_dot_d_out = (out.astype(jnp.float32) * d_out).sum(axis=2, keepdims=True)
    inputs = [q, k, v, d_out, log_sum, out_dot_d_out]
    (dq,) = attention.run(_flash_kernels.dq, mask, marks, inputs, [q])
    dk, dv = attention.run(_flash_kernels.dkv, mask, marks, inputs, [k, v])
    # The sink is a key whose value is zero.
    d_sinks = -(jnp.exp(sinks[:, None, None] - log_sum) * out_dot_d_out).sum(axis=(0, 2, 3))
    return None, None, dq, dk, dv, d_sinks


attend.defvjp(_forward, _backward)
