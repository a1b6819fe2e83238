"""Pallas TPU kernels, each with a plain `jax.numpy` reference implementation. They import only JAX."""
