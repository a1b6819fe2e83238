"""MXFP4 quantise-dequantise (QDQ) with a straight-through gradient.

In OCP Microscaling v1.0, 32 weights share a scale 2^e, with e = floor(log2 max|w|) − 2 and e ≥ −127. Each
w / 2^e rounds to the nearest of ±{0, 0.5, 1, 1.5, 2, 3, 4, 6}, with ties to even and saturation.

All arithmetic is on the bits of float32, and exponents are biased by 127 as they are stored. Float
arithmetic would flush subnormals on some devices and not on others.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

BLOCK_SIZE = 32

_MANTISSA_BITS = 23
_MAGNITUDE = 0x7FFFFFFF
_NAN = 0x7FC00000
_NON_FINITE_EXPONENT = 255
_LARGEST_ELEMENT_EXPONENT = 2  # 6 = 1.5 · 2²

# A grid step holds at most 8 × 32 × 1024 weights: 1 MiB in float32.
_TILE_BLOCKS = 8
_TILE_COLUMNS = 1024


def mxfp4_qdq(w: jax.Array, *, max_exponent_span: int | None = None, interpret: bool = False) -> jax.Array:
    """Rounds weights to MXFP4 values on a TPU. The gradient is the identity.

    Args:
        w: [..., in, out], float32 or bfloat16. Blocks run along `in`, which must be a multiple of 32.
        max_exponent_span: Raises each scale exponent to at least the largest of its [in, out] matrix minus
            this, before elements are rounded. Humming's FP8 kernels need 11.
        interpret: Runs in Pallas's interpreter, on any device. For tests.

    Returns:
        The rounded weights, in the shape and dtype of `w`. A block that holds NaN or ±inf becomes all NaN.
    """
    return _straight_through(functools.partial(_qdq_tiled, interpret=interpret), w, max_exponent_span)


def mxfp4_qdq_reference(w: jax.Array, *, max_exponent_span: int | None = None) -> jax.Array:
    """The plain twin of `mxfp4_qdq`: the same bits and the same gradient, on any device."""
    return _straight_through(_qdq, w, max_exponent_span)


def _straight_through(
    qdq: Callable[[jax.Array, jax.Array], jax.Array], w: jax.Array, span: int | None
) -> jax.Array:
    """Applies `qdq(blocks, smallest_scale)` to `w` as [matrices, blocks, 32, out], with identity gradient."""
    if w.ndim < 2 or w.shape[-2] % BLOCK_SIZE:
        raise ValueError(f"MXFP4 needs weights [..., in, out] with `in` a multiple of 32, got {w.shape}.")
    if w.dtype not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"MXFP4 needs float32 or bfloat16 weights, got {w.dtype}.")
    if span is not None and span < 0:
        raise ValueError(f"max_exponent_span must be None or at least 0, got {span}.")
    if w.size == 0:
        return w

    @jax.custom_jvp
    def rounded(w: jax.Array) -> jax.Array:
        blocks = w.reshape(math.prod(w.shape[:-2]), -1, BLOCK_SIZE, w.shape[-1])
        return qdq(blocks, _smallest_scale(blocks, span)).reshape(w.shape)

    rounded.defjvps(lambda tangent, _result, _w: tangent)
    return rounded(w)


def _smallest_scale(blocks: jax.Array, span: int | None) -> jax.Array:
    """The lowest scale exponent that each matrix allows, [matrices, 1, 1, 1]."""
    if span is None:
        return jnp.zeros((blocks.shape[0], 1, 1, 1), jnp.int32)
    largest = _largest_exponent(_to_bits(blocks))
    # One infinity must not round the rest of its matrix to zero.
    largest = jnp.where(largest == _NON_FINITE_EXPONENT, 0, largest).max(axis=(1, 2, 3), keepdims=True)
    return jnp.maximum(largest - _LARGEST_ELEMENT_EXPONENT - span, 0)


def _qdq(blocks: jax.Array, smallest_scale: jax.Array) -> jax.Array:
    """QDQ of [..., 32, out]."""
    bits = _to_bits(blocks)
    largest = _largest_exponent(bits)
    scale = jnp.maximum(largest - _LARGEST_ELEMENT_EXPONENT, smallest_scale)
    rounded = (bits & ~_MAGNITUDE) | _round_magnitude(bits & _MAGNITUDE, scale)
    return _from_bits(jnp.where(largest == _NON_FINITE_EXPONENT, _NAN, rounded), blocks.dtype)


def _largest_exponent(bits: jax.Array) -> jax.Array:
    return (bits & _MAGNITUDE).max(axis=-2, keepdims=True) >> _MANTISSA_BITS


def _round_magnitude(magnitude: jax.Array, scale: jax.Array) -> jax.Array:
    """The bits of the nearest of {0, 0.5, 1, 1.5, 2, 3, 4, 6} · 2^scale, ties to even."""
    exponent = magnitude >> _MANTISSA_BITS
    unit = jnp.maximum(exponent, 1)  # Subnormals are spaced like the smallest normal numbers.
    base = (unit - 1) << _MANTISSA_BITS
    significand = magnitude - base  # 24 bits, with the leading one.
    # Neighbouring values lie 2^(max(exponent, scale) − 1) apart. Dropping 25 bits always leaves zero.
    dropped = jnp.minimum(jnp.maximum(exponent, scale) - unit + _MANTISSA_BITS - 1, 25)
    odd = (significand >> dropped) & 1
    steps = (significand + (1 << (dropped - 1)) - 1 + odd) >> dropped
    six = ((scale + _LARGEST_ELEMENT_EXPONENT) << _MANTISSA_BITS) | (1 << (_MANTISSA_BITS - 1))
    return jnp.where(steps == 0, 0, jnp.minimum(base + (steps << dropped), six))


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

    def kernel(smallest_scale_ref: Any, blocks_ref: Any, out_ref: Any) -> None:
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
