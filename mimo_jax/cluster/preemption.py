"""Turns SIGTERM into an exception at a point where the run can be saved."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Callable, Iterator


class Preempted(BaseException):
    """The run has been asked to stop. Like KeyboardInterrupt, it passes a user's `except Exception`."""


@dataclasses.dataclass
class _State:
    watched: bool = False
    requested: bool = False
    interruptible: bool = False


_state = _State()  # One for the process, as its signal handlers are.


@contextlib.contextmanager
def watch(on_signal: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Notes SIGTERM instead of dying of it. Python lets only the main thread do so."""

    def note(*_: object) -> None:
        _state.requested = True
        on_signal()
        if _state.interruptible:
            _state.interruptible = False  # A second signal must not interrupt the unwinding.
            raise Preempted

    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _state, "requested", False)
        if threading.current_thread() is threading.main_thread():
            stack.callback(
                signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, note) or signal.SIG_DFL
            )
            stack.callback(setattr, _state, "watched", False)
            _state.watched = True
        yield


def request() -> None:
    """From any thread: acts as if this process had got the signal that another one got."""
    _state.requested = True
    if _state.watched and (main := threading.main_thread().ident):
        signal.pthread_kill(main, signal.SIGTERM)


def requested() -> bool:
    return _state.requested


def check() -> None:
    """A safe point."""
    if _state.requested:
        raise Preempted


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Host-only work that may take long, and that the signal may cut short anywhere."""
    _state.interruptible = True
    try:
        check()
        yield
    finally:
        _state.interruptible = False
