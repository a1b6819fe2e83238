"""The sections of a config that belong to one stage. docs/stages.md explains them."""

import dataclasses
import math
from typing import Literal

from mimo_jax.errors import UserError, at_least
from mimo_jax.model.config import MEL_FRAMES_PER_CODE
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.optim import OptimizerConfig
from mimo_jax.rl.entropy_control import ClipConfig

TEXT_STAGES = ("pretrain", "omni", "midtrain")
SUPERVISED_STAGES = ("audio_tokenizer", *TEXT_STAGES, "sft", "distill")
ON_POLICY_STAGES = ("rl", "mopd")


@dataclasses.dataclass(frozen=True)
class AudioTokenizerStageConfig:
    steps: int = 0
    sounds: tuple[str, ...] = ()
    batch: int = 32  # Stretches,
    length: int = 1000  # of up to so many mel frames.
    eval_every: int = 0
    eval_sounds: int = 64
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: OptimizerConfig("adamw", 3e-4, warmup=100, b1=0.9)
    )

    def __post_init__(self) -> None:
        at_least(self, 0, "steps", "eval_every", "eval_sounds")
        at_least(self, 1, "batch")
        at_least(self, MEL_FRAMES_PER_CODE, "length")


@dataclasses.dataclass(frozen=True)
class PretrainConfig:
    """Report, section 3. The optimizer and the three weights are MiMo-V2-Flash's."""

    steps: int = 0
    text: tuple[str, ...] = ()
    weights: tuple[float, ...] = ()  # Of each text in the mixture; by default, its size.
    column: str | None = None
    batch: int = 32  # Windows,
    length: int = 512  # of so many tokens.
    eval_every: int = 0
    eval_tokens: int = 32_768  # Held out from the end of each text.
    mtp_weight: float = 0.3
    balance_weight: float = 1e-5
    bias_step: float = 1e-3
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: OptimizerConfig("adamw", 3.2e-4, warmup=100, weight_decay=0.1, b1=0.9)
    )

    def __post_init__(self) -> None:
        at_least(self, 0, "steps", "eval_every", "eval_tokens", "mtp_weight", "balance_weight", "bias_step")
        at_least(self, 1, "batch", "length")
        if self.weights and (
            len(self.weights) != len(self.text) or not all(0 < w < math.inf for w in self.weights)
        ):
            raise UserError(
                f"weights is {self.weights}; give a number above 0 for each of the {len(self.text)} texts"
            )


@dataclasses.dataclass(frozen=True)
class MidtrainConfig(PretrainConfig):
    """Without a `text`, it goes on with that of the stage before."""

    length: int = 2048
    rope_theta: float | None = None  # Of the global layers, from this stage on.
    mtp_weight: float = 0.1
    bias_step: float = 1e-5
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: OptimizerConfig(learning_rate=3e-5, warmup=100)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, 1, "rope_theta")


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


@dataclasses.dataclass(frozen=True)
class DraftConfig:
    steps: int = 0
    batch: int = 32
    text: Literal["rollouts", "answers"] = "rollouts"
    anchors: int = 32
    decay: float = 7.0
    model: DrafterConfig = dataclasses.field(default_factory=DrafterConfig)
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: OptimizerConfig(learning_rate=1e-3)
    )

    def __post_init__(self) -> None:
        at_least(self, 0, "steps")
        at_least(self, 1, "batch", "anchors", "decay")


@dataclasses.dataclass(frozen=True)
class OnlineDraftConfig:
    batch: int = 0  # Rollouts of each RL step that the drafter goes on learning from.
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: OptimizerConfig(learning_rate=1e-4)
    )

    def __post_init__(self) -> None:
        at_least(self, 0, "batch")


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

    @property
    def clip(self) -> ClipConfig:
        return ClipConfig(self.band, self.band, rate=0)
