"""Every stage, in the order in which a recipe runs them."""

import pkgutil
from typing import Any

from mimo_jax.errors import UserError
from mimo_jax.stages.base import Stage

_CLASSES = (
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


def stages_from(first: str | None) -> list[str]:
    """The names of this stage and of all later ones. With None, of all stages."""
    names = [*STAGES]
    if first is not None and first not in STAGES:
        raise UserError(f"the run has reached a stage {first!r}, which this mimo-jax lacks; upgrade mimo-jax")
    return names[names.index(first) :] if first else names
