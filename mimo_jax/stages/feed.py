"""A stage at work: it supplies each step's examples and metrics, and holds the state that is saved."""

import abc
import enum
import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from mimo_jax.data.packing import Examples
from mimo_jax.loaded.model import LoadedModel
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.rl.types import ONLY_SOURCE, Sample
from mimo_jax.rollout.ledger import Ledger
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.stages.inputs import RunInputs


class Purpose(enum.IntEnum):
    """Goes into a random seed, so that draws for different purposes are independent."""

    ROLLOUT = 1
    EVALUATION = 2
    DRAFT_ROLLOUT = 3
    DRAFT_ANCHORS = 4
    ONLINE_DRAFT = 5
    MINIBATCHES = 6
    TEXT = 7
    TEACHER = 8
    MOPD = 9
    SOUNDS = 10

    def seed(self, seed: int, source: str) -> tuple[int, ...]:
        return (seed, self) if source == ONLY_SOURCE else (seed, self, zlib.crc32(source.encode()))


class Lengths(NamedTuple):
    """The lengths in tokens that the compiled programs' shapes depend on."""

    prompt: int  # The longest to sample from.
    context: int  # The longest to train on.
    usual: int  # A typical prompt's; where answers are learnt, that of a prompt with its answer.


class Models(NamedTuple):
    """The loop gives these to a feed with each call."""

    policy: LoadedModel
    references: Mapping[str, LoadedModel]  # By the names in `Stage.references`.
    sampler: GroupSampler  # Rolls out tasks on the policy's engine.
    trained_drafter: DrafterConfig | None


class StepBatch(NamedTuple):
    """What one step trains on.

    Attributes:
      updates: The examples of each of the step's updates. There may be none.
      metrics: They go into the step's row of `metrics.jsonl`.
      samples: The groups of rollouts that the examples come from, to be stored.
      clip_shift: How far entropy control has moved the clip bounds.
      draft_examples: Those of the drafter's own update, if it learns beside RL.
      stop_reason: If set, the run stops with this error after the step.
    """

    updates: Sequence[Examples]
    metrics: Mapping[str, float] = {}
    samples: list[Sample] | None = None
    clip_shift: float = 0.0
    draft_examples: Examples | None = None
    stop_reason: str | None = None


class Feed(abc.ABC):
    """By default it draws from the sources' training rows, and evaluates on their held-out tasks."""

    samples = True  # Whether its examples come from the sampler.
    plays_held_out = True  # Whether an evaluation rolls out the held-out tasks, if there are any.
    scores_held_out = False  # Whether `held_out_metrics` has results even without such rollouts.

    def __init__(self, run: RunInputs, at_limits: Lengths) -> None:
        self.run, self.config = run, run.config
        self.plays_held_out &= bool(run.held_out)
        lengths = [len(prompt.tokens) for prompt in run.prompts] or [1]
        held_out = [len(prompt.tokens) for own in run.held_out.values() for prompt in own]
        self.lengths = Lengths(
            prompt=max(lengths + held_out),
            context=max(lengths) + self.config.rollout.max_new_tokens,
            usual=int(np.quantile(lengths, 0.75)),
        )
        if self.config.has_agents:  # A dialogue may grow to the limits.
            self.lengths = at_limits

    @property
    def rows(self) -> dict[str, int]:
        """How many rows each source has to draw from."""
        return {name: len(prompts) for name, prompts in self.run.train.items()}

    @functools.cached_property
    def ledgers(self) -> dict[str, Ledger]:
        return {name: Ledger(rows, self.config.seed) for name, rows in self.rows.items()}

    @property
    def order(self) -> dict[str, list[Any]]:
        """By source, the values that decide its rows' order. A fork that changes one restarts that source."""
        hashes = self.run.source_hashes
        return {name: [self.config.seed, *hashes(name), rows] for name, rows in self.rows.items()}

    @abc.abstractmethod
    def batch(self, step: int, models: Models) -> StepBatch:
        """Steps count from 1."""

    def summarize(self, batch: StepBatch, targets: int, stats: dict[str, float]) -> dict[str, float]:
        """Turns the sums that the loss returned, over so many `targets`, into the metrics of an update."""
        return stats

    def held_out_metrics(self, samples: list[Sample], models: Models) -> dict[str, float]:
        """The stage's own metrics of an evaluation. The loop adds the pass rates of `samples`."""
        return {}

    def state(self) -> dict[str, Any]:
        """The JSON that a checkpoint stores, from which `restore` lets the next step go on exactly."""
        return {"ledgers": {name: ledger.state() for name, ledger in self.ledgers.items()}}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, own in state["ledgers"].items():
            self.ledgers[name].restore(own)

    def write_extras(self, folder: epath.Path) -> None:  # noqa: B027
        """Adds optional files to a checkpoint, which only save time after a restart."""

    def read_extras(self, folder: epath.Path) -> None:  # noqa: B027
        """Reads those files. It is called after `restore`."""

    def _take(self, count: int) -> dict[str, list[tuple[int, int]]]:
        """Draws (position, row) pairs by source, each from the source that is furthest behind its share."""
        shares = {name: own.sft_share or own.share for name, own in self.config.mixture.items()}
        taken: dict[str, list[tuple[int, int]]] = {}
        for _ in range(count):
            name = min(shares, key=lambda name: (self.ledgers[name].taken + 0.5) / shares[name])
            taken.setdefault(name, []).append(place := self.ledgers[name].take())
            self.ledgers[name].close(place[0])
        return taken
