"""What a call needs of a model: its card, its run's settings, an engine and a scorer."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from mimo_jax import runtime, sections
from mimo_jax.checkpoint.huggingface import ModelCard
from mimo_jax.checkpoint.sources import ModelSource, open_model
from mimo_jax.config.root import Config
from mimo_jax.config.stored import as_trained, overridden, stored_config
from mimo_jax.data.row_options import RowOptions
from mimo_jax.device_memory import REMEDIES
from mimo_jax.errors import UserError
from mimo_jax.loaded.model import LoadedModel
from mimo_jax.loaded.stored import DTYPE, Draft, check_memory, load_for_scoring, load_with_sampler, spec_for
from mimo_jax.mesh import MeshConfig
from mimo_jax.sampling.capacity import Capacity
from mimo_jax.sampling.engine import Engine
from mimo_jax.sampling.state import Spec

Path = str | os.PathLike[str]
SLOTS = 32
_SLOT_TOKENS = 1 << 16  # Fewer slots for long sequences, so that the caches stay within this.


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Puts `mesh` where the config has it, so that both are read alike and their errors name it."""

    mesh: MeshConfig


class Opened:
    """A model that is loaded for one call, at that call's sizes, once its inputs have been checked."""

    def __init__(
        self,
        model: Path,
        *,
        dtype: str = DTYPE,
        mesh: Mapping[str, int] | None = None,
        draft: Draft = False,
        draft_fp8: bool = False,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise UserError(f"the model is {model!r:.60}; give a hub id or a path. A loaded one has methods")
        runtime.start()
        self._axes = sections.checked(_Layout, {"mesh": sections.plain({} if mesh is None else mesh)}).mesh
        self.name, self._mesh = os.fspath(model), mesh
        self._dtype, self._draft, self._draft_fp8 = dtype, draft, draft_fp8
        self._prompting: dict[str | None, RowOptions] = {}

    @functools.cached_property
    def source(self) -> ModelSource:
        """Finding it may mean a download, so a call checks its own options first."""
        return open_model(self.name)

    @property
    def card(self) -> ModelCard:
        return self.source.card

    @functools.cached_property
    def spec(self) -> Spec:
        return spec_for(self.source, self._dtype, self._draft, self._draft_fp8, self._axes)

    def beside(self, other: Path) -> "Opened":
        """Another model, with the same type and mesh. It may have no drafter, so it samples without."""
        return Opened(other, dtype=self._dtype, mesh=self._mesh)

    @functools.cached_property
    def run(self) -> Config | None:
        """The config that trained it, if it is a workdir's."""
        return stored_config(self.source.checkpoint) if self.source.checkpoint else None

    def as_trained(self, source: str | None) -> RowOptions:
        if source not in self._prompting:
            self._prompting[source] = as_trained(self.source.checkpoint, source)
        return self._prompting[source]

    def row_options(
        self,
        *,
        source: str | None = None,
        system_prompt: str | None = None,
        prompt_format: str | None = None,
        prompt_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> RowOptions:
        return overridden(
            self.as_trained(source),
            system_prompt=system_prompt,
            prompt_format=prompt_format,
            prompt_template=prompt_template,
            chat_template_kwargs=chat_template_kwargs,
        )

    def scorer(self) -> LoadedModel:
        return load_for_scoring(self.source, self.spec)

    @contextlib.contextmanager
    def engine(self, sequences: int, longest: int, new: int, exact: bool = False) -> Iterator[Engine]:
        """An engine for so many sequences, of `longest` + `new` tokens. Unless `exact`, it may be larger."""
        loaded = self._load(self._capacity_for(sequences, longest, new))
        try:
            yield loaded.engine
        finally:
            loaded.release()

    def _capacity_for(self, sequences: int, longest: int, new: int) -> Capacity:
        lanes = self.spec.execution.shards("batch")
        slots = min(sequences, lanes * SLOTS, lanes * (_SLOT_TOKENS // (longest + new) + 1))
        return Capacity.of(self.spec, slots, longest, new)

    def _load(self, capacity: Capacity) -> LoadedModel:
        check_memory(self.spec, capacity, REMEDIES["sample"])
        return load_with_sampler(self.source, self.spec, capacity, self._draft_fp8, self._draft == "auto")
