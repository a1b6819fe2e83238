"""What all the kernels share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

LANES = 128
Ref = Any  # An array or a block in one of a TPU's memories.


def precision_for(dtype: jax.typing.DTypeLike) -> lax.Precision:
    """A TPU truncates float32 inputs unless told not to, and Mosaic refuses HIGHEST for bfloat16."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def dot(a: jax.Array, b: jax.Array, *, transpose_b: bool = False) -> jax.Array:
    """a @ b, or a @ b.T, of matrices of one dtype, summed in float32."""
    axes = (((1,), (1 if transpose_b else 0,)), ((), ()))
    return lax.dot_general(a, b, axes, precision_for(a.dtype), preferred_element_type=jnp.float32)
