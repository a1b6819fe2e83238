"""The order in which tasks are dispatched, with a position that a checkpoint can save."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mimo_jax.errors import UserError

_VERSION = 1


def shuffled(size: int, seed: int | Sequence[int]) -> Any:
    """An endless Grain data set of the numbers below `size`, in a new order each epoch."""
    import grain  # Here, because importing Grain imports JAX.

    # Grain shuffles epoch e with seed + e, so runs with seeds 0 and 1 would share their orders.
    scrambled = int(np.random.SeedSequence(seed).generate_state(1)[0])
    return grain.MapDataset.range(size).shuffle(scrambled).repeat()


class TaskStream:
    """An endless stream of row indices: each row once an epoch, in a new order each epoch.

    Args:
      size: The number of rows, at least 1.
      seed: Decides the orders. It must not be negative.
    """

    def __init__(self, size: int, seed: int) -> None:
        if size < 1:
            raise UserError("there are no tasks to train on")
        if seed < 0:
            raise UserError(f"seed is {seed}; it must not be negative")
        self._identity = {"version": _VERSION, "size": int(size), "seed": int(seed)}
        self._rows, self._next = shuffled(size, seed), 0

    def take(self, n: int) -> list[tuple[int, int]]:
        """The next n of (position in the stream, row index)."""
        self._next += len(positions := range(self._next, self._next + n))
        return [(position, int(self._rows[position])) for position in positions]

    def state(self) -> dict[str, Any]:
        """Where the stream stands, as plain JSON."""
        return {**self._identity, "iterator": {"next_index": self._next}}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state()` of a stream with the same size and seed."""
        for key, value in self._identity.items():
            if state.get(key) != value:
                raise UserError(
                    f"the saved data position has {key} {state.get(key)}, but this run has {value}: "
                    "resume with the original data, seed and release, or start a new run"
                )
        self._next = state["iterator"]["next_index"]
