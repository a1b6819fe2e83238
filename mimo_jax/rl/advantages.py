"""From one group's rewards to its advantages, or to a reason to reject it. On the host, in float64.

NaN marks a rollout without a valid reward. It stays out of every statistic (report, section 6.2).
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from mimo_jax.errors import UserError

Rewards = Float[np.ndarray, "rollouts"]
Advantage = Callable[[Rewards], Float[np.ndarray, "rollouts"]]
GroupFilter = Callable[[Rewards], str | None]

TOO_FEW_REWARDS = "fewer than two valid rewards"
EQUAL_REWARDS = "all rewards equal"

# Weighted sums such as 0.1 + 0.2 and 0.3 differ by rounding alone. That is no signal to train on.
_RELATIVE_TOLERANCE = 1e-12


def group_centered(rewards: Rewards) -> Float[np.ndarray, "rollouts"]:
    """A = R − mean(R), with no division by the deviation (report, section 4.3.2).

    The advantage is exactly 0 for a rollout without a valid reward, and throughout an uninformative group.
    """
    rewards = np.asarray(rewards, np.float64)
    if informative(rewards) is not None:
        return np.zeros_like(rewards)
    return np.where(np.isnan(rewards), 0.0, rewards - np.nanmean(rewards))


def group_normalized(rewards: Rewards) -> Float[np.ndarray, "rollouts"]:
    """A = (R − mean(R)) / (std(R) + 1e-4), with the sample deviation, as in TRL."""
    centered = group_centered(rewards)
    return centered / (np.nanstd(rewards, ddof=1) + 1e-4) if centered.any() else centered


def informative(rewards: Rewards) -> str | None:
    """Dynamic sampling: why the group carries no signal, or None if it does."""
    rewards = np.asarray(rewards, np.float64)
    if np.isinf(rewards).any():
        raise UserError(f"a group's rewards are {rewards.tolist()}; make every reward finite")
    valid = rewards[~np.isnan(rewards)]
    if valid.size < 2:
        return TOO_FEW_REWARDS
    if np.ptp(valid) <= _RELATIVE_TOLERANCE * np.abs(valid).max():
        return EQUAL_REWARDS
    return None


def accept_all(rewards: Rewards) -> str | None:
    """Rejects no group."""
    return None


ADVANTAGES: dict[str, Advantage] = {"group_centered": group_centered, "group_normalized": group_normalized}
GROUP_FILTERS: dict[str, GroupFilter] = {"informative": informative, "none": accept_all}
