"""Reads the user's own code: a folder, or a repository through Git."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from mimo_jax.envs.code.changes import is_product
from mimo_jax.envs.fields import is_path
from mimo_jax.errors import UserError
from mimo_jax.tasks.reasons import LeftOut
from mimo_jax.tasks.validation import check_size

_BUILD_FOLDERS = ("build", "dist", "node_modules")


def git(folder: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    # A hook's GIT_DIR would name another repository, and a partial clone would fetch what it lacks.
    located = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    variables = {key: value for key, value in os.environ.items() if key not in located}
    command = ["git", "-C", str(folder), "-c", "core.fsmonitor=false", *arguments]
    try:
        done = subprocess.run(
            command, input=stdin, capture_output=True, env=variables | {"GIT_NO_LAZY_FETCH": "1"}
        )
    except FileNotFoundError:
        raise UserError("building from a repository needs git; install it") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0].removeprefix("fatal: ")
        raise UserError(f"git cannot read {folder} ({said}); check the path and the revisions")
    return done.stdout


def read_folder(root: Path) -> dict[str, bytes]:
    """Reads a project's files, but never hidden or ignored ones, which is where people keep keys."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder; give the project's root")
    in_repository = any((folder / ".git").exists() for folder in (root.resolve(), *root.resolve().parents))
    listed = b""
    if in_repository and shutil.which("git"):
        listed = git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    paths = set(os.fsdecode(listed).split("\0") if listed else _walk(root))
    wanted = [
        path for path in sorted(paths) if is_path(path) and not is_product(path) and "/." not in f"/{path}"
    ]
    regular = [path for path in wanted if (root / path).is_file() and not (root / path).is_symlink()]
    try:
        check_size(sum((root / path).stat().st_size for path in regular))
        return {path: (root / path).read_bytes() for path in regular}
    except LeftOut as error:
        raise UserError(f"{root}: {error}; give a smaller folder, or have Git ignore its data") from None
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None


def _walk(root: Path) -> Iterator[str]:
    for place, folders, names in os.walk(root):
        skipped = _BUILD_FOLDERS if Path(place) == root else ()
        folders[:] = [
            name
            for name in folders
            if name[0] != "." and name not in skipped and not Path(place, name, "pyvenv.cfg").exists()
        ]
        yield from (Path(place, name).relative_to(root).as_posix() for name in names)
