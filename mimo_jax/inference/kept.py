"""Keeps a model's weights and compiled programs from call to call."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator
from typing import Any

from etils import epath

from mimo_jax import runtime, storage
from mimo_jax.device_memory import REMEDIES
from mimo_jax.errors import UserError
from mimo_jax.inference.exporting import weight_files
from mimo_jax.inference.opened import SLOTS, Opened, Path
from mimo_jax.loaded.model import LoadedModel
from mimo_jax.loaded.stored import check_memory
from mimo_jax.sampling.capacity import Capacity
from mimo_jax.sampling.engine import Engine

# The sizes with which the engine starts. Each doubles when a call needs more.
_SEQUENCE_TOKENS = 2048
_CACHE_TOKENS = 16384  # Of each lane.
_FEWEST_SLOTS = 2


def _doubled(size: int, needed: int) -> int:
    return size << ((needed - 1) // size).bit_length()


class Kept(Opened):
    """It reads all that it needs at once, since its run may move on."""

    def __init__(self, model: Path, **loading: Any) -> None:
        super().__init__(model, **loading)
        if (folder := self.source.folder) and storage.is_local(folder):  # The process may change its folder.
            self.source = dataclasses.replace(self.source, folder=epath.Path(os.path.abspath(folder)))
        self._files = weight_files(self.source)
        for source in (None, *(self.run.sources if self.run else ())):
            self.as_trained(source)
        self._loaded: LoadedModel | None = self._load(self._capacity_for(1, 1, 1))
        self._in_use = threading.Lock()
        self._roomy: Capacity | None = None  # The sizes whose programs have all been compiled.
        self._ready: Capacity | None = None  # Those of the caches, if the last call left them whole.

    def scorer(self) -> LoadedModel:
        if self._loaded is None:
            raise UserError(f"{self.name} has been closed; load it again")
        return self._loaded

    @contextlib.contextmanager
    def engine(self, sequences: int, longest: int, new: int, exact: bool = False) -> Iterator[Engine]:
        loaded, needed = self.scorer(), self._capacity_for(sequences, longest, new)
        if self._in_use.locked():  # Waiting would never end if the caller is that evaluation's reward.
            raise UserError(f"{self.name} is already sampling; it takes one call at a time")
        with self._in_use:
            capacity = self._first_to_fit([] if exact else self._with_room(needed), needed)
            # A call that is cut short may lose the caches, since each program consumes those it is given.
            ready, self._ready = self._ready, None
            if capacity != ready:
                loaded.resize(capacity)
            if capacity not in (needed, self._roomy):
                loaded.engine.warm_up()
                self._roomy = capacity
            yield loaded.engine
            loaded.engine.clear()
            self._ready = capacity

    def _with_room(self, needed: Capacity) -> list[Capacity]:
        """Sizes that serve most calls, with ever smaller caches. Ticks compute only the live slots."""
        least, lanes = self._roomy or needed, needed.lanes
        tokens = _doubled(_SEQUENCE_TOKENS, max(needed.max_tokens, least.max_tokens))
        tokens = min(tokens, self.card.config.max_positions)
        full = Capacity.of(self.spec, lanes * SLOTS, tokens - 1, 1, min_slots=lanes * _FEWEST_SLOTS)
        usual = self._roomy.pages if self._roomy else full.pages_for(_CACHE_TOKENS)
        fewest = min(max(needed.pages, full.table_width + 1), full.pages)
        pages = min(_doubled(usual, fewest), full.pages)
        return [dataclasses.replace(full, pages=pages >> n) for n in range((pages // fewest).bit_length())]

    def _first_to_fit(self, roomy: list[Capacity], needed: Capacity) -> Capacity:
        """A cache that is larger than needed must fit twice, since the programs need memory too."""
        for capacity in roomy:
            with contextlib.suppress(UserError):
                if capacity != self._roomy:
                    check_memory(self.spec, dataclasses.replace(capacity, pages=2 * capacity.pages), "")
                return capacity
        if needed != self._ready:
            check_memory(self.spec, needed, REMEDIES["sample"])
        return needed

    def check_files(self) -> None:
        """The devices hold rounded and repacked weights, so an export reads the files again."""
        if weight_files(self.source) != self._files:
            raise UserError(
                f"cannot export {self.source.checkpoint or self.name}: its files were removed or changed"
                " after it was loaded, and memory holds only the weights as prepared for sampling; export"
                " sooner, or have the run keep the checkpoint with checkpoint.keep or checkpoint.keep_every"
            )

    def close(self) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded is not None:
            loaded.release()
            runtime.release_freed_memory()
