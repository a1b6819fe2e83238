"""The config keys that stages share, with their defaults. docs/configuration.md explains them."""

import contextlib
import dataclasses
import re
from typing import Any, Self

from jax.sharding import Mesh

from mimo_jax.checkpoint.store import CheckpointConfig
from mimo_jax.errors import UserError, about, above_zero, at_least, require, require_plain_names
from mimo_jax.limits import check_sizes
from mimo_jax.loaded.stored import DRAFT_BLOCK
from mimo_jax.mesh import MeshConfig, SamplerMeshConfig, make_mesh, split_devices
from mimo_jax.model.options import ModelOptions
from mimo_jax.optim import OptimizerConfig
from mimo_jax.report.metrics import SinksConfig
from mimo_jax.rl.entropy_control import ClipConfig
from mimo_jax.rl.ppo import PpoConfig
from mimo_jax.rl.types import ONLY_SOURCE, PASS_REWARD
from mimo_jax.rollout.config import INHERITED, InheritedConfig, SourceConfig
from mimo_jax.rollout.mixer import MixerConfig
from mimo_jax.rollout.penalties.config import RebalanceConfig
from mimo_jax.rollout.pools.config import PoolConfig
from mimo_jax.sampling.capacity import HOST_BYTES
from mimo_jax.sampling.requests import Sampling


@dataclasses.dataclass(frozen=True)
class RolloutConfig:
    prompts: int = 8
    group_size: int = 16
    max_prompt_tokens: int = 512
    max_new_tokens: int = Sampling.max_new_tokens
    temperature: float = Sampling.temperature
    top_p: float = 0.97
    top_k: int = Sampling.top_k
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
    devices: int = 0  # Devices on which the sampler runs during updates. With 0 it shares the trainer's.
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
    temperature: float = Sampling.temperature
    limit: int | None = None
    pass_reward: float = PASS_REWARD

    def __post_init__(self) -> None:
        at_least(self, 0, "every")
        at_least(self, 1, "n", "limit")
        Sampling(temperature=self.temperature)


@dataclasses.dataclass(frozen=True)
class LogConfig(SinksConfig):
    replay: bool = True  # Whether stored rollouts include routes and candidate sets.
    keep_rollouts: int | None = 250  # Keeps so many new steps and so many old ones. None keeps all.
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
class OnlineDraftConfig:
    batch: int = 0  # Rollouts of each RL step that the drafter goes on learning from.
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: OptimizerConfig(learning_rate=1e-4)
    )

    def __post_init__(self) -> None:
        at_least(self, 0, "batch")


@dataclasses.dataclass(frozen=True)
class SharedConfig(InheritedConfig):
    """A config without the stages' own sections. RL has no section, so its keys are here too."""

    seed: int = 0
    steps: int = 100
    model: ModelOptions = dataclasses.field(default_factory=ModelOptions)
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
    online_draft: OnlineDraftConfig = dataclasses.field(default_factory=OnlineDraftConfig)

    def __post_init__(self) -> None:
        at_least(self, 0, "seed", "steps", "kl_weight", "entropy_bonus")
        at_least(self, 1, "minibatches", "epochs")
        check_sizes(self)
        if self.rollout.group_size < 2:
            raise UserError(f"rollout.group_size must be at least 2; got {self.rollout.group_size}")
        require(self, "seed", self.seed < 2**32, "below 2**32")  # JAX's keys would drop the higher bits.
        require_plain_names("sources", self.sources)
        if not self.mixture:
            raise UserError("sources are all None; keep one")

    def changed(self, section: str, **keys: Any) -> Self:
        """A copy with these keys of one section changed."""
        return dataclasses.replace(self, **{section: dataclasses.replace(getattr(self, section), **keys)})

    def trainer_mesh(self) -> Mesh:
        return make_mesh(self.mesh, split_devices(self.rollout.devices)[0])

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

    @property
    def steps_under_way(self) -> int:
        """The number of steps whose groups may be sampled at once, and so by the same weights."""
        return 1 + max(source.staleness for source in self.mixture.values())

    def source_key(self, source: str, key: str) -> str:
        """A source's key, as the user writes it."""
        return f"sources.{source}.{key}" if self.sources else key

    def about_source(self, source: str) -> contextlib.AbstractContextManager:
        """Names the source in the errors raised inside it, if the config has several."""
        return about(f"sources.{source}" if self.sources else None)


def unsourced(key: str) -> str:
    """The top-level key that a source's key inherits from."""
    return re.sub(r"^sources\.[^.]+\.", "", key)
