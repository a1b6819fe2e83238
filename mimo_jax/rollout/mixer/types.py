"""What the mixer is told, and what it answers. It sees no prompt and no token."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SourceTerms:
    name: str
    share: float  # Of a batch's groups, in any unit.
    staleness: int  # The updates that may pass between a group's start and its training.
    group_size: int
    max_groups: int | None  # In flight.
    tokens: float  # A prior of one rollout's total length.


@dataclasses.dataclass(frozen=True)
class Ranks:
    count: int
    slots: int  # Running sequences, in each.
    kv_tokens: float  # Of each.


@dataclasses.dataclass(frozen=True, order=True)
class Ticket:
    """One group, from its start until it is trained, rejected or expired."""

    number: int
    source: str
    version: int  # The oldest weights that it may have sampled from.
    rank: int | None


@dataclasses.dataclass(frozen=True)
class Outcome:
    accepted: bool
    tokens: float  # The mean total length of a rollout.
    environment_share: float  # Of a rollout's time, spent outside the sampler.


@dataclasses.dataclass(frozen=True)
class Taken:
    """The end of a step. Each list is in rising number."""

    trained: list[Ticket]
    rejected: list[Ticket]
    expired: list[Ticket]  # In flight or accepted, and too old for the next batch.
    short: dict[str, int]  # The groups missing from each source that missed its quota.
    metrics: dict[str, float]
