"""Tells blocking work that its caller has stopped waiting, so that it makes no more calls to a model."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator

from mimo_jax.errors import InfrastructureError

_CALLERS = contextvars.ContextVar[tuple[threading.Event, ...]]("callers", default=())


@contextlib.contextmanager
def starting() -> Iterator[threading.Event]:
    """Yields an event. Once it is set, `check` raises in all work that was started inside the block."""
    token = _CALLERS.set((*_CALLERS.get(), given_up := threading.Event()))
    try:
        yield given_up
    finally:
        _CALLERS.reset(token)


def check() -> None:
    if any(given_up.is_set() for given_up in _CALLERS.get()):
        raise InfrastructureError("its caller has stopped waiting")
