"""Every key of a training config, with its default. docs/configuration.md explains them."""

import dataclasses
import re
from typing import Any, Literal

from jax.sharding import Mesh

from mimo_jax.agents.config import AgentConfig
from mimo_jax.checkpoint.store import PRETRAINING, STAGES
from mimo_jax.envs.registry import EnvConfig
from mimo_jax.errors import UserError, above_zero, at_least, require_plain_names
from mimo_jax.judges.config import JudgeConfig
from mimo_jax.limits import check_config
from mimo_jax.mesh import MeshConfig, SamplerMeshConfig, make_mesh, split_devices
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.execution import MAX_EXPERT_CAPACITY, Execution, Kernels, Remat
from mimo_jax.model.lora import LoraConfig
from mimo_jax.model.parameters import Precision
from mimo_jax.optim import OptimizerConfig
from mimo_jax.report.metrics import SinksConfig
from mimo_jax.rl.entropy_control import ClipConfig
from mimo_jax.rl.ppo import PpoConfig
from mimo_jax.rl.types import ONLY_SOURCE, PASS_REWARD
from mimo_jax.rollout.config import INHERITED, DataConfig, SourceConfig, TeacherConfig
from mimo_jax.rollout.grading.config import GradingConfig
from mimo_jax.rollout.mixer import MixerConfig
from mimo_jax.rollout.penalties.config import PenaltyConfig, RebalanceConfig
from mimo_jax.rollout.pools.config import PoolConfig
from mimo_jax.sampling.capacity import HOST_BYTES
from mimo_jax.sampling.loading import DRAFT_BLOCK
from mimo_jax.sampling.requests import Sampling
from mimo_jax.sandbox.load import SandboxConfig
from mimo_jax.training.run_references import in_order, named_runs
from mimo_jax.training.stage_configs import (
    TEXT_STAGES,
    AudioTokenizerStageConfig,
    DistillConfig,
    DraftConfig,
    MidtrainConfig,
    MopdConfig,
    OnlineDraftConfig,
    PretrainConfig,
    SftConfig,
)

FIRST_RUN = "main"
STARTING_POLICY = ""  # The KL term's reference, among the names of teachers.
_MTP_WINDOW = 128  # For a backbone without window layers.


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    source: str | None = None  # A hub id, a Hugging Face folder, a workdir or DIR@STEP.
    architecture: ModelConfig | None = None  # Without a source: start from random weights,
    alphabet: str = ""  # with a token for each of these characters,
    merges: int = 0  # and up to so many longer ones, learnt from the tasks;
    tokenizer: str | None = None  # or with this model's tokenizer. By default, one is trained on the texts.
    lora: LoraConfig = dataclasses.field(default_factory=LoraConfig)
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    mxfp4: bool = False
    mxfp4_exponent_span: int | None = None
    kernels: Kernels = "auto"
    remat: Remat = "matmuls"
    unroll: bool = False
    expert_capacity: float = Execution.expert_capacity

    def __post_init__(self) -> None:
        at_least(self, 0, "mxfp4_exponent_span", "merges")
        if not 0 < self.expert_capacity <= MAX_EXPERT_CAPACITY:
            raise UserError(
                f"expert_capacity must be above 0 and at most {MAX_EXPERT_CAPACITY};"
                f" got {self.expert_capacity}"
            )

    def execution(self, mesh: Mesh) -> Execution:
        return Execution(mesh, self.kernels, self.remat, self.unroll, self.expert_capacity)

    @property
    def precision(self) -> Precision:
        return Precision(self.dtype, self.mxfp4, self.mxfp4_exponent_span)

    def rounded_as(self, other: Precision) -> "ModelOptions":
        """With another model's rounding of the experts."""
        return dataclasses.replace(self, mxfp4=other.mxfp4, mxfp4_exponent_span=other.mxfp4_exponent_span)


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
    min_slots: int | None = None  # With few live slots, decode narrower batches, down to this.
    cache_tokens: int | None = None  # The pool of pages; by default, groups at their longest never wait.
    host_cache_gib: float = HOST_BYTES / 2**30  # For the KV of paused sequences.
    draft_block: int = DRAFT_BLOCK
    tune_draft_block: bool = False  # Whether to use any block up to that one, or none: whichever is fastest.
    draft_fp8: bool = False
    devices: int = 0  # The sampler's own, on which it goes on during updates. 0: it shares the trainer's.
    mesh: SamplerMeshConfig = dataclasses.field(default_factory=SamplerMeshConfig)

    def __post_init__(self) -> None:
        at_least(self, 1, "prompts", "max_prompt_tokens", "max_rounds", "patience", "slots")
        at_least(self, 1, "min_slots", "cache_tokens", "group_size")
        at_least(self, 0, "staleness", "devices", "draft_block", "host_cache_gib")
        if self.sampling.temperature == 0:
            raise UserError("temperature must be above 0: greedy rollouts of a prompt are all the same")
        if self.top_k == 1:
            raise UserError("top_k must not be 1: with one candidate, rollouts are all the same")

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
        at_least(self, 1, "rows", "tokens")


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    every: int = 50  # 0: only before the first step and after the last.
    n: int = 1
    temperature: float = 1.0
    limit: int | None = None
    pass_reward: float = PASS_REWARD

    def __post_init__(self) -> None:
        at_least(self, 0, "every")
        at_least(self, 1, "n", "limit")
        Sampling(temperature=self.temperature)


@dataclasses.dataclass(frozen=True)
class CheckpointConfig:
    every: int = 25  # 0: only at the end of a stage.
    keep: int = 2
    keep_every: int | None = None

    def __post_init__(self) -> None:
        at_least(self, 0, "every", "keep_every")
        at_least(self, 1, "keep")


@dataclasses.dataclass(frozen=True)
class LogConfig(SinksConfig):
    replay: bool = True  # Whether stored rollouts include routes and candidate sets.
    keep_rollouts: int | None = 250  # So many of the newest steps', and of older ones. None: all.
    profile: tuple[int, ...] = ()  # The steps, of each stage, to trace.
    peak_tflops: float | None = None  # Of one device, for MFU; by default the published figure.
    head_statistics: bool = False
    expert_statistics: bool = False

    def __post_init__(self) -> None:
        at_least(self, 1, "keep_rollouts")
        if any(step < 1 for step in self.profile):
            raise UserError(f"profile lists steps, which count from 1; got {self.profile}")
        above_zero(self, "peak_tflops", optional=True)


@dataclasses.dataclass(frozen=True)
class MemoryConfig:
    offload_optimizer: bool = False  # Whether the optimizer's state lives in the hosts' memory.
    check: bool = True  # Whether to refuse, before the first rollout, a step that does not fit.


@dataclasses.dataclass(frozen=True)
class Config:
    """A recipe: the `STAGES` with any steps, and `then` further runs. Top-level keys are RL's."""

    seed: int = 0
    steps: int = 100
    model: ModelOptions = dataclasses.field(default_factory=ModelOptions)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    reward: Any = "number"
    check: str | None = None  # The function of `reward` that decides a pass, where that is not plain.
    env: EnvConfig = dataclasses.field(default_factory=EnvConfig)
    agent: AgentConfig = dataclasses.field(default_factory=AgentConfig)
    sandbox: SandboxConfig = dataclasses.field(default_factory=SandboxConfig)
    judge: JudgeConfig = dataclasses.field(default_factory=JudgeConfig)
    grading: GradingConfig = dataclasses.field(default_factory=GradingConfig)
    penalties: dict[str, PenaltyConfig | None] = dataclasses.field(default_factory=dict)
    teacher: TeacherConfig = dataclasses.field(default_factory=TeacherConfig)
    sources: dict[str, SourceConfig | None] = dataclasses.field(default_factory=dict)
    mixer: MixerConfig = dataclasses.field(default_factory=MixerConfig)
    pool: PoolConfig = dataclasses.field(default_factory=PoolConfig)
    rebalance: RebalanceConfig = dataclasses.field(default_factory=RebalanceConfig)
    advantage: str = "group_centered"
    loss: str = "grpo"
    aggregation: str = "prompt_mean"
    clip: ClipConfig = dataclasses.field(default_factory=ClipConfig)
    ppo: PpoConfig = dataclasses.field(default_factory=PpoConfig)
    kl_weight: float = 0.0
    entropy_bonus: float = 0.0
    minibatches: int = 1
    epochs: int = 1
    freeze_router: bool = True
    freeze_encoders: bool = False  # From mid-training on.
    rollout: RolloutConfig = dataclasses.field(default_factory=RolloutConfig)
    replay: ReplayConfig = dataclasses.field(default_factory=ReplayConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    micro_batch: MicroBatchConfig = dataclasses.field(default_factory=MicroBatchConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    memory: MemoryConfig = dataclasses.field(default_factory=MemoryConfig)
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = dataclasses.field(default_factory=CheckpointConfig)
    log: LogConfig = dataclasses.field(default_factory=LogConfig)
    audio_tokenizer: AudioTokenizerStageConfig = dataclasses.field(default_factory=AudioTokenizerStageConfig)
    pretrain: PretrainConfig = dataclasses.field(default_factory=PretrainConfig)
    omni: PretrainConfig = dataclasses.field(default_factory=PretrainConfig)
    midtrain: MidtrainConfig = dataclasses.field(default_factory=MidtrainConfig)
    sft: SftConfig = dataclasses.field(default_factory=SftConfig)
    distill: DistillConfig = dataclasses.field(default_factory=DistillConfig)
    draft: DraftConfig = dataclasses.field(default_factory=DraftConfig)
    online_draft: OnlineDraftConfig = dataclasses.field(default_factory=OnlineDraftConfig)
    mopd: MopdConfig = dataclasses.field(default_factory=MopdConfig)
    then: dict[str, "Config | None"] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        at_least(self, 0, "seed", "steps", "kl_weight", "entropy_bonus")
        at_least(self, 1, "minibatches", "epochs")
        check_config(self)
        if self.rollout.group_size < 2:
            raise UserError(f"rollout.group_size must be at least 2; got {self.rollout.group_size}")
        if self.steps and self.minibatches > self.rollout.prompts:
            raise UserError(
                f"minibatches hold whole groups, so it is at most rollout.prompts={self.rollout.prompts}"
            )
        if self.seed >= 2**32:  # JAX's keys would drop the higher bits.
            raise UserError(f"seed must be below 2**32; got {self.seed}")
        for key in ("sources", "then"):
            require_plain_names(key, getattr(self, key))
        if not (sources := self.mixture.values()):
            raise UserError("sources are all None; keep one")
        evaluates = any(source.data.eval for source in sources)
        if (
            self.sft.until_pass_rate is not None
            and self.sft.steps
            and not (evaluates and self.sft.eval_every)
        ):
            raise UserError(
                "sft.until_pass_rate needs data.eval and sft.eval_every; set them, or set it to None"
            )
        if self.text_stages and self.model.alphabet and not (self.model.source or self.model.tokenizer):
            raise UserError(
                "model.alphabet would lose the text's other characters; set it to '' to train a tokenizer"
            )
        self._check_lora()
        _ = self.later_runs

    def _check_lora(self) -> None:
        for stage in self.stages.keys() - {"draft", "audio_tokenizer"} if self.model.lora.rank else ():
            if stage in TEXT_STAGES or self.trains_new_drafter(stage):
                key = f"{stage}.steps" if stage in TEXT_STAGES else "sft.draft_weight"
                raise UserError(f"model.lora trains only an adapter, and {key} more than that; set one to 0")
            if self.options(stage).optimizer.name in ("muown", "muon"):
                key = "optimizer.name" if stage == "rl" else f"{stage}.optimizer.name"
                raise UserError(
                    f"model.lora's factors are no hidden matrices for Muown or Muon; set {key}=adamw"
                )

    @property
    def later_runs(self) -> dict[str, "Config"]:
        """Each after those whose models it names, and otherwise by name: a ConfigDict keeps no order."""
        runs = {name: run for name, run in sorted(self.then.items()) if run is not None}
        for name, run in runs.items():
            if run.then or name == FIRST_RUN:
                raise UserError(f"then.{name} may neither have its own `then`, nor be called {FIRST_RUN}")
        needs = {FIRST_RUN: [], **{name: run._named_runs() for name, run in runs.items()}}
        return {name: runs[name] for name in in_order(needs, "then.", "run") if name != FIRST_RUN}

    def _named_runs(self) -> list[str]:
        teachers = [own.teacher.model for own in self.mixture.values()]
        return named_runs([self.model.source, self.model.tokenizer, *teachers])

    def trainer_mesh(self) -> Mesh:
        return make_mesh(self.mesh, split_devices(self.rollout.devices)[0])

    @property
    def stages(self) -> dict[str, int]:
        """The stages that run, in order, and their steps."""
        return {stage: steps for stage in STAGES if (steps := self.options(stage).steps)}

    @property
    def uses_sources(self) -> bool:
        return bool(self.stages.keys() - {"audio_tokenizer", *TEXT_STAGES})

    @property
    def text_stages(self) -> dict[str, PretrainConfig]:
        return {stage: self.options(stage) for stage in self.stages if stage in TEXT_STAGES}

    def options(self, stage: str) -> Any:
        """The section with the stage's `steps` and `optimizer`."""
        if stage == "midtrain" and not self.midtrain.text:
            before = self.omni if self.omni.text else self.pretrain
            texts = {name: getattr(before, name) for name in ("text", "weights", "column")}
            return dataclasses.replace(self.midtrain, **texts)
        return self if stage == "rl" else getattr(self, stage)

    def rollout_in(self, stage: str) -> RolloutConfig:
        if stage != "mopd":
            return self.rollout
        return dataclasses.replace(self.rollout, prompts=self.mopd.prompts, group_size=self.mopd.rollouts)

    def backbone_in(self, stage: str, model: ModelConfig) -> ModelConfig:
        """Mid-training extends the context, for itself and for all that follows."""
        if stage in PRETRAINING or not (options := self.midtrain).steps:
            return model
        rope_theta = options.rope_theta or model.global_attention.rope_theta
        return model.with_context(max(model.max_positions, options.length), rope_theta)

    def longest_context(self, model: ModelConfig) -> int:
        positions = self.backbone_in("sft", model).max_positions
        return min(self.micro_batch.tokens or positions, positions)

    def references(self, stage: str) -> dict[str, str]:
        """By source, the name of the frozen model that scores its rollouts."""
        if stage == "mopd":
            return {name: own.teacher.model for name, own in self.mixture.items() if own.teacher.model}
        return dict.fromkeys(self.mixture, STARTING_POLICY) if stage == "rl" and self.kl_weight else {}

    def trained_drafter(
        self, stage: str, model: ModelConfig, own: DrafterConfig | None
    ) -> DrafterConfig | None:
        """The one that the stage trains, if any, when the weights come with their `own`."""
        if self.trains_new_drafter(stage):
            return self.draft.model
        if stage not in self.text_stages or not self.options(stage).mtp_weight:
            return None
        if own is not None and own.kind == "mtp":
            return own
        window = model.window_attention and model.window_attention.window
        return DrafterConfig("mtp", block=2, window=max(window or _MTP_WINDOW, 2))

    def trains_new_drafter(self, stage: str) -> bool:
        """Whether the stage runs, and trains a drafter of `draft.model`."""
        return stage in self.stages and (stage == "draft" or (stage == "sft" and self.sft.draft_weight > 0))

    @property
    def new_drafter(self) -> DrafterConfig | None:
        return self.draft.model if any(map(self.trains_new_drafter, self.stages)) else None

    @property
    def has_agents(self) -> bool:
        return any(source.has_agents for source in self.mixture.values())

    @property
    def mixture(self) -> dict[str, SourceConfig]:
        """The sources that run. Without `sources`, the top-level keys describe the only one."""
        if self.sources:
            sources = {name: source for name, source in self.sources.items() if source is not None}
        else:
            own = {key: getattr(self, key) for key in INHERITED}
            sources = {ONLY_SOURCE: SourceConfig(staleness=self.rollout.staleness, **own)}
        for name, source in sources.items():
            if source.pass_reward is None:
                sources[name] = dataclasses.replace(source, pass_reward=self.eval.pass_reward)
        return sources

    def transcribes(self, source: SourceConfig) -> bool:
        """Whether some stage needs the transcripts of the source's teacher."""
        return bool(self.distill.steps or (self.mopd.steps and source.teacher.prefixes == "teacher"))

    @property
    def steps_under_way(self) -> int:
        """For how many steps groups may be sampled at once, and so by the same weights."""
        return 1 + max(source.staleness for source in self.mixture.values())

    @property
    def uses_rewards(self) -> bool:
        return bool(self.steps or self.distill.steps or self.mopd.steps)

    @property
    def learns_answers(self) -> bool:
        return bool(self.sft.steps or (self.draft.steps and self.draft.text == "answers"))


def steps_key(stage: str) -> str:
    return "steps" if stage == "rl" else f"{stage}.steps"


def unsourced(key: str) -> str:
    """The top-level key that a source's key inherits from."""
    return re.sub(r"^sources\.[^.]+\.", "", key)
