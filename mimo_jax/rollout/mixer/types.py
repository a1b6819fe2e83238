"""The mixer's inputs and outputs. It never sees a prompt or a token."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SourceTerms:
    name: str
    share: float  # Its part of a batch's groups, relative to the other sources' shares.
    staleness: int  # The updates that may pass between a group's start and its training.
    group_size: int
    max_groups: int | None  # The most groups that may run at once.
    tokens: float  # A first estimate of a rollout's total length.


@dataclasses.dataclass(frozen=True)
class Ranks:
    count: int
    slots: int  # The sequences that each rank can decode at once.
    kv_tokens: float  # The tokens whose KV each rank can hold.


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
    environment_share: float  # The share of a rollout's time that is spent outside the sampler.


@dataclasses.dataclass(frozen=True)
class Taken:
    """What became of the groups at the end of a step. Each list is sorted by ticket number."""

    trained: list[Ticket]
    rejected: list[Ticket]
    expired: list[Ticket]  # In flight or accepted, and too old for the next batch.
    short: dict[str, int]  # The groups missing from each source that missed its quota.
    metrics: dict[str, float]
