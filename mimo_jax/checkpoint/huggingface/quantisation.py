"""The two encodings of Xiaomi's matrices, which are [out, in]: FP8 in blocks, and packed MXFP4."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8

from pallas_kernels.mxfp4 import BLOCK_SIZE, mxfp4_pack, mxfp4_qdq_reference

_FP8_MAX = 448.0
_BYTES = np.arange(256, dtype=np.uint8)
_FP8_VALUES = _BYTES.view(jnp.float8_e4m3fn).astype(np.float32)
_E2M1_VALUES = _BYTES[:16].view(jnp.float4_e2m1fn).astype(np.float32)
_E2M1_PAIRS = np.stack([_E2M1_VALUES[_BYTES & 15], _E2M1_VALUES[_BYTES >> 4]], axis=1)
_E8M0_VALUES = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)


def decode_fp8(
    codes: Float[np.ndarray, "rows in"], scales: Float[np.ndarray, "rows blocks"], block_columns: int
) -> Float[np.ndarray, "rows in"]:
    """w = code · scale. The tensor of scales is named `weight_scale_inv`, but it multiplies."""
    values = _FP8_VALUES.take(codes.view(np.uint8))
    values *= np.repeat(scales, block_columns, axis=1)[:, : codes.shape[1]]
    return values


def encode_fp8(
    values: Float[np.ndarray, "out in"], block: tuple[int, int]
) -> tuple[Float[np.ndarray, "out in"], Float[np.ndarray, "row_blocks column_blocks"]]:
    """scale = max|block| / 448, or 1 for zeros, and code = round(w / scale). Edge blocks may be partial."""
    codes, scales = np.empty(values.shape, jnp.float8_e4m3fn), []
    for first in range(0, len(values), block[0]):
        band = values[first : first + block[0]]
        largest = np.maximum.reduceat(np.abs(band).max(axis=0), np.arange(0, band.shape[1], block[1]))
        scale = largest / np.float32(_FP8_MAX)
        scales.append(np.where(scale > 0, scale, np.float32(1)))
        scaled = band / np.repeat(scales[-1], block[1])[: band.shape[1]]
        codes[first : first + block[0]] = scaled.clip(-_FP8_MAX, _FP8_MAX)  # Beyond it, the cast gives NaN.
    return codes, np.stack(scales)


def decode_mxfp4(
    codes: UInt8[np.ndarray, "rows in/2"], scales: UInt8[np.ndarray, "rows in/32"]
) -> Float[np.ndarray, "rows in"]:
    """Each byte holds two E2M1 values, the earlier one low. 32 of them share the scale 2^(byte − 127)."""
    blocks = _E2M1_PAIRS.take(codes, axis=0).reshape(len(codes), -1, BLOCK_SIZE)
    blocks *= _E8M0_VALUES[scales][..., None]
    return blocks.reshape(len(codes), -1)


@functools.partial(jax.jit, static_argnums=1)
def encode_mxfp4(
    values: Float[jax.Array, "out in"], span: int | None
) -> tuple[UInt8[jax.Array, "out in/2"], UInt8[jax.Array, "out in/32"]]:
    """Returns the packed codes and the scales, rounded exactly as in training and sampling."""
    packed = mxfp4_pack(values.T, span)
    return packed.codes.T, packed.scales.T


@functools.partial(jax.jit, static_argnums=1)
def round_to_mxfp4(values: Float[jax.Array, "out in"], span: int | None) -> Float[jax.Array, "out in"]:
    return mxfp4_qdq_reference(values.T, max_exponent_span=span).T
