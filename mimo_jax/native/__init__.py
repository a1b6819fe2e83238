"""bfloat16 kernels for CPUs, in C++ that is compiled on first use (docs/kernels/cpu.md).

Each has a twin in XLA, which runs in float32, on accelerators, and where there is no compiler.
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
