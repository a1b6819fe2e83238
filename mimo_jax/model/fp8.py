"""FP8 (E4M3) storage for the drafter's matrices in the sampler, with one scale each (report, section 6.4).

A scale is a power of two, so widening a matrix to the compute type is exact.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

SCALE = "kernel_scale"  # It is stored next to the "kernel" that it multiplies, in the compute type.
_LARGEST = 448.0
_SMALLEST_SCALE = 2.0**-100  # For a matrix of zeros.


def quantize(kernel: Float[Array, "I O"], dtype: jax.typing.DTypeLike) -> dict[str, Array]:
    """Rounds to the nearest value, under the least scale at which nothing overflows."""
    needed = jnp.maximum(jnp.abs(kernel).max() / _LARGEST, _SMALLEST_SCALE)
    fraction, exponent = jnp.frexp(needed)
    # Rounds up to a power of two. A fraction of 0.5 means that it already is one.
    scale = jnp.ldexp(jnp.float32(1), exponent - (fraction == 0.5))
    # On a GPU, XLA would drop a rounding that the same program widens again.
    rounded = jax.lax.optimization_barrier((kernel / scale).astype(jnp.float8_e4m3fn))
    return {"kernel": rounded, SCALE: scale.astype(dtype)}


def quantized(params: dict[str, Any], dtype: jax.typing.DTypeLike) -> dict[str, Any]:
    """Converts every linear layer's matrix to FP8."""
    inner = {name: quantized(x, dtype) if isinstance(x, dict) else x for name, x in params.items()}
    return inner | quantize(params["kernel"], dtype) if "kernel" in params else inner


def widened(params: dict[str, Any]) -> dict[str, Any]:
    """Converts any FP8 matrices back to the compute type."""
    inner = {name: widened(x) if isinstance(x, dict) else x for name, x in params.items() if name != SCALE}
    if SCALE in params:
        inner["kernel"] = params["kernel"].astype(params[SCALE].dtype) * params[SCALE]
    return inner
