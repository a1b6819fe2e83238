"""What a stage declares. All of it follows from the config, so every process and `plan` can ask for it."""

import abc
import enum
from typing import Any, ClassVar, Generic, TypeVar

from etils import epath

from mimo_jax.errors import UserError
from mimo_jax.limits import MAX_STEP_TOKENS, require_product
from mimo_jax.loaded.devices import Score
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.parameters import ENCODERS
from mimo_jax.optim import OptimizerConfig
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.stages.feed import Feed, Lengths
from mimo_jax.stages.goals import AUDIO_TOKENIZER, Goal
from mimo_jax.stages.inputs import RunInputs
from mimo_jax.stages.shared_config import RolloutConfig, SharedConfig

Options = TypeVar("Options")


class Need(enum.Flag):
    """What a stage needs from a source of tasks. A run reads and checks only what some stage needs."""

    NOTHING = 0
    TASKS = enum.auto()  # It rolls out the rows of `data.train`.
    REWARDS = enum.auto()  # Its rollouts are scored, if the source has a reward.
    OUTCOMES = enum.auto()  # It learns from those scores, so the source must have a reward.
    GRADING = enum.auto()  # Its groups are graded.
    ANSWERS = enum.auto()  # It learns `data.transcripts`, or else the rows' answers.
    PREFIXES = enum.auto()  # Its rollouts start inside `data.transcripts`.
    EVAL_TRANSCRIPTS = enum.auto()  # It reports its loss on `data.eval_transcripts`.
    TEACHER_TRANSCRIPTS = enum.auto()  # It reads transcripts that the source's teacher writes first.
    TEACHER_SCORES = enum.auto()  # The source's teacher scores its rollouts.


class Stage(abc.ABC, Generic[Options]):
    """The defaults suit a supervised stage that trains the backbone.

    Attributes:
      name: Of its config section, of its checkpoints' folder, and in `metrics.jsonl`.
      section: The dataclass of its keys, among them `steps` and `optimizer`. With None, they are top-level.
      on_policy: Whether it learns from the sampler's records. Its rollouts speculate, and are stored.
      supervised: Whether its examples are given whole, rather than sampled after a prompt.
      trains_backbone: Whether it trains the backbone's layers.
      rounds_experts: Whether `model.mxfp4` applies, as it does from mid-training on (report, section 3).
      documents_only: Whether it learns no chats, so that a model that has had no other stage knows none.
      fixed_length: Whether its section has a `length` for its examples, each of which lies in one piece.
      best_by_loss: Whether, without a pass rate, the lowest held-out loss marks the best checkpoint.
      aligned_targets: Whether its loss needs each target at its token's place in the row.
    """

    name: ClassVar[str]
    section: ClassVar[type | None]
    on_policy: ClassVar[bool] = False
    supervised: ClassVar[bool] = True
    trains_backbone: ClassVar[bool] = True
    rounds_experts: ClassVar[bool] = True
    documents_only: ClassVar[bool] = False
    fixed_length: ClassVar[bool] = False
    best_by_loss: ClassVar[bool] = False
    aligned_targets: ClassVar[bool] = False

    def __init__(self, config: SharedConfig) -> None:
        self.config = config
        self._section: Any = getattr(config, self.name) if self.section else config
        self.steps: int = self._section.steps
        self.optimizer: OptimizerConfig = self._section.optimizer

    @abc.abstractmethod
    def feed(self, run: RunInputs) -> Feed:
        """The source of its examples and metrics. It is also built once before the run, as a check."""

    @abc.abstractmethod
    def goal(self, backbone: Backbone, drafter: DrafterConfig | None) -> Goal:
        """Its loss, and the weights that it trains. `drafter` is the result of `trained_drafter`."""

    # Its keys.

    @classmethod
    def key(cls, name: str) -> str:
        """One of its own keys, as the user writes it."""
        return f"{cls.name}.{name}" if cls.section else name

    @property
    def options(self) -> Options:
        return self._section

    @property
    def updates(self) -> int:
        """The length of the optimizer's schedule."""
        return self.steps

    @property
    def eval_every(self) -> int | None:
        """With 0 it evaluates only at its end, and with None never."""
        return self._section.eval_every

    @property
    def rollout(self) -> RolloutConfig:
        return self.config.rollout

    @property
    def free_keys(self) -> tuple[str, ...]:
        """Its keys, apart from `steps`, that may change when a run resumes."""
        return (self.key("eval_every"),)

    def claims(self, key: str) -> bool:
        """Whether `key` affects no earlier stage. Ablations share the stages before it between their arms."""
        return key.partition(".")[0] == self.name

    def has_ended(self, step: int, pass_rate: float | None) -> bool:
        """`pass_rate` is that of this step's evaluation, if it had one."""
        return step >= self.steps

    @classmethod
    def rollouts_folder(cls, workdir: epath.Path) -> epath.Path:
        """The folder that holds its `rollouts/`."""
        return workdir / cls.name if cls.section else workdir

    # Its checks and its data, in the order in which a run calls them.

    def check_keys(self) -> None:
        """Is called whenever a config is built, even if the stage has no steps."""
        if self.fixed_length:
            factors = {self.key(name): getattr(self._section, name) for name in ("batch", "length")}
            require_product(MAX_STEP_TOKENS, "tokens a step", factors)
        if not (self.steps and self.trains_backbone and self.config.model.lora.rank):
            return
        if key := self.key_beyond_lora():
            raise UserError(f"model.lora trains only an adapter, and {key} more than that; set one to 0")
        if self.optimizer.name in ("muown", "muon"):
            key = self.key("optimizer.name")
            raise UserError(f"model.lora's factors are no hidden matrices for Muown or Muon; set {key}=adamw")

    def key_beyond_lora(self) -> str | None:
        """The key that makes it train weights which an adapter cannot stand for."""
        return None

    def check_inputs(self) -> None:
        """Is called before any data or model is opened."""

    def needs(self, source: SourceConfig) -> Need:
        return Need.NOTHING

    def keys_that_read_passes(self, source: SourceConfig) -> list[str]:
        """The settings in force that need to know which of the source's rollouts pass."""
        return []

    def texts(self) -> list[tuple[str, str | None]]:
        """The (text, column) pairs that a new tokenizer is trained on."""
        return []

    def open_data(self, run: RunInputs) -> None:
        """Opens data that is no source's, and adds its digest to `run.hashes`, so that resuming checks it."""

    def check_start(self, step: int, drafter: DrafterConfig | None) -> None:
        """Is called before the weights load, with the step that it starts from and the drafter it finds."""

    # Its models.

    def changed_backbone(self, model: ModelConfig) -> ModelConfig:
        """The backbone's config in this stage and in all later ones."""
        return model

    @property
    def new_drafter(self) -> DrafterConfig | None:
        """The drafter of `draft.model`, if this stage trains it."""
        return None

    def trained_drafter(self, model: ModelConfig, own: DrafterConfig | None) -> DrafterConfig | None:
        """The drafter that it trains, if any. `own` is the one that the weights come with."""
        return self.new_drafter

    @property
    def trains_drafter_online(self) -> bool:
        """Whether the draft stage runs beside its steps, if the model has a drafter."""
        return False

    @property
    def frozen_encoders(self) -> tuple[str, ...]:
        return ENCODERS if self.config.freeze_encoders else (AUDIO_TOKENIZER,)

    def references(self) -> dict[str, str]:
        """By source, the name of the frozen model that scores its rollouts."""
        return {}

    def score(self, backbone: Backbone) -> Score | None:
        """What its models' `score` gives for each target. With None, the log-probability."""
        return None

    # The shape of its micro-batches.

    def lengths_at_limits(self) -> Lengths:
        prompt = self.config.rollout.max_prompt_tokens
        context = prompt + self.config.rollout.max_new_tokens
        return Lengths(prompt, context, usual=context if self.supervised else prompt)

    def usual_tokens(self, lengths: Lengths) -> tuple[int, int]:
        """The tokens of a group of examples that share a prompt (0 if none do), and those of a step."""
        return 0, self._section.batch * lengths.usual

    def targets_in_row(self, tokens: int, lengths: Lengths) -> int:
        """How many targets a row of so many tokens needs room for."""
        return tokens
