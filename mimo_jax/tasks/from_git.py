"""Builds repair tasks from the commits of a local Git repository (report, section 4.2.1)."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mimo_jax.envs.code.changes import is_product, is_setting, is_test, is_test_module
from mimo_jax.envs.code.repair_rows import RepairTask
from mimo_jax.envs.fields import is_path
from mimo_jax.errors import UserError
from mimo_jax.tasks import statements
from mimo_jax.tasks.projects import git
from mimo_jax.tasks.reasons import LeftOut, Results
from mimo_jax.tasks.validation import build_each, check_runner, check_size, validated_row
from mimo_jax.tasks.workbench import Workbench

_PROSE = (".md", ".rst")
_MESSAGE = ("log", "-1", "--no-show-signature", "--encoding=UTF-8", "--format=%B")

Listing = dict[str, tuple[str, int]]  # Each file's object and size.


def build_from_commits(
    bench: Workbench,
    repository: str | os.PathLike[str],
    *,
    revisions: str | Sequence[str] = "HEAD",
    limit: int | None = None,
    runner: str = "pytest",
    image: str | None = None,
) -> Results:
    """Builds a repair task from each commit that changes both source and tests, newest first.

    Args:
      bench: The workbench. If it has a model, that rewrites each commit's message as an issue.
      repository: The repository's folder, which is only read.
      revisions: As for `git log`: `v1..v2`, or `HASH^!` for one commit. Several are taken in turn.
      limit: The most rows to make.
      runner: "pytest" or "unittest".
      image: A container image to run the tests in.

    Returns:
      An iterator with a dict for each commit: its `id`, and its `row` or the `reason` why it has none.

    Raises:
      UserError: If Git cannot read the revisions, they hold no commit, or the runner is unknown.
    """
    check_runner(runner)
    folder, parents = Path(repository).expanduser(), {}
    for revision in [revisions] if isinstance(revisions, str) else revisions:
        for line in git(folder, "rev-list", "--parents", "--end-of-options", revision, "--").splitlines():
            commit, *others = line.decode().split()
            parents[commit] = others
    if not parents:
        raise UserError(f"{folder} has no commit in {revisions!r}; give a range such as HEAD~20..HEAD")

    def row(identifier: str, commit: str) -> dict[str, Any]:
        if len(parents[commit]) != 1:
            raise LeftOut("it is a merge" if parents[commit] else "it has no parent")
        files, tests, reference = _split(folder, parents[commit][0], commit)
        statement = statements.from_message(git(folder, *_MESSAGE, commit, "--").decode(errors="replace"))
        task = RepairTask(statement, files, tests, reference=reference, runner=runner, image=image)
        made = validated_row(bench.sandboxes, identifier, task)
        if client := bench.client:
            statement = statements.rewritten(client, statement, files, reference, tests, made["fail_to_pass"])
        return made | {"statement": statement + statements.needed_names(files, reference, tests)}

    name = folder.resolve().name
    return build_each(row, {f"{name}-{commit[:12]}": [commit] for commit in parents}, limit)


def _split(
    folder: Path, parent: str, commit: str
) -> tuple[dict[str, bytes], dict[str, bytes], dict[str, bytes | None]]:
    """Returns the files before the commit, the tests and settings that it writes, and its other changes."""
    before, after = _listing(folder, parent), _listing(folder, commit)
    changed = [path for path in sorted(before.keys() | after.keys()) if before.get(path) != after.get(path)]
    source = [path for path in changed if not is_test(path) and not is_setting(path)]
    if not any(is_test_module(path) and path in after for path in changed):
        raise LeftOut("it changes no test module")
    if all(path.endswith(_PROSE) for path in source):
        raise LeftOut("it changes no source")
    check_size(max(sum(size for _, size in listing.values()) for listing in (before, after)))
    written = _contents(folder, {path: after[path] for path in changed if path in after})
    tests = {path: content for path, content in written.items() if path not in source}
    return _contents(folder, before), tests, {path: written.get(path) for path in source}


def _listing(folder: Path, commit: str) -> Listing:
    """Lists a commit's regular files, leaving out links and submodules."""
    listing = {}
    for entry in filter(None, git(folder, "ls-tree", "-r", "-l", "-z", commit).split(b"\0")):
        facts, _, path = os.fsdecode(entry).partition("\t")
        mode, _, name, size = facts.split()
        if mode.startswith("100") and is_path(path) and not is_product(path):
            if not size.isdigit():
                raise LeftOut(f"the repository lacks the content of {path}")
            listing[path] = name, int(size)
    return listing


def _contents(folder: Path, listing: Listing) -> dict[str, bytes]:
    names = "".join(f"{name}\n" for name, _ in listing.values())
    stream, contents, place = git(folder, "cat-file", "--batch", stdin=names.encode()), {}, 0
    for path, (_, size) in listing.items():
        start = stream.index(b"\n", place) + 1
        contents[path], place = stream[start : start + size], start + size + 1
    return contents
