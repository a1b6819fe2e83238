"""The interface of sandboxes. All of it blocks, and may be called from any thread."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol, Self

from mimo_jax.errors import UserError

WORKDIR = "/workspace"

Command = str | Sequence[str]  # Text is for the shell.
Files = Mapping[str, str | bytes]  # By path, relative to the working folder.


class BadFiles(UserError, OSError):
    """A Spec's files do not fit in a sandbox. Whoever makes one from a policy's files catches OSError."""


@dataclasses.dataclass(frozen=True)
class Limits:
    seconds: float = 30.0  # Of one command.
    memory_mib: int = 1024  # Resident, of all processes together.
    processes: int = 128
    output_bytes: int = 1 << 20  # Of one command.
    disk_mib: int = 512


@dataclasses.dataclass(frozen=True)
class Spec:
    """A sandbox's fixed first state. It has no network, and none of the host's environment."""

    files: Files = dataclasses.field(default_factory=dict)
    executables: frozenset[str] = frozenset()  # Among the files.
    image: str | None = None
    workdir: str = WORKDIR
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    mounts: Mapping[str, Path] = dataclasses.field(default_factory=dict)  # The host's, read-only, by place.
    # Ports of the sandbox's own loopback, each leading to a Unix socket of the host.
    ports: Mapping[int, Path] = dataclasses.field(default_factory=dict)
    limits: Limits | None = None  # By default, the config's.


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: int
    stdout: bytes
    stderr: bytes
    limit: Literal["time", "memory", "processes", "output"] | None = None  # The one that ended it.


def last_words(output: bytes) -> str:
    """The end of a command's output on one line, for a message."""
    return " ".join(output.decode(errors="replace").split())[-300:]


class Process(Protocol):
    """A command under way, to talk to in lines."""

    def send(self, data: bytes) -> None:
        """Writes to its standard input. If it has ended, or does not read, the data is dropped."""

    def readline(self, seconds: float | None = None) -> bytes:
        """A line of its standard output; empty once it has ended, which passing `seconds` brings about."""

    def finish(self) -> Outcome:
        """Closes its input, and waits for it within its limits. `stdout` is what `readline` has not taken."""

    def kill(self) -> None: ...


class Sandbox(abc.ABC):
    """Files last from one command to the next. A fault of the sandbox itself is an InfrastructureError."""

    spec: Spec

    @abc.abstractmethod
    def start(
        self, command: Command, seconds: float | None = None, variables: Mapping[str, str] | None = None
    ) -> Process:
        """Starts a command in the working folder. What it starts ends with it."""

    def run(
        self,
        command: Command,
        stdin: bytes = b"",
        seconds: float | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> Outcome:
        process = self.start(command, seconds, variables)
        process.send(stdin)
        return process.finish()

    @abc.abstractmethod
    def read(self, path: str) -> bytes:
        """A regular file, as the sandbox sees it. Raises OSError."""

    @abc.abstractmethod
    def write(self, path: str, content: str | bytes | None) -> None:
        """Writes a file, with its folders; None deletes it. Raises OSError."""

    @abc.abstractmethod
    def files(self) -> dict[str, bytes]:
        """The regular files of the working folder. Raises OSError if they are over the limits."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Goes back to `spec`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends what runs, even for another thread, and leaves nothing behind."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


Sandboxes = Callable[[Spec], Sandbox]
