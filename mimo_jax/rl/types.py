"""Trajectories: Sample → Sequence → Context → Segment (report, section 6.1). Host data, no I/O."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Float, Int

Message = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Task:
    """One row of a user's data set."""

    prompt: str | tuple[Message, ...]  # Raw text to continue, or a chat to answer.
    answer: Any  # The reference that built-in rewards compare with; None if the row has none.
    columns: Mapping[str, Any]  # The row as it was read, for the user's reward functions.
    origin: str  # Such as "train.jsonl line 7", for messages.


@dataclasses.dataclass(frozen=True)
class CandidateSets:
    """The tokens that the sampler could have drawn: for token t, `ids[offsets[t]:offsets[t + 1]]`."""

    ids: Int[np.ndarray, "pairs"]
    offsets: Int[np.ndarray, "tokens+1"]

    @property
    def sizes(self) -> Int[np.ndarray, "tokens"]:
        return np.diff(self.offsets)

    @classmethod
    def from_sizes(cls, ids: Int[np.ndarray, "pairs"], sizes: Int[np.ndarray, "tokens"]) -> Self:
        return cls(ids, np.concatenate([[0], np.cumsum(sizes)]))

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        ids, sizes = (np.concatenate([getattr(part, name) for part in parts]) for name in ("ids", "sizes"))
        return cls.from_sizes(ids, sizes)


@dataclasses.dataclass(frozen=True)
class Segment:
    """One turn. Only generated turns take loss; sampled ones carry the sampler's records."""

    tokens: Int[np.ndarray, "tokens"]
    generated: bool = False
    logprobs: Float[np.ndarray, "tokens"] | None = None  # log μ, after temperature and filters.
    entropy: Float[np.ndarray, "tokens"] | None = None  # Before top-k and top-p.
    versions: Int[np.ndarray, "tokens"] | None = None  # Steps that the sampling weights had been through.
    candidates: CandidateSets | None = None  # None when no filter was on.
    finish: Literal["stop", "length"] | None = None


@dataclasses.dataclass(frozen=True)
class Context:
    """One dialogue branch: the unit of KV reuse and of training."""

    segments: tuple[Segment, ...]
    # The experts chosen for each token. The last token was never fed to the model: its row is -1.
    routes: Int[np.ndarray, "tokens moe_layers top_k"] | None = None

    @property
    def tokens(self) -> Int[np.ndarray, "tokens"]:
        return np.concatenate([segment.tokens for segment in self.segments])

    @property
    def generated(self) -> tuple[Segment, ...]:
        return tuple(segment for segment in self.segments if segment.generated)


@dataclasses.dataclass(frozen=True)
class Sequence:
    """One rollout of a task."""

    contexts: tuple[Context, ...]
    text: str  # What the model answered, without special tokens.
    reward: float | None = None  # None: no reward applied, so it stays out of the group's statistics.
    # Each reward function's unweighted value under its name, and extras as "name/key".
    scores: Mapping[str, float] = dataclasses.field(default_factory=dict)
    advantage: float = 0.0

    @property
    def generated(self) -> tuple[Segment, ...]:
        return tuple(segment for context in self.contexts for segment in context.generated)

    @property
    def length(self) -> int:
        """The number of generated tokens."""
        return sum(len(segment.tokens) for segment in self.generated)


@dataclasses.dataclass(frozen=True)
class Sample:
    """A dispatched task and its group of rollouts, accepted or rejected as a whole."""

    index: int  # Its place in the stream of dispatched tasks; random keys derive from it.
    task: Task
    prompt: str  # As rendered for the model.
    sequences: tuple[Sequence, ...]
    rejection: str | None = None  # Why the group is not trained on; None if it is.
