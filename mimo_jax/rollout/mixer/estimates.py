"""Running estimates of one source, which allow for the groups that have not reported."""

import dataclasses
import math

from mimo_jax.rollout.mixer.types import Outcome

_KEEP = 0.5  # The share of past observations that each step keeps.
_MEMORY = 64  # At least this many groups' observations are kept.
_MAX_ENVIRONMENT_SHARE = 0.99


@dataclasses.dataclass
class Mean:
    """A mean over finished groups.

    Short groups finish first, so each group that is still in flight counts as the last step's estimate.
    """

    prior: float
    total: float = 0.0
    count: float = 0.0

    def add(self, value: float) -> None:
        if math.isfinite(value):
            self.total += value
            self.count += 1

    def value(self, in_flight: int) -> float:
        unheard = max(in_flight, 1)
        return (self.total + unheard * self.prior) / (self.count + unheard)

    def end_step(self, in_flight: int) -> None:
        self.prior = self.value(in_flight)
        keep = _kept(self.count)
        self.total, self.count = self.total * keep, self.count * keep


@dataclasses.dataclass
class Duration:
    """Time in flight, summed over all groups, for each group that finished (Little's law).

    Unlike a mean over finished groups, it counts the time of those that are running or have expired.
    """

    seconds: float = 0.0
    finished: float = 0.0

    def value(self) -> float | None:
        return self.seconds / max(self.finished, 1) if self.seconds > 0 else None

    def end_step(self) -> None:
        keep = _kept(self.finished)
        self.seconds, self.finished = self.seconds * keep, self.finished * keep


@dataclasses.dataclass
class Estimates:
    acceptance: Mean
    tokens: Mean
    environment_share: Mean
    duration: Duration

    @classmethod
    def initial(cls, tokens: float) -> "Estimates":
        """Starts from full acceptance. That is the safe error, since more groups can be started later."""
        return cls(Mean(1.0), Mean(tokens), Mean(0.0), Duration())

    @classmethod
    def from_state(cls, state: dict[str, dict[str, float]]) -> "Estimates":
        acceptance, tokens, share = (Mean(**state[k]) for k in ("acceptance", "tokens", "environment_share"))
        return cls(acceptance, tokens, share, Duration(**state["duration"]))

    def add(self, outcome: Outcome) -> None:
        self.acceptance.add(float(outcome.accepted))
        self.tokens.add(float(outcome.tokens))
        self.environment_share.add(min(max(float(outcome.environment_share), 0), _MAX_ENVIRONMENT_SHARE))
        self.duration.finished += 1

    def end_step(self, in_flight: int) -> None:
        for mean in (self.acceptance, self.tokens, self.environment_share):
            mean.end_step(in_flight)
        self.duration.end_step()


def _kept(groups: float) -> float:
    return max(_KEEP, _MEMORY / max(groups, _MEMORY))
