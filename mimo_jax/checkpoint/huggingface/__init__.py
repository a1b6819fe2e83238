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
    """The backbone's tree with its encoders, in NumPy. The router and the audio tokenizer stay in float32."""
    return on_host(open_backbone(folder, config), dtype)


def check_params(folder: epath.PathLike, config: ModelConfig) -> None:
    """Refuses whatever reading the backbone and its drafter would, from the files' headers."""
    open_backbone(folder, config)
    if drafter := find_drafter(folder, config):
        open_drafter(folder, drafter, config)
