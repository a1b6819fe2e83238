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

from mimo_jax.rl import ppo
from mimo_jax.rl.ppo import Losses, PpoConfig


class ClipBounds(NamedTuple):
    """Inclusive limits on the ratio π/μ itself, for advantages ≥ 0 and < 0."""

    positive_low: float | Float[Array, ""]
    positive_high: float | Float[Array, ""]
    negative_low: float | Float[Array, ""]
    negative_high: float | Float[Array, ""]


class LossInputs(NamedTuple):
    """The argument of a loss, which returns a loss and a dict of statistics, all of the shape of `mask`.

    Where `mask` is false, the other arrays may hold anything, even NaN.
    """

    logprobs: Float[Array, "*tokens"]  # log π. Only it and `entropy` have a gradient.
    sampler_logprobs: Float[Array, "*tokens"]  # log μ, as recorded when the token was sampled.
    advantages: Float[Array, "*tokens"]
    mask: Bool[Array, "*tokens"]  # True for generated tokens.
    sequence_ids: Int[Array, "*tokens"]  # Equal within a rollout.
    group_ids: Int[Array, "*tokens"]  # Equal among the rollouts of a prompt.
    bounds: ClipBounds
    ppo: PpoConfig = PpoConfig()
    # Equal within one of a rollout's contexts. Unlike a rollout, a context never spans micro-batches.
    context_ids: Int[Array, "*tokens"] | None = None
    entropy: Float[Array, "*tokens"] | None = None  # The entropy of π at each token.
    reference_logprobs: Float[Array, "*tokens"] | None = None  # Under a teacher or the KL reference.

    @property
    def log_ratio(self) -> Float[Array, "*tokens"]:
        """log π − log μ, and 0 where `mask` is false."""
        return jnp.where(self.mask, self.logprobs - self.sampler_logprobs, 0)


Loss = Callable[[LossInputs], Losses]
Tokens = Int[np.ndarray, "groups rollouts"]  # The number of trained tokens in each rollout.
TokenWeights = Float[np.ndarray, "groups #rollouts"]
Aggregation = Callable[[Tokens], TokenWeights]


def masked_policy_gradient(inputs: LossInputs) -> Losses:
    """−r·M·A·log π for each token, where r = stop_gradient(π/μ): Eq. 1 without its normaliser.

    M drops a token whose ratio is outside the band for its advantage's sign; nothing is clamped.

    Returns:
        The losses, and four 0/1 indicators of the bound that dropped a token; 0 where `mask` is false.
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
    # A NaN ratio exceeds no bound, so its token is kept and the NaN shows in the gradient.
    kept = mask & ~jnp.stack(list(clipped.values())).any(axis=0)
    weight = jax.lax.stop_gradient(jnp.where(kept, ratio * inputs.advantages, 0))
    loss = -weight * jnp.where(weight == 0, 0, logprobs)  # 0·inf would be NaN.
    return loss, {name: indicator.astype(jnp.float32) for name, indicator in clipped.items()}


def token_ppo(inputs: LossInputs) -> Losses:
    return ppo.clipped_surrogate(inputs.log_ratio, _advantages(inputs), inputs.ppo)


def gspo(inputs: LossInputs) -> Losses:
    """PPO on s = exp(mean of log π − log μ over a context). Each token passes its part of s's gradient."""
    assert inputs.context_ids is not None
    own = inputs.log_ratio
    shift = jax.lax.stop_gradient(ppo.mean_by_id(own, inputs.context_ids, inputs.mask) - own)
    return ppo.clipped_surrogate(own + shift, _advantages(inputs), inputs.ppo)


def cispo(inputs: LossInputs) -> Losses:
    """−stop_gradient(clip(r))·A·log π, so that every token keeps a gradient."""
    ratio = jnp.exp(jax.lax.stop_gradient(inputs.log_ratio))
    low, high = 1 - inputs.ppo.low, 1 + inputs.ppo.high
    statistics = {"clip_ratio/low_mean": ratio < low, "clip_ratio/high_mean": ratio > high}
    loss = -jnp.clip(ratio, low, high) * _advantages(inputs) * jnp.where(inputs.mask, inputs.logprobs, 0)
    return loss, {name: hit.astype(jnp.float32) for name, hit in statistics.items()}


def _advantages(inputs: LossInputs) -> Array:
    return jnp.where(inputs.mask, inputs.advantages, 0)


def prompt_mean(tokens: Tokens) -> TokenWeights:
    """Each token of group q weighs 1/(P·T_q), so every prompt counts alike, however long its rollouts.

    T_q counts the group's generated tokens before clipping, and P the groups with T_q > 0.
    """
    return sequence_mean(np.sum(tokens, axis=1, keepdims=True))


def sequence_mean(tokens: Tokens) -> TokenWeights:
    """Each token of rollout i weighs 1/(N·|o_i|), where N counts the rollouts with any."""
    tokens = np.asarray(tokens)
    return (tokens > 0) / np.maximum(np.count_nonzero(tokens) * tokens, 1)


def token_mean(tokens: Tokens) -> TokenWeights:
    """Each token of the batch weighs 1/ΣT_q."""
    return (np.asarray(tokens) > 0) / max(np.sum(tokens), 1)


def moved_weight(tokens: Tokens, weights: TokenWeights) -> float:
    """The total variation distance between these token weights and the uniform ones of `token_mean`."""
    mass = tokens * weights
    return float(np.abs(mass / mass.sum() - tokens / tokens.sum()).sum() / 2) if mass.sum() else 0.0


LOSSES: dict[str, Loss] = {"grpo": masked_policy_gradient, "ppo": token_ppo, "gspo": gspo, "cispo": cispo}
AGGREGATIONS: dict[str, Aggregation] = {
    "prompt_mean": prompt_mean,
    "sequence_mean": sequence_mean,
    "token_mean": token_mean,
}
