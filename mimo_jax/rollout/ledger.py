"""Keeps a source's position in its data, so that a restart neither skips nor repeats a task."""

from collections.abc import Mapping
from typing import Any

from mimo_jax.data.stream import TaskStream


class Ledger:
    """A task is *open* from its dispatch until a step trains, rejects or expires its group."""

    def __init__(self, size: int, seed: int) -> None:
        self._stream = TaskStream(size, seed)
        self.open: dict[int, int] = {}  # Position in the stream → row.
        self._again: dict[int, None] = {}  # The open tasks that wait to be dispatched, in order.
        self.taken = 0

    def take(self) -> tuple[int, int]:
        """Returns the position in the stream, and the row, of the next task to dispatch."""
        if not self._again:
            self.reach(self.taken)
        del self._again[position := next(iter(self._again))]
        return position, self.open[position]

    def reach(self, position: int) -> None:
        """Opens every task up to this one."""
        for new, row in self._stream.take(position + 1 - self.taken):
            self.open[new], self._again[new], self.taken = row, None, new + 1

    def waits(self, position: int) -> bool:
        return position in self._again

    def claim(self, position: int) -> None:
        """Marks a task as dispatched, because a stored group replaces its rollouts."""
        del self._again[position]

    def close(self, position: int) -> None:
        del self.open[position]

    def state(self) -> dict[str, Any]:
        return {"stream": self._stream.state(), "taken": self.taken, "open": [*map(list, self.open.items())]}

    def restore(self, state: Mapping[str, Any]) -> None:
        """The tasks that were open in `state` are dispatched again."""
        self._stream.restore(state["stream"])
        self.taken, self.open = state["taken"], dict(state["open"])
        self._again = dict.fromkeys(self.open)
