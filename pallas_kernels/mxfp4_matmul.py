"""The experts' grouped matrix product, straight from packed MXFP4 weights. For inference: no gradient.

A grid step multiplies one tile of rows by some columns of one expert. Weights become bfloat16 only inside
vector memory, so HBM stores and transfers only 4.25 bits for each.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels._common import Ref, dot
from pallas_kernels.mxfp4 import BLOCK_SIZE, PackedMxfp4, mxfp4_unpack

_PHASES = 4  # A 32-bit word holds eight codes, and unpacks to four words of two bfloat16 each.
_COLUMNS = 256  # How many columns are unpacked at a time.
_TILE_BYTES = 2**21  # The most that a grid step holds of `x`, and the most of the codes.
_VMEM_BYTES = 48 * 2**20


@functools.partial(jax.jit, static_argnames="interpret")
def mxfp4_matmul(
    x: jax.Array,
    packed: PackedMxfp4,
    group_sizes: jax.Array,
    first_group: jax.Array | int = 0,
    *,
    interpret: bool = False,
) -> jax.Array:
    """Multiplies each group of rows by its own expert's matrix on a TPU.

    Args:
        x: [R, in], float32 or bfloat16, sorted by group.
        packed: G matrices [in, out]. Those of groups without rows are not read.
        group_sizes: [E], with a sum of at most R.
        first_group: Group e uses matrix `first_group + e`, so a stack of all layers need not be sliced.
        interpret: Runs in Pallas's interpreter, on any device. For tests.

    Returns:
        float32 [R, out]. Rows past the last group are zero.

    Raises:
        ValueError: A shape or the dtype of `x` is not as described.
    """
    _check(x, packed, group_sizes)
    (rows, inputs), outputs = x.shape, packed.codes.shape[2]
    if rows == 0:
        return jnp.zeros((0, outputs), jnp.float32)
    # A tile costs as much for each group in it as if the group filled it, so small groups get small tiles.
    tile_rows = 64 if rows <= 64 * len(group_sizes) else 256
    tile_rows = min(tile_rows, 16 * pl.cdiv(rows, 16), _fitting(inputs * x.dtype.itemsize, 16))
    tile_columns = min(_fitting(inputs // 2, _COLUMNS), outputs // _COLUMNS * _COLUMNS or outputs)
    visits, count = _visits(group_sizes.astype(jnp.int32), first_group, pl.cdiv(rows, tile_rows), tile_rows)
    if not interpret:  # Or XLA may prefetch a whole stack into vector memory, for every call.
        packed = jax.tree.map(lambda leaf: pltpu.with_memory_space_constraint(leaf, pltpu.HBM), packed)

    def weights(height: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, height, tile_columns), lambda j, i, visits: (visits.matrix[i], 0, j))

    phases = pl.BlockSpec(
        (_PHASES, tile_rows, inputs // _PHASES), lambda j, i, visits: (0, visits.tile[i], 0)
    )
    out = pl.pallas_call(
        _kernel,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(outputs, tile_columns), count),
            in_specs=[phases, weights(inputs // 2), weights(inputs // BLOCK_SIZE)],
            out_specs=pl.BlockSpec((tile_rows, tile_columns), lambda j, i, visits: (visits.tile[i], j)),
        ),
        out_shape=jax.ShapeDtypeStruct((rows, outputs), jnp.float32),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=_VMEM_BYTES
        ),
        interpret=interpret,
        name="mxfp4_matmul",
    )(visits, x.reshape(rows, -1, _PHASES).transpose(2, 0, 1), *packed)
    return jnp.where(jnp.arange(rows)[:, None] < group_sizes.sum(), out, 0)  # The rest was never written.


def mxfp4_matmul_reference(
    x: jax.Array, packed: PackedMxfp4, group_sizes: jax.Array, first_group: jax.Array | int = 0
) -> jax.Array:
    """The reference for `mxfp4_matmul`, on any device. It multiplies every row by every expert."""
    _check(x, packed, group_sizes)
    ends, row = jnp.cumsum(group_sizes), jnp.arange(len(x))[:, None]

    def add_group(group: jax.Array, out: jax.Array) -> jax.Array:
        w = mxfp4_unpack(jax.tree.map(lambda leaf: leaf[first_group + group], packed), x.dtype)
        return jnp.where((row >= ends[group] - group_sizes[group]) & (row < ends[group]), dot(x, w), out)

    return lax.fori_loop(0, len(ends), add_group, jnp.zeros((len(x), packed.codes.shape[2]), jnp.float32))


def _check(x: jax.Array, packed: PackedMxfp4, group_sizes: jax.Array) -> None:
    if x.ndim != 2 or x.dtype not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"x must be [rows, in] in float32 or bfloat16, got {x.dtype}{list(x.shape)}.")
    if packed.codes.ndim != 3 or 2 * packed.codes.shape[1] != x.shape[1]:
        raise ValueError(
            f"The weights must be packed from [groups, {x.shape[1]}, out], got codes {packed.codes.shape}."
        )
    if group_sizes.ndim != 1 or not 0 < len(group_sizes) <= len(packed.codes):
        raise ValueError(f"group_sizes must list 1 to {len(packed.codes)} groups, got {group_sizes.shape}.")


def _fitting(bytes_each: int, multiple: int) -> int:
    return max(_TILE_BYTES // (bytes_each * multiple), 1) * multiple


class _Visits(NamedTuple):
    """Each pair of a group and a tile of rows that overlap, in order."""

    matrix: jax.Array
    tile: jax.Array
    start: jax.Array  # The group's rows, counted from the tile's first.
    end: jax.Array


def _visits(
    sizes: jax.Array, first_group: jax.Array | int, tiles: int, tile_rows: int
) -> tuple[_Visits, jax.Array]:
    """The visits, padded to the most there can be, and their number: at least one, which may be empty."""
    ends = jnp.cumsum(sizes)
    starts = ends - sizes
    last_tiles = (ends - 1) // tile_rows
    done = jnp.cumsum(jnp.where(sizes > 0, last_tiles - starts // tile_rows + 1, 0))
    visit = jnp.arange(tiles + len(sizes) - 1)
    group = jnp.sum(visit[:, None] >= done[:-1], axis=1)
    tile = jnp.clip(last_tiles[group] - (done[group] - 1 - visit), 0, tiles - 1)
    visits = _Visits(
        first_group + group, tile, starts[group] - tile * tile_rows, ends[group] - tile * tile_rows
    )
    return visits, jnp.clip(done[-1], 1, len(visit))


def _kernel(visits: _Visits, x: Ref, codes: Ref, scales: Ref, out: Ref) -> None:
    visit, width = pl.program_id(1), min(_COLUMNS, out.shape[1])
    row = lax.broadcasted_iota(jnp.int32, (out.shape[0], width), 0)
    in_group = (row >= visits.start[visit]) & (row < visits.end[visit])

    def multiply(columns: Any) -> None:
        weights = _unpack_phases(codes[:, columns], scales[:, columns])
        product = functools.reduce(
            jnp.add, (dot(x[phase], w.astype(x.dtype)) for phase, w in enumerate(weights))
        )
        out[:, columns] = jnp.where(in_group, product, out[:, columns])

    if out.shape[1] == width:
        multiply(slice(None))
    else:
        pl.loop(0, out.shape[1] // width)(lambda i: multiply(pl.ds(pl.multiple_of(i * width, width), width)))


def _unpack_phases(codes: jax.Array, scales: jax.Array) -> list[jax.Array]:
    """`w[phase::4]` in bfloat16, for each phase.

    Most TPUs cannot convert 4-bit floats. So this builds the bits of two weights in each 32-bit operation,
    and leaves each weight in the lane and sublane of its code: the caller reorders `x` instead.
    """
    words = pltpu.bitcast(codes, jnp.int32)  # [in/8, out]
    # Four copies of a byte in a word become four rows: one for each word of the block.
    scale = pltpu.bitcast(scales.astype(jnp.int32) * 0x01010101, jnp.uint8).astype(jnp.int32)
    # Scale 0 is flushed, as a TPU flushes subnormals. With scale 255, the code of 1.5 gives a NaN's bits.
    words = jnp.where(scale == 0, 0, jnp.where(scale == 255, 0x33333333, words))
    normal = (words >> 1 | words >> 2) & 0x11111111
    nonzero = normal | words
    magnitude = words & (normal | 0x66666666)  # 0.5 is 1.0 · 2^−1, so it loses its mantissa bit.

    def moved(x: jax.Array, shift: int, mask: int) -> jax.Array:
        both_halves = jnp.uint32(mask * 0x10001).astype(jnp.int32)
        return (x << shift if shift >= 0 else x >> -shift) & both_halves

    def phase(bit: int) -> jax.Array:
        exponent = moved(nonzero, 7 - bit, 0x0080) * (scale - 1)
        bits = (moved(magnitude, 6 - bit, 0x01C0) + exponent) | moved(words, 12 - bit, 0x8000)
        return pltpu.bitcast(bits, jnp.bfloat16)

    return [phase(4 * i) for i in range(_PHASES)]
