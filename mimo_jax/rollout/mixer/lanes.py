"""A lane tracks one source's groups, and says whether the batch still waits for that source."""

import abc
import math

from mimo_jax.rl import mixing
from mimo_jax.rollout.mixer.estimates import Estimates, Mean
from mimo_jax.rollout.mixer.types import Outcome, SourceTerms, Ticket

_PROBE_SHARE = 0.25  # A source that is given up still starts this share of its target in each step.


class Lane(abc.ABC):
    def __init__(self, terms: SourceTerms, target: float, max_rounds: int) -> None:
        self.terms = terms
        self.target = target  # B: the mean quota.
        self.max_rounds = max_rounds
        self.quotas = [0]  # The groups due in this step, and in the next few.
        self.flying: set[Ticket] = set()
        self.accepted: list[Ticket] = []
        self.rejected: list[Ticket] = []
        self.given_up = False  # Whether the batch goes on without it. Rounds end by themselves.

    @property
    def deficit(self) -> int:
        return max(self.quotas[0] - len(self.accepted), 0)

    @property
    @abc.abstractmethod
    def awaited(self) -> bool:
        """Whether the batch waits for this source."""

    def store(self, ticket: Ticket, accepted: bool) -> None:
        (self.accepted if accepted else self.rejected).append(ticket)

    def finish(self, ticket: Ticket, outcome: Outcome) -> None:
        self.flying.remove(ticket)
        self.store(ticket, outcome.accepted)

    def take(self, version: int) -> tuple[list[Ticket], list[Ticket], list[Ticket]]:
        """Ends the step that `version` trains, and returns its trained, rejected and expired tickets."""
        self.accepted.sort(key=lambda ticket: (ticket.version, ticket.number))
        trained, surplus = self.accepted[: self.quotas[0]], self.accepted[self.quotas[0] :]
        oldest = version + 1 - self.terms.staleness
        expired = [ticket for ticket in (*surplus, *self.flying) if ticket.version < oldest]
        self.accepted = [ticket for ticket in surplus if ticket.version >= oldest]
        self.flying.difference_update(expired)
        rejected, self.rejected = self.rejected, []
        self._end_step()
        return trained, rejected, expired

    def metrics(self) -> dict[str, float]:
        return {"quota": self.quotas[0]}

    @abc.abstractmethod
    def _end_step(self) -> None: ...


class RoundLane(Lane):
    """Staleness 0: each round asks for the groups still missing, so timing changes nothing."""

    rounds = 0

    @property
    def awaited(self) -> bool:
        return bool(self.flying) or (self.deficit > 0 and self.rounds < self.max_rounds)

    def next_round(self) -> int:
        """Begins a round if one is due, and returns the number of groups to start."""
        if self.flying or not self.awaited:
            return 0
        self.rounds += 1
        return self.deficit

    def _end_step(self) -> None:
        self.rounds = 0


class AheadLane(Lane):
    """Staleness above 0: keeps enough groups accepted or in flight for the next 1 + p steps."""

    def __init__(self, terms: SourceTerms, target: float, max_rounds: int, min_acceptance: float) -> None:
        super().__init__(terms, target, max_rounds)
        self.estimates = Estimates.initial(terms.tokens)
        self.rate = 1.0  # With the next two, the report's r, t and p, as of the last plan.
        self.duration = 1.0
        self.oversampling = 0.0
        self.due = 0.0  # The accepted groups that the budget is to yield.
        self._floor = min_acceptance
        self._streak = 0  # Rejections since the last accepted group.
        self._silence = 0  # Steps since the last outcome.
        self._probes = 0  # Groups started in this step.

    @property
    def starved(self) -> bool:
        return self._streak >= self.max_rounds * max(self.target, 1 / self._floor)

    @property
    def awaited(self) -> bool:
        # Steps may be so quick without this source that its probes all expire: then one is waited for.
        return self.deficit > 0 and (not self.given_up or self._silence > self.terms.staleness)

    @property
    def budget(self) -> int:
        return math.ceil(_PROBE_SHARE * self.target if self.given_up else self.due / self.rate - 1e-9)

    @property
    def tokens(self) -> float:
        return max(self.estimates.tokens.value(len(self.flying)), 1)

    @property
    def environment_share(self) -> float:
        return self.estimates.environment_share.value(len(self.flying))

    @property
    def demand(self) -> float:
        return self.budget if self.given_up else mixing.demand(self.target, self.rate)

    def update_estimates(self, seconds_per_token: float) -> None:
        self.duration = self.estimates.duration.value() or seconds_per_token * self.tokens
        self.rate = max(self.estimates.acceptance.value(len(self.flying)), self._floor)

    def set_budget(self, oversampling: float, lag: int) -> None:
        """Sets how far to work ahead. If the sampler is `lag` versions behind, groups expire sooner."""
        self.oversampling = oversampling
        self.due = mixing.due_within(self.quotas, 1 + min(oversampling, self.terms.staleness - lag))

    def has_room(self) -> bool:
        flying = len(self.flying)
        if self.terms.max_groups is not None and flying >= self.terms.max_groups:
            return False
        if self.given_up:
            return self.due > 0 and max(flying, self._probes) < self.budget
        return len(self.accepted) + self.rate * flying < self.due - 1e-9

    def weight(self, alpha: float) -> float:
        rate = 1 if self.given_up else self.rate
        return mixing.weight(self.target, self.deficit, rate, alpha)

    def start(self, ticket: Ticket) -> None:
        self.flying.add(ticket)
        self._probes += 1

    def finish(self, ticket: Ticket, outcome: Outcome) -> None:
        super().finish(ticket, outcome)
        if outcome.accepted and self.starved:
            self.estimates.acceptance = Mean(1.0)  # The long run of rejections predicts nothing now.
        self.estimates.add(outcome)
        self._streak = 0 if outcome.accepted else self._streak + 1
        self._silence = 0
        # This uses the lowest rate, since the estimate is too high at the start and after the rate falls.
        patience = self.max_rounds * mixing.demand(self.quotas[0], self._floor)
        if self.starved or (self.deficit and len(self.rejected) >= patience):
            self.given_up = True

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {
            "budget": self.budget,
            "oversampling": self.oversampling,
            "in_flight": len(self.flying),
            "surplus": max(len(self.accepted) - self.quotas[0], 0),
            "starved": self.starved,
            "estimated_acceptance": self.rate,
            "estimated_seconds": self.estimates.duration.value() or 0.0,
            "estimated_tokens": self.tokens,
            "estimated_environment_share": self.environment_share,
        }

    def _end_step(self) -> None:
        self.estimates.end_step(len(self.flying))
        self.given_up = self.starved
        self._silence += 1
        self._probes = 0

    def retry(self) -> None:
        self.given_up, self._streak = False, 0
