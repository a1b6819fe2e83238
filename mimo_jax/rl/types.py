"""Trajectories: Sample → Sequence → Context → Segment (report, section 6.1). Host data, no I/O."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Float, Int

from mimo_jax.rl.media import Insets, Media, media_in, shifted, within

Message = Mapping[str, Any]
ONLY_SOURCE = "main"  # The name of the one source of a config that lists none.
EXPIRED = "expired"  # The rejection of a group that grew older than its source's staleness.
PASS_REWARD = 0.5  # By default, the least value of a check that is a pass.


@dataclasses.dataclass(frozen=True)
class Task:
    """One row of a user's data set."""

    prompt: str | tuple[Message, ...]  # Raw text to continue, or a chat to answer.
    answer: Any  # The reference that built-in rewards compare with; None if the row has none.
    columns: Mapping[str, Any]  # The row as it was read, for the user's reward functions.
    origin: str  # Such as "train.jsonl line 7", for messages.
    tools: tuple[Mapping[str, Any], ...] = ()  # The row's schemas, which the chat template lists.
    template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For the chat template.
    target: tuple[Message, ...] = ()  # The row's own turns after the prompt. SFT prefers them to `answer`.

    @property
    def media(self) -> tuple[Media, ...]:
        messages = () if isinstance(self.prompt, str) else self.prompt
        return tuple(media for message in messages for media in media_in(message))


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
    """One turn. Only generated turns are trained on, and sampled turns carry per-token records."""

    tokens: Int[np.ndarray, "tokens"]
    generated: bool = False
    logprobs: Float[np.ndarray, "tokens"] | None = None  # log μ, after temperature and filters.
    entropy: Float[np.ndarray, "tokens"] | None = None  # Before top-k and top-p.
    versions: Int[np.ndarray, "tokens"] | None = None  # The policy version that sampled each token.
    candidates: CandidateSets | None = None  # None when no filter was on.
    finish: Literal["stop", "length"] | None = None
    media: Insets = ()

    def cut(self, length: int) -> "Segment":
        """The first `length` tokens, as if a stop string had ended the turn there."""
        if length >= len(self.tokens):
            return self
        records = [x if x is None else x[:length] for x in (self.logprobs, self.entropy, self.versions)]
        sets = self.candidates
        if sets is not None:
            sets = CandidateSets(sets.ids[: sets.offsets[length]], sets.offsets[: length + 1])
        own = (records[0], records[1], records[2], sets)
        return Segment(self.tokens[:length], self.generated, *own, "stop", within(self.media, 0, length))


@dataclasses.dataclass(frozen=True)
class Context:
    """One dialogue branch: the unit of KV reuse and of training."""

    segments: tuple[Segment, ...]
    # The experts chosen for each token. The last token was never fed to the model: its row is -1.
    routes: Int[np.ndarray, "tokens moe_layers top_k"] | None = None
    messages: tuple[Message, ...] = ()  # The dialogue as the agent saw it.
    tools: tuple[Mapping[str, Any], ...] = ()  # The tool schemas that the agent sent.

    @property
    def tokens(self) -> Int[np.ndarray, "tokens"]:
        return np.concatenate([segment.tokens for segment in self.segments])

    @property
    def media(self) -> Insets:
        starts = itertools.accumulate((len(segment.tokens) for segment in self.segments), initial=0)
        return tuple(x for s, at in zip(self.segments, starts, strict=False) for x in shifted(s.media, at))

    @property
    def generated(self) -> tuple[Segment, ...]:
        return tuple(segment for segment in self.segments if segment.generated)

    def cut(self, length: int) -> "Context":
        """The first `length` tokens, with their per-token records."""
        starts = np.cumsum([0, *(len(segment.tokens) for segment in self.segments)]).tolist()
        if length >= starts[-1]:
            return self
        segments = [s.cut(length - at) for s, at in zip(self.segments, starts, strict=False) if at < length]
        routes = self.routes
        if routes is not None:
            routes = np.concatenate([routes[: length - 1], routes[-1:]])
        return Context(tuple(segments), routes)


@dataclasses.dataclass(frozen=True)
class Turn:
    """The metadata of a generated segment, and the penalties that were applied to it."""

    context: int  # The index of its context in the rollout.
    length: int
    finish: Literal["stop", "length"] | None = None
    entropy: float | None = None  # Summed over its tokens.
    candidates: int | None = None  # The total size of its tokens' candidate sets.
    versions: tuple[tuple[int, int], ...] = ()  # Pairs of a policy version and its number of tokens.
    hits: tuple[str, ...] = ()  # The penalties that apply to it.
    masked: bool = False  # Whether it is left out of the loss.
    advantage: float | None = None  # Replaces the rollout's advantage for this turn's tokens.

    @classmethod
    def of(cls, context: int, segment: Segment) -> Self:
        entropy = None if segment.entropy is None else float(segment.entropy.sum(dtype=np.float64))
        candidates = None if segment.candidates is None else int(segment.candidates.sizes.sum())
        versions = collections.Counter(() if segment.versions is None else segment.versions.tolist())
        return cls(context, len(segment.tokens), segment.finish, entropy, candidates, (*versions.items(),))


@dataclasses.dataclass(frozen=True)
class Sequence:
    """One rollout of a task. `contexts`, `text` and `reasons` are its payload, and the rest its metadata."""

    contexts: tuple[Context, ...]
    text: str  # What the model wrote, without the tokens that mark turns.
    reward: float | None = None  # None: no reward applied, so it stays out of the group's statistics.
    # Each reward function's unweighted value under its name, and extras as "name/key".
    scores: Mapping[str, float] = dataclasses.field(default_factory=dict)
    advantage: float = 0.0
    reasons: tuple[str, ...] = ()  # What an environment found wrong.
    failure: str | None = None  # An infrastructure error. Such a rollout is neither rewarded nor trained on.
    # Whether the check found it right, before weights, shaping and penalties. None: the reward has no check.
    passed: bool | None = False
    hacked: bool = False  # Whether a grader found reward hacking, and revoked the pass.
    quality: float | None = None  # GAR's factor f, if it was ranked.
    turns: tuple[Turn, ...] = ()  # One for each generated segment. Derived from `contexts` by default.
    tokens: int = 0  # The total length of the contexts.
    payload: Any = None  # The key of the payload, if it has been moved to a store.
    reference_logprobs: Float[np.ndarray, "trained_tokens"] | None = None  # Of a teacher or KL reference.

    def __post_init__(self) -> None:
        if not self.contexts:
            return
        placed = [(place, s) for place, context in enumerate(self.contexts) for s in context.generated]
        if [(turn.context, turn.length) for turn in self.turns] != [(i, len(s.tokens)) for i, s in placed]:
            object.__setattr__(self, "turns", tuple(Turn.of(*pair) for pair in placed))
        object.__setattr__(self, "tokens", sum(len(s.tokens) for c in self.contexts for s in c.segments))

    @property
    def generated(self) -> tuple[Segment, ...]:
        return tuple(segment for context in self.contexts for segment in context.generated)

    @property
    def length(self) -> int:
        """The number of generated tokens."""
        return sum(turn.length for turn in self.turns)

    def trains_on(self, turn: Turn) -> bool:
        return not (self.failure or turn.masked)

    def advantage_of(self, turn: Turn) -> float:
        return self.advantage if turn.advantage is None else turn.advantage

    @property
    def trained_tokens(self) -> int:
        """The number of generated tokens that count in the loss."""
        return sum(turn.length for turn in self.turns if self.trains_on(turn))

    @property
    def clipped(self) -> bool:
        """Whether a turn was cut off."""
        return any(turn.finish == "length" for turn in self.turns)

    def failed(self, cause: str) -> Self:
        passed = None if self.passed is None else False
        return dataclasses.replace(self, reward=None, passed=passed, failure=self.failure or cause)


@dataclasses.dataclass(frozen=True)
class Sample:
    """A dispatched task and its group of rollouts, accepted or rejected as a whole."""

    index: int  # Its place in its source's stream of tasks; random keys derive from it.
    task: Task
    prompt: str  # As rendered for the model.
    sequences: tuple[Sequence, ...]
    rejection: str | None = None  # Why the group is not trained on; None if it is.
    harness: str | None = None  # The agent harness that all its rollouts ran in.
    source: str = ONLY_SOURCE
    version: int = 0  # A lower bound on the policy version of its tokens.
    scores: Mapping[str, float] = dataclasses.field(default_factory=dict)  # Group-level metrics, by name.
    environment_share: float = 0.0  # The share of its rollouts' time not spent waiting for the sampler.

    @property
    def rewards(self) -> Float[np.ndarray, "rollouts"]:
        """NaN stands for a rollout without a reward."""
        return np.array([np.nan if s.reward is None else s.reward for s in self.sequences])
