"""Validation and encoding of specs, commands and paths, which the built-in sandboxes share."""

import abc
import errno
import posixpath
import threading
from collections.abc import Mapping

from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.sandbox.base import BadFiles, Command, Limits, Process, Sandbox, Spec

_LONGEST_PATH = 4095
# A string is run by bash, which is what models write, or by sh if there is no bash.
_SHELL = 'command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"'

FirstFiles = list[tuple[bytes, bytes, bool]]  # Each one's absolute path, its content, and whether it may run.


class BuiltInSandbox(Sandbox):
    """The life cycle that the built-in kinds share. A subclass's `close` sets `_closed`."""

    def __init__(self, spec: Spec) -> None:
        check(spec)
        self.spec, self._limits, self._lock = spec, spec.limits or Limits(), threading.Lock()
        self._open()

    def start(
        self, command: Command, seconds: float | None = None, variables: Mapping[str, str] | None = None
    ) -> Process:
        if self._closed:
            raise InfrastructureError("the sandbox has been closed")
        _check_variables(variables := {**self.spec.variables, **(variables or {})})
        words = ["/bin/sh", "-c", _SHELL, "sh", command] if isinstance(command, str) else command or [""]
        return self._start([encode(str(word)) for word in words], variables, seconds)

    def reset(self) -> None:
        self.close()
        self._open()

    @abc.abstractmethod
    def _start(self, words: list[bytes], variables: dict[str, str], seconds: float | None) -> Process: ...

    @abc.abstractmethod
    def _create(self) -> None:
        """Makes the sandbox, without the spec's files."""

    @abc.abstractmethod
    def _furnish(self, files: FirstFiles) -> None: ...

    def _open(self) -> None:
        files = first_files(self.spec)
        try:
            self._create()
        except OSError as error:
            raise InfrastructureError(f"cannot start a sandbox: {error}") from error
        self._closed = False
        try:
            self._furnish(files)
        except BaseException as error:
            self.close()
            if not isinstance(error, OSError):
                raise
            if error.errno == errno.ESHUTDOWN:
                raise InfrastructureError("the sandbox ended as it began") from error
            remedy = "; raise sandbox.limits.disk_mib" if error.errno == errno.ENOSPC else ""
            raise BadFiles(f"a task's files cannot go in its sandbox: {error.strerror}{remedy}") from None


def encode(text: str | bytes) -> bytes:
    """Encodes any text. A name from `decode` gets its bytes back, and other lone surrogates become "?"."""
    if isinstance(text, bytes):
        return text
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


def decode(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def place(workdir: str, path: str) -> bytes:
    """Returns the absolute path as bytes. Raises OSError if no file could have that name."""
    whole = encode(posixpath.join(workdir, path))
    if b"\0" in whole:
        raise OSError(errno.EINVAL, "A path cannot hold a null character", path)
    if len(whole) > _LONGEST_PATH:
        raise OSError(errno.ENAMETOOLONG, "File name too long", path[:100])
    return whole


def first_files(spec: Spec) -> FirstFiles:
    """If both `a` and `a/b` are files, the later one wins, so a verifier's files can cover a policy's."""
    kept: dict[bytes, tuple[bytes, bytes, bool]] = {}
    folders: set[bytes] = set()
    for name, content in reversed(list(spec.files.items())):
        try:
            path = posixpath.normpath(place(spec.workdir, name))
        except OSError as error:
            raise BadFiles(f"the file {name!r:.100} cannot go in a sandbox: {error.strerror}") from None
        parents = {path[:end] for end in range(1, len(path)) if path[end : end + 1] == b"/"}
        if path not in kept and path not in folders and not any(parent in kept for parent in parents):
            kept[path] = path, encode(content), name in spec.executables
            folders |= parents
    return list(kept.values())


def _check_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name or not isinstance(value, str):
            raise UserError(
                f"a sandbox cannot have the variable {name!r} = {value!r:.60}; give a name and text"
            )


def check(spec: Spec) -> None:
    for path in (spec.workdir, *spec.folders, *spec.mounts):
        if not path.startswith("/") or not path.strip("/") or ".." in path.split("/") or "\0" in path:
            raise UserError(f"{path!r} is no place in a sandbox; give an absolute path such as /workspace")
    for source in (*spec.mounts.values(), *spec.ports.values()):
        if not source.exists():
            raise UserError(f"cannot mount {source} in a sandbox: no such file or folder")
    for port in spec.ports:
        if not 1024 <= port <= 65535:
            raise UserError(f"a sandbox cannot listen on port {port}; choose one from 1024 to 65535")
    _check_variables(spec.variables)
