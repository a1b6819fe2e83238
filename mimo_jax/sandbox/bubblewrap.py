"""The default sandbox: Linux namespaces made by `bwrap`, with a supervisor (inside/keeper.py) as process 1.

Its files are in memory, and the host reaches them only through that keeper. So no link can lead to the
host's files, and there is nothing on the host to clean up.
"""

import contextlib
import errno
import functools
import os
import platform
import shutil
import socket
import weakref

from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.sandbox import launch, process, seccomp, specs, view
from mimo_jax.sandbox.base import Process, Sandbox, Spec
from mimo_jax.sandbox.inside import wire

_VARIABLES = {"PATH": view.PATH, "HOME": "/tmp", "LANG": "C.UTF-8"}


class Bubblewrap(specs.BuiltInSandbox):
    def _create(self) -> None:
        self._channel, bwrap = launch.launch(self.spec, self._limits)
        self._end = weakref.finalize(self, launch.end, self._channel, bwrap, os.getpid())

    def _furnish(self, files: specs.FirstFiles) -> None:
        self._ask([b"write", *(part for path, data, runs in files for part in (path, data, b"x" * runs))])

    def _start(self, words: list[bytes], variables: dict[str, str], seconds: float | None) -> Process:
        request = [b"start", b"%d" % len(words), *words]
        request += [specs.encode(f"{name}={value}") for name, value in (_VARIABLES | variables).items()]

        def ask_keeper(streams: tuple[int, ...]) -> _Line:
            for stream in streams:
                os.fchmod(stream, 0o666)  # Lets a command that runs as another user open /dev/stdout.
            ours, theirs = socket.socketpair()
            with theirs:
                try:
                    self._ask(request, (*streams, theirs.fileno()))
                except OSError as error:
                    # An earlier command may be the cause, so this is reported as the command's own failure.
                    os.write(streams[2], f"{error.strerror}\n".encode())
            return _Line(ours, self._end, self)

        return process.start(ask_keeper, self._limits, seconds)

    def read(self, path: str) -> bytes:
        return self._ask([b"read", specs.place(self.spec.workdir, path)], about=path)[0]

    def write(self, path: str, content: str | bytes | None) -> None:
        whole = specs.place(self.spec.workdir, path)
        request = [b"delete", whole] if content is None else [b"write", whole, specs.encode(content), b""]
        self._ask(request, about=path)

    def files(self) -> dict[str, bytes]:
        reply = self._ask([b"files"], about=self.spec.workdir)
        return dict(sorted(zip(map(specs.decode, reply[::2]), reply[1::2], strict=True)))

    def close(self) -> None:
        self._closed = True
        self._end()
        with self._lock:
            self._channel.close()

    def _ask(self, request: list[bytes], descriptors: tuple[int, ...] = (), about: str = "") -> list[bytes]:
        with self._lock:
            try:
                wire.send(self._channel, request, descriptors)
                (code, *reply), _ = wire.receive(self._channel)
            except BaseException as error:
                self._end()  # The channel is out of step after half a message.
                if isinstance(error, OSError):
                    raise OSError(errno.ESHUTDOWN, "The sandbox has ended") from error
                raise
        if int(code):
            raise OSError(int(code), reply[0].decode(), about)
        return reply


class _Line:
    """Controls one command, through a socket to the keeper. It implements `process.Control`."""

    def __init__(self, line: socket.socket, end_sandbox: weakref.finalize, owner: Sandbox) -> None:
        self.line, self.end_sandbox = line, end_sandbox
        self.owner = owner  # Keeps the sandbox alive, since garbage collection would end it.

    def fileno(self) -> int:
        return self.line.fileno()

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self.line.shutdown(socket.SHUT_WR)

    def result(self, ended: bool) -> tuple[int, str | None]:
        status = limit = ""
        with self.line, contextlib.suppress(OSError):
            if not ended:
                self.end_sandbox()
            status, _, limit = self.line.recv(64).decode().partition(" ")
        return int(status or process.KILLED), limit or None


@functools.cache
def trouble() -> str | None:
    """Returns why bubblewrap cannot make sandboxes here, with the remedy, or None if it can."""
    if platform.system() != "Linux":
        return "bubblewrap runs only on Linux"
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed (apt install bubblewrap, or dnf install bubblewrap)"
    if not seccomp.program(platform.machine()):
        return f"the bubblewrap sandbox does not support {platform.machine()} processors"
    try:
        Bubblewrap(Spec()).close()
    except (InfrastructureError, UserError) as error:
        return f"{error} (it needs user namespaces: see docs/sandboxes.md)"
    return None
