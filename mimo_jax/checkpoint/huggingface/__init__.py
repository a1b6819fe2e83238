"""Hugging Face import and export, without PyTorch (docs/models.md, docs/released.md)."""

from typing import Any

import numpy as np
from etils import epath
from numpy.typing import DTypeLike

from mimo_jax.checkpoint.huggingface.card import ModelCard, read_card, write_card
from mimo_jax.checkpoint.huggingface.drafters import find_drafter, open_drafter
from mimo_jax.checkpoint.huggingface.hub import locate
from mimo_jax.checkpoint.huggingface.placement import on_host, on_mesh
from mimo_jax.checkpoint.huggingface.preparing import prepare_export
from mimo_jax.checkpoint.huggingface.reading import open_backbone
from mimo_jax.checkpoint.huggingface.writing import export, write_export
from mimo_jax.model.config import ModelConfig

__all__ = [
    "ModelCard",
    "check_params",
    "export",
    "find_drafter",
    "locate",
    "on_host",
    "on_mesh",
    "open_backbone",
    "open_drafter",
    "prepare_export",
    "read_card",
    "read_params",
    "write_card",
    "write_export",
]


def read_params(folder: epath.PathLike, config: ModelConfig, dtype: DTypeLike = np.float32) -> dict[str, Any]:
    """Reads the weights of the backbone and its encoders into memory.

    Args:
      folder: A Hugging Face folder, as from `locate`.
      config: The model's architecture, as `read_card(folder).config`.
      dtype: The type of the arrays. The router and the audio tokenizer stay in float32.

    Returns:
      The parameter tree, as nested dicts of NumPy arrays. Layers of one kind are stacked on the first axis,
      and kernels are [layers, in, out].

    Raises:
      UserError: If a tensor is missing, unexpected, misshapen or damaged.
    """
    return on_host(open_backbone(folder, config), dtype)


def check_params(folder: epath.PathLike, config: ModelConfig) -> None:
    """Raises the UserError that reading the backbone or its drafter would, without loading weights."""
    open_backbone(folder, config)
    if drafter := find_drafter(folder, config):
        open_drafter(folder, drafter, config)
