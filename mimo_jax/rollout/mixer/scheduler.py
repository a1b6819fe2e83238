"""The scheduler (report, section 6.3; docs/mixer.md). It has no I/O, thread, clock or randomness."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from mimo_jax import storage
from mimo_jax.errors import UserError
from mimo_jax.rl import mixing
from mimo_jax.rollout.mixer.config import MixerConfig
from mimo_jax.rollout.mixer.estimates import Estimates
from mimo_jax.rollout.mixer.lanes import AheadLane, Lane, RoundLane
from mimo_jax.rollout.mixer.occupancy import Occupancy
from mimo_jax.rollout.mixer.placement import Placement
from mimo_jax.rollout.mixer.types import Outcome, Ranks, SourceTerms, Taken, Ticket

_STATE_VERSION = 1
_PLANS_IN_A_STEP = 16


class Mixer:
    """Fills batches of `groups` groups from the sources, at their shares.

    `version` counts updates: the weights of that version train the batch that is being collected. Call
    `dispatch` after each `open`, `finish` and `take`, and when the sampler gets new weights. `now` is
    active time, in seconds.
    """

    def __init__(
        self,
        sources: Sequence[SourceTerms],
        groups: int,
        max_rounds: int,
        config: MixerConfig,
        ranks: Ranks,
        version: int = 0,
    ) -> None:
        self.version = version
        self._groups, self._config = groups, config
        self._lanes = _make_lanes(sources, groups, max_rounds, config)
        self._in_rounds = [lane for lane in self._lanes.values() if isinstance(lane, RoundLane)]
        self._ahead = [lane for lane in self._lanes.values() if isinstance(lane, AheadLane)]
        self._placement = Placement(ranks, config.kv_margin)
        self._occupancy = Occupancy(self._ahead)
        self._remainders = [0.0] * len(sources)  # Before this step's quotas.
        self._counters = [0.0] * len(self._ahead)
        self._number = 0  # Of the next ticket.
        self._opened = self._warm = False
        self._now: float | None = None
        self._lag = 0  # The versions by which the sampler is behind.
        self._until_plan = 0  # Outcomes until the budgets are computed again.
        self._set_quotas()

    def open(self) -> None:
        """Notes that the trainer has started to wait for this batch."""
        self._opened = True

    def dispatch(self, now: float, version: int) -> list[Ticket]:
        """Returns the groups to start now. `version` is the oldest weights that they could sample from."""
        self._advance(now)
        lag = self.version - version
        if self._until_plan <= 0 or lag != self._lag:
            self._lag = lag
            self._plan()
        tickets = []
        if self._opened and lag == 0:
            for lane in self._in_rounds:
                started = [self._issue(lane, version, None) for _ in range(lane.next_round())]
                lane.flying.update(started)
                tickets += started
        while ticket := self._start_next(version):
            tickets.append(ticket)
        if not self._warm and any(lane.flying for lane in self._ahead):
            self._warm, self._counters = True, [0.0] * len(self._ahead)
        return tickets

    def finish(self, ticket: Ticket, outcome: Outcome, now: float) -> None:
        """Records a group's end, unless it has expired."""
        self._advance(now)
        lane = self._lanes[ticket.source]
        if ticket in lane.flying:
            lane.finish(ticket, outcome)
            self._placement.release(ticket.number)
            self._until_plan -= 1

    def adopt(self, source: str, version: int, accepted: bool) -> Ticket | None:
        """Returns a ticket for a stored group (Sample Replay), if it is fresh and the batch needs it."""
        lane = self._lanes.get(source)
        if lane is None or not lane.deficit or not 0 <= self.version - version <= lane.terms.staleness:
            return None
        ticket = self._issue(lane, version, None)
        lane.store(ticket, accepted)
        return ticket

    @property
    def ready(self) -> bool:
        """Whether every source has met its quota or is given up."""
        return not any(lane.awaited for lane in self._lanes.values())

    def take(self, now: float) -> Taken:
        """Ends the step, and adds 1 to `version`."""
        if not self.ready:
            raise RuntimeError("the batch is not ready")
        short = {name: lane.deficit for name, lane in self._lanes.items() if lane.deficit}
        if short and self._config.starved == "stop":
            raise UserError(_explain_short(self._lanes[next(iter(short))]))
        self._advance(now)
        self._plan()
        metrics = {
            f"source/{name}/{key}": float(value)
            for name, lane in self._lanes.items()
            for key, value in lane.metrics().items()
        }
        metrics |= self._occupancy.metrics()
        fates = zip(*(lane.take(self.version) for lane in self._lanes.values()), strict=True)
        trained, rejected, expired = (sorted(itertools.chain(*lists)) for lists in fates)
        for ticket in expired:
            self._placement.release(ticket.number)
        self._begin_step()
        return Taken(trained, rejected, expired, short, metrics)

    def state(self) -> dict[str, Any]:
        """Returns the state as JSON. That of a source with staleness 0 does not depend on timing."""
        return {
            "format_version": _STATE_VERSION,
            "targets": {name: lane.target for name, lane in self._lanes.items()},
            "remainders": dict(zip(self._lanes, self._remainders, strict=True)),
            "estimates": {lane.terms.name: dataclasses.asdict(lane.estimates) for lane in self._ahead},
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Call it before `adopt`. A new source starts from its priors, and new shares from no remainders."""
        storage.check_format_version(state.get("format_version"), _STATE_VERSION, "the mixer's state")
        if state["targets"] == self.state()["targets"]:
            self._remainders = [state["remainders"][name] for name in self._lanes]
        for lane in self._ahead:
            if lane.terms.name in state["estimates"]:
                lane.estimates = Estimates.from_state(state["estimates"][lane.terms.name])
        self._set_quotas()

    def _issue(self, lane: Lane, version: int, rank: int | None) -> Ticket:
        self._number += 1
        return Ticket(self._number - 1, lane.terms.name, version, rank)

    def _advance(self, now: float) -> None:
        if self._now is None:
            self._now = now
        if now > self._now:
            for lane in self._ahead:
                lane.estimates.duration.seconds += len(lane.flying) * (now - self._now)
            self._occupancy.advance(now - self._now)
            self._now = now

    def _begin_step(self) -> None:
        self.version += 1
        self._opened, self._occupancy = False, Occupancy(self._ahead)
        targets = [lane.target for lane in self._lanes.values()]
        _, self._remainders = mixing.apportion(targets, self._remainders, self._groups)
        self._set_quotas()
        if all(lane.given_up for lane in self._lanes.values() if lane.quotas[0]):
            for lane in self._ahead:  # The batch would be empty at once, and no other source is held up.
                if lane.quotas[0]:
                    lane.retry()

    def _set_quotas(self) -> None:
        lanes = self._lanes.values()
        reach = min(self._config.max_oversampling, max(lane.terms.staleness for lane in lanes))
        steps, remainders = [], self._remainders
        for _ in range(1 + math.ceil(reach)):
            quotas, remainders = mixing.apportion([lane.target for lane in lanes], remainders, self._groups)
            steps.append(quotas)
        for lane, upcoming in zip(lanes, zip(*steps, strict=True), strict=True):
            lane.quotas = list(upcoming)
        self._until_plan = 0

    def _plan(self) -> None:
        """Sets each source's budget of groups from the present estimates (adaptive concurrency)."""
        self._until_plan = self._groups // _PLANS_IN_A_STEP
        if not self._ahead:
            return
        # A source that has not been timed is taken to spend as long on a token as the others do.
        paces = [t / lane.tokens for lane in self._ahead if (t := lane.estimates.duration.value())]
        for lane in self._ahead:
            lane.update_estimates(sum(paces) / len(paces) if paces else 1.0)
        config = self._config
        ratios = mixing.oversampling(
            *self._work(), config.oversampling, config.min_oversampling, config.max_oversampling
        )
        for lane, ratio in zip(self._ahead, ratios, strict=True):
            lane.set_budget(ratio, self._lag)

    def _work(self) -> tuple[list[float], list[float]]:
        """Returns the report's m and t: each source's demand for groups, and how long a group takes."""
        return [lane.demand for lane in self._ahead], [lane.duration for lane in self._ahead]

    def _start_next(self, version: int) -> Ticket | None:
        """Starts a group. A source keeps its turn until its group fits, or small groups would starve it."""
        weights = self._weights(self._config.alpha)
        index, counters = mixing.round_robin(self._counters, weights)
        if index is None:
            return None
        lane, limit = self._ahead[index], self._config.concurrency
        size = lane.terms.group_size
        flying = sum(len(other.flying) * other.terms.group_size for other in self._lanes.values())
        if limit is not None and flying and flying + size > limit:
            return None
        rank = self._placement.place(self._number, size, lane.tokens, lane.environment_share)
        if rank is None:
            return None
        by_default, _ = mixing.round_robin(self._counters, self._weights(MixerConfig.alpha))
        self._occupancy.count_start(changed_by_alpha=index != by_default)
        self._counters = counters
        ticket = self._issue(lane, version, rank)
        lane.start(ticket)
        return ticket

    def _weights(self, alpha: float) -> list[float]:
        """Returns 0 for a source that may not start a group. Awaited sources with none running go first."""
        eligible = [lane.has_room() for lane in self._ahead]
        idle = [room and not a.flying and a.awaited for a, room in zip(self._ahead, eligible, strict=True)]
        if not any(eligible):
            return [0.0] * len(eligible)
        if self._warm:
            weights = [lane.weight(alpha) for lane in self._ahead]
        else:
            weights = mixing.startup_shares(*self._work())
        return [w * chosen for w, chosen in zip(weights, idle if any(idle) else eligible, strict=True)]


def _make_lanes(
    sources: Sequence[SourceTerms], groups: int, max_rounds: int, config: MixerConfig
) -> dict[str, Lane]:
    total = math.fsum(terms.share for terms in sources)
    if not 0 < total < math.inf or any(terms.share < 0 for terms in sources):
        shares = {terms.name: terms.share for terms in sources}
        raise UserError(f"the sources' shares must be at least 0, and one above 0; got {shares}")
    lanes: dict[str, Lane] = {}
    for terms in sources:
        if terms.name in lanes:
            raise UserError(f"two sources are named {terms.name!r}; give each its own name")
        target = groups * terms.share / total
        if terms.staleness and target:
            lanes[terms.name] = AheadLane(terms, target, max_rounds, config.min_acceptance)
        else:
            lanes[terms.name] = RoundLane(terms, target, max_rounds)
    return lanes


def _explain_short(lane: Lane) -> str:
    return (
        f"source {lane.terms.name!r} gave {len(lane.accepted)} of its {lane.quotas[0]} groups, with"
        f" {len(lane.rejected)} rejected in this step; check its tasks and reward, raise rollout.max_rounds,"
        " or set mixer.starved to 'short' to train without them"
    )
