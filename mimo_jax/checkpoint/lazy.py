"""Reads a checkpoint's arrays from TensorStore on demand, so that an export need not hold the model."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from mimo_jax import storage
from mimo_jax.checkpoint.store import Checkpoint, cause_of
from mimo_jax.model import lora


class _Item:
    """Reads one Orbax folder. Each device's shard is stored as one chunk, which can only be read whole.

    So it caches the chunks last read: those of one leaf, or of all leaves of one attention module, since an
    export joins those. To use the cache well, read leaf by leaf, and expert by expert.
    """

    def __init__(self, checkpoint: Checkpoint, item: str) -> None:
        checkpoint.check_files(item)
        self._checkpoint, self._item, self._folder = checkpoint, item, checkpoint.folder / item
        self._arrays: dict[str, Any] = {}
        self._held: dict[str, tuple[tuple[slice, ...], np.ndarray]] = {}

    def read(self, name: str, index: tuple[int, ...]) -> np.ndarray:
        try:
            return self._read(name, index)
        except ValueError as error:  # TensorStore has no errors of its own.
            raise self._checkpoint.damaged(self._item, f"{name}: {cause_of(error)}") from error

    def _read(self, name: str, index: tuple[int, ...]) -> np.ndarray:
        if name not in self._arrays:
            self._arrays[name] = self._open(name)
        array = self._arrays[name]
        axes = zip(index, array.chunk_layout.read_chunk.shape, array.shape, strict=False)
        block = tuple(slice(at - at % step, min(at - at % step + step, size)) for at, step, size in axes)
        if name not in self._held or self._held[name][0] != block:
            owner = name.partition(".attention.")[0]
            self._held = {
                k: v for k, v in self._held.items() if k != name and k.startswith(f"{owner}.attention.")
            }
            self._held[name] = block, array[block].read().result()
        return self._held[name][1][tuple(at - part.start for at, part in zip(index, block, strict=True))]

    def _open(self, name: str) -> Any:
        import tensorstore

        is_ocdbt = (self._folder / "manifest.ocdbt").exists()
        path = f"{os.fspath(self._folder)}/{'' if is_ocdbt else name}"
        place: Any = path
        if storage.is_local(self._folder):
            place = {"driver": "file", "path": os.path.abspath(path) + "/"}
        if is_ocdbt:
            place = {"driver": "ocdbt", "base": place, "path": name}
        driver = "zarr3" if self._checkpoint.checksummed else "zarr"
        # By default, a chunk that is missing would read as zeros.
        spec = {"driver": driver, "kvstore": place, "fill_missing_data_reads": False}
        return tensorstore.open(spec, read=True).result()


@dataclasses.dataclass(frozen=True)
class _Leaf:
    """A lazy array. Index it with integers, for the layer and the expert, and then with slices."""

    item: _Item
    name: str
    shape: tuple[int, ...]
    factors: Mapping[str, "_Leaf"]  # Its LoRA factors, if it has any.
    scale: float = 1.0

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        stack = tuple(at for at in index if isinstance(at, int))
        value = self.item.read(self.name, stack)
        if self.factors:
            factors = {name: factor[stack] for name, factor in self.factors.items()}
            value = np.asarray(lora.merged({"w": value}, {"w": factors}, self.scale)["w"])
        # A view would keep the whole chunk in memory.
        return np.array(value[index[len(stack) :]], np.float32)


def lazy_params(checkpoint: Checkpoint, item: str) -> dict[str, Any]:
    """Returns a tree of lazy arrays: the "policy", with any LoRA adapter merged in, or the "drafter"."""

    def leaves(item: str) -> dict[str, _Leaf]:
        stored, shapes = _Item(checkpoint, item), checkpoint.state["items"][item]
        return {name: _Leaf(stored, name, tuple(shape), {}) for name, (_, *shape) in shapes.items()}

    found = leaves(item)
    if item == "policy" and (options := checkpoint.state["progress"].get("lora")):
        for name, factor in leaves("adapter").items():
            matrix, _, which = name.rpartition(".")
            # An item of its own, or each of the two factors would evict the other.
            own = dataclasses.replace(factor, item=_Item(checkpoint, "adapter"))
            factors, scale = {**found[matrix].factors, which: own}, lora.LoraConfig(**options).scale
            found[matrix] = dataclasses.replace(found[matrix], factors=factors, scale=scale)
    return traverse_util.unflatten_dict(found, sep=".")
