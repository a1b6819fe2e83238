"""Groups of rollouts as arrays, for a loop of the user's own (docs/own_loop.md)."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from mimo_jax.errors import UserError
from mimo_jax.rl.advantages import TOO_FEW_REWARDS
from mimo_jax.rl.types import Sample, Sequence, Task

# A group counts as rejected until it has what a gradient needs.
UNREWARDED, UNJUDGED = "it was given no rewards", "it was given no advantages"


class _LoopsReason(str):
    """A rejection that the user's loop made. Unlike the filter's, it may not rest on the rewards."""


class Groups(tuple[Sample, ...]):
    """A tuple of groups, each a task with its rollouts. Nothing changes it: each method returns new groups.

    `+` joins two. An index gives one group; a slice, a mask or a list of indices gives `Groups`.
    """

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | np.integer):
            return super().__getitem__(key)
        return Groups(map(super().__getitem__, np.arange(len(self))[key]))

    def __add__(self, other: Iterable[Sample]) -> "Groups":  # type: ignore[override]
        return Groups((*self, *other))

    def __repr__(self) -> str:
        return f"<Groups: {len(self)} of {self.shape[1]} rollouts each, {self.accepted.sum()} accepted>"

    @property
    def shape(self) -> tuple[int, int]:
        """The number of groups, and of rollouts in each."""
        return len(self), len(self[0].sequences) if self else 0

    @property
    def tasks(self) -> list[Task]:
        return [group.task for group in self]

    @property
    def texts(self) -> list[list[str]]:
        """What the model wrote; for an agent, its final answer."""
        return [[rollout.text for rollout in group.sequences] for group in self]

    @property
    def lengths(self) -> Int[np.ndarray, "groups rollouts"]:
        """The number of generated tokens."""
        return np.array([[s.length for s in group.sequences] for group in self], int).reshape(self.shape)

    @property
    def rewards(self) -> Float[np.ndarray, "groups rollouts"]:
        """NaN stands for a rollout without a reward."""
        return np.array([group.rewards for group in self]).reshape(self.shape)

    @property
    def advantages(self) -> Float[np.ndarray, "groups rollouts"]:
        return np.array([[s.advantage for s in group.sequences] for group in self]).reshape(self.shape)

    @property
    def accepted(self) -> Bool[np.ndarray, "groups"]:
        """Which groups a gradient takes in: those that have advantages, and were not rejected."""
        return np.array([group.rejection is None for group in self], bool)

    def with_rewards(self, rewards: ArrayLike) -> "Groups":
        """NaN or None means no reward. Earlier advantages go, and so do rejections, except `reject`'s."""
        values = self._checked("rewards", rewards)
        if np.isinf(values).any():
            raise UserError("rewards has an infinite value; give finite numbers, or NaN for no reward")

        def rewarded(rollout: Sequence, reward: float) -> Sequence:
            own = None if rollout.failure or np.isnan(reward) else reward
            return dataclasses.replace(rollout, reward=own, advantage=0.0)

        return Groups(
            x if isinstance(x.rejection, _LoopsReason) else dataclasses.replace(x, rejection=UNJUDGED)
            for x in self._each(rewarded, values)
        )

    def with_advantages(self, advantages: ArrayLike) -> "Groups":
        """Accepts the groups, except those that have been rejected.

        NaN counts as 0 in a rejected group, and for a rollout whose reward is missing.
        """
        values = self._checked("advantages", advantages)
        rewarded = np.array([group.rejection != UNREWARDED for group in self], bool)
        missing = np.isnan(values) & np.isnan(self.rewards) & rewarded[:, None]
        rejected = np.array([reopened(group).rejection is not None for group in self], bool)
        values[missing | (rejected[:, None] & ~np.isfinite(values))] = 0
        if not (finite := np.isfinite(values).all(axis=1)).all():
            place = int(np.argmin(finite))
            raise UserError(
                f"the advantages of group {place} are {values[place].tolist()}; make them finite. A reward is"
                " NaN until it is set, and where none applies, which np.nanmean allows for; a deviation is 0"
                " if all rewards are equal, so reject those groups first"
            )
        groups = self._each(lambda rollout, value: dataclasses.replace(rollout, advantage=value), values)
        pairs = zip(groups, missing.all(axis=1), strict=True)
        return Groups(reopened(group, TOO_FEW_REWARDS if empty else None) for group, empty in pairs)

    def reject(self, mask: ArrayLike, reason: str = "rejected by the loop") -> "Groups":
        """Keeps the groups where `mask` is true out of the gradient. They still count in the metrics."""
        flags = np.asarray(mask)
        if flags.shape != (len(self),) or (flags.size and flags.dtype != bool):
            raise UserError(
                f"the mask holds {flags.dtype} in the shape {flags.shape}; give True or False for each of the"
                f" {len(self)} groups"
            )
        pairs, reason = zip(self, flags, strict=True), _LoopsReason(reason)
        return Groups(dataclasses.replace(x, rejection=reason) if flag else x for x, flag in pairs)

    def _checked(self, name: str, given: ArrayLike) -> np.ndarray:
        wanted = f"give one number for each rollout, in the shape (groups, rollouts) = {self.shape}"
        try:
            values = np.array(given, float)
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} is no array of numbers ({error}); {wanted}") from None
        if values.shape != self.shape and (self or values.size):
            raise UserError(f"{name} has the shape {values.shape}; {wanted}")
        return values.reshape(self.shape)

    def _each(self, change: Callable[[Sequence, float], Sequence], values: np.ndarray) -> list[Sample]:
        pairs = zip(self, values.tolist(), strict=True)
        return [dataclasses.replace(x, sequences=tuple(map(change, x.sequences, own))) for x, own in pairs]


def reopened(group: Sample, lacking: str | None = None) -> Sample:
    """Notes what a group still lacks, if anything. A rejection for any other reason stands."""
    waits = group.rejection in (UNREWARDED, UNJUDGED)
    return dataclasses.replace(group, rejection=lacking) if waits else group
