"""Using a model: sample from it, score tokens, evaluate it, export it."""

from mimo_jax.inference.model import Model, load_model
from mimo_jax.inference.once import evaluate, export, sample, score

__all__ = ["Model", "evaluate", "export", "load_model", "sample", "score"]
