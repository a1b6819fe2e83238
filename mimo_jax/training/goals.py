"""What each kind of stage trains, and by which loss."""

import abc
import functools
from typing import Any

import numpy as np
from jaxtyping import Array

from mimo_jax.data.packing import Batch, Example
from mimo_jax.losses.drafts import DraftLoss, JointLoss, apart, draft_examples, joined, next_token_examples
from mimo_jax.losses.policy import PolicyLoss, policy_examples
from mimo_jax.losses.reconstruction import ReconstructionLoss, clip_examples
from mimo_jax.losses.supervised import SupervisedLoss
from mimo_jax.losses.targets import Objective, target_logprobs
from mimo_jax.model.backbone import Backbone, Params
from mimo_jax.model.config import MEL_FRAMES_PER_CODE
from mimo_jax.model.drafter import Drafter, DrafterConfig, make_drafter
from mimo_jax.model.parameters import ENCODERS
from mimo_jax.plugins import load_plugin
from mimo_jax.rl import objectives
from mimo_jax.rl.distillation import on_policy_distillation
from mimo_jax.rl.entropy_control import clip_bounds
from mimo_jax.rl.types import CandidateSets, Context, Sample, Segment, Sequence, Task
from mimo_jax.sampling.state import Weights
from mimo_jax.training.config import Config
from mimo_jax.training.stage_configs import TEXT_STAGES

_TOKENIZER = "audio_tokenizer"  # The stage, and the encoder that it trains.


class Goal(abc.ABC):
    """Unless a subclass says otherwise, the stage trains the backbone."""

    trains: tuple[str, ...] = ("backbone",)  # Which of the `Weights` an update changes.
    trains_backbone = True  # Whether that includes its layers.

    def __init__(self, config: Config, stage: str, backbone: Backbone, drafter: DrafterConfig | None) -> None:
        self._config, self._stage, self._options = config, stage, config.options(stage)
        self._backbone, self._drafter = backbone, drafter

    @abc.abstractmethod
    def loss(self) -> Objective:
        """A function of the `trained` weights, of what is `fixed`, and of a micro-batch."""

    @abc.abstractmethod
    def example(self) -> Example:
        """One with the fields that the loss reads, for `packing.abstract_batch`."""

    def trained(self, weights: Weights) -> Params:
        """The one tree that the trainer takes."""
        return weights.backbone

    def with_trained(self, weights: Weights, params: Params) -> Weights:
        return weights._replace(backbone=params)

    def fixed(self, weights: Weights, clip_shift: float) -> Any:
        """The loss's inputs that take no gradient."""
        return None

    def score(self, weights: Params, batch: Batch) -> Array:
        """The backbone's log-probabilities of the targets, at the temperature of the loss."""
        return target_logprobs(self._backbone, weights, batch)

    @property
    def frozen_encoders(self) -> tuple[str, ...]:
        """Only its own stage trains the audio tokenizer. On text alone, the others would just decay."""
        frozen = self._stage == "pretrain" or (self._config.freeze_encoders and self._stage != "omni")
        return ENCODERS if frozen else (_TOKENIZER,)

    @property
    def balances_experts(self) -> bool:
        return self._stage in TEXT_STAGES and self._backbone.config.moe_layers > 0


class NextToken(Goal):
    """Pre-training, mid-training, SFT and distillation."""

    def loss(self) -> Objective:
        return SupervisedLoss(self._backbone, self._balance_weight)

    def example(self) -> Example:
        return next_token_examples([_context()], self._drafter, decay=1)[0]

    @property
    def _balance_weight(self) -> float | None:
        return self._options.balance_weight if self.balances_experts else None


class NextTokenAndDrafts(NextToken):
    """The same, with the drafter's loss added."""

    trains = ("backbone", "drafter")

    def loss(self) -> Objective:
        weight = self._options.draft_weight if self._stage == "sft" else self._options.mtp_weight
        drafter = _drafter_of(self._backbone, self._drafter)
        return JointLoss(self._backbone, drafter, weight, self._balance_weight)

    def trained(self, weights: Weights) -> Params:
        return joined(weights)

    def with_trained(self, weights: Weights, params: Params) -> Weights:
        return apart(params)


class Drafts(Goal):
    """The drafter alone."""

    trains, trains_backbone = ("drafter",), False

    def loss(self) -> Objective:
        return DraftLoss(self._backbone, _drafter_of(self._backbone, self._drafter))

    def example(self) -> Example:
        rng = np.random.default_rng(0)
        return draft_examples([_context()], self._options.model, anchors=1, decay=1, rng=rng)[0]

    def trained(self, weights: Weights) -> Params:
        return weights.drafter

    def with_trained(self, weights: Weights, params: Params) -> Weights:
        return weights._replace(drafter=params)

    def fixed(self, weights: Weights, clip_shift: float) -> Params:
        return weights.backbone


class Policy(Goal):
    """RL and MOPD2, on the policy's own rollouts."""

    def loss(self) -> Objective:
        config = self._config
        settings = (config.rollout.temperature, config.log.head_statistics)
        if self._stage == "mopd":
            terms: Any = {"limit": config.mopd.limit, "outcome_weight": config.mopd.outcome_weight}
            distillation = functools.partial(on_policy_distillation, **terms)
            return PolicyLoss(self._backbone, distillation, *settings)
        loss = load_plugin(config.loss, objectives.LOSSES, "loss")
        reads_entropy = config.entropy_bonus or config.loss not in objectives.LOSSES  # A user's loss may.
        bonus = config.entropy_bonus if reads_entropy else None
        return PolicyLoss(
            self._backbone, loss, *settings, config.ppo, config.kl_weight, bonus, config.log.expert_statistics
        )

    def example(self) -> Example:
        config, model, number = self._config, self._backbone.config, np.zeros(1, np.float32)
        routes = None
        if model.moe and model.moe_layers:
            routes = np.zeros((2, model.moe_layers, model.moe.top_k), np.int16)
        context = _context(routes, with_candidates=config.rollout.sampling.filtered)
        rollout = Sequence(
            (context,), "", reference_logprobs=number if config.references(self._stage) else None
        )
        sample = Sample(0, Task("", None, {}, ""), "", (rollout,))
        return policy_examples(sample, 0, number, 0, config.replay.routes, config.replay.candidates)[0]

    def fixed(self, weights: Weights, clip_shift: float) -> objectives.ClipBounds:
        return clip_bounds(clip_shift, self._options.clip)

    def score(self, weights: Params, batch: Batch) -> Array:
        return target_logprobs(self._backbone, weights, batch, self._config.rollout.temperature)


class Reconstruction(Goal):
    """The audio tokenizer alone, which lies in the backbone's tree."""

    trains_backbone = False

    def loss(self) -> ReconstructionLoss:
        assert self._backbone.config.audio is not None
        return ReconstructionLoss(self._backbone.config.audio.tokenizer, self._backbone.execution)

    def example(self) -> Example:
        return clip_examples([np.zeros((MEL_FRAMES_PER_CODE, self.loss().config.bands), np.float32)])[0]

    def trained(self, weights: Weights) -> Params:
        return {_TOKENIZER: weights.backbone[_TOKENIZER]}

    def with_trained(self, weights: Weights, params: Params) -> Weights:
        return weights._replace(backbone=weights.backbone | params)

    def score(self, weights: Params, batch: Batch) -> Array:
        """The targets' errors at each level."""
        return self.loss().terms(weights, batch)[0]

    @property
    def frozen_encoders(self) -> tuple[str, ...]:
        return ()


_GOALS: dict[str, type[Goal]] = {_TOKENIZER: Reconstruction, "draft": Drafts, "rl": Policy, "mopd": Policy}


def goal_of(config: Config, stage: str, backbone: Backbone, drafter: DrafterConfig | None) -> Goal:
    """`drafter` is the one that the stage trains."""
    kind = _GOALS.get(stage) or (NextTokenAndDrafts if drafter else NextToken)
    return kind(config, stage, backbone, drafter)


def _drafter_of(backbone: Backbone, config: DrafterConfig | None) -> Drafter:
    assert config is not None
    return make_drafter(config, backbone.config, backbone.execution)


def _context(routes: np.ndarray | None = None, with_candidates: bool = False) -> Context:
    """One token of prompt, and one generated token with the sampler's records."""
    token, number = np.zeros(1, np.int32), np.zeros(1, np.float32)
    sets = CandidateSets.from_sizes(token, token + 1) if with_candidates else None
    return Context((Segment(token), Segment(token, True, number, number, token, sets)), routes)
