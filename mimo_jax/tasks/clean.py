"""Removes from a task what could give its solution away (report, section 4.2.6)."""

import contextlib
import dataclasses
import filecmp
import json
import os
import re
import shutil
import tempfile
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from mimo_jax.data.rows import Row, fold
from mimo_jax.envs import fields
from mimo_jax.errors import UserError
from mimo_jax.tasks.leaks import history, leftovers
from mimo_jax.tasks.leaks.secrets import copies_of_hidden_files, is_about_code, written_files
from mimo_jax.tasks.workbench import Source, rows_of

_INSTALLED = "an installed copy of the project"


@dataclasses.dataclass(frozen=True)
class Cleaned:
    base: str | None  # The base commit, or None for a folder that is not a repository.
    commits: int  # The number of commits that were kept.
    references: tuple[str, ...]  # Branches, tags, remotes and stashes that were left out.
    removed: Mapping[str, str]  # What each file or folder that was left out is.
    dependencies: tuple[str, ...]  # Folders of third-party code that were kept.


def clean_repository(
    source: str | os.PathLike[str], out: str | os.PathLike[str], base: str = "HEAD"
) -> Cleaned:
    """Writes a copy of a repository that holds nothing which could give a solution away.

    The copy has the files of the commit `base`, the history up to it with its tags, its submodules, and
    folders of third-party code (such as venvs, node_modules and vendor) without their caches and without
    installed copies of the project. It has nothing else: no later commit, other branch, stash, reflog,
    remote, hook or unreachable object, no uncommitted change, and no untracked file. Files in Git LFS stay
    pointers. A folder that is no repository loses its build products, caches, logs and patches.

    Args:
      source: The repository's top folder, which is only read.
      out: A new or empty folder outside `source`.
      base: The commit to check out.

    Returns:
      A record of what was kept and what was left out.

    Raises:
      UserError: If a folder is unsuitable, the commit does not exist, or the copy fails.
    """
    root, final = Path(source).expanduser().resolve(), Path(out).expanduser().resolve()
    if not root.is_dir():
        raise UserError(f"{source} is not a folder; give the top folder of a repository")
    if final.is_relative_to(root):
        raise UserError(f"{out} is inside {source}, which is never changed; choose a folder elsewhere")
    if final.exists() and (not final.is_dir() or any(final.iterdir())):
        raise UserError(f"{out} exists already; choose a new folder")
    if base != "HEAD" and not history.is_repository(root):
        raise UserError(f"{source} is not the top of a Git repository, so it has no commit {base!r}")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".cleaning-", dir=final.parent) as drafts:
            (draft := Path(drafts, "copy")).mkdir()
            cleaned = _copy(root, draft, base)
            draft.replace(final)
    except OSError as error:
        raise UserError(f"cannot copy {source} to {out}: {error}") from error
    return cleaned


def clean_tasks(source: Source, *, split: str = "train") -> list[tuple[dict[str, Any], dict[str, str]]]:
    """Removes what could give a solution away from the files of each code task.

    Args:
      source: A file, a hub data set, `generated:NAME`, or the rows themselves.
      split: The split to read from a data set or a generator.

    Returns:
      A pair for every row: the cleaned row, and a description of each removed file or folder, by path.

    Raises:
      UserError: If the source cannot be read, or a row's files are not valid.
    """
    return [clean_row(row.values, row.origin) for row in rows_of(source, split)]


def clean_row(values: Mapping[str, Any], origin: str = "the row") -> tuple[dict[str, Any], dict[str, str]]:
    """Returns a row without the leftovers among its `files`, and a description of each removed path.

    Those are Git's folders, build products, caches, logs, patches, installed copies of the project, and
    copies of the reference or of hidden tests. A file that the reference or the tests write stays, and so
    does a log or a patch that lies among tests or that the statement names. Rows of built-in environments
    other than `code` stay as they are, since a log may be what such a task is about.
    """
    row = Row(dict(values), origin)
    if row.get("files") is None or not is_about_code(row):
        return dict(values), {}
    files, written = fields.files(row, "files"), written_files(row)
    found = leftovers.leftovers(files, named_in=str(row.get("statement") or row.get("prompt") or ""))
    is_own = _own_packages(files, lambda path: files[path].encode(errors="replace"))
    found |= {path: (top, _INSTALLED) for path in files if (top := is_own(path))}
    found = {path: (path, what) for path, what in copies_of_hidden_files(row).items()} | found
    found = {path: each for path, each in found.items() if path not in written}
    if not found:
        return dict(values), {}
    changes: dict[str, Any] = {"files": {path: text for path, text in files.items() if path not in found}}
    changes["base64"] = [path for path in fields.texts(row, "base64", required=False) if path not in found]
    return {key: changes.get(fold(key), value) for key, value in values.items()}, dict(sorted(found.values()))


def _copy(source: Path, out: Path, base: str) -> Cleaned:
    commit, commits, nested = None, 0, {}
    references: list[str] = []
    if history.is_repository(source):
        commit = history.commit_of(source, base)
        commits, references = history.copy_history(source, out, commit)
        nested = {p: c for p, c in history.submodules(out).items() if history.is_repository(source / p)}
    has_files = commit is None or (source / ".git").exists()  # A bare repository has none.
    paths = list(_walk(source, skip={".git", *nested})) if has_files else []
    removed, kept = _copy_files(source, out, paths, tracked=commit is not None)
    for path, pinned in nested.items():
        inner = _copy(source / path, out / path, pinned)
        removed |= {f"{path}/{name}": what for name, what in inner.removed.items()}
        references += [f"{path}: {name}" for name in inner.references]
    return Cleaned(
        commit, commits, tuple(references), dict(sorted(removed.items())), tuple(sorted([*kept, *nested]))
    )


def _copy_files(source: Path, out: Path, paths: list[str], tracked: bool) -> tuple[dict[str, str], set[str]]:
    """Copies what a checkout still lacks. Returns what was left out, and the folders of dependencies."""
    removed, kept, found = {}, set(), leftovers.leftovers(paths)
    regular = [path for path in paths if not (source / path).is_symlink() and (source / path).is_file()]
    is_own = _own_packages(regular, lambda path: (source / path).read_bytes())
    venvs = [path.removesuffix("/pyvenv.cfg") for path in paths if path.endswith("/pyvenv.cfg")]
    for path in paths:
        here, there = source / path, out / path
        dependency = next((v for v in venvs if path.startswith(f"{v}/")), leftovers.dependency_folder(path))
        if any((out / parent).is_symlink() or (out / parent).is_file() for parent in Path(path).parents):
            removed[path] = "not in the base commit"
        elif os.path.lexists(there):
            if not _same(here, there):
                removed[path] = "changed since the base commit"
        elif top := is_own(path):
            removed[top] = _INSTALLED
        elif path in found:
            removed[found[path][0]] = found[path][1]
        elif tracked and not dependency:
            removed[path] = "not in the base commit"
        elif here.is_symlink() or here.is_file():
            there.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(here, there, follow_symlinks=False)
            kept |= {dependency} if dependency else set()
        else:
            removed[path] = "not a regular file"
    return removed, kept


def _walk(root: Path, skip: set[str]) -> Iterator[str]:
    """Yields the path of everything but folders, without following links."""
    folders = [""]
    while folders:
        with os.scandir(root / (folder := folders.pop())) as entries:
            for entry in entries:
                if (path := folder + entry.name) in skip:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(f"{path}/")
                else:
                    yield path


def _same(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    return filecmp.cmp(one, other, shallow=False)


def _own_packages(paths: Collection[str], read: Callable[[str], bytes]) -> Callable[[str], str | None]:
    """Returns a function that gives, for a path, the installed copy of the project that holds it."""
    modules, names = leftovers.own_modules(paths), set()
    for path in paths:
        installed = leftovers.installed_path(path)
        if installed in modules and leftovers.is_copy(read(path), read(modules[installed])):
            names.add(installed.partition("/")[0])
    with contextlib.suppress(ValueError, LookupError, TypeError):
        names |= {str(json.loads(read("package.json"))["name"])} if "package.json" in paths else set()
    patterns = [re.escape(name) for name in names]
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if "pyproject.toml" in paths:  # Its metadata holds the README.
            name = tomllib.loads(read("pyproject.toml").decode())["project"]["name"]
            patterns.append(re.sub(r"[\W_]+", "[-_.]+", name) + r"-[^/-]+\.dist-info")
    own = re.compile(f"({'|'.join(patterns) or '(?!)'})(/|$)", re.IGNORECASE)

    def holder(path: str) -> str | None:
        installed = leftovers.installed_path(path) or ""
        return path[: -len(installed)] + found[1] if (found := own.match(installed)) else None

    return holder
