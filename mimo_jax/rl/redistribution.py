"""Groupwise Advantage Redistribution (report, section 4.3.2). On the host, in float64.

The weights, tiers, factors and cap are those of Xiaomi's paper on it (GAGAR, arXiv 2609.32577).
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

CAP = 1.5


class Review(NamedTuple):
    """A grader's review of a passing rollout: five scores from 1 (worst) to 5, and three findings."""

    approach: int
    precision: int
    minimality: int
    side_effects: int
    style: int
    workaround: bool = False  # An unrequested rewrite, or one that is specific to the tests.
    bad_process: bool = False
    regression: bool = False

    @property
    def score(self) -> float:
        """The weighted mean of the criteria. Integer weights make equal scores tie exactly."""
        return sum(weight * x for weight, x in zip((30, 25, 20, 15, 10), self[:5], strict=True)) / 100

    @property
    def tier(self) -> Literal[1, 2, 3]:
        if self.workaround or self.approach == 1 or max(self.minimality, self.side_effects) <= 2:
            return 3
        return 1 if min(self[:5]) >= 4 and not (self.bad_process or self.regression) else 2


def quality_factors(reviews: Sequence[Review]) -> list[float]:
    """The factor f of each passing rollout, from its tier and its score's rank within that tier."""

    def factor(review: Review) -> float:
        scores = sorted({other.score for other in reviews if other.tier == review.tier}, reverse=True)
        rank, last = scores.index(review.score), max(len(scores) - 1, 1)
        return {1: 0.9 if rank else 1.0, 2: 0.85 - 0.45 * rank / last, 3: 0.2}[review.tier]

    return [factor(review) for review in reviews]


class Redistributed(NamedTuple):
    advantages: Float[np.ndarray, "rollouts"]
    scale: float | None  # λ; None if the passes had no positive advantage to share.
    capped: bool = False


def hack_reward(rewards: Float[np.ndarray, "rollouts"]) -> float:
    """A confirmed hack earns 0, or the group's lowest reward, so that it never beats an honest failure."""
    return float(np.nanmin(rewards, initial=0.0))


def redistribute(
    advantages: Float[np.ndarray, "rollouts"],
    passed: Bool[np.ndarray, "rollouts"],
    quality: Float[np.ndarray, "rollouts"],
    cap: float = CAP,
    rescale: bool = True,
) -> Redistributed:
    """Eq. 3, over a group's valid rollouts. A pass is a rollout that `passed`; only its `quality` is read.

    With a⁺ = max(a, 0) and λ = min(cap, Σ a⁺ / Σ f·a⁺) over the passes, a pass gets B = λ·f·a⁺ and a failure
    keeps B = a. The result is B − mean(B). Without `rescale`, λ is 1 and the result is B: the passes
    only lose advantage, which the report warns of.
    """
    positive = np.where(passed, np.maximum(advantages, 0), 0)
    weighted = np.where(passed, quality, 0) * positive
    if not weighted.any():
        return Redistributed(advantages, None)
    if not rescale:
        return Redistributed(np.where(passed, weighted, advantages), 1.0)
    wanted = float(positive.sum() / weighted.sum())
    moved = np.where(passed, min(cap, wanted) * weighted, advantages)
    return Redistributed(moved - moved.mean(), min(cap, wanted), wanted > cap)
