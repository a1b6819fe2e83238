"""Pages and rings in the hosts' memory (report, section 6.4). Each host keeps its own devices' shards.

A copy is started in one call and finished in a later one, so that it travels while the devices decode.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from mimo_jax import hosts
from mimo_jax import mesh as mesh_lib
from mimo_jax.sampling import programs
from mimo_jax.sampling.state import STATE_SPECS, Spec

Cache = Literal["pages", "slots", "prompts"]  # The pool, the slots' rings, and the prompt rows' rings.

_LAYOUTS: dict[Cache, Any] = {
    "pages": STATE_SPECS.pages,
    "slots": STATE_SPECS.rings,
    "prompts": STATE_SPECS.rings,
}
_AT_A_TIME = {"pages": 16, "slots": 2, "prompts": 1}  # Rows of each lane, in one program.
_MAX_LEAVING = 16  # Copies under way hold device memory.
_NO_ROW = np.iinfo(np.int32).max


class Copy(NamedTuple):
    cache: Cache
    lane: int
    row: int
    key: int  # Its key in the host's store.


@dataclasses.dataclass
class Transfers:
    """What the engine wants done before the next program runs, in this order."""

    reset: bool = False  # Whether to drop all that the hosts hold.
    saves: list[Copy] = dataclasses.field(default_factory=list)
    loads: list[Copy] = dataclasses.field(default_factory=list)
    discards: list[int] = dataclasses.field(default_factory=list)


class Mover:
    """The engine's side of offloading: it queues transfers, and gives each saved row a key."""

    def __init__(self) -> None:
        self._transfers, self._keys = Transfers(reset=True), itertools.count()
        self.arriving = False  # Whether a load has been asked for, and is not finished.

    def save(self, cache: Cache, lane: int, row: int) -> int:
        self._transfers.saves.append(Copy(cache, lane, row, next(self._keys)))
        return self._transfers.saves[-1].key

    def load(self, cache: Cache, lane: int, row: int, key: int) -> None:
        self._transfers.loads.append(Copy(cache, lane, row, key))
        self.arriving = True

    def discard(self, key: int | None) -> None:
        if key is not None:
            self._transfers.discards.append(key)

    def pop(self) -> Transfers | None:
        transfers, self._transfers = self._transfers, Transfers()
        return None if transfers == self._transfers else transfers


class _Batch(NamedTuple):
    cache: Cache
    rows: jax.Array  # Lane by lane.
    keys: list[list[int]]  # For each lane.


class HostStore:
    """The replica's side of offloading: it runs the transfers, and holds the saved rows."""

    def __init__(self, spec: Spec, mesh: Mesh, lanes: int) -> None:
        self._spec, self._mesh, self._lanes = spec, mesh, lanes
        self._rehearsed = False
        self.clear()

    def clear(self) -> None:
        self._held: dict[int, dict[tuple[int, jax.Device], np.ndarray]] = {}  # By key, leaf and device.
        self._leaving: collections.deque[tuple[_Batch, Any]] = collections.deque()
        self._arriving: list[tuple[_Batch, Any]] = []

    def start(self, transfers: Transfers, caches: dict[Cache, Any]) -> None:
        if transfers.reset:
            self.clear()
        if transfers.saves and not self._rehearsed:
            self._rehearse(caches)
        for batch in self._batches(transfers.saves, caches):
            values = programs.read(self._spec, _LAYOUTS[batch.cache], caches[batch.cache], batch.rows)
            for leaf in jax.tree.leaves(values):
                for shard in leaf.addressable_shards:
                    shard.data.copy_to_host_async()
            self._held |= {key: {} for keys in batch.keys for key in keys}
            self._leaving.append((batch, values))
            self.settle(_MAX_LEAVING)
        for batch in self._batches(transfers.loads, caches):
            self._arriving.append((batch, self._upload(batch, caches[batch.cache])))
        for key in transfers.discards:
            self._held.pop(key, None)

    def _rehearse(self, caches: dict[Cache, Any]) -> None:
        """Runs an empty copy of each cache in both directions, so that none has to compile mid-run."""
        for cache in [cache for cache, tree in caches.items() if tree]:
            batch, layout = self._batch(cache, [[]] * self._lanes), _LAYOUTS[cache]
            programs.read(self._spec, layout, caches[cache], batch.rows)
            values = self._upload(batch, caches[cache])
            caches[cache] = programs.write(self._spec, layout, caches[cache], batch.rows, values)
        self._rehearsed = True

    def settle(self, spared: int = 0) -> None:
        """Finishes the copies to the host, except for the latest `spared`."""
        while len(self._leaving) > spared:
            batch, values = self._leaving.popleft()
            for number, leaf in enumerate(jax.tree.leaves(values)):
                for shard in leaf.addressable_shards:
                    data = np.asarray(shard.data)
                    for place, key in enumerate(_own_keys(batch, shard.index)):
                        if key in self._held:  # Unless it was discarded on the way.
                            self._held[key][number, shard.device] = data[:, place].copy()

    def land(self, caches: dict[Cache, Any]) -> None:
        """Writes what has been loaded into `caches`."""
        arriving, self._arriving = self._arriving, []
        for (cache, rows, _), values in arriving:
            caches[cache] = programs.write(self._spec, _LAYOUTS[cache], caches[cache], rows, values)

    def _batches(self, copies: list[Copy], caches: dict[Cache, Any]) -> Iterator[_Batch]:
        for cache, tree in caches.items():
            if not tree:  # A model without global layers still counts pages.
                continue
            by_lane: list[list[Copy]] = [[] for _ in range(self._lanes)]
            for copy in copies:
                if copy.cache == cache:
                    by_lane[copy.lane].append(copy)
            size = _AT_A_TIME[cache]
            for start in range(0, max(map(len, by_lane)), size):
                yield self._batch(cache, [lane[start : start + size] for lane in by_lane])

    def _batch(self, cache: Cache, parts: list[list[Copy]]) -> _Batch:
        rows = [[copy.row for copy in part] + [_NO_ROW] * (_AT_A_TIME[cache] - len(part)) for part in parts]
        placed = hosts.place(np.array(rows, np.int32).ravel(), mesh_lib.sharding(self._mesh, "batch"))
        return _Batch(cache, placed, [[copy.key for copy in part] for part in parts])

    def _upload(self, batch: _Batch, like: Any) -> Any:
        wanted = {key for keys in batch.keys for key in keys}
        if any(wanted.intersection(keys) for leaving, _ in self._leaving for keys in leaving.keys):
            self.settle()
        sharding = NamedSharding(self._mesh, _LAYOUTS[batch.cache])

        def upload(number: int, leaf: jax.Array) -> jax.Array:
            shape, shards = (leaf.shape[0], len(batch.rows), *leaf.shape[2:]), []
            for device, index in sharding.addressable_devices_indices_map(shape).items():
                shard = np.zeros(sharding.shard_shape(shape), leaf.dtype)
                for place, key in enumerate(_own_keys(batch, index)):
                    shard[:, place] = self._held[key][number, device]
                shards.append(jax.device_put(shard, device))
            return jax.make_array_from_single_device_arrays(shape, sharding, shards)

        leaves, structure = jax.tree.flatten(like)
        return jax.tree.unflatten(structure, itertools.starmap(upload, enumerate(leaves)))


def _own_keys(batch: _Batch, index: Any) -> list[int]:
    """The keys of the lane whose rows the shard at `index` holds."""
    return batch.keys[(index[1].start or 0) // _AT_A_TIME[batch.cache]]
