"""MOPD2 (report, section 5.6): on-policy training, with each source's teacher in place of its reward."""

import dataclasses
import functools

import numpy as np
from etils import epath

from mimo_jax.data.prompts import Prompt
from mimo_jax.errors import UserError, at_least
from mimo_jax.limits import MAX_STEP_ROLLOUTS, require_product
from mimo_jax.losses.policy import PolicyLoss
from mimo_jax.losses.targets import Objective
from mimo_jax.model.backbone import Backbone
from mimo_jax.optim import OptimizerConfig
from mimo_jax.progress import say
from mimo_jax.rl import advantages, objectives
from mimo_jax.rl.distillation import on_policy_distillation
from mimo_jax.rl.entropy_control import ClipConfig
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.advantages import assign_advantages
from mimo_jax.rollout.batches import Collected, Collector
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.grading.config import GradingConfig
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.stages.base import Need
from mimo_jax.stages.demonstrations import EARLIER_TURNS, prefixes
from mimo_jax.stages.feed import Feed, Models, Purpose
from mimo_jax.stages.inputs import RunInputs
from mimo_jax.stages.on_policy import OnPolicy, RolloutFeed
from mimo_jax.stages.reference_scores import rollout_logprobs
from mimo_jax.stages.shared_config import RolloutConfig

_ALL_FAILED = "every rollout failed"


@dataclasses.dataclass(frozen=True)
class MopdConfig:
    """Report, section 5.6. It gives no constants; these are the project's."""

    steps: int = 0
    prompts: int = 32
    rollouts: int = 1  # Of each prompt.
    eval_every: int = 50
    limit: float = 5.0  # On |log π_teacher − log π|.
    band: tuple[float, float] = (0.2, 5.0)  # On π/μ.
    outcome_weight: float = 0.0
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)

    def __post_init__(self) -> None:
        at_least(self, 0, "steps", "eval_every", "limit", "outcome_weight")
        at_least(self, 1, "prompts", "rollouts")
        if len(self.band) != 2 or not 0 <= self.band[0] <= 1 <= self.band[1]:
            raise UserError(
                f"band is {self.band}; it limits π/μ, so give (low, high) with 0 ≤ low ≤ 1 ≤ high"
            )
        if self.outcome_weight and self.rollouts < 2:
            raise UserError("outcome_weight compares a prompt's rollouts; set rollouts to 2 or more")


class Mopd(OnPolicy[MopdConfig]):
    name, section = "mopd", MopdConfig

    def feed(self, run: RunInputs) -> Feed:
        return MopdFeed(self, run)

    def loss(self, backbone: Backbone) -> Objective:
        config, options = self.config, self.options
        loss = functools.partial(
            on_policy_distillation, limit=options.limit, outcome_weight=options.outcome_weight
        )
        return PolicyLoss(backbone, loss, config.rollout.temperature, config.log.head_statistics)

    def needs(self, source: SourceConfig) -> Need:
        starts = {
            "none": Need.TASKS | Need.OUTCOMES if self.options.outcome_weight else Need.TASKS,
            "teacher": Need.TASKS | Need.TEACHER_TRANSCRIPTS,
            "sft": Need.PREFIXES,
        }
        return Need.TEACHER_SCORES | Need.REWARDS | starts[source.teacher.prefixes]

    @property
    def clip(self) -> ClipConfig:
        return ClipConfig(self.options.band, self.options.band, rate=0)

    @property
    def rollout(self) -> RolloutConfig:
        options = self.options
        return dataclasses.replace(self.config.rollout, prompts=options.prompts, group_size=options.rollouts)

    def references(self) -> dict[str, str]:
        return {name: own.teacher.model for name, own in self.config.mixture.items() if own.teacher.model}

    def check_keys(self) -> None:
        super().check_keys()
        factors = {"mopd.prompts": self.options.prompts, "mopd.rollouts": self.options.rollouts}
        require_product(MAX_STEP_ROLLOUTS, "rollouts a step", factors)

    def check_inputs(self) -> None:
        whole = any(own.teacher.prefixes == "none" for own in self.config.mixture.values())
        if self.options.outcome_weight and not whole:
            raise UserError(
                "mopd.outcome_weight has no effect, since a turn from a prefix earns no reward; set it to 0"
            )


class MopdFeed(RolloutFeed):
    purpose = Purpose.MOPD

    def __init__(self, stage: Mopd, run: RunInputs) -> None:
        super().__init__(stage, run)
        self._aggregation, self._minibatches, self._epochs = objectives.sequence_mean, 1, 1
        self._penalties = {name: {} for name in run.sources}
        if any(own.teacher.prefixes != "none" for own in self.config.mixture.values()):
            self.lengths = stage.lengths_at_limits()
        # Held-out rollouts are packed too, to be scored.
        self.lengths = self.lengths._replace(context=self.lengths.prompt + self._rollout.max_new_tokens)

    def _pool(self, name: str) -> list[Prompt]:
        run, kind = self.run, self.run.sources[name].config.teacher.prefixes
        if kind == "none" or (kind == "teacher" and not run.taught):  # Before the teacher has played.
            return run.train[name]
        every = list(prefixes((run.transcripts if kind == "sft" else run.taught)[name]))
        limit = self.config.rollout.max_prompt_tokens
        if not (kept := [prompt for prompt in every if len(prompt.tokens) <= limit]):
            raise UserError(
                f"every prefix, such as {every[0].task.origin}, is over {limit} tokens;"
                " raise rollout.max_prompt_tokens"
            )
        if len(kept) < len(every):
            say(f"mopd: left out {len(every) - len(kept)} of {len(every)} prefixes over {limit} tokens")
        return kept

    def held_out_metrics(self, samples: list[Sample], models: Models) -> dict[str, float]:
        """log π − log π_teacher over the whole vocabulary, averaged over the student's own tokens."""
        gaps, teachers = {}, self._stage.references()  # By set, each prompt's sum and its number of tokens.
        for each, own in self.run.by_set(samples).items():
            if each.source in teachers:
                pair = models.policy, models.references[teachers[each.source]]
                ours, theirs = (rollout_logprobs(model, own, models.sampler, False) for model in pair)
                groups = [np.concatenate(a) - np.concatenate(b) for a, b in zip(ours, theirs, strict=True)]
                if any(map(len, groups)):
                    gaps[each] = np.array([(x.sum(dtype=np.float64), len(x)) for x in groups])
        if not gaps:
            return {}
        metrics, labels = {}, self.run.set_labels
        for name in dict.fromkeys(each.source for each in gaps) if self.config.sources else ():
            of_source = np.concatenate([x for each, x in gaps.items() if each.source == name])
            metrics[f"source/{name}/reverse_kl"] = _ratio(of_source)[0]
        parts = {f"set/{labels[each]}/": x for each, x in gaps.items() if labels}
        for prefix, prompts in (parts | {"": np.concatenate([*gaps.values()])}).items():
            metrics[f"{prefix}reverse_kl"], metrics[f"{prefix}reverse_kl_error"] = _ratio(prompts)
        return metrics

    def write_extras(self, folder: epath.Path) -> None:
        """Groups that wait for a step are rolled out again after a restart."""

    def _replay(self, version: int, collector: Collector) -> int:
        return 0

    def lot(self, name: str, prompts: list[tuple[int, Prompt]], version: int) -> Lot:
        whole = self.run.sources[name].config.teacher.prefixes == "none"
        lot = super().lot(name, prompts, version)
        return dataclasses.replace(lot, purpose="imitation" if whole else "prefixes")

    def _metrics(
        self, collected: Collected, samples: list[Sample], version: int, sampler: GroupSampler
    ) -> dict[str, float]:
        prefixed = sum(bool(sample.task.columns.get(EARLIER_TURNS)) for sample in samples)
        metrics = super()._metrics(collected, samples, version, sampler)
        return metrics | {"groups/prefixed": prefixed / max(len(samples), 1)}

    def judged(self, sample: Sample) -> Sample:
        if not any(sequence.trained_tokens for sequence in sample.sequences):
            return dataclasses.replace(sample, rejection=_ALL_FAILED)
        if not self._stage.options.outcome_weight:
            return sample
        return assign_advantages(
            sample, advantages.accept_all, self.run.plugins["advantage"], GradingConfig()
        )


def _ratio(prompts: np.ndarray) -> tuple[float, float]:
    """The mean for each token, and its standard error over prompts, whose tokens are not independent."""
    sums, counts = prompts.T
    mean = sums.sum() / counts.sum()
    return float(mean), float(np.linalg.norm(sums - mean * counts) / counts.sum())
