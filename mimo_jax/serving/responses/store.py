"""Keeps the latest responses, so that a request can name its history and need not send it again."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from mimo_jax.serving.errors import ApiError

_BOOKKEEPING_BYTES = 128  # What Python adds to each string of an entry, rounded up.
_ADVICE = "it was not stored, or has been dropped; send the whole history in input"


class Stored(NamedTuple):
    """One response, as JSON. It holds only its own turn, so a dialogue takes linear memory."""

    previous: str | None
    inputs: list[bytes]
    outputs: dict[str, bytes]  # By their ids.
    response: bytes

    @property
    def size(self) -> int:
        return sum(len(x) + _BOOKKEEPING_BYTES for x in (*self.inputs, *self.outputs.values(), self.response))


def item_id(prefix: str, response_id: str, number: int) -> str:
    """An item's id holds its response's, by which the store finds it."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{number}"


class Store:
    """Past `max_bytes`, it drops the responses that were used longest ago. Use it from one thread."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._stored = collections.OrderedDict[str, Stored]()

    def keep(self, id: str, stored: Stored) -> None:
        self._stored[id] = stored
        self._bytes += stored.size
        while self._bytes > self._max_bytes:
            self._bytes -= self._stored.popitem(last=False)[1].size

    def response(self, id: str) -> bytes:
        if (stored := self._used(id)) is None:
            raise ApiError(404, f"The response {id!r:.100} is not stored", code="response_not_found")
        return stored.response

    def delete(self, id: str) -> None:
        self.response(id)
        self._bytes -= self._stored.pop(id).size

    def history(self, id: str | None) -> list[bytes]:
        """All items up to the end of this response."""
        turns = []
        while id is not None:
            if (stored := self._used(id)) is None:
                message = f"Previous response with id {id!r:.100} not found: {_ADVICE}"
                raise ApiError(400, message, "previous_response_id", "previous_response_not_found")
            turns.append(stored)
            id = stored.previous
        return [item for stored in reversed(turns) for item in (*stored.inputs, *stored.outputs.values())]

    def items(self, ids: Iterable[str]) -> list[bytes]:
        found = []
        for id in ids:
            stored = self._used("resp_" + id.partition("_")[2].partition("_")[0])
            if stored is None or id not in stored.outputs:
                raise ApiError(
                    404, f"Item with id {id!r:.100} not found: {_ADVICE}", "input", "item_not_found"
                )
            found.append(stored.outputs[id])
        return found

    def _used(self, id: str) -> Stored | None:
        if id in self._stored:
            self._stored.move_to_end(id)
        return self._stored.get(id)
