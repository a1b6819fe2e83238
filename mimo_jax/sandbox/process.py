"""A running command in any kind of sandbox: its pipes, and the limits on its time and output."""

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from mimo_jax.errors import InfrastructureError
from mimo_jax.sandbox.base import Limits, Outcome
from mimo_jax.sandbox.inside.relay import wait

KILLED = 137  # As a shell reports SIGKILL.
_GRACE = 30.0  # Seconds that a command may take to die.


class Control(Protocol):
    """The operations on one running command, which each kind of sandbox provides."""

    def fileno(self) -> int:
        """Returns a descriptor that becomes readable when the command has ended."""

    def stop(self) -> None:
        """Asks the command to end, without waiting for it."""

    def result(self, ended: bool) -> tuple[int, Any]:
        """Returns the exit status and the limit passed. `ended` is False if `stop` had no effect."""


def start(launch: Callable[[tuple[int, ...]], Control], limits: Limits, seconds: float | None) -> "Piped":
    """Makes a command's pipes, and calls `launch` with its standard input, output and error."""
    ends: list[int] = []
    kept: tuple[int, ...] = ()
    try:
        for _ in range(4):
            ends += os.pipe()
        stdin, feed, out, stdout, err, stderr, alarm, bell = ends
        seconds = limits.seconds if seconds is None else seconds
        ours = feed, out, err, alarm, bell
        started = Piped(launch((stdin, stdout, stderr)), ours, seconds, limits.output_bytes)
        kept = ours
        return started
    except OSError as error:
        raise InfrastructureError(f"cannot start a command: {error}") from error
    finally:
        for end in set(ends).difference(kept):
            os.close(end)


class Piped:
    """Implements `Process`. A thread serves the pipes, so the limits hold even if nobody is waiting."""

    def __init__(self, control: Control, pipes: tuple[int, ...], seconds: float, most: int) -> None:
        self._control, self._deadline, self._room = control, time.monotonic() + seconds, most
        self._feed: int | None = pipes[0]
        self._unsent, self._stdout, self._stderr = bytearray(), bytearray(), bytearray()
        self._open = {pipes[1]: self._stdout, pipes[2]: self._stderr}
        self._consumed = 0  # How much of the standard output `readline` has returned.
        self._closing = self._stopped = False
        self._limit: Any = None
        self._status: int | None = None
        self._changed = threading.Condition()
        self._alarm, self._bell = pipes[3:]  # To wake the thread.
        for descriptor in pipes:
            os.set_blocking(descriptor, False)
        threading.Thread(target=self._tend, name="sandbox command", daemon=True).start()

    @property
    def ended(self) -> bool:
        return self._status is not None

    def send(self, data: bytes) -> None:
        with self._changed:
            if self._feed is not None and not self._closing:
                self._unsent += data
                self._ring()

    def readline(self, seconds: float | None = None) -> bytes:
        with self._changed:
            if not self._changed.wait_for(lambda: self._line_end() or self._status is not None, seconds):
                self._stop("time")
                self._changed.wait_for(lambda: self._status is not None)
                return b""
            start, self._consumed = self._consumed, self._line_end() or len(self._stdout)
            return bytes(self._stdout[start : self._consumed])

    def finish(self) -> Outcome:
        with self._changed:
            self._closing = True
            self._ring()
            try:
                self._changed.wait_for(lambda: self._status is not None)
            finally:
                self._stop(None)  # On Ctrl-C.
            assert self._status is not None
            stdout = bytes(self._stdout[self._consumed :])
            return Outcome(self._status, stdout, bytes(self._stderr), self._limit)

    def kill(self) -> None:
        with self._changed:
            self._stop(None)
            self._changed.wait_for(lambda: self._status is not None)

    def _line_end(self) -> int:
        return self._stdout.find(b"\n", self._consumed) + 1

    def _ring(self) -> None:
        if self._status is None:
            with contextlib.suppress(BlockingIOError):
                os.write(self._bell, b".")

    def _stop(self, limit: str | None) -> None:
        if self._status is None and not self._stopped:
            self._stopped, self._limit, self._deadline = True, limit, time.monotonic() + _GRACE
            self._control.stop()
            self._ring()

    def _tend(self) -> None:
        status, limit = KILLED, None
        try:
            status, limit = self._control.result(self._pump())
        finally:
            with self._changed:
                self._stopped = True
                for pipe in list(self._open):
                    while self._take(pipe):
                        pass
                self._close_feed()
                for descriptor in (*self._open, self._alarm, self._bell):
                    os.close(descriptor)
                self._limit = self._limit or limit
                self._status = KILLED if self._limit else status
                self._changed.notify_all()

    def _pump(self) -> bool:
        """Moves data until the command ends. Returns False if it does not end even after being stopped."""
        ending = self._control.fileno()
        while True:
            with self._changed:
                if self._closing and not self._unsent:
                    self._close_feed()
                events = dict.fromkeys((ending, self._alarm, *self._open), select.POLLIN)
                if self._feed is not None and self._unsent:
                    events[self._feed] = select.POLLOUT
            ready = wait(events, min(self._deadline - time.monotonic(), 3600))
            with self._changed:
                if ending in ready:
                    self._stopped = True
                    return True
                for descriptor in ready:
                    if descriptor == self._alarm:
                        os.read(descriptor, 1 << 16)
                    elif descriptor == self._feed:
                        self._give(descriptor)
                    else:
                        self._take(descriptor)
                if time.monotonic() >= self._deadline:
                    if self._stopped:
                        return False
                    self._stop("time")

    def _give(self, feed: int) -> None:
        try:
            del self._unsent[: os.write(feed, self._unsent[: 1 << 16])]
        except BlockingIOError:
            pass
        except OSError:
            self._close_feed()

    def _take(self, pipe: int) -> bool:
        """Reads once from an output pipe, and returns whether it may have more."""
        try:
            data = os.read(pipe, 1 << 16)
        except BlockingIOError:
            return False
        self._open[pipe] += data[: self._room]
        self._changed.notify_all()
        over, self._room = len(data) > self._room, max(self._room - len(data), 0)
        if over:
            self._stop("output")
            self._limit = self._limit or "output"
        if over or not data:
            del self._open[pipe]
            os.close(pipe)
        return pipe in self._open

    def _close_feed(self) -> None:
        if self._feed is not None:
            os.close(self._feed)
            self._feed = None
            self._unsent.clear()
