"""Docker and Podman: one container for the life of a sandbox, and an `exec` for each command."""

import contextlib
import dataclasses
import errno
import os
import re
import secrets
import select
import subprocess
import tempfile
from pathlib import Path

from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.sandbox import archives, engines, process, specs
from mimo_jax.sandbox.base import Limits, Process, Spec, last_words
from mimo_jax.sandbox.children import Child, Guard
from mimo_jax.sandbox.inside import relay
from mimo_jax.sandbox.inside.keeper import SOCKETS

_PATIENCE = 120.0  # Seconds for the container to start, for its keeper to answer, and for files to pass.
_MARK = "MIMO_JAX_COMMAND"
_ENTER = 'cd "$1" 2>/dev/null || { chmod u+rwx "$1" && cd "$1"; } || exit 126; shift; exec "$@"'
# The relay ends with the last command, so every command starts it. A second copy fails harmlessly.
_RELAY = f'{_MARK}= python3 -IS -c "$1" {SOCKETS} $2 </dev/null >/dev/null 2>&1; shift 2; '
_MAKE_FOLDER = '[ -d "$1" ] || mkdir -p -m 777 "$1"'
# These exit with an errno.
_READ = f'[ -e "$1" ] || exit {errno.ENOENT}; [ -f "$1" ] || exit {errno.EINVAL}; exec cat "$1"'
_WRITE = f"""[ -d "$1" ] && [ ! -h "$1" ] && exit {errno.EISDIR}
draft="${{1%/*}}/.draft-$$"
mkdir -p "${{1%/*}}/" && cat >"$draft" || {{ rm -f "$draft"; exit {errno.EIO}; }}
if [ -h "$1" ]; then rm -f "$1"; elif [ -f "$1" ] && [ -x "$1" ]; then chmod +x "$draft"; fi
mv -f "$draft" "$1"
"""
_ERRNOS = (errno.ENOENT, errno.EINVAL, errno.EISDIR)


class Container(specs.BuiltInSandbox):
    """A sandbox run by the engine `program`. The image needs sh, tar, coreutils, and python3 for ports."""

    def __init__(self, program: str, spec: Spec) -> None:
        self._program = program
        super().__init__(spec)

    def _create(self) -> None:
        engines.fetch(self._program, str(self.spec.image))
        options = engines.run_options(self.spec, self._limits)
        self._name, self._running = f"mimo-jax-{secrets.token_hex(8)}", 0
        keeper = Path(relay.__file__).with_name("keeper.sh").read_text()
        words = [self._program, "run", f"--name={self._name}", *options, "--entrypoint=/bin/sh"]
        with tempfile.TemporaryFile() as complaints:
            self._guard = Guard('exec "$1" rm --force --volumes "$2"', self._program, self._name)
            self._client = subprocess.Popen(
                [*words, str(self.spec.image), "-c", keeper],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=complaints,
                bufsize=0,
                start_new_session=True,
            )
            try:
                if (counts := self._hear()) is None:
                    said = last_words(os.pread(complaints.fileno(), 4096, 0))
                    raise InfrastructureError(f"the image {self.spec.image} did not start: {said}")
                self._counts = counts
            except BaseException:
                self.close()
                raise

    def _furnish(self, files: specs.FirstFiles) -> None:
        needs = ["tar", "cat", "mkdir", "mv", "rm", *(["python3"] if self.spec.ports else [])]
        script = f"for need in {' '.join(needs)}; do command -v $need >/dev/null || echo $need; done; "
        try:
            for folder in sorted(self.spec.folders):
                self._script(_MAKE_FOLDER, folder, as_root=True)
            lacks = self._script(script + _MAKE_FOLDER, "", as_root=True)
        except OSError as error:
            raise InfrastructureError(f"cannot set up the image {self.spec.image}: {error}") from error
        if lacks:
            raise UserError(f"the image {self.spec.image} has no {lacks.decode().split()[0]}; add it")
        if files:
            self._script("cd / && tar -xof -", "", archives.pack(files))

    def _start(self, words: list[bytes], variables: dict[str, str], seconds: float | None) -> Process:
        options = [f"--env={name}={value}" for name, value in variables.items()]
        script, words = _ENTER, [specs.encode(self.spec.workdir), *words]
        if self.spec.ports:
            ports = " ".join(map(str, self.spec.ports)).encode()
            script, words = _RELAY + script, [Path(relay.__file__).read_bytes(), ports, *words]
        return self._exec(options, script, words, self._limits, seconds)

    def read(self, path: str) -> bytes:
        return self._script(_READ, path, most=self._limits.disk_mib << 20, as_root=True)

    def write(self, path: str, content: str | bytes | None) -> None:
        self._script('rm -f "$1"' if content is None else _WRITE, path, specs.encode(content or b""))

    def files(self) -> dict[str, bytes]:
        most = self._limits.disk_mib << 20
        packed = self._script('cd "$1" && tar -cf - .', ".", most=most + archives.OVERHEAD, as_root=True)
        return archives.unpack(packed, most)

    def close(self) -> None:
        self._closed = True
        self._guard.release()
        self._client.kill()
        with self._lock, contextlib.suppress(OSError), self._client:
            pass  # Closes its pipes, and waits for it.

    def _script(
        self, script: str, path: str, stdin: bytes = b"", most: int = 1 << 20, as_root: bool = False
    ) -> bytes:
        if self._closed:
            raise OSError(errno.ESHUTDOWN, "The sandbox has ended")
        limits = dataclasses.replace(self._limits, output_bytes=most)
        options = ["--user=0"] if as_root else []
        started = self._exec(options, script, [specs.place(self.spec.workdir, path)], limits, _PATIENCE)
        started.send(stdin)
        outcome = started.finish()
        if outcome.limit == "output":
            raise OSError(errno.EFBIG, "Larger than the sandbox's disk limit", path)
        if outcome.status in _ERRNOS and not outcome.stderr:
            raise OSError(outcome.status, os.strerror(outcome.status), path)
        if outcome.status:
            raise OSError(errno.EIO, last_words(outcome.stderr), path)
        return outcome.stdout

    def _exec(
        self, options: list[str], script: str, words: list[bytes], limits: Limits, seconds: float | None
    ) -> Process:
        mark = secrets.token_hex(8)
        head = [self._program, "exec", "--interactive", *options, f"--env={_MARK}={mark}", self._name]
        whole = [*map(specs.encode, (*head, "/bin/sh", "-c", script, "sh")), *words]

        def launch(streams: tuple[int, ...]) -> Child:
            with self._lock:
                self._running += 1
            return Child(whole, streams, lambda: self._after(mark))

        return process.start(launch, limits, seconds)

    def _after(self, mark: str) -> str | None:
        """Kills what a command left running in the container. Returns the limit that it passed, if any."""
        with self._lock:
            self._running -= 1
            try:
                assert self._client.stdin
                self._client.stdin.write(f"{mark if self._running else 'all'}\n".encode())
                counts = self._hear()
            except (OSError, ValueError):
                counts = None
            if counts is None:  # The keeper is gone, so remove the whole container.
                self._guard.release()
                return None
            (kills, refusals), self._counts = self._counts, counts
            return "memory" if counts[0] > kills else "processes" if counts[1] > refusals else None

    def _hear(self) -> tuple[int, int] | None:
        assert self._client.stdout
        pipe, said = self._client.stdout.fileno(), b""
        while not said.endswith(b"\n") and len(said) < 64:
            if not (relay.wait({pipe: select.POLLIN}, _PATIENCE) and (piece := os.read(pipe, 64))):
                return None
            said += piece
        counts = re.fullmatch(rb"(\d+) (\d+)\n", said)
        return (int(counts[1]), int(counts[2])) if counts else None
