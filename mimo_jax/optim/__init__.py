"""Muown, Muon and their parts: plain Optax, usable on any model. See docs/optimizers.md."""

from mimo_jax.optim.axes import MatrixAxes
from mimo_jax.optim.factory import (
    OPTIMIZERS,
    OptimizerBuilder,
    OptimizerConfig,
    build_optimizer,
    learning_rate_schedule,
)
from mimo_jax.optim.handover import carry_row_state, row_state, with_row_state
from mimo_jax.optim.polar import newton_schulz
from mimo_jax.optim.transforms import muon, muown

__all__ = [
    "OPTIMIZERS",
    "MatrixAxes",
    "OptimizerBuilder",
    "OptimizerConfig",
    "build_optimizer",
    "carry_row_state",
    "learning_rate_schedule",
    "muon",
    "muown",
    "newton_schulz",
    "row_state",
    "with_row_state",
]
