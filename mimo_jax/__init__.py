"""Reinforcement learning for language models in JAX, after the MiMo-V2.6 report.

The names below, `mimo_jax.optim` and `pallas_kernels` are the public interface (docs/commands.md).
"""

import importlib
from typing import Any

# Loaded on first use, so that importing the package does not import JAX.
_HOMES = {
    "UserError": "errors",
    "default_config": "training.config_files",
    "read_config": "training.config_files",
    "load_config": "training.config_files",
    "train": "training.recipe",
    "dry_run": "training.recipe",
    "sample": "inference",
    "score": "inference",
    "evaluate": "inference",
    "export": "inference",
    "write_report": "report.html",
    "read_metrics": "report.metrics",
    "read_rollouts": "report.rollouts",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mimo_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mimo_jax.{_HOMES[name]}"), name)
