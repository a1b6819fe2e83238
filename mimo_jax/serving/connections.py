"""Limits how many connections a server holds, and how long it waits for a client on each.

uvicorn's own `limit_concurrency` keeps every connection open, and its keep-alive timer neither runs before
the first request nor survives a single byte of the next.
"""

import asyncio
import sys
from typing import Any

from starlette.requests import Request
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from mimo_jax.serving.errors import ApiError
from mimo_jax.serving.http import LEAST_BYTES_A_SECOND, refusal

IDLE_SECONDS = 75  # Longer than clients keep a connection, so that none is closed just as it is reused.
_GRACE_SECONDS = 2  # For a client to send its request, even when the server is full.
_BEING_REFUSED = 64  # This many connections past the limit get a 503. Any more are just closed.


def within_open_files(wanted: int) -> int:
    """Caps the connections, so that a quarter of the process's file limit is left for other work."""
    if sys.platform == "win32":
        return wanted
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return wanted if files == resource.RLIM_INFINITY else min(wanted, files * 3 // 4)


class Connection(H11Protocol):
    """One client's connection. At the `limit`, a new one displaces the one that has idled longest."""

    def __init__(self, limit: int, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._limit, self._patience = limit, IDLE_SECONDS
        self._since, self._unsent = 0.0, 0  # The time and the bytes still to send, when the timer was set.
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self._limit + _BEING_REFUSED:
            return self._drop()
        if len(self.connections) > self._limit and not self._displace():
            self.app = self._refuse
            self._patience = _GRACE_SECONDS
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._watch()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    async def _refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        message = f"The server has all its {self._limit} connections in use; try again shortly"
        error = ApiError(503, message, code="too_many_connections")
        await refusal(Request(scope), error, {"Connection": "close", "Retry-After": "1"})(
            scope, receive, send
        )

    @property
    def _between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _displace(self) -> bool:
        """Closes the oldest connection that is idle, or whose request has still not arrived whole."""
        before = self.loop.time() - _GRACE_SECONDS
        waiting = [
            other
            for other in self.connections
            if isinstance(other, Connection) and other is not self and other._since < before
            if (other._between_requests or other.cycle.more_body)
            and not other.transport.get_write_buffer_size()
        ]
        if waiting:
            min(waiting, key=lambda other: other._since)._drop()
        return bool(waiting)

    def _drop(self) -> None:
        self.connections.discard(self)  # At once, since more may be accepted before the loop reports it lost.
        self.transport.abort()

    def _watch(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._since, self._unsent = self.loop.time(), self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(self._patience, self._expire)

    def _expire(self) -> None:
        """Drops the connection, unless its request is being served or its client is reading the answer."""
        taken = self._unsent - self.transport.get_write_buffer_size()
        is_served = not (self._between_requests or self.flow.write_paused)
        if is_served or taken >= LEAST_BYTES_A_SECOND * self._patience:
            self._watch()
        else:
            self._drop()
