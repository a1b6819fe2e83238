"""The RL objective (report, Eq. 1 and section 5.1): a loss for each token, and the weights that sum them.

The weights come from the whole batch, on the host. Micro-batches and devices then only add, so no split
of the batch can change the gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


class ClipBounds(NamedTuple):
    """Inclusive limits on the ratio π/μ itself, for advantages ≥ 0 and < 0."""

    positive_low: float | Float[Array, ""]
    positive_high: float | Float[Array, ""]
    negative_low: float | Float[Array, ""]
    negative_high: float | Float[Array, ""]


class LossInputs(NamedTuple):
    """What a loss is given. Where `mask` is false, the other arrays may hold anything, even NaN."""

    logprobs: Float[Array, "*tokens"]  # log π, the only field with a gradient.
    sampler_logprobs: Float[Array, "*tokens"]  # log μ, as recorded when the token was sampled.
    advantages: Float[Array, "*tokens"]
    mask: Bool[Array, "*tokens"]  # True for generated tokens.
    sequence_ids: Int[Array, "*tokens"]  # Equal within a rollout.
    group_ids: Int[Array, "*tokens"]  # Equal among the rollouts of a prompt.
    bounds: ClipBounds


PerToken = Float[Array, "*tokens"]
Loss = Callable[[LossInputs], tuple[PerToken, dict[str, PerToken]]]
Aggregation = Callable[[Int[np.ndarray, "groups"]], Float[np.ndarray, "groups"]]


def masked_policy_gradient(inputs: LossInputs) -> tuple[PerToken, dict[str, PerToken]]:
    """−r·M·A·log π for each token, where r = stop_gradient(π/μ): Eq. 1 without its normaliser.

    M drops a token whose ratio is outside the band for its advantage's sign; nothing is clamped.

    Returns:
        The losses, and four 0/1 indicators of the bound that dropped a token. All are 0 off the mask.
    """
    chex.assert_equal_shape([inputs.logprobs, inputs.sampler_logprobs, inputs.advantages, inputs.mask])
    logprobs = jnp.asarray(inputs.logprobs, jnp.promote_types(inputs.logprobs.dtype, jnp.float32))
    mask, bounds = jnp.asarray(inputs.mask, bool), inputs.bounds
    ratio = jnp.exp(logprobs - inputs.sampler_logprobs)
    positive, negative = mask & (inputs.advantages >= 0), mask & (inputs.advantages < 0)
    clipped = {
        "clip_ratio/positive_low": positive & (ratio < bounds.positive_low),
        "clip_ratio/positive_high": positive & (ratio > bounds.positive_high),
        "clip_ratio/negative_low": negative & (ratio < bounds.negative_low),
        "clip_ratio/negative_high": negative & (ratio > bounds.negative_high),
    }
    # A NaN on the mask passes no bound, so it is kept: it must show in the gradient, not vanish.
    kept = mask & ~jnp.stack(list(clipped.values())).any(axis=0)
    weight = jax.lax.stop_gradient(jnp.where(kept, ratio * inputs.advantages, 0))
    loss = -weight * jnp.where(weight == 0, 0, logprobs)  # 0·inf would be NaN.
    return loss, {name: indicator.astype(jnp.float32) for name, indicator in clipped.items()}


def prompt_mean(tokens_per_group: Int[np.ndarray, "groups"]) -> Float[np.ndarray, "groups"]:
    """Each token of group q weighs 1/(P·T_q), so every prompt counts alike, however long its rollouts.

    T_q counts the group's generated tokens before clipping, and P the groups with T_q > 0.
    """
    tokens = np.asarray(tokens_per_group, np.float64)
    return (tokens > 0) / np.maximum(np.count_nonzero(tokens) * tokens, 1)


def token_mean(tokens_per_group: Int[np.ndarray, "groups"]) -> Float[np.ndarray, "groups"]:
    """Each token of the batch weighs 1/ΣT_q."""
    tokens = np.asarray(tokens_per_group, np.float64)
    return (tokens > 0) / max(tokens.sum(), 1)


LOSSES: dict[str, Loss] = {"grpo": masked_policy_gradient}
AGGREGATIONS: dict[str, Aggregation] = {"prompt_mean": prompt_mean, "token_mean": token_mean}
