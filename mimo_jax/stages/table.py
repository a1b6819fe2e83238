"""Every stage, in the order in which a recipe runs them."""

import pkgutil
from typing import Any

from mimo_jax.errors import UserError
from mimo_jax.stages.base import Stage

_CLASSES = (  # As "file:Class", so that a new stage is one line here.
    "audio_tokenizer:AudioTokenizer",
    "pretraining:Pretrain",
    "pretraining:Omni",
    "pretraining:Midtrain",
    "sft:Sft",
    "sft:Distill",
    "draft:Draft",
    "rl:Rl",
    "mopd:Mopd",
)
STAGES: dict[str, type[Stage[Any]]] = {
    stage.name: stage for stage in (pkgutil.resolve_name(f"mimo_jax.stages.{each}") for each in _CLASSES)
}


def stage_class(name: str) -> type[Stage[Any]]:
    if name not in STAGES:
        raise UserError(f"the run has a stage {name!r}, which this mimo-jax lacks; upgrade mimo-jax")
    return STAGES[name]


def stages_from(first: str | None) -> list[str]:
    """The names of this stage and of all later ones. With None, of all stages."""
    names = [*STAGES]
    return names[names.index(stage_class(first).name) :] if first else names
