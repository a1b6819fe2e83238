"""The model, the tasks and the other data that a run has opened for its stages."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from mimo_jax.checkpoint.sources import ModelSource
from mimo_jax.data.prompts import Prompt
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.sources import Source
from mimo_jax.stages.demonstrations import Demonstration
from mimo_jax.stages.shared_config import SharedConfig


class HeldOutSet(NamedTuple):
    source: str
    name: str | None = None

    @property
    def key(self) -> str:
        """Its config key within its source."""
        return f"data.eval.{self.name}" if self.name else "data.eval"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunInputs:
    config: SharedConfig
    model: ModelSource
    tokenizer: Tokenizer
    sources: dict[str, Source]
    plugins: dict[str, Callable[..., Any]]  # By config key.
    drafter: DrafterConfig | None  # The one that the stages leave, and that RL has.
    positions: int  # The model's, after any extension of its context.
    held_out: dict[HeldOutSet, list[Prompt]] = dataclasses.field(default_factory=dict)
    # These four are by source, for those that have any. The last is filled once teachers have played.
    train: dict[str, list[Prompt]] = dataclasses.field(default_factory=dict)
    transcripts: dict[str, list[Demonstration]] = dataclasses.field(default_factory=dict)
    held_out_transcripts: dict[str, list[Demonstration]] = dataclasses.field(default_factory=dict)
    taught: dict[str, list[Demonstration]] = dataclasses.field(default_factory=dict)
    answers: dict[str, list[Demonstration]] = dataclasses.field(default_factory=dict)  # `Answers` fills it.
    stage_data: dict[str, list[Any]] = dataclasses.field(default_factory=dict)  # By config key.
    hashes: dict[str, str] = dataclasses.field(default_factory=dict)  # Of the data and of the user's files.

    def add_stage_data(self, key: str, parts: Iterable[Any]) -> None:
        """Keeps the data that a stage's `key` names, such as corpora. Each part has a `digest`."""
        self.stage_data[key] = parts = list(parts)
        self.hashes[key] = hashlib.sha256("".join(part.digest for part in parts).encode()).hexdigest()

    def source_hashes(self, name: str) -> list[str]:
        keys = (self.config.source_key(name, f"data.{field}") for field in ("train", "transcripts"))
        return [self.hashes[key] for key in keys if key in self.hashes]

    def by_set(self, samples: Sequence[Sample]) -> dict[HeldOutSet, list[Sample]]:
        """Splits an evaluation's groups, which are in the order of `held_out`."""
        rest = iter(samples)
        return {each: [*itertools.islice(rest, len(own))] for each, own in self.held_out.items() if samples}

    @property
    def set_labels(self) -> dict[HeldOutSet, str]:
        """What metrics call each held-out set. If none has a name, none is reported apart."""
        if not any(each.name for each in self.held_out):
            return {}
        in_mixture = bool(self.config.sources)
        return {x: "/".join(filter(None, (x.source if in_mixture else None, x.name))) for x in self.held_out}

    @property
    def prompts(self) -> list[Prompt]:
        """All sources' training prompts."""
        return [prompt for prompts in self.train.values() for prompt in prompts]

    @property
    def longest_context(self) -> int:
        """The most tokens that an example may have."""
        return min(self.config.micro_batch.tokens or self.positions, self.positions)
