"""Calls a kernel. The C++ trusts the shapes and types, so each caller checks them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mimo_jax.native.library import TARGET


def call(kernel: str, results: Any, *inputs: Array, settings: tuple[int, ...] = (0,)) -> Any:
    handler = jax.ffi.ffi_call(TARGET, results, vmap_method="sequential")
    return handler(*inputs, kernel=kernel, settings=np.array(settings, np.int64))


def halves(*arrays: Array) -> tuple[Array, ...]:
    """Checks that each array is bfloat16, or bfloat16 viewed as uint16."""
    assert all(x.dtype in (jnp.bfloat16, jnp.uint16) for x in arrays), [x.dtype for x in arrays]
    return arrays


def ints(*arrays: Any) -> tuple[Array, ...]:
    return tuple(jnp.asarray(x, jnp.int32) for x in arrays)
