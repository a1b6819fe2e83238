"""bfloat16 kernels for CPUs, in C++ that is compiled on first use (docs/kernels/cpu.md).

`model/backends/cpu.py` hands them to the model. In float32, or without a compiler, plain JAX runs instead.
"""

from mimo_jax.native.library import available, bfloat16_is_faster

__all__ = ["available", "bfloat16_is_faster"]
