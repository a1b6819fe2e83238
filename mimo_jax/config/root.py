"""The root of a training config: the shared keys, a section for each stage, and the runs that follow."""

import dataclasses
import functools
import operator
from typing import Any, TypeVar

from mimo_jax.config.run_references import in_order, named_runs
from mimo_jax.errors import UserError, require_plain_names
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.stages.base import Need, Stage
from mimo_jax.stages.shared_config import SharedConfig
from mimo_jax.stages.table import STAGES, stage_class, stages_from

FIRST_RUN = "main"
_Class = TypeVar("_Class", bound=type)


def _with_stage_sections(root: _Class) -> _Class:
    """Adds a field for each stage's section. The type checker knows none, so only their stages read them."""
    sections = {name: stage.section for name, stage in STAGES.items() if stage.section}
    root.__annotations__ = sections | root.__annotations__
    for name, section in sections.items():
        setattr(root, name, dataclasses.field(default_factory=section))
    return root


@dataclasses.dataclass(frozen=True)
@_with_stage_sections
class Config(SharedConfig):
    """A recipe: it runs each stage that has steps, and `then` further runs."""

    then: dict[str, "Config | None"] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_plain_names("then", self.then)
        for name in STAGES:
            self.stage(name).check_keys()
        _ = self.later_runs

    def stage(self, name: str) -> Stage[Any]:
        return stage_class(name)(self)

    @property
    def stages(self) -> dict[str, Stage[Any]]:
        """The stages that run, in order."""
        return self.stages_from(None)

    def stages_from(self, first: str | None) -> dict[str, Stage[Any]]:
        return {name: stage for name in stages_from(first) if (stage := self.stage(name)).steps}

    def needs(self, source: SourceConfig, first: str | None = None) -> Need:
        """What the stages from `first` on need from the source."""
        needs = (stage.needs(source) for stage in self.stages_from(first).values())
        return functools.reduce(operator.or_, needs, Need.NOTHING)

    @property
    def texts(self) -> list[tuple[str, str | None]]:
        """The distinct (text, column) pairs that the stages learn from."""
        return [*dict.fromkeys(pair for stage in self.stages.values() for pair in stage.texts())]

    def backbone_in(self, stage: str | None, model: ModelConfig) -> ModelConfig:
        """The backbone's config in a stage or, with None, after the last."""
        later = stages_from(stage)[1:] if stage else ()
        for name, each in self.stages.items():
            if name not in later:
                model = each.changed_backbone(model)
        return model

    def last_drafter(self, model: ModelConfig, drafter: DrafterConfig | None) -> DrafterConfig | None:
        """The drafter that the stages leave, if the model comes with this one."""
        for stage in self.stages.values():
            drafter = stage.trained_drafter(model, drafter) or drafter
        return drafter

    @property
    def later_runs(self) -> dict[str, "Config"]:
        """Each follows the runs whose models it names. Ties go by name, as a ConfigDict has no order."""
        runs = {name: run for name, run in sorted(self.then.items()) if run is not None}
        for name, run in runs.items():
            if run.then or name == FIRST_RUN:
                raise UserError(f"then.{name} may neither have its own `then`, nor be called {FIRST_RUN}")
        needs = {FIRST_RUN: [], **{name: run._named_runs() for name, run in runs.items()}}
        return {name: runs[name] for name in in_order(needs, "then.", "run") if name != FIRST_RUN}

    def _named_runs(self) -> list[str]:
        teachers = [own.teacher.model for own in self.mixture.values()]
        return named_runs([self.model.source, self.model.tokenizer, *teachers])
