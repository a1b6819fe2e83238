"""Builds the arguments of `bwrap` that decide which of the host's files a sandbox sees."""

import functools
import os
import re
import sys
from pathlib import Path, PurePosixPath

from mimo_jax.errors import UserError
from mimo_jax.sandbox.base import Spec
from mimo_jax.sandbox.inside.keeper import SOCKETS, USER

_LINKS = "/run/sandbox/bin"
PATH = f"{_LINKS}:/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin"
TEXTS = {
    "/etc/passwd": f"root:x:0:0::/:/bin/sh\nsandbox:x:{USER}:{USER}::/tmp:/bin/sh\n",
    "/etc/group": f"root:x:0:\nsandbox:x:{USER}:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n",
}
_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64")
# Without these, programs do not find their libraries, their fonts or each other.
_SETTINGS = ("ld.so.cache", "ld-musl-*", "alternatives", "fonts", "chromium", "chromium.d", "java-*")
_SYSTEM_PYTHON = Path("/usr/bin/python3")

Step = tuple[str, ...]  # An option of bwrap, with the place in the sandbox last.


@functools.cache
def python() -> Path:
    """Returns the sandbox's Python: the system's, or our own base interpreter if that is missing or old."""
    system = _SYSTEM_PYTHON.resolve()
    version = re.fullmatch(r"python3\.(\d+)", system.name)
    if version and int(version[1]) >= 11 and system.is_relative_to("/usr") and system.exists():
        return system
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def arguments(spec: Spec, disk_bytes: int | None, texts: dict[str, int]) -> list[str]:
    """Returns bwrap's file options. `texts` maps each path of TEXTS to a descriptor with its content."""
    writable = ("/tmp", "/dev/shm", *sorted((spec.workdir, *spec.folders)))  # Outer folders come first.
    size = ("--size", str(disk_bytes)) if disk_bytes else ()
    steps = [*_system(), *_private(), ("--proc", "/proc"), ("--dev", "/dev")]
    steps += [("--file", str(descriptor), path) for path, descriptor in texts.items()]
    steps += [(*size, "--tmpfs", folder) for folder in writable]
    steps += _installation(interpreter := python())
    steps += [("--symlink", str(interpreter), f"{_LINKS}/{name}") for name in ("python", "python3")]
    for source in spec.mounts.values():
        if (source / "pyvenv.cfg").is_file():
            steps += _interpreter_of(source)
    steps += [("--ro-bind", str(source), path) for path, source in sorted(spec.mounts.items())]
    steps += [("--ro-bind", str(source), f"{SOCKETS}/{port}") for port, source in spec.ports.items()]
    words, made = [], {"/", "/usr", "/dev"}
    for step in dict.fromkeys(steps):
        for parent in _parents(step[-1]):
            if parent not in made:  # bwrap would close it to all but its owner.
                words += ["--dir", parent]
            made.add(parent)
        words += step
    masks = sorted({step[-1] for step in steps if step[0] == "--tmpfs"}.difference(writable))
    return words + [word for folder in (*masks, "/dev", "/") for word in ("--remount-ro", folder)]


def check_open_to_all(spec: Spec) -> None:
    """Refuses mounts that others cannot read, since root's sandboxes run as another user."""
    for source in spec.mounts.values():
        wanted = 0o005 if source.is_dir() else 0o004
        if source.stat().st_mode & wanted != wanted:
            raise UserError(
                f"root's sandboxes run as nobody, who cannot read {source}: chmod -R o+rX {source}"
            )


@functools.lru_cache(maxsize=256)
def _parents(path: str) -> tuple[str, ...]:
    return tuple(map(str, reversed(PurePosixPath(path).parents)))


@functools.cache
def _system() -> tuple[Step, ...]:
    folders = [path for name in _SYSTEM if (path := Path("/", name)).exists()]
    links = [("--symlink", os.readlink(path), str(path)) for path in folders if path.is_symlink()]
    settings = [path for pattern in _SETTINGS for path in sorted(Path("/etc").glob(pattern)) if path.exists()]
    bound = [path for path in folders if not path.is_symlink()] + settings
    return (*(("--ro-bind", str(path), str(path)) for path in bound), *links)


def _private() -> list[Step]:
    """Hides the user's own folders that lie under /usr, as /usr/src/app does in many images."""
    own = os.getcwd(), os.path.expanduser("~"), os.path.dirname(os.path.dirname(__file__)), "/usr/local/etc"
    return _masks(frozenset(os.path.realpath(path) for path in own if os.path.isdir(path)), python())


@functools.lru_cache(maxsize=1)
def _masks(folders: frozenset[str], interpreter: Path) -> list[Step]:
    needed = [interpreter, *(Path("/usr", name) for name in (*_SYSTEM, "share", "include", "local/bin"))]
    hidden = {path for path in map(Path, folders) if path.is_relative_to("/usr")}
    hidden = {path for path in hidden if not any(each.is_relative_to(path) for each in needed)}
    return [("--tmpfs", str(path)) for path in sorted(hidden) if hidden.isdisjoint(path.parents)]


def _installation(interpreter: Path) -> list[Step]:
    """Mounts a Python from outside /usr, with its libraries but without its packages.

    It stays at its own path, which is built into it.
    """
    if interpreter.is_relative_to("/usr"):
        return []
    libraries = interpreter.parents[1] / "lib"
    packages = [
        ("--tmpfs", str(path)) for path in {p.resolve() for p in libraries.glob("python3*/site-packages")}
    ]
    return [*(("--ro-bind", str(path), str(path)) for path in (interpreter, libraries)), *packages]


def _interpreter_of(venv: Path) -> list[Step]:
    link = venv.resolve() / "bin" / "python3"
    if not link.exists():
        raise UserError(f"the virtual environment {venv} has lost its Python; make it again")
    interpreter, named = link.resolve(), link
    while named.is_relative_to(venv.resolve()) and named.is_symlink():
        named = named.parent / os.readlink(named)
    if interpreter.is_relative_to(venv.resolve()):  # A copy, which finds its libraries by pyvenv.cfg.
        home = re.search(r"^home\s*=\s*(.+)$", (venv / "pyvenv.cfg").read_text(), re.MULTILINE)
        return _installation(Path(home[1], "python3").resolve()) if home else []
    if named == interpreter or named.parts[1] in _SYSTEM:
        return _installation(interpreter)
    return [*_installation(interpreter), ("--symlink", str(interpreter), str(named))]
