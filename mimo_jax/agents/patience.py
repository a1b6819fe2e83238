"""Lets blocking work learn that its caller has given it up, so that it makes no more calls of a model."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator

from mimo_jax.errors import InfrastructureError

_CALLERS = contextvars.ContextVar[tuple[threading.Event, ...]]("callers", default=())


@contextlib.contextmanager
def starting() -> Iterator[threading.Event]:
    """Setting the event gives up the work that is started inside, on threads that copy the context."""
    token = _CALLERS.set((*_CALLERS.get(), given_up := threading.Event()))
    try:
        yield given_up
    finally:
        _CALLERS.reset(token)


def check() -> None:
    if any(given_up.is_set() for given_up in _CALLERS.get()):
        raise InfrastructureError("its caller has stopped waiting")
