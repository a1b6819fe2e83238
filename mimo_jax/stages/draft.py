"""The stage that trains a drafter for the policy, which stays as it is (report, section 6.4)."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import numpy as np

from mimo_jax.data.packing import HeldExamples
from mimo_jax.errors import at_least, require
from mimo_jax.losses.drafts import DraftLoss, draft_examples
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.drafter import DrafterConfig, make_drafter
from mimo_jax.optim import OptimizerConfig
from mimo_jax.rl.types import Context
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.sizes import ceil_div
from mimo_jax.stages.answers import Answers
from mimo_jax.stages.base import Need, Stage
from mimo_jax.stages.feed import Feed, Lengths, Models, Purpose, StepBatch
from mimo_jax.stages.goals import DRAFTER, Goal, tiny_context
from mimo_jax.stages.inputs import RunInputs


@dataclasses.dataclass(frozen=True)
class DraftConfig:
    steps: int = 0
    batch: int = 32
    minibatches: int = 1  # Updates a step. Sampling is fast in large batches, and learning in small ones.
    text: Literal["rollouts", "answers"] = "rollouts"
    anchors: int = 32
    decay: float = 7.0
    model: DrafterConfig = dataclasses.field(default_factory=DrafterConfig)
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: OptimizerConfig(learning_rate=1e-3)
    )

    def __post_init__(self) -> None:
        at_least(self, 0, "steps")
        at_least(self, 1, "batch", "minibatches", "anchors", "decay")
        require(self, "minibatches", self.minibatches <= self.batch, f"at most the batch of {self.batch}")


class Draft(Stage[DraftConfig]):
    name, section = "draft", DraftConfig
    trains_backbone = supervised = False
    eval_every = None

    def feed(self, run: RunInputs) -> Feed:
        return DraftFeed(self, run)

    def goal(self, backbone: Backbone, drafter: DrafterConfig | None) -> Goal:
        model = self.options.model
        loss = DraftLoss(backbone, make_drafter(model, backbone.config, backbone.execution))
        (example,) = draft_examples([tiny_context()], model, anchors=1, decay=1, rng=np.random.default_rng(0))
        return Goal(loss, example, DRAFTER, fixed=lambda weights, clip_shift: weights.backbone)

    @property
    def updates(self) -> int:
        return self.steps * self.options.minibatches

    def needs(self, source: SourceConfig) -> Need:
        return Need.TASKS if self.options.text == "rollouts" else Need.ANSWERS

    @property
    def new_drafter(self) -> DrafterConfig | None:
        return self.options.model if self.steps else None

    def usual_tokens(self, lengths: Lengths) -> tuple[int, int]:
        if self.options.text == "answers":
            return super().usual_tokens(lengths)
        rollout = lengths.usual + self.rollout.max_new_tokens
        return rollout, self.options.batch * rollout

    def targets_in_row(self, tokens: int, lengths: Lengths) -> int:
        """Each anchor brings a block of rows, so there is room only for those of the usual contexts."""
        anchors = self.options.anchors * ceil_div(tokens, lengths.context)
        return max(anchors, 2 * tokens // self.options.model.block)


class DraftFeed(Feed):
    def __init__(self, stage: Draft, run: RunInputs) -> None:
        super().__init__(run, stage.lengths_at_limits())
        self._options, self.samples = stage.options, stage.options.text == "rollouts"
        if not self.samples:
            self._answers = Answers(run, run.transcripts)
            self.lengths = self.lengths._replace(**self._answers.lengths)

    @property
    def rows(self) -> dict[str, int]:
        return super().rows if self.samples else self._answers.rows

    def batch(self, step: int, models: Models) -> StepBatch:
        options = self._options
        taken = self._take(options.batch)
        contexts = self._rollouts(models.sampler, taken) if self.samples else self._answers.of(taken)
        rng = np.random.default_rng((self.config.seed, Purpose.DRAFT_ANCHORS, step))
        parts = filter(None, (contexts[first :: options.minibatches] for first in range(options.minibatches)))
        settings = (options.model, options.anchors, options.decay, rng)
        return StepBatch([HeldExamples(draft_examples(part, *settings)) for part in parts])

    def _rollouts(self, sampler: GroupSampler, taken: Mapping[str, list[tuple[int, int]]]) -> list[Context]:
        lots = []
        for name, places in taken.items():
            prompts = [(position, self.run.train[name][row]) for position, row in places]
            seed = Purpose.DRAFT_ROLLOUT.seed(self.config.seed, name)
            lots.append(Lot(name, prompts, 1, self.config.rollout.sampling, seed, "text"))
        samples = sampler.pool.whole(sampler(lots))
        return [context for sample in samples for context in sample.sequences[0].contexts]
