"""`unsafe_host`: no sandbox at all. Commands run as the user, in a temporary folder.

They can read, change and reach whatever the user can. Only time and output are limited.
"""

import errno
import os
import sys
import tempfile
from pathlib import Path

from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.sandbox import process, specs
from mimo_jax.sandbox.base import Process
from mimo_jax.sandbox.children import Child, Guard
from mimo_jax.sandbox.inside import files


class UnsafeHost(specs.BuiltInSandbox):
    def _create(self) -> None:
        spec = self.spec
        moved = any(Path(place) != source for place, source in spec.mounts.items())
        needs = {"an image": spec.image, "a port": spec.ports, "a mount": moved, "a folder": spec.folders}
        for need, needed in needs.items():
            if needed:
                raise UserError(
                    f"a task needs {need}, which unsafe_host cannot give; choose another sandbox.name"
                )
        self._started: list[process.Piped] = []
        self._home = os.path.realpath(tempfile.mkdtemp(prefix="mimo-jax-"))
        self._guard = Guard('chmod -R u+rwx "$1"; rm -rf "$1"', self._home)
        self._folder = os.path.join(self._home, "workspace")

    def _furnish(self, first: specs.FirstFiles) -> None:
        os.mkdir(self._folder)
        for path, content, executable in first:
            files.write(self._place(specs.decode(path)), content, executable)

    def _start(self, words: list[bytes], variables: dict[str, str], seconds: float | None) -> Process:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        own = {"PATH": path, "HOME": self._home, "TMPDIR": self._home, "LANG": "C.UTF-8"}
        options = {"cwd": self._folder, "env": own | variables}

        def launch(streams: tuple[int, ...]) -> Child:
            return Child(words, streams, lambda: None, **options)

        with self._lock:
            if self._closed:  # By another thread, just now. Nothing would end this command.
                raise InfrastructureError("the sandbox has been closed")
            started = process.start(launch, self._limits, seconds)
            self._started = [*(each for each in self._started if not each.ended), started]
        return started

    def read(self, path: str) -> bytes:
        return files.read(self._place(path, follow=True), self._limits.disk_mib << 20)

    def write(self, path: str, content: str | bytes | None) -> None:
        if content is None:
            files.delete(self._place(path))
        else:
            files.write(self._place(path), specs.encode(content))

    def files(self) -> dict[str, bytes]:
        found = files.collect(self._place(".", follow=True), self._limits.disk_mib << 20)
        return {specs.decode(path): found[path] for path in sorted(found)}

    def close(self) -> None:
        with self._lock:
            started, self._started, self._closed = self._started, [], True
        for each in started:
            each.kill()
        self._guard.release()

    def _place(self, path: str, follow: bool = False) -> bytes:
        """Maps a path under `spec.workdir` to the temporary folder. Refuses one that leads out of it."""
        if self._closed:
            raise OSError(errno.ESHUTDOWN, "The sandbox has ended")
        root = os.fsencode(self._folder)
        inner = os.path.relpath(specs.place(self.spec.workdir, path), os.fsencode(self.spec.workdir))
        whole = specs.place(self._folder, path if path.startswith(self._folder) else specs.decode(inner))
        try:
            folder, name = (whole, b"") if follow else os.path.split(whole)
            whole = os.path.normpath(os.path.join(os.path.realpath(folder), name))
        except RecursionError:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path) from None
        if os.path.commonpath([root, whole]) != root:
            raise OSError(errno.EACCES, "Outside the working folder", path)
        return whole
