"""Load balancing of experts in pre-training (report, section 3): a loss, and the routers' bias update."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout


class Balance(NamedTuple):
    """Two terms for each token, summed over the expert layers.

    Attributes:
      crowding: Its mean over a context is the sequence balance loss.
      tally: Its value is 0, but its gradient with respect to a router's bias is 1 at each chosen expert. So
        summing gradients over micro-batches and devices also counts the loads that `rebalanced` needs.
        A router without a bias counts nothing.
    """

    crowding: Float[Array, "B T"]
    tally: Float[Array, "B T"]


def layer_balance(
    scores: Float[Array, "B T E"],
    experts: Int[Array, "B T k"],
    bias: Float[Array, "E"] | None,
    layout: Layout,
    execution: Execution,
) -> Balance:
    """crowding_t = Σ_i f_i · s_it / Σ_j s_jt, where f_i is expert i's load in t's context, over the mean."""
    chosen = (experts[..., None] == jnp.arange(scores.shape[-1])).sum(axis=-2, dtype=jnp.float32)
    contexts = layout.reach.shape[1] * execution.shards("sequence") + 1  # A context's id is its end.
    loads = jax.vmap(lambda x, ends: jax.ops.segment_sum(x, ends, contexts))(chosen, layout.reach)
    loads = jnp.take_along_axis(execution.sum(loads, "sequence"), layout.reach[..., None], axis=1)
    relative = loads / jnp.maximum(loads.mean(axis=-1, keepdims=True), 1e-20)
    crowding = (relative * scores).sum(axis=-1) / (scores.sum(axis=-1) + 1e-20)
    marks = 0 if bias is None else bias - jax.lax.stop_gradient(bias)
    return Balance(crowding, (chosen * marks).sum(axis=-1))


def rebalanced(bias: Float[Array, "*L E"], loads: Float[Array, "*L E"], step: float) -> Float[Array, "*L E"]:
    """b_e + step · sign(mean load − load_e)."""
    return bias + step * jnp.sign(loads.mean(axis=-1, keepdims=True) - loads)
