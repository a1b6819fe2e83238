"""Parts of the PPO family's losses, which are alternatives to Eq. 1. The old policy is the sampler's, μ."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.errors import require

PerToken = Float[Array, "*tokens"]
Losses = tuple[PerToken, dict[str, PerToken]]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class PpoConfig:
    """The ratio is clipped to [1 − low, 1 + high]. Where A < 0, it is also capped at `dual`, if given."""

    low: float = 0.2
    high: float = 0.2
    dual: float | None = None

    def __post_init__(self) -> None:
        require(self, "low", 0 <= self.low <= 1, "from 0 to 1, for a bound of 1 − low")
        require(self, "high", self.high >= 0, "at least 0, for a bound of 1 + high")
        require(self, "dual", self.dual is None or 1 < self.dual < math.inf, "above 1, or None")


def clipped_surrogate(log_ratio: PerToken, advantages: PerToken, config: PpoConfig) -> Losses:
    """−min(r·A, clip(r)·A), and where A < 0 at most −dual·A. The statistics mark where no gradient passes."""
    ratio, dual = jnp.exp(jax.lax.stop_gradient(log_ratio)), config.dual or math.inf
    bounds = {
        "clip_ratio/low_mean": ((ratio < 1 - config.low) & (advantages < 0), 1 - config.low),
        "clip_ratio/high_mean": ((ratio > 1 + config.high) & (advantages > 0), 1 + config.high),
        "clip_ratio/dual_mean": ((ratio > dual) & (advantages < 0), dual),
    }
    clipped, limits = zip(*bounds.values(), strict=True)
    # A ratio that overflows must not reach exp where it has no effect: 0·inf would be NaN.
    free = jnp.exp(jnp.where(jnp.stack(clipped).any(axis=0) | (advantages == 0), 0, log_ratio))
    statistics = {name: hit.astype(jnp.float32) for name, (hit, _) in bounds.items()}
    return -jnp.select(list(clipped), list(limits), free) * advantages, statistics


def mean_by_id(values: PerToken, ids: Int[Array, "*tokens"], mask: Bool[Array, "*tokens"]) -> PerToken:
    """For each token, the mean of `values` over the tokens that have its id and a true `mask`."""
    places = jnp.searchsorted(jnp.sort(ids.ravel()), ids.ravel())
    pairs = jnp.stack([jnp.where(mask, values, 0), mask], axis=-1).reshape(-1, 2)
    sums, counts = jax.ops.segment_sum(pairs, places, ids.size)[places].T
    return (sums / jnp.maximum(counts, 1)).reshape(ids.shape)


def kl_estimate(logprobs: PerToken, sampler_logprobs: PerToken, reference_logprobs: PerToken) -> PerToken:
    """r·(e^d − d − 1), with d = log π_ref − log π. Over y ~ μ, its mean and gradient are KL(π‖π_ref)'s."""
    difference = reference_logprobs - logprobs
    return jnp.exp(logprobs - sampler_logprobs) * (jnp.expm1(difference) - difference)
