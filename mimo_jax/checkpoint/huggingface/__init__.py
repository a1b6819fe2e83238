"""Hugging Face import and export of MiMo, Llama, Qwen2 and Qwen3, without PyTorch (docs/models.md)."""

from mimo_jax.checkpoint.huggingface.card import ModelCard, read_card, write_card
from mimo_jax.checkpoint.huggingface.hub import locate
from mimo_jax.checkpoint.huggingface.reading import read_params
from mimo_jax.checkpoint.huggingface.writing import export

__all__ = ["ModelCard", "export", "locate", "read_card", "read_params", "write_card"]
