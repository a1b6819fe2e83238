"""Which of their early stages some runs have in common, judged by the keys that they set."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mimo_jax.config.root import Config
from mimo_jax.stages.shared_config import unsourced
from mimo_jax.stages.table import STAGES, stages_from


class Variant(NamedTuple):
    """The keys that a run sets, and the config that they give."""

    keys: Mapping[str, Any]
    config: Config

    def until(self, stage: str) -> dict[str, Any]:
        """The keys of a run that ends with `stage`, and is the same up to there."""
        named = {*self.config.stages, *(_first_stage(key, self.config) for key in self.keys)}
        later = stages_from(stage)[1:]
        return self._reaching(stage) | {STAGES[each].key("steps"): 0 for each in later if each in named}

    def _reaching(self, stage: str) -> dict[str, Any]:
        later = stages_from(stage)[1:]
        return {key: x for key, x in self.keys.items() if _first_stage(key, self.config) not in later}

    def shares(self, other: "Variant", stage: str) -> bool:
        """Whether both go on after `stage`, and are the same up to its end."""
        if not all(stage in [*each.config.stages][:-1] for each in (self, other)):
            return False
        return self._reaching(stage) == other._reaching(stage)


def shared_stages(name: str, variants: Mapping[str, Variant]) -> list[tuple[str, str]]:
    """Each stage after which some other runs diverge from this one, with the first run that shares it."""
    own = variants[name]
    stages = [*own.config.stages]
    groups = [[other for other, theirs in variants.items() if own.shares(theirs, stage)] for stage in stages]
    return [
        (stage, group[0])
        for stage, group, following in zip(stages, groups, groups[1:], strict=False)
        if len(group) > 1 and group != following
    ]


def _first_stage(key: str, config: Config) -> str:
    """The first stage that a key may affect. A key that no stage claims may affect the very first."""
    return next((name for name in STAGES if config.stage(name).claims(unsourced(key))), next(iter(STAGES)))
