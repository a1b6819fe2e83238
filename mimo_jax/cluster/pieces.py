"""Cuts a host array into the parts that each process's devices hold, so that only those are sent to it."""

import dataclasses
from typing import Any

import jax
import numpy as np

_Bounds = tuple[tuple[int, int], ...]


def _bounds(index: tuple[slice, ...], shape: tuple[int, ...]) -> _Bounds:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


@dataclasses.dataclass(frozen=True)
class Pieces:
    """Stands in for the whole array in `hosts.place`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    held: dict[_Bounds, np.ndarray]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return self.held[_bounds(index, self.shape)]


def cut(array: np.ndarray, sharding: Any) -> dict[int, Pieces]:
    """Returns the pieces by `jax.process_index()`. A piece that a process holds twice is there once."""
    held: dict[int, dict[_Bounds, np.ndarray]] = {}
    for device, index in sharding.devices_indices_map(array.shape).items():
        held.setdefault(device.process_index, {})[_bounds(index, array.shape)] = array[index]
    return {process: Pieces(array.shape, array.dtype, pieces) for process, pieces in held.items()}


def cut_tree(tree: Any, shardings: Any) -> dict[int, Any]:
    """Applies `cut` to each leaf. `shardings` may be a prefix of `tree`."""
    leaves, structure = jax.tree.leaves(tree), jax.tree.structure(tree)
    layouts = jax.tree.leaves(jax.tree.broadcast(shardings, tree))
    cuts = [cut(np.asarray(leaf), layout) for leaf, layout in zip(leaves, layouts, strict=True)]
    return {process: jax.tree.unflatten(structure, [each[process] for each in cuts]) for process in cuts[0]}
