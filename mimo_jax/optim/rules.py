"""The Muon and Muown updates of one leaf, as pure functions (report, sections 3 and 5.1).

A row is the weights of one output unit, so row sums run over the leaf's input axis.
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from mimo_jax.optim.axes import MatrixAxes, Orthogonalizer

_NORM_FLOOR = 1e-12
# The closest that a gain may land to zero, as a fraction of its step.
_ZERO_MARGIN = 1e-3


@dataclasses.dataclass(frozen=True)
class Settings:
    """The hyperparameters of `muown` that are the same for every matrix."""

    momentum: float
    nesterov: bool
    update_scale: float
    b1: float
    b2: float
    eps: float
    orthogonalize: Orthogonalizer


class Rows(NamedTuple):
    """Muown's row state. Each array has its leaf's shape, with the input axis cut to size 1."""

    g: PyTree  # The gain: W = g·V/‖V‖.
    n: PyTree  # ‖V‖, which sets how fast a row turns and cannot be recovered from W.
    m: PyTree  # Adam's first moment for g.
    v: PyTree  # Adam's second moment for g.
    t: PyTree  # The updates that m and v have seen, in this stage and earlier ones.


def muon_step(
    grad: Array, momentum: Array, axes: MatrixAxes, rate: Float[Array, ""], settings: Settings
) -> tuple[Array, Array]:
    """M ← βM + G; the step is −η·s·NS(G + βM), with s = scale·√max(in, out). Returns it and M."""
    momentum = settings.momentum * momentum + grad
    direction = grad + settings.momentum * momentum if settings.nesterov else momentum
    matrices = jnp.moveaxis(direction, (axes.input, axes.output), (-2, -1))
    polar = axes.spread(settings.orthogonalize, matrices) if axes.spread else settings.orthogonalize(matrices)
    polar = jnp.moveaxis(polar, (-2, -1), (axes.input, axes.output))
    scale = settings.update_scale * math.sqrt(max(matrices.shape[-2:]))
    return -rate * scale * polar, momentum


def initial_rows(weight: Array, axes: MatrixAxes) -> Rows:
    """g = n = ‖W‖ for each row; the rest is zero."""
    norm = _row_norm(weight, axes)
    # No two fields share a buffer, so that the state can be donated.
    return Rows(
        norm, jnp.copy(norm), jnp.zeros_like(norm), jnp.zeros_like(norm), jnp.zeros_like(norm, jnp.int32)
    )


def muown_step(
    grad: Array,
    weight: Array,
    momentum: Array,
    rows: Rows,
    axes: MatrixAxes,
    rate: Float[Array, ""],
    decay: float,
    settings: Settings,
) -> tuple[Array, Array, Rows]:
    """Muon on V and Adam on g, where each row is W = g·U and U = V/n. Returns ΔW, M and the rows.

    ∇g = G·U;   ∇V = (g/n)(G − ∇g·U);   W' = g'·V'/‖V'‖ − ηλW.
    """

    def dot(left: Array, right: Array) -> Array:
        return jnp.sum(left * right, axes.input, keepdims=True)

    # |g| = ‖W‖ by construction. Measuring it keeps the two from drifting apart as updates are rounded.
    g = jnp.copysign(_row_norm(weight, axes), rows.g)
    unit = weight / g
    grad_g = dot(grad, unit)
    delta_v, momentum = muon_step(g / rows.n * (grad - grad_g * unit), momentum, axes, rate, settings)

    t = optax.safe_increment(rows.t)
    m = settings.b1 * rows.m + (1 - settings.b1) * grad_g
    v = settings.b2 * rows.v + (1 - settings.b2) * grad_g**2
    delta_g = -rate * m / (1 - settings.b1**t) / (jnp.sqrt(v / (1 - settings.b2**t)) + settings.eps)
    # A gain of zero would erase the row's direction, which only W stores, so keep g away from zero.
    margin = _ZERO_MARGIN * jnp.abs(delta_g)
    delta_g = jnp.where(jnp.abs(g + delta_g) < margin, jnp.copysign(margin, delta_g) - g, delta_g)
    new_g = g + delta_g

    # W' − W is built from the small deltas. At η = 3e-6, subtracting W in float32 would lose most digits.
    new_n = _row_norm(rows.n * unit + delta_v, axes)
    delta_n = dot(2 * rows.n * unit + delta_v, delta_v) / (rows.n + new_n)
    update = ((delta_g * rows.n - g * delta_n) * unit + new_g * delta_v) / new_n
    if decay:
        update -= rate * decay * weight
        new_g = jnp.copysign(_row_norm(weight + update, axes), new_g - rate * decay * g)
    return update, momentum, Rows(new_g, new_n, m, v, t)


def _row_norm(matrix: Array, axes: MatrixAxes) -> Array:
    return jnp.maximum(jnp.linalg.norm(matrix, axis=axes.input, keepdims=True), _NORM_FLOOR)
