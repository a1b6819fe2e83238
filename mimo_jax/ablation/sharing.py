"""Which of their early stages some runs have in common, judged by the keys that they set."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mimo_jax.checkpoint.store import STAGES
from mimo_jax.training.config import Config, steps_key, unsourced

# No stage before RL reads these, but for the shapes of its programs.
_OF_RL = [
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


class Variant(NamedTuple):
    """The keys that a run sets, and the config that they give."""

    keys: Mapping[str, Any]
    config: Config

    def until(self, stage: str) -> dict[str, Any]:
        """The keys of a run that ends with `stage`, and is the same up to there."""
        named = {*self.config.stages, *(_first_stage(key, self.config) for key in self.keys)}
        later = STAGES[STAGES.index(stage) + 1 :]
        return self._reaching(stage) | {steps_key(each): 0 for each in later if each in named}

    def _reaching(self, stage: str) -> dict[str, Any]:
        so_far = STAGES[: STAGES.index(stage) + 1]
        return {key: x for key, x in self.keys.items() if _first_stage(key, self.config) in so_far}

    def shares(self, other: "Variant", stage: str) -> bool:
        """Whether both go on after `stage`, and are the same up to its end."""
        if not all(stage in [*each.config.stages][:-1] for each in (self, other)):
            return False
        return self._reaching(stage) == other._reaching(stage)


def shared_stages(name: str, variants: Mapping[str, Variant]) -> list[tuple[str, str]]:
    """Each stage after which some of the others part from this one, and the first of those that share it."""
    own = variants[name]
    stages = [*own.config.stages]
    groups = [[other for other, theirs in variants.items() if own.shares(theirs, stage)] for stage in stages]
    return [
        (stage, group[0])
        for stage, group, following in zip(stages, groups, groups[1:], strict=False)
        if len(group) > 1 and group != following
    ]


def _first_stage(key: str, config: Config) -> str:
    """The first that a key may affect. What is not known to be later affects the very first."""
    key = unsourced(key)
    if any(f"{key}.".startswith(f"{own}.") for own in _OF_RL):
        return "rl"
    if key in ("draft", "draft.decay"):  # Pre-training's MTP loss reads it too.
        return "pretrain"
    if key.startswith("draft.model") and config.trains_new_drafter("sft"):
        return "sft"
    section = key.partition(".")[0]
    return section if section in STAGES else STAGES[0]
