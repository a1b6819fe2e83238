"""The interface of sandboxes. Every method blocks, and may be called from any thread."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol, Self

from mimo_jax.errors import UserError

WORKDIR = "/workspace"

Command = str | Sequence[str]  # A string is run by the shell, and a sequence is a program's arguments.
Files = Mapping[str, str | bytes]  # By path, relative to the working folder.


class BadFiles(UserError, OSError):
    """A Spec's files do not fit in a sandbox. It is also an OSError, for graders of a policy's files."""


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a sandbox may use. A command that passes a limit is killed, but a full disk only fails writes."""

    seconds: float = 30.0  # The wall-clock time of one command.
    memory_mib: int = 1024  # The resident memory of all processes together.
    processes: int = 128  # Threads count too.
    output_bytes: int = 1 << 20  # One command's standard output and error together.
    disk_mib: int = 512  # For each writable folder.


@dataclasses.dataclass(frozen=True)
class Spec:
    """A sandbox's initial state. It never has a network, or any of the host's environment variables.

    Attributes:
      files: The contents of its files, by path: relative to `workdir`, or absolute in one of `folders`.
      executables: The paths among `files` that may be run.
      image: A container image, which needs Docker or Podman.
      workdir: The absolute path of the folder in which commands start.
      variables: Environment variables for every command.
      mounts: Files or folders of the host to show read-only, by their path in the sandbox.
      ports: Unix sockets of the host, by the port of the sandbox's own loopback that leads to each.
      limits: Its limits. If None, those of the config apply.
      folders: The absolute paths of further writable folders, outside `workdir` and /tmp.
      image_if_any: An image that the config's sandbox uses if it runs images anyway, and else goes without.
    """

    files: Files = dataclasses.field(default_factory=dict)
    executables: frozenset[str] = frozenset()
    image: str | None = None
    workdir: str = WORKDIR
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    mounts: Mapping[str, Path] = dataclasses.field(default_factory=dict)
    ports: Mapping[int, Path] = dataclasses.field(default_factory=dict)
    limits: Limits | None = None
    folders: tuple[str, ...] = ()
    image_if_any: str | None = None


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: int
    stdout: bytes
    stderr: bytes
    limit: Literal["time", "memory", "processes", "output"] | None = None  # The limit that killed it.


def last_words(output: bytes) -> str:
    """Returns the end of a command's output on one line, for an error message."""
    return " ".join(output.decode(errors="replace").split())[-300:]


class Process(Protocol):
    """A running command, with which the caller exchanges lines."""

    def send(self, data: bytes) -> None:
        """Writes to its standard input. If it has ended, or does not read, the data is dropped."""

    def readline(self, seconds: float | None = None) -> bytes:
        """Returns the next line of output, or b"" at its end. After `seconds`, it kills the command."""

    def finish(self) -> Outcome:
        """Closes its input and waits for it to end. The outcome has the output that is still unread."""

    def kill(self) -> None: ...


class Sandbox(abc.ABC):
    """An isolated place to run a policy's code. Files last between commands, and processes do not.

    Use it in a `with` block. A subclass takes a `SandboxSpec`, and keeps it as `spec`. Paths are absolute,
    or relative to `spec.workdir`.
    """

    spec: Spec

    @abc.abstractmethod
    def start(
        self, command: Command, seconds: float | None = None, variables: Mapping[str, str] | None = None
    ) -> Process:
        """Starts a command in the working folder. Any processes that it starts end with it.

        Args:
          command: A string for the shell, or a program and its arguments.
          seconds: Its wall-clock limit. By default, that of `spec.limits`.
          variables: Environment variables, in addition to those of `spec`.

        Returns:
          The running command. If it fails or passes a limit, its outcome says so, and nothing is raised.

        Raises:
          InfrastructureError: If the sandbox is closed, or the host is out of resources.
        """

    def run(
        self,
        command: Command,
        stdin: bytes = b"",
        seconds: float | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> Outcome:
        """Runs a command as `start` does, sends it `stdin`, and returns its outcome once it has ended."""
        process = self.start(command, seconds, variables)
        process.send(stdin)
        return process.finish()

    @abc.abstractmethod
    def read(self, path: str) -> bytes:
        """Returns the content of the regular file at `path`. Raises OSError if it cannot be read."""

    @abc.abstractmethod
    def write(self, path: str, content: str | bytes | None) -> None:
        """Writes a file and makes its folders, or deletes it if `content` is None. Raises OSError."""

    @abc.abstractmethod
    def files(self) -> dict[str, bytes]:
        """Returns the working folder's regular files by path. Raises OSError if they pass the limits."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Ends all commands, and restores the initial state that `spec` describes."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends all commands, including those of other threads, and removes all files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


Sandboxes = Callable[[Spec], Sandbox]
