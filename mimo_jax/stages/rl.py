"""The RL stage: by default, one GRPO update for each batch of groups (report, sections 4.1 and 5.1)."""

from mimo_jax.errors import UserError
from mimo_jax.limits import MAX_INT32, MAX_STEP_ROLLOUTS, require_product
from mimo_jax.losses.policy import PolicyLoss
from mimo_jax.losses.targets import Objective
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.plugins import load_plugin
from mimo_jax.rl.entropy_control import ClipConfig
from mimo_jax.rl.objectives import LOSSES
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.stages import replay
from mimo_jax.stages.base import Need
from mimo_jax.stages.feed import Feed
from mimo_jax.stages.inputs import RunInputs
from mimo_jax.stages.on_policy import OnPolicy, RolloutFeed
from mimo_jax.stages.shared_config import SharedConfig

STARTING_POLICY = ""  # The name of the KL term's reference, which no teacher can have.
# No earlier stage reads these top-level keys, except for the shapes of its programs.
_KEYS = [
    "steps",
    "advantage",
    "loss",
    "aggregation",
    "clip",
    "ppo",
    "kl_weight",
    "entropy_bonus",
    "minibatches",
    "epochs",
    "freeze_router",
    "optimizer",
    "replay",
    "grading",
    "penalties",
    "rebalance",
    "mixer",
    "online_draft",
    "staleness",
    "rollout.prompts",
    "rollout.group_size",
    "rollout.staleness",
    "rollout.filter",
    "rollout.max_rounds",
    "rollout.draft_block",
    "rollout.tune_draft_block",
    "rollout.draft_fp8",
]


class Rl(OnPolicy[SharedConfig]):
    name, section = "rl", None

    def feed(self, run: RunInputs) -> Feed:
        return RolloutFeed(self, run)

    def loss(self, backbone: Backbone) -> Objective:
        config = self.config
        reads_entropy = config.entropy_bonus or config.loss not in LOSSES  # A user's loss may.
        return PolicyLoss(
            backbone,
            load_plugin(config.loss, LOSSES, "loss"),
            config.rollout.temperature,
            config.log.head_statistics,
            config.ppo,
            config.kl_weight,
            config.entropy_bonus if reads_entropy else None,
            config.log.expert_statistics,
        )

    def needs(self, source: SourceConfig) -> Need:
        return Need.TASKS | Need.REWARDS | Need.OUTCOMES | Need.GRADING

    @property
    def clip(self) -> ClipConfig:
        return self.config.clip

    @property
    def updates(self) -> int:
        return self.steps * self.config.minibatches * self.config.epochs

    @property
    def eval_every(self) -> int:
        return self.config.eval.every

    def claims(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{own}.") for own in _KEYS)

    def references(self) -> dict[str, str]:
        return dict.fromkeys(self.config.mixture, STARTING_POLICY) if self.config.kl_weight else {}

    @property
    def trains_drafter_online(self) -> bool:
        return self.config.online_draft.batch > 0

    def keys_that_read_passes(self, source: SourceConfig) -> list[str]:
        in_force = {
            "grading.method=gar": source.grading.method == "gar",
            "grading.length_penalty": source.grading.length_penalty.enabled,
        }
        return [key for key, reads in in_force.items() if reads]

    def check_keys(self) -> None:
        super().check_keys()
        config, rollout = self.config, self.rollout
        factors = {"rollout.prompts": rollout.prompts, "rollout.group_size": rollout.group_size}
        require_product(MAX_STEP_ROLLOUTS, "rollouts a step", factors)
        factors = {"steps": config.steps, "minibatches": config.minibatches, "epochs": config.epochs}
        require_product(MAX_INT32, "updates", factors)  # The optimizer counts them in 32 bits.
        if self.steps and config.minibatches > rollout.prompts:
            raise UserError(
                f"minibatches hold whole groups, so it is at most rollout.prompts={rollout.prompts}"
            )

    def check_start(self, step: int, drafter: DrafterConfig | None) -> None:
        if self.config.mixer.replay and not step:
            replay.first_folder(self.config.mixer.replay)
