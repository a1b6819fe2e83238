"""Pallas TPU kernels, each with its gradient and a plain `jax.numpy` twin. Imports JAX alone."""
