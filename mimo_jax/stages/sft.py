"""Supervised fine-tuning, on the sources' transcripts or answers, and on those that teachers write."""

import dataclasses

from mimo_jax.data.packing import HeldExamples
from mimo_jax.errors import UserError, at_least
from mimo_jax.losses.drafts import next_token_examples
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.optim import OptimizerConfig
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.stages.answers import Answers
from mimo_jax.stages.base import Need, Stage
from mimo_jax.stages.draft import Draft
from mimo_jax.stages.feed import Feed, Models, StepBatch
from mimo_jax.stages.goals import Goal, next_token_goal
from mimo_jax.stages.inputs import RunInputs


@dataclasses.dataclass(frozen=True)
class DistillConfig:
    steps: int = 0
    batch: int = 32
    eval_every: int = 0
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: OptimizerConfig(learning_rate=1e-4)
    )

    def __post_init__(self) -> None:
        at_least(self, 0, "steps", "eval_every")
        at_least(self, 1, "batch")


@dataclasses.dataclass(frozen=True)
class SftConfig(DistillConfig):
    until_pass_rate: float | None = None
    draft_weight: float = 0.0  # Above 0, the drafter learns too, and this is the weight of its loss.

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, 0, "draft_weight")


class Sft(Stage[SftConfig]):
    """Learns the model's turns, each with its stop token. With `sft.draft_weight`, so does the drafter."""

    name, section = "sft", SftConfig
    best_by_loss = True
    free_keys = ()  # `eval_every` decides at which step `until_pass_rate` ends the stage.

    def feed(self, run: RunInputs) -> Feed:
        return AnswerFeed(self, run, Answers(run, run.transcripts))

    def goal(self, backbone: Backbone, drafter: DrafterConfig | None) -> Goal:
        return next_token_goal(backbone, drafter, self.options.draft_weight)

    def needs(self, source: SourceConfig) -> Need:
        return Need.ANSWERS | Need.EVAL_TRANSCRIPTS

    @property
    def new_drafter(self) -> DrafterConfig | None:
        return Draft(self.config).options.model if self.steps and self.options.draft_weight else None

    def key_beyond_lora(self) -> str | None:
        return self.key("draft_weight") if self.new_drafter else None

    def claims(self, key: str) -> bool:
        return super().claims(key) or bool(self.new_drafter and key.startswith(Draft.key("model")))

    def has_ended(self, step: int, pass_rate: float | None) -> bool:
        enough = self.options.until_pass_rate
        return step >= self.steps or (enough is not None and pass_rate is not None and pass_rate >= enough)

    def keys_that_read_passes(self, source: SourceConfig) -> list[str]:
        stops_early = self.options.until_pass_rate is not None and source.data.held_out
        return [self.key("until_pass_rate")] if stops_early else []

    def check_keys(self) -> None:
        super().check_keys()
        if self.new_drafter and self.new_drafter.kind == "pointer":
            raise UserError(
                "a pointer learns from a fixed policy; set sft.draft_weight=0, and set draft.steps"
            )
        evaluates = self.eval_every and any(source.data.held_out for source in self.config.mixture.values())
        if self.steps and self.options.until_pass_rate is not None and not evaluates:
            raise UserError(
                "sft.until_pass_rate needs data.eval and sft.eval_every; set them, or set it to None"
            )


class Distill(Stage[DistillConfig]):
    """SFT on the teachers' transcripts that earned their reward (report, section 7)."""

    name, section = "distill", DistillConfig
    best_by_loss = True

    def feed(self, run: RunInputs) -> Feed:
        # The stage is checked before the teachers have written anything.
        return AnswerFeed(self, run, Answers(run, run.taught) if run.taught else None)

    def goal(self, backbone: Backbone, drafter: DrafterConfig | None) -> Goal:
        return next_token_goal(backbone, None, draft_weight=0)

    def needs(self, source: SourceConfig) -> Need:
        return Need.TASKS | Need.REWARDS | Need.TEACHER_TRANSCRIPTS | Need.EVAL_TRANSCRIPTS


class AnswerFeed(Feed):
    samples = False

    def __init__(self, stage: Sft | Distill, run: RunInputs, answers: Answers | None) -> None:
        super().__init__(run, stage.lengths_at_limits())
        self._batch, self._answers = stage.options.batch, answers
        self._held_out = [c for own in run.held_out_transcripts.values() for x in own for c in x.contexts]
        self.scores_held_out = bool(self._held_out)
        lengths = self.lengths._replace(**answers.lengths) if answers else self.lengths
        longest = max([lengths.context, *(len(context.tokens) for context in self._held_out)])
        self.lengths = lengths._replace(context=longest)

    @property
    def rows(self) -> dict[str, int]:
        return self._answers.rows if self._answers else {}

    def batch(self, step: int, models: Models) -> StepBatch:
        assert self._answers is not None
        contexts, decay = self._answers.of(self._take(self._batch)), Draft(self.config).options.decay
        return StepBatch([HeldExamples(next_token_examples(contexts, models.trained_drafter, decay))])

    def held_out_metrics(self, samples: list[Sample], models: Models) -> dict[str, float]:
        return {"loss": models.policy.cross_entropy(self._held_out)} if self._held_out else {}
