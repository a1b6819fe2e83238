"""Child processes for library calls that may hang or run out of memory. Each runs worker_main.py."""

import contextlib
import json
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

from mimo_jax.errors import InfrastructureError

_MAIN = str(Path(__file__).with_name("worker_main.py"))
_Worker = subprocess.Popen[bytes]


class NotStarted(InfrastructureError):
    pass


class Died(Exception):
    """A worker ended instead of answering."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status, self.out_of_time = status, status == 1


class Workers:
    """A pool of workers, which start on demand and may be used from several threads."""

    def __init__(self, script: Path, seconds: float, concurrency: int = 1) -> None:
        self._script, self._seconds, self._slots = script, seconds, threading.BoundedSemaphore(concurrency)
        self._idle: list[_Worker] = []
        weakref.finalize(self, _end_all, self._idle)

    def ask(self, request: Any) -> Any:
        """Sends a request to a worker, and returns its reply. Raises NotStarted or Died."""
        with self._slots:
            worker, reply = self._take_idle() or self._start(), b""
            assert worker.stdin and worker.stdout
            try:
                with contextlib.suppress(BrokenPipeError):
                    worker.stdin.write(json.dumps(request).encode() + b"\n")
                    worker.stdin.flush()
                    reply = worker.stdout.readline()
                if not reply.endswith(b"\n"):
                    raise Died(worker.wait())
            except BaseException:  # Also on an interrupt, or the next request would get this reply.
                _end_all([worker])
                raise
            self._idle.append(worker)
        return json.loads(reply)

    def close(self) -> None:
        """Ends the idle workers. A later request starts a new one."""
        _end_all(self._idle)

    def _take_idle(self) -> _Worker | None:
        with contextlib.suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                _end_all([worker])
            return worker
        return None

    def _start(self) -> _Worker:
        # -P keeps the script's folder off the import path, where numbers.py would hide Python's own.
        command, pipe = [sys.executable, "-P", _MAIN, str(self._script), str(self._seconds)], subprocess.PIPE
        try:
            # In its own session, it outlasts a Ctrl-C while the run saves. It ends when its input closes.
            worker = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
            )
        except OSError as error:
            raise NotStarted(f"{self._script.name} did not start: {error}") from error
        assert worker.stdout
        if (greeting := worker.stdout.readline().decode(errors="replace").strip()) != "ready":
            _end_all([worker])
            raise NotStarted(f"{self._script.name} did not start: {greeting or 'it has ended'}")
        return worker


def _end_all(workers: list[_Worker]) -> None:
    with contextlib.suppress(IndexError):
        while worker := workers.pop():
            worker.kill()
            worker.communicate()
