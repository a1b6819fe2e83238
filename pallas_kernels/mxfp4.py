"""MXFP4: quantise-dequantise (QDQ) with a straight-through gradient, and the same values in 4.25 bits.

In OCP Microscaling v1.0, 32 weights share a scale 2^e, with e = floor(log2 max|w|) − 2 and e ≥ −127. Each
w / 2^e rounds to the nearest of ±{0, 0.5, 1, 1.5, 2, 3, 4, 6}, with ties to even and saturation.

All arithmetic is on the bits of float32, and exponents are biased by 127 as they are stored. Float
arithmetic would flush subnormals on some devices and not on others.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels._common import Ref

BLOCK_SIZE = 32

_MANTISSA_BITS = 23
_MAGNITUDE = 0x7FFFFFFF
_NAN = 0x7FC00000
_NON_FINITE_EXPONENT = 255
_LARGEST_ELEMENT_EXPONENT = 2  # 6 = 1.5 · 2²

# A grid step holds at most 8 × 32 × 1024 weights: 1 MiB in float32.
_TILE_BLOCKS = 8
_TILE_COLUMNS = 1024

Reduction = Callable[[jax.Array], jax.Array]


class PackedMxfp4(NamedTuple):
    """MXFP4 weights [..., in, out]. Both arrays may be split along `out`, and along `in` between blocks."""

    codes: jax.Array  # uint8 [..., in/2, out]: E2M1. Byte i has input 2i low, and 2i + 1 high.
    scales: jax.Array  # uint8 [..., in/32, out]: E8M0, which is 2^(byte − 127), or NaN for 255.


def mxfp4_qdq(
    w: jax.Array,
    *,
    max_exponent_span: int | None = None,
    reduce_max: Reduction | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Rounds weights to MXFP4 values on a TPU. The gradient is the identity.

    Args:
        w: [..., in, out], float32 or bfloat16. Blocks run along `in`, which must be a multiple of 32.
        max_exponent_span: Raises each scale exponent to at least the largest of its [in, out] matrix minus
            this, before elements are rounded. Humming's FP8 kernels need 11.
        reduce_max: Applied to the matrices' largest exponents, int32 [...], when a span is set. A caller that
            holds only a shard of each matrix passes a `pmax`.
        interpret: Runs in Pallas's interpreter, on any device. For tests.

    Returns:
        The rounded weights, in the shape and dtype of `w`. A block that holds NaN or ±inf becomes all NaN.

    Raises:
        ValueError: The shape or dtype of `w` is not as described, or the span is negative.
    """
    qdq = functools.partial(_qdq_tiled, interpret=interpret)
    return _straight_through(qdq, w, max_exponent_span, reduce_max)


def mxfp4_qdq_reference(
    w: jax.Array, *, max_exponent_span: int | None = None, reduce_max: Reduction | None = None
) -> jax.Array:
    """The reference for `mxfp4_qdq`: the same bits and the same gradient, on any device."""
    return _straight_through(_qdq, w, max_exponent_span, reduce_max)


def mxfp4_pack(
    w: jax.Array, max_exponent_span: int | None = None, reduce_max: Reduction | None = None
) -> PackedMxfp4:
    """Packs the result of `mxfp4_qdq`, whose arguments and errors it shares, into 4.25 bits a weight."""
    _check(w, max_exponent_span)
    *stack, inputs, outputs = w.shape
    blocks = _blocks(w)
    largest = _largest_exponent(_to_bits(blocks))
    smallest_scale = _smallest_scale(w, max_exponent_span, reduce_max)
    scale = jnp.maximum(largest - _LARGEST_ELEMENT_EXPONENT, smallest_scale)
    # A TPU writes each strided slice to memory, so slice before widening to 32 bits.
    low, high = (_encode(_to_bits(blocks[..., first::2, :]), scale) for first in (0, 1))
    scale = jnp.where(largest == _NON_FINITE_EXPONENT, _NON_FINITE_EXPONENT, scale)
    return PackedMxfp4(
        (low | high << 4).astype(jnp.uint8).reshape(*stack, inputs // 2, outputs),
        scale.astype(jnp.uint8).reshape(*stack, inputs // BLOCK_SIZE, outputs),
    )


def mxfp4_unpack(packed: PackedMxfp4, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Decodes packed weights exactly, on any device.

    Args:
        packed: What `mxfp4_pack` returns.
        dtype: float32 or bfloat16. Any other raises a ValueError.

    Returns:
        The weights [..., in, out].
    """
    if jnp.dtype(dtype) not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"MXFP4 unpacks to float32 or bfloat16, got {jnp.dtype(dtype)}.")
    *stack, count, outputs = packed.scales.shape
    pairs = packed.codes.reshape(*stack, count, BLOCK_SIZE // 2, 1, outputs).astype(jnp.int32)
    codes = pairs >> jnp.array([0, 4])[:, None]
    bits = _decode(codes, packed.scales[..., None, None, :].astype(jnp.int32))
    return _from_bits(bits, jnp.dtype(dtype)).reshape(*stack, count * BLOCK_SIZE, outputs)


def _check(w: jax.Array, span: int | None) -> None:
    if w.ndim < 2 or w.shape[-2] % BLOCK_SIZE:
        raise ValueError(f"MXFP4 needs weights [..., in, out] with `in` a multiple of 32, got {w.shape}.")
    if w.dtype not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"MXFP4 needs float32 or bfloat16 weights, got {w.dtype}.")
    if span is not None and span < 0:
        raise ValueError(f"max_exponent_span must be None or at least 0, got {span}.")


def _blocks(w: jax.Array) -> jax.Array:
    """[..., in, out] → [matrices, blocks, 32, out]."""
    return w.reshape(math.prod(w.shape[:-2]), w.shape[-2] // BLOCK_SIZE, BLOCK_SIZE, w.shape[-1])


def _straight_through(
    qdq: Callable[[jax.Array, jax.Array], jax.Array],
    w: jax.Array,
    span: int | None,
    reduce_max: Reduction | None,
) -> jax.Array:
    """Applies `qdq(blocks, smallest_scale)` to `w`, with identity gradient."""
    _check(w, span)
    if w.size == 0:
        return w

    @jax.custom_jvp
    def rounded(w: jax.Array) -> jax.Array:
        return qdq(_blocks(w), _smallest_scale(w, span, reduce_max)).reshape(w.shape)

    rounded.defjvps(lambda tangent, _result, _w: tangent)
    return rounded(w)


def _smallest_scale(w: jax.Array, span: int | None, reduce_max: Reduction | None) -> jax.Array:
    """The lowest scale exponent that each matrix allows, [matrices, 1, 1, 1]."""
    shape = (math.prod(w.shape[:-2]), 1, 1, 1)
    if span is None:
        return jnp.zeros(shape, jnp.int32)
    largest = _largest_exponent(_to_bits(_blocks(w)))
    # One infinity must not round the rest of its matrix to zero.
    largest = jnp.where(largest == _NON_FINITE_EXPONENT, 0, largest).max(axis=(1, 2, 3), initial=0)
    if reduce_max is not None:
        largest = reduce_max(largest.reshape(w.shape[:-2]))
    return jnp.maximum(largest - _LARGEST_ELEMENT_EXPONENT - span, 0).reshape(shape)


def _qdq(blocks: jax.Array, smallest_scale: jax.Array) -> jax.Array:
    """QDQ of [..., 32, out]."""
    bits = _to_bits(blocks)
    largest = _largest_exponent(bits)
    scale = jnp.maximum(largest - _LARGEST_ELEMENT_EXPONENT, smallest_scale)
    base, steps, dropped = _round_magnitude(bits & _MAGNITUDE, scale)
    six = ((scale + _LARGEST_ELEMENT_EXPONENT) << _MANTISSA_BITS) | (1 << (_MANTISSA_BITS - 1))
    rounded = (bits & ~_MAGNITUDE) | jnp.where(steps == 0, 0, jnp.minimum(base + (steps << dropped), six))
    return _from_bits(jnp.where(largest == _NON_FINITE_EXPONENT, _NAN, rounded), blocks.dtype)


def _encode(bits: jax.Array, scale: jax.Array) -> jax.Array:
    """The E2M1 code: a sign, and the index of the nearest of {0, 0.5, 1, 1.5, 2, 3, 4, 6} · 2^scale."""
    magnitude = bits & _MAGNITUDE
    _, steps, _ = _round_magnitude(magnitude, scale)
    doublings = jnp.maximum((magnitude >> _MANTISSA_BITS) - scale, 0)
    return jnp.where(bits < 0, 8, 0) | jnp.minimum(steps + 2 * doublings, 7)


def _decode(codes: jax.Array, scale: jax.Array) -> jax.Array:
    """The float32 bits that the lowest four bits of `codes` stand for."""
    index = codes & 7
    normal = (jnp.where(index == 1, 0, index) + 2 * (scale - 1)) << (_MANTISSA_BITS - 1)
    subnormal = index << (_MANTISSA_BITS - 2 + scale)
    magnitude = jnp.where((index == 0) | (normal < 1 << _MANTISSA_BITS), subnormal, normal)
    return jnp.where(scale == _NON_FINITE_EXPONENT, _NAN, (codes >> 3 << 31) | magnitude)


def _largest_exponent(bits: jax.Array) -> jax.Array:
    return (bits & _MAGNITUDE).max(axis=-2, keepdims=True) >> _MANTISSA_BITS


def _round_magnitude(magnitude: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Rounds to E2M1's spacing, ties to even. Unless steps is 0, the result is base + (steps << dropped)."""
    exponent = magnitude >> _MANTISSA_BITS
    unit = jnp.maximum(exponent, 1)  # Subnormals are spaced like the smallest normal numbers.
    base = (unit - 1) << _MANTISSA_BITS
    significand = magnitude - base  # 24 bits, with the leading one.
    # Neighbouring values lie 2^(max(exponent, scale) − 1) apart. Dropping 25 bits always leaves zero.
    dropped = jnp.minimum(jnp.maximum(exponent, scale) - unit + _MANTISSA_BITS - 1, 25)
    odd = (significand >> dropped) & 1
    return base, (significand + (1 << (dropped - 1)) - 1 + odd) >> dropped, dropped


def _to_bits(x: jax.Array) -> jax.Array:
    if x.dtype == jnp.bfloat16:
        return lax.bitcast_convert_type(x, jnp.int16).astype(jnp.int32) << 16
    return lax.bitcast_convert_type(x, jnp.int32)


def _from_bits(bits: jax.Array, dtype: jnp.dtype) -> jax.Array:
    if dtype == jnp.bfloat16:
        bits = (bits >> 16).astype(jnp.int16)  # MXFP4 values are exact in bfloat16.
    return lax.bitcast_convert_type(bits, dtype)


def _qdq_tiled(blocks: jax.Array, smallest_scale: jax.Array, *, interpret: bool) -> jax.Array:
    """`_qdq` on one tile at a time, so that a weight is read once for both its scale and its rounding."""

    def kernel(smallest_scale_ref: Ref, blocks_ref: Ref, out_ref: Ref) -> None:
        out_ref[...] = _qdq(blocks_ref[...], smallest_scale_ref[0, 0, 0])

    matrices, count, _, columns = blocks.shape
    tile_blocks, tile_columns = min(count, _TILE_BLOCKS), min(columns, _TILE_COLUMNS)
    # An edge tile overhangs by whole blocks and columns, which never mix with real ones.
    tile = pl.BlockSpec((None, tile_blocks, BLOCK_SIZE, tile_columns), lambda m, i, j: (m, i, 0, j))
    scalar = pl.BlockSpec((None, 1, 1, 1), lambda m, i, j: (m, 0, 0, 0), memory_space=pltpu.SMEM)
    return pl.pallas_call(
        kernel,
        grid=(matrices, pl.cdiv(count, tile_blocks), pl.cdiv(columns, tile_columns)),
        in_specs=[scalar, tile],
        out_specs=tile,
        out_shape=jax.ShapeDtypeStruct(blocks.shape, blocks.dtype),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3),
        interpret=interpret,
        name="mxfp4_qdq",
    )(smallest_scale, blocks)
