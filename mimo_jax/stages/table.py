"""Every stage, in the order in which a recipe runs them."""

from typing import Any

from mimo_jax.errors import UserError
from mimo_jax.stages.audio_tokenizer import AudioTokenizer
from mimo_jax.stages.base import Stage
from mimo_jax.stages.draft import Draft
from mimo_jax.stages.mopd import Mopd
from mimo_jax.stages.pretraining import Midtrain, Omni, Pretrain
from mimo_jax.stages.rl import Rl
from mimo_jax.stages.sft import Distill, Sft

STAGES: dict[str, type[Stage[Any]]] = {
    stage.name: stage for stage in (AudioTokenizer, Pretrain, Omni, Midtrain, Sft, Distill, Draft, Rl, Mopd)
}


def stage_class(name: str) -> type[Stage[Any]]:
    if name not in STAGES:
        raise UserError(f"the run has a stage {name!r}, which this mimo-jax lacks; upgrade mimo-jax")
    return STAGES[name]


def stages_from(first: str | None) -> list[str]:
    """The names of this stage and of all later ones. With None, of all stages."""
    names = [*STAGES]
    return names[names.index(stage_class(first).name) :] if first else names
