"""The keys that each source of a mixture may set for itself. docs/configuration.md explains them."""

import dataclasses
import math
from typing import Any, Literal

from mimo_jax.agents.config import AgentConfig
from mimo_jax.data.held_rows import DataKey
from mimo_jax.data.row_options import RowOptions
from mimo_jax.envs.registry import EnvConfig
from mimo_jax.errors import UserError, at_least, require_plain_names
from mimo_jax.judges.config import JudgeConfig
from mimo_jax.rollout.grading.config import GradingConfig
from mimo_jax.rollout.penalties.config import PenaltyConfig
from mimo_jax.rollout.pools.config import DEFAULT_POOL
from mimo_jax.sandbox.load import SandboxConfig


@dataclasses.dataclass(frozen=True)
class DataConfig:
    train: DataKey | None = None
    eval: DataKey | dict[str, DataKey | None] | None = None  # One held-out set, or several by name.
    transcripts: DataKey | None = None  # What SFT learns, in place of the answers of `train`.
    eval_transcripts: DataKey | None = None
    columns: dict[str, str] = dataclasses.field(default_factory=dict)
    system_prompt: str | None = None
    prompt_format: Literal["auto", "chat", "text"] = "auto"
    prompt_template: str | None = None
    chat_template_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    overlong: Literal["error", "drop"] = "error"

    def __post_init__(self) -> None:
        # A flag gives "false" as text. The parsed value is kept, so that the stored config has it too.
        object.__setattr__(self, "chat_template_kwargs", self.row_options.chat_template_kwargs)
        if isinstance(self.eval, dict):  # A name may be given as a number, such as a year.
            require_plain_names("eval", self.eval)
            object.__setattr__(self, "eval", {str(name): data for name, data in self.eval.items()})

    @property
    def held_out(self) -> dict[str | None, str]:
        """The held-out sets in the order of their names. One that has no name is under None."""
        named = self.eval.items() if isinstance(self.eval, dict) else [(None, self.eval)]
        return {name: data for name, data in sorted(named, key=lambda pair: str(pair[0])) if data is not None}

    @property
    def row_options(self) -> RowOptions:
        return RowOptions.of(vars(self))


@dataclasses.dataclass(frozen=True)
class TeacherConfig:
    model: str | None = None
    prefixes: Literal["none", "teacher", "sft"] = "none"  # Where MOPD2's rollouts start (section 5.6).
    # These three choose the teacher's own transcripts, for distillation and for prefixes.
    tasks: int | None = None  # How many tasks the teacher plays, from the first.
    rollouts: int = 1  # How many rollouts it plays of each task.
    keep: Literal["passed", "all"] = "passed"  # Which rollouts the student learns from.

    def __post_init__(self) -> None:
        at_least(self, 1, "tasks", "rollouts")


@dataclasses.dataclass(frozen=True)
class InheritedConfig:
    """The top-level keys that each source inherits, with `rollout.staleness`, unless it sets its own."""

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


INHERITED = tuple(field.name for field in dataclasses.fields(InheritedConfig))


@dataclasses.dataclass(frozen=True)
class SourceConfig(InheritedConfig):
    share: float = 1.0  # Its part of each batch, relative to the other sources' shares.
    sft_share: float | None = None  # The same for SFT and the drafter, if it differs.
    staleness: int = 0
    pool: str = DEFAULT_POOL
    pass_reward: float | None = None  # By default, eval.pass_reward.

    def __post_init__(self) -> None:
        for name in ("share", "sft_share"):
            if (share := getattr(self, name)) is not None and not 0 < share < math.inf:
                raise UserError(f"{name} must be above 0; got {share} (a source that is None is left out)")
        at_least(self, 0, "staleness")
        if self.env.name is not None and (self.reward != SourceConfig.reward or self.check):
            raise UserError(
                "reward and check have no effect with env.name, whose environment gives both;"
                " drop them, or it"
            )
        if self.env.name is None and self.env.options:
            raise UserError("env.options needs env.name; set it")

    @property
    def has_reward(self) -> bool:
        return self.reward is not None and self.reward != "none"

    @property
    def has_agents(self) -> bool:
        """Whether rollouts are Agent Loops, rather than single turns."""
        return self.env.name is not None or self.agent.external

    @property
    def groups_run_alone(self) -> bool:
        """Whether each group ends, is rewarded and expires by itself, rather than with its round."""
        return self.has_agents or self.staleness > 0
