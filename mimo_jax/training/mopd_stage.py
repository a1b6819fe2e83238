"""MOPD2 (report, section 5.6): RL's stage, with each source's teacher in place of its reward."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from etils import epath

from mimo_jax.data.prompts import Prompt
from mimo_jax.errors import UserError
from mimo_jax.progress import say
from mimo_jax.rl import advantages, objectives
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.advantages import assign_advantages
from mimo_jax.rollout.batches import Collected
from mimo_jax.rollout.grading.config import GradingConfig
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.training.batch_shapes import Lengths
from mimo_jax.training.demonstrations import EARLIER_TURNS, prefixes
from mimo_jax.training.rl_stage import Rl
from mimo_jax.training.setup import Setup
from mimo_jax.training.stages import Purpose

_ALL_FAILED = "every rollout failed"


class Mopd(Rl):
    name = "mopd"
    purpose = Purpose.MOPD

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        options = self.config.mopd
        self.eval_every, self._clip = options.eval_every, options.clip
        self._aggregation, self._minibatches, self._epochs = objectives.sequence_mean, 1, 1
        self._penalties = {name: {} for name in setup.sources}
        if any(own.teacher.prefixes != "none" for own in self.config.mixture.values()):
            self.lengths = Lengths.at_limits(self.config, self.name)
        # Held-out rollouts are packed too, to be scored.
        self.lengths = self.lengths._replace(context=self.lengths.prompt + self._rollout.max_new_tokens)

    def _pools(self) -> Mapping[str, list[Prompt]]:
        return {name: self._pool(name) for name in self.setup.sources}

    def _pool(self, name: str) -> list[Prompt]:
        setup, kind = self.setup, self.setup.sources[name].config.teacher.prefixes
        if kind == "none" or (kind == "teacher" and not setup.taught):  # Before the teacher has played.
            return setup.train[name]
        every = list(prefixes((setup.transcripts if kind == "sft" else setup.taught)[name]))
        limit = self.config.rollout.max_prompt_tokens
        if not (kept := [prompt for prompt in every if len(prompt.tokens) <= limit]):
            raise UserError(
                f"every prefix, such as {every[0].task.origin}, is over {limit} tokens;"
                " raise rollout.max_prompt_tokens"
            )
        if len(kept) < len(every):
            say(f"mopd: left out {len(every) - len(kept)} of {len(every)} prefixes over {limit} tokens")
        return kept

    def held_out_metrics(self, samples: list[Sample], sampler: GroupSampler) -> dict[str, float]:
        """log π − log π_teacher over the whole vocabulary, averaged over the student's own tokens."""
        gaps = {}  # By source, each prompt's sum and its number of tokens.
        for name, teacher in self.config.references(self.name).items():
            own = [sample for sample in samples if sample.source == name]
            ours, theirs = (self.scorer.logprobs(model, own, sampler, False) for model in (None, teacher))
            groups = [np.concatenate(a) - np.concatenate(b) for a, b in zip(ours, theirs, strict=True)]
            if any(map(len, groups)):
                gaps[name] = np.array([(x.sum(dtype=np.float64), len(x)) for x in groups])
        if not gaps:
            return {}
        metrics = {
            f"source/{name}/reverse_kl": _ratio(x)[0] for name, x in gaps.items() if self.config.sources
        }
        mean, error = _ratio(np.concatenate([*gaps.values()]))
        return metrics | {"reverse_kl": mean, "reverse_kl_error": error}

    def keep(self, folder: epath.Path) -> None:
        """Groups that wait for a step are rolled out again after a restart."""

    def _stored_groups(self, version: int) -> list[Sample]:
        return []

    def _lot(self, name: str, prompts: list[tuple[int, Prompt]], version: int) -> Lot:
        whole = self.setup.sources[name].config.teacher.prefixes == "none"
        lot = super()._lot(name, prompts, version)
        return dataclasses.replace(lot, purpose="imitation" if whole else "prefixes")

    def _metrics(
        self, collected: Collected, samples: list[Sample], version: int, sampler: GroupSampler
    ) -> dict[str, float]:
        prefixed = sum(bool(sample.task.columns.get(EARLIER_TURNS)) for sample in samples) / max(
            len(samples), 1
        )
        return super()._metrics(collected, samples, version, sampler) | {"groups/prefixed": prefixed}

    def _judged(self, sample: Sample) -> Sample:
        if not any(sequence.trained_tokens for sequence in sample.sequences):
            return dataclasses.replace(sample, rejection=_ALL_FAILED)
        if not self.config.mopd.outcome_weight:
            return sample
        return assign_advantages(
            sample, advantages.accept_all, self.setup.plugins["advantage"], GradingConfig()
        )


def _ratio(prompts: np.ndarray) -> tuple[float, float]:
    """Of the sums and the counts, with its standard error. A prompt's tokens are not independent."""
    sums, counts = prompts.T
    mean = sums.sum() / counts.sum()
    return float(mean), float(np.linalg.norm(sums - mean * counts) / counts.sum())
