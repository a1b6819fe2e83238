"""The order in which tasks are dispatched, with a position that a checkpoint can save."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mimo_jax.errors import UserError

_VERSION = 1


class TaskStream:
    """An endless stream of row indices: each row once an epoch, in a new order each epoch.

    Args:
      size: The number of rows, at least 1.
      seed: Decides the orders. It must not be negative.
    """

    def __init__(self, size: int, seed: int) -> None:
        import grain  # Here, because importing Grain imports JAX.

        if size < 1:
            raise UserError("there are no tasks to train on")
        if seed < 0:
            raise UserError(f"seed is {seed}; it must not be negative")
        self._identity = {"version": _VERSION, "size": int(size), "seed": int(seed)}
        # Grain shuffles epoch e with seed + e, so runs with seeds 0 and 1 would share their orders.
        scrambled = int(np.random.SeedSequence(seed).generate_state(1)[0])
        indices = grain.MapDataset.range(size).shuffle(scrambled).repeat()
        numbered = indices.map_with_index(lambda position, row: (int(position), int(row)))
        self._iterator = iter(
            numbered.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        )

    def take(self, n: int) -> list[tuple[int, int]]:
        """The next n of (position in the stream, row index)."""
        return [next(self._iterator) for _ in range(n)]

    def state(self) -> dict[str, Any]:
        """Where the stream stands, as plain JSON."""
        return {**self._identity, "iterator": self._iterator.get_state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state()` of a stream with the same size and seed."""
        for key, value in self._identity.items():
            if state.get(key) != value:
                raise UserError(
                    f"the saved data position has {key} {state.get(key)}, but this run has {value}: "
                    "resume with the original data, seed and release, or start a new run"
                )
        self._iterator.set_state(dict(state["iterator"]))
