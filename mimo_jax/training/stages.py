"""The stages of a recipe. Each says what its examples are; `goals` has its loss, and the loop the rest."""

import abc
import enum
import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from etils import epath

from mimo_jax.data.packing import Examples, HeldExamples
from mimo_jax.losses.drafts import draft_examples, next_token_examples
from mimo_jax.rl.types import ONLY_SOURCE, Context, Sample
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.ledger import Ledger
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.training.answers import Answers
from mimo_jax.training.batch_shapes import Lengths
from mimo_jax.training.programs import Programs
from mimo_jax.training.scoring import Scorer
from mimo_jax.training.setup import Setup


class Purpose(enum.IntEnum):
    """Keeps apart the random numbers of things that share a seed and an index."""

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


class Work(NamedTuple):
    """One step's examples. With none, the step makes no update."""

    examples: Examples | None
    metrics: Mapping[str, float] = {}
    samples: list[Sample] | None = None
    clip_shift: float = 0.0
    draft_examples: Examples | None = None  # For the drafter's own update, beside RL's.
    complaint: str | None = None  # Why the run must stop after this step.
    later: Sequence[Examples] = ()  # Those of the step's further updates.


class Stage(abc.ABC):
    name: ClassVar[str]
    samples = True  # Whether its examples come from the sampler.
    eval_every: int | None = None  # None: never; 0: only at the end.
    plays_held_out = True  # Whether an evaluation rolls out the held-out tasks, if there are any,
    scores_held_out = False  # and whether `held_out_metrics` has something to say without them.
    programs: Programs  # The loop sets these two.
    scorer: Scorer

    def __init__(self, setup: Setup) -> None:
        self.setup, self.config = setup, setup.config
        self.plays_held_out &= bool(setup.held_out)
        lengths = [len(prompt.tokens) for prompt in setup.prompts] or [1]
        held_out = [len(prompt.tokens) for own in setup.held_out.values() for prompt in own]
        self.lengths = Lengths(
            prompt=max(lengths + held_out),
            context=max(lengths) + self.config.rollout.max_new_tokens,
            usual=int(np.quantile(lengths, 0.75)),
        )
        if self.config.has_agents:  # A dialogue may grow to the limits.
            self.lengths = Lengths.at_limits(self.config, self.name)

    @property
    def rows(self) -> dict[str, int]:
        """How many each source has to draw from."""
        return {name: len(prompts) for name, prompts in self.setup.train.items()}

    @functools.cached_property
    def ledgers(self) -> dict[str, Ledger]:
        return {name: Ledger(rows, self.config.seed) for name, rows in self.rows.items()}

    @property
    def order(self) -> dict[str, list[Any]]:
        """What decides the order of each source's rows."""
        hashes = self.setup.source_hashes
        return {name: [self.config.seed, *hashes(name), rows] for name, rows in self.rows.items()}

    @abc.abstractmethod
    def work(self, step: int, sampler: GroupSampler) -> Work:
        """The examples of a step, counted from 1."""

    def summarize(self, work: Work, stats: dict[str, float]) -> dict[str, float]:
        """The metrics of an update, from the sums that the loss returned."""
        return stats

    def held_out_metrics(self, samples: list[Sample], sampler: GroupSampler) -> dict[str, float]:
        """Beside the pass rates of these rollouts."""
        return {}

    def state(self) -> dict[str, Any]:
        """All that the stage remembers between steps, as JSON."""
        return {"ledgers": {name: ledger.state() for name, ledger in self.ledgers.items()}}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, own in state["ledgers"].items():
            self.ledgers[name].restore(own)

    def keep(self, folder: epath.Path) -> None:  # noqa: B027
        """Adds to a checkpoint what saves time after a restart, but is not needed."""

    def recover(self, folder: epath.Path) -> None:  # noqa: B027
        """Takes that back, after `restore`."""

    def _next_token_examples(self, contexts: Sequence[Context]) -> Examples:
        drafter, decay = self.programs.trained_drafter, self.config.draft.decay
        return HeldExamples(next_token_examples(contexts, drafter, decay))

    def _take(self, count: int) -> dict[str, list[tuple[int, int]]]:
        """By source, positions and rows. Each comes from the source that is furthest behind its share."""
        shares = {name: own.sft_share or own.share for name, own in self.config.mixture.items()}
        taken: dict[str, list[tuple[int, int]]] = {}
        for _ in range(count):
            name = min(shares, key=lambda name: (self.ledgers[name].taken + 0.5) / shares[name])
            taken.setdefault(name, []).append(place := self.ledgers[name].take())
            self.ledgers[name].close(place[0])
        return taken


class Sft(Stage):
    """Learns the model's turns, each with its stop token. With `sft.draft_weight`, so does the drafter."""

    name = "sft"
    samples = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._options = self.config.options(self.name)
        self._held_out = [c for own in setup.held_out_transcripts.values() for x in own for c in x.contexts]
        self.eval_every, self.scores_held_out = self._options.eval_every, bool(self._held_out)
        lengths = self.lengths._replace(**self._answer_lengths())
        longest = max([lengths.context, *(len(context.tokens) for context in self._held_out)])
        self.lengths = lengths._replace(context=longest)

    @functools.cached_property
    def _answers(self) -> Answers:
        return Answers(self.setup, self.setup.transcripts)

    def _answer_lengths(self) -> dict[str, int]:
        return self._answers.lengths

    @property
    def rows(self) -> dict[str, int]:
        return self._answers.rows

    def work(self, step: int, sampler: GroupSampler) -> Work:
        return Work(self._next_token_examples(self._answers.of(self._take(self._options.batch))))

    def held_out_metrics(self, samples: list[Sample], sampler: GroupSampler) -> dict[str, float]:
        return {"loss": self.scorer.cross_entropy(self._held_out)} if self._held_out else {}


class Distill(Sft):
    """SFT on the teachers' transcripts that earned their reward (report, section 7)."""

    name = "distill"

    @functools.cached_property
    def _answers(self) -> Answers:
        return Answers(self.setup, self.setup.taught)

    def _answer_lengths(self) -> dict[str, int]:
        return self._answers.lengths if self.setup.taught else {}  # It is checked before they have played.


class Draft(Stage):
    """Trains the drafter for the policy, which stays as it is (report, section 6.4)."""

    name = "draft"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.samples = self.config.draft.text == "rollouts"
        if not self.samples:
            self._answers = Answers(setup, setup.transcripts)
            self.lengths = self.lengths._replace(**self._answers.lengths)

    @property
    def rows(self) -> dict[str, int]:
        return super().rows if self.samples else self._answers.rows

    def work(self, step: int, sampler: GroupSampler) -> Work:
        options = self.config.draft
        taken = self._take(options.batch)
        contexts = self._rollouts(sampler, taken) if self.samples else self._answers.of(taken)
        rng = np.random.default_rng((self.config.seed, Purpose.DRAFT_ANCHORS, step))
        examples = draft_examples(contexts, options.model, options.anchors, options.decay, rng)
        return Work(HeldExamples(examples) if examples else None)

    def _rollouts(self, sampler: GroupSampler, taken: Mapping[str, list[tuple[int, int]]]) -> list[Context]:
        lots = []
        for name, places in taken.items():
            prompts = [(position, self.setup.train[name][row]) for position, row in places]
            seed = Purpose.DRAFT_ROLLOUT.seed(self.config.seed, name)
            lots.append(Lot(name, prompts, 1, self.config.rollout.sampling, seed, "text"))
        samples = sampler.pool.whole(sampler(lots))
        return [context for sample in samples for context in sample.sequences[0].contexts]
