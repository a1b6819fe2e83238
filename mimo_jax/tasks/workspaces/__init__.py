"""Builds tasks of the General environment with a model (report, section 4.2.2)."""

from mimo_jax.tasks.workspaces.writing import build

__all__ = ["build"]
