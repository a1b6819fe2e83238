"""Child processes on the host, which run a sandbox's commands or clean up after it."""

import contextlib
import errno
import os
import secrets
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mimo_jax.errors import InfrastructureError

# Errors that are the command's own fault, as opposed to the machine running out of a resource.
_ITS_OWN = (errno.E2BIG, errno.EACCES, errno.ENOENT, errno.ENOEXEC, errno.ENOTDIR, errno.ENAMETOOLONG)


class Child:
    """Controls a command that runs as a process group on the host. `after` returns the limit it passed."""

    def __init__(
        self, words: Sequence[bytes], streams: Sequence[int], after: Callable[[], str | None], **options: Any
    ) -> None:
        self._after, self._status, self._process = after, 126, None
        self._ended, tell = os.pipe()
        stdin, stdout, stderr = streams
        try:
            self._process = subprocess.Popen(
                words, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True, **options
            )
        except (OSError, ValueError) as error:
            os.close(tell)
            if isinstance(error, OSError) and error.errno not in _ITS_OWN:
                os.close(self._ended)
                after()
                raise InfrastructureError(f"cannot start a command: {error}") from error
            self._status = 127 if isinstance(error, FileNotFoundError) else 126  # As in a shell.
            os.write(stderr, f"{error!s:.300}\n".encode(errors="replace"))
        else:
            threading.Thread(target=self._wait, args=(self._process, tell), daemon=True).start()

    def fileno(self) -> int:
        return self._ended

    def stop(self) -> None:
        if self._process and self._process.returncode is None:
            _kill_group(self._process.pid)

    def result(self, ended: bool) -> tuple[int, str | None]:
        os.close(self._ended)
        return self._status, self._after()

    def _wait(self, process: subprocess.Popen[bytes], tell: int) -> None:
        status = process.wait()
        self._status = status if status >= 0 else 128 - status
        _kill_group(process.pid)
        os.close(tell)


class Guard:
    """Runs a shell script on `release`, or when this process ends in any other way."""

    def __init__(self, script: str, *arguments: str) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; {script}", "guard", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def release(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError), self._process.stdin as stdin:
            stdin.write(b"\n")  # A forked copy of this process may hold the pipe open.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(120)


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    """Yields a folder that is removed even if this process is killed, since its guard starts first."""
    folder = os.path.join(tempfile.gettempdir(), f"mimo-jax-{secrets.token_hex(6)}")
    guard = Guard('rm -rf "$1"', folder)
    try:
        os.mkdir(folder, 0o700)
        yield folder
    finally:
        guard.release()


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
