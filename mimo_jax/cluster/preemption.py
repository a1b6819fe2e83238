"""Turns SIGTERM and Ctrl-C into an exception at a point where the run can be saved."""

import contextlib
import dataclasses
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

_ECHO_SECONDS = 0.5  # Launchers such as `timeout` pass on a Ctrl-C that the process has also got itself.


class Preempted(BaseException):
    """The run has been asked to stop. Like KeyboardInterrupt, it passes a user's `except Exception`."""


class Terminated(SystemExit):
    """Ends a program with status 0, after a run has been saved on SIGTERM."""


@dataclasses.dataclass
class _State:
    watched: bool = False
    cause: int = 0  # The first signal, at this process or another.
    pressed: float | None = None  # When Ctrl-C first reached this process.
    interruptible: bool = False


_state = _State()  # One for the process, as its signal handlers are.


@contextlib.contextmanager
def watch(on_signal: Callable[[int], object] = lambda _: None) -> Iterator[None]:
    """Records SIGTERM and Ctrl-C during the block instead of exiting. That works only on the main thread."""

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT:
            _count_press()
        _state.cause = _state.cause or number
        on_signal(number)
        if _state.interruptible:
            _state.interruptible = False  # A second signal must not interrupt the unwinding.
            raise Preempted

    with contextlib.ExitStack() as stack:
        stack.callback(vars(_state).update, cause=0, pressed=None)
        if threading.current_thread() is threading.main_thread():
            # A shell has its background jobs ignore the Ctrl-C that is meant for the foreground.
            ignores = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
            for number in (signal.SIGTERM,) if ignores else (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
            stack.callback(setattr, _state, "watched", False)
            _state.watched = True
        yield


def _count_press() -> None:
    if _state.pressed is None:
        _state.pressed = time.monotonic()
        with contextlib.suppress(OSError):  # Not through `sys.stderr`, whose lock this thread may hold.
            os.write(2, b"\nSaving and stopping. A second Ctrl-C leaves at once, without saving.\n")
    elif time.monotonic() - _state.pressed > _ECHO_SECONDS:
        raise KeyboardInterrupt


def request(cause: int = signal.SIGTERM) -> None:
    """Acts as if this process had received the signal that a peer received. Any thread may call it."""
    _state.cause = _state.cause or cause
    if _state.watched and (main := threading.main_thread().ident):
        signal.pthread_kill(main, signal.SIGTERM)  # Never SIGINT, which could count as a second Ctrl-C.


def requested() -> int:
    """The signal that has asked for a stop, or 0."""
    return _state.cause


def ending(cause: int) -> BaseException:
    """Returns the exception to raise once the run is saved, so that it does not look finished."""
    return KeyboardInterrupt() if cause == signal.SIGINT else Terminated()


def check() -> None:
    """Raises Preempted if a stop was requested. Call it only where the run can be saved."""
    if _state.cause:
        raise Preempted


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Lets a signal raise Preempted anywhere in the block, which must not use the devices."""
    before, _state.interruptible = _state.interruptible, True
    try:
        check()
        yield
    finally:
        _state.interruptible &= before
