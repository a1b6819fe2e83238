"""bfloat16 kernels for CPUs, in C++ that is compiled on first use (docs/kernels/cpu.md).

`model/backends/cpu.py` hands them to the model. In float32, or without a compiler, plain JAX runs instead.
"""

from mimo_jax.native.attending import ATTENDED, Cached, attention
from mimo_jax.native.library import available
from mimo_jax.native.products import Strips, outer_product, product, to_strips
from mimo_jax.native.rowwise import (
    bitmap,
    exact_product,
    filtered,
    rms_norm,
    rotate,
    sum_rows,
    swiglu,
    take_rows,
)

__all__ = [
    "ATTENDED",
    "Cached",
    "Strips",
    "attention",
    "available",
    "bitmap",
    "exact_product",
    "filtered",
    "outer_product",
    "product",
    "rms_norm",
    "rotate",
    "sum_rows",
    "swiglu",
    "take_rows",
    "to_strips",
]
