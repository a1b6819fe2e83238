"""Every key of a training config, with its default. docs/configuration.md explains them."""

import dataclasses
from typing import Any, Literal

from mimo_jax.errors import UserError
from mimo_jax.mesh import MeshConfig
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.execution import Kernels, Remat
from mimo_jax.model.parameters import Precision
from mimo_jax.optim import OptimizerConfig
from mimo_jax.rl.entropy_control import ClipConfig
from mimo_jax.sampling.requests import Sampling


def _at_least(section: object, least: int, *names: str) -> None:
    for name in names:
        if (value := getattr(section, name)) is not None and not value >= least:
            raise UserError(f"{name} must be at least {least}; got {value}")


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    source: str | None = None  # A hub id, a Hugging Face folder, a workdir or DIR@STEP.
    architecture: ModelConfig | None = None  # Without a source: start from random weights,
    alphabet: str = ""  # with a token for each of these characters.
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    mxfp4: bool = False
    mxfp4_exponent_span: int | None = None
    kernels: Kernels = "auto"
    remat: Remat = "matmuls"
    unroll: bool = False

    def __post_init__(self) -> None:
        _at_least(self, 0, "mxfp4_exponent_span")

    @property
    def precision(self) -> Precision:
        return Precision(self.dtype, self.mxfp4, self.mxfp4_exponent_span)


@dataclasses.dataclass(frozen=True)
class DataConfig:
    train: str | None = None
    eval: str | None = None
    columns: dict[str, str] = dataclasses.field(default_factory=dict)
    system_prompt: str | None = None
    prompt_format: Literal["auto", "chat", "text"] = "auto"
    overlong: Literal["error", "drop"] = "error"


@dataclasses.dataclass(frozen=True)
class RolloutConfig:
    prompts: int = 8
    group_size: int = 16
    max_prompt_tokens: int = 512
    max_new_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 0.97
    top_k: int = 0
    staleness: int = 0
    filter: str = "informative"
    max_rounds: int = 4
    patience: int = 10
    slots: int = 64
    draft_block: int = 6

    def __post_init__(self) -> None:
        _at_least(self, 1, "prompts", "max_prompt_tokens", "max_rounds", "patience", "slots")
        _at_least(self, 2, "group_size")
        _at_least(self, 0, "draft_block")
        if self.sampling.temperature == 0:
            raise UserError("temperature must be above 0: greedy rollouts of a prompt are all the same")
        if self.top_k == 1:
            raise UserError("top_k must not be 1: with one candidate, rollouts are all the same")
        if self.staleness != 0:
            raise UserError("staleness must be 0: rollouts and updates take turns")

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.max_new_tokens, self.temperature, self.top_p, self.top_k)


@dataclasses.dataclass(frozen=True)
class ReplayConfig:
    routes: bool = True
    candidates: bool = True


@dataclasses.dataclass(frozen=True)
class MicroBatchConfig:
    rows: int = 1  # For each device.
    tokens: int | None = None  # A row's length; by default, about one group.
    share_prefixes: bool = True

    def __post_init__(self) -> None:
        _at_least(self, 1, "rows", "tokens")


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    every: int = 50  # 0: only before the first step and after the last.
    n: int = 1
    temperature: float = 1.0
    limit: int | None = None
    pass_reward: float = 0.5

    def __post_init__(self) -> None:
        _at_least(self, 0, "every")
        _at_least(self, 1, "n", "limit")
        Sampling(temperature=self.temperature)


@dataclasses.dataclass(frozen=True)
class CheckpointConfig:
    every: int = 25  # 0: only at the end of a stage.
    keep: int = 2
    keep_every: int | None = None

    def __post_init__(self) -> None:
        _at_least(self, 0, "every", "keep_every")
        _at_least(self, 1, "keep")


@dataclasses.dataclass(frozen=True)
class LogConfig:
    tensorboard: bool = True
    replay: bool = True  # Whether stored rollouts include routes and candidate sets.


@dataclasses.dataclass(frozen=True)
class SftConfig:
    steps: int = 0
    batch: int = 32
    eval_every: int = 0
    until_pass_rate: float | None = None
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: OptimizerConfig(learning_rate=1e-4)
    )

    def __post_init__(self) -> None:
        _at_least(self, 0, "steps", "eval_every")
        _at_least(self, 1, "batch")


@dataclasses.dataclass(frozen=True)
class DraftConfig:
    steps: int = 0
    batch: int = 32
    anchors: int = 32
    decay: float = 7.0
    model: DrafterConfig = dataclasses.field(default_factory=DrafterConfig)
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: OptimizerConfig(learning_rate=1e-3)
    )

    def __post_init__(self) -> None:
        _at_least(self, 0, "steps")
        _at_least(self, 1, "batch", "anchors", "decay")


@dataclasses.dataclass(frozen=True)
class Config:
    """A recipe: SFT, then the drafter, then RL. A stage of 0 steps is left out. Top-level keys are RL's."""

    seed: int = 0
    steps: int = 100
    model: ModelOptions = dataclasses.field(default_factory=ModelOptions)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    reward: Any = "number"
    advantage: str = "group_centered"
    loss: str = "grpo"
    aggregation: str = "prompt_mean"
    clip: ClipConfig = dataclasses.field(default_factory=ClipConfig)
    freeze_router: bool = True
    rollout: RolloutConfig = dataclasses.field(default_factory=RolloutConfig)
    replay: ReplayConfig = dataclasses.field(default_factory=ReplayConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    micro_batch: MicroBatchConfig = dataclasses.field(default_factory=MicroBatchConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = dataclasses.field(default_factory=CheckpointConfig)
    log: LogConfig = dataclasses.field(default_factory=LogConfig)
    sft: SftConfig = dataclasses.field(default_factory=SftConfig)
    draft: DraftConfig = dataclasses.field(default_factory=DraftConfig)

    def __post_init__(self) -> None:
        _at_least(self, 0, "seed", "steps")
        if self.seed >= 2**32:  # JAX's keys would drop the higher bits.
            raise UserError(f"seed must be below 2**32; got {self.seed}")
        if (
            self.sft.until_pass_rate is not None
            and self.sft.steps
            and not (self.data.eval and self.sft.eval_every)
        ):
            raise UserError(
                "sft.until_pass_rate needs data.eval and sft.eval_every; set them, or set it to None"
            )

    @property
    def stages(self) -> dict[str, int]:
        """The stages that run, in order, and their steps."""
        steps = {"sft": self.sft.steps, "draft": self.draft.steps, "rl": self.steps}
        return {stage: count for stage, count in steps.items() if count}
