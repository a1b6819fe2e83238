"""A discrete-event simulator that drives the real `Mixer` with drawn durations, lengths and verdicts.

The clock is active time: an update takes none of it. A group's duration does not depend on the load.
"""

import collections
import dataclasses
import heapq
import math
import random
import statistics
from typing import Any, Literal

from mimo_jax.rollout.mixer import Mixer, MixerConfig, Outcome, Ranks, SourceTerms, Taken, Ticket

GROUP_SIZE = 16
_MAX_ROUNDS = 4
_SECONDS, _SECONDS_SPAN = 60.0, 66  # The fastest source's mean, and the slowest's ratio to it.
_TOKENS, _TOKENS_SPAN = 1000.0, 90
_PRIOR_TOKENS = 10_000.0  # The same for all: the mixer is not told which sources are slow.
_SHORT_PENALTY = 0.1  # Groups below the median duration are accepted that much less often; the rest, more.
_SLOW_SHARE = 0.68


@dataclasses.dataclass(frozen=True)
class Scenario:
    sources: int = 25
    groups: int = 1568
    ranks: int = 32
    steps: int = 20
    staleness: int = 4
    batches: float = 1.0  # The concurrency, in batches.
    sigma: float = 0.75  # Of the logarithm of a group's duration, within a source.
    kv: float = 1.25  # The ranks' KV, over what the steady state needs.
    shares: Literal["random", "slow", "fast"] = "random"  # Or 68% to the slowest or fastest fifth.
    replay: bool = False  # Whether the slower half of the sources has stored groups.
    dead: int | None = None  # The source that yields nothing, counted from the fastest.
    config: MixerConfig = dataclasses.field(default_factory=MixerConfig)

    @property
    def concurrency(self) -> int:
        """In groups."""
        return round(self.batches * self.groups)


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    target: float
    seconds: float  # The mean of a group, which ends with its last rollout.
    tokens: float
    acceptance: float
    environment_share: float

    @property
    def work(self) -> float:
        """t·m, in group-seconds a step. Nothing is owed for a source that cannot yield."""
        return self.seconds * self.target / self.acceptance if self.acceptance else 0.0

    def draw(self, rng: random.Random, sigma: float) -> tuple[float, Outcome]:
        z = rng.gauss(0, 1)
        scale = math.exp(sigma * z - sigma**2 / 2)
        accepted = self.acceptance > 0 and rng.random() < self.acceptance + math.copysign(_SHORT_PENALTY, z)
        return self.seconds * scale, Outcome(accepted, self.tokens * scale, self.environment_share)


@dataclasses.dataclass(frozen=True)
class Step:
    seconds: float
    occupancy: float  # The mean share of the concurrency in use.
    taken: Taken


def make_sources(scenario: Scenario, rng: random.Random) -> list[Source]:
    """From the fastest to the slowest. Lengths follow the order of the durations loosely."""
    count = scenario.sources
    by_length = sorted(range(count), key=lambda i: i + rng.gauss(0, count / 8))
    shares = [rng.lognormvariate(0, 1) for _ in range(count)]
    if scenario.shares != "random":
        fifth = slice(-count // 5, None) if scenario.shares == "slow" else slice(count // 5)
        factor = _SLOW_SHARE / (1 - _SLOW_SHARE) * (sum(shares) / sum(shares[fifth]) - 1)
        shares[fifth] = [share * factor for share in shares[fifth]]
    return [
        Source(
            name=f"s{i}",
            target=scenario.groups * shares[i] / sum(shares),
            seconds=_SECONDS * _SECONDS_SPAN ** (i / (count - 1)),
            tokens=_TOKENS * _TOKENS_SPAN ** (by_length.index(i) / (count - 1)),
            acceptance=rng.uniform(0.2, 0.9) * (i != scenario.dead),
            environment_share=rng.uniform(0, 0.6),
        )
        for i in range(count)
    ]


def make_mixer(scenario: Scenario, sources: list[Source]) -> Mixer:
    rollouts = scenario.concurrency * GROUP_SIZE
    tokens = statistics.fmean([s.tokens for s in sources], [s.work for s in sources])
    each = rollouts / scenario.ranks
    ranks = Ranks(scenario.ranks, math.ceil(each), scenario.kv * each * tokens)
    terms = [
        SourceTerms(source.name, source.target, scenario.staleness, GROUP_SIZE, None, _PRIOR_TOKENS)
        for source in sources
    ]
    config = dataclasses.replace(scenario.config, concurrency=rollouts)
    return Mixer(terms, scenario.groups, _MAX_ROUNDS, config, ranks)


def simulate(scenario: Scenario, sources: list[Source], rng: random.Random) -> list[Step]:
    mixer, named = make_mixer(scenario, sources), {source.name: source for source in sources}
    if scenario.replay:
        for source in sources[len(sources) // 2 :]:
            while source.acceptance and mixer.adopt(source.name, 0, rng.random() < source.acceptance):
                pass
    events: list[tuple[float, Ticket, Outcome]] = []
    steps, now = [], 0.0
    for _ in range(scenario.steps):
        start, busy = now, 0.0
        mixer.open()
        while not mixer.ready:
            for ticket in mixer.dispatch(now, mixer.version):
                seconds, outcome = named[ticket.source].draw(rng, scenario.sigma)
                heapq.heappush(events, (now + seconds, ticket, outcome))
            busy += len(events) * (events[0][0] - now)
            now, ticket, outcome = heapq.heappop(events)
            mixer.finish(ticket, outcome, now)
        taken = mixer.take(now)
        cancelled = set(taken.expired)
        events = sorted(event for event in events if event[1] not in cancelled)
        steps.append(Step(now - start, busy / (now - start) / scenario.concurrency if busy else 0.0, taken))
    return steps


def run(scenario: Scenario, seed: int) -> dict[str, Any]:
    """One run's figures. Times are ratios to the bound, Σ t·m / concurrency, and include the start."""
    rng = random.Random(seed)
    sources = make_sources(scenario, rng)
    steps = simulate(scenario, sources, rng)
    bound = sum(source.work for source in sources) / scenario.concurrency
    times = [step.seconds / bound for step in steps]
    takens = [step.taken for step in steps]
    expired = collections.Counter(ticket.source for taken in takens for ticket in taken.expired)
    ended = expired + collections.Counter(t.source for x in takens for t in (*x.trained, *x.rejected))
    live = {source.name for source in sources if source.acceptance}
    return {
        "time": statistics.fmean(times),
        "first_time": times[0],
        "second_time": times[1],
        "later_time": statistics.fmean(times[len(times) // 2 :]),
        "occupancy": statistics.fmean([step.occupancy for step in steps], times),
        "expired": expired.total() / ended.total(),
        "most_expired_of_a_source": max(expired[name] / ended[name] for name in ended),
        "missed_quotas": sum(len(live & set(taken.short)) for taken in takens),
        "reports_of_the_dead": sum(len(set(taken.short) - live) for taken in takens),
        "slowest_over_bound": sources[-1].seconds / bound,
    }
