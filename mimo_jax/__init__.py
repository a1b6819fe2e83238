"""Reinforcement learning for language models in JAX, after the MiMo-V2.6 report."""
