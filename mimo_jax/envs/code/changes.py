"""Computes what an agent changed in a repository, and which of those changes are graded."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Iterator

from mimo_jax.envs.code.programs import FOLDER
from mimo_jax.envs.code.repair_rows import Changes, RepairTask, Tree, file_of, is_text
from mimo_jax.envs.fields import is_path

_MOST_DIFF_BYTES = 200_000  # For one file, since difflib takes quadratic time.
_TEST_MODULES = ("test_*.py", "*_test.py", "tests.py")


def _any_part_like(*patterns: str) -> Callable[[str], bool]:
    """Returns a test of paths. It looks at every part of one, since a folder can stand in for a module."""
    pattern = re.compile("|".join(map(fnmatch.translate, patterns)))
    return lambda path: any(map(pattern.match, path.split("/")))


# A test, or a test's data or helper.
is_test = _any_part_like(*_TEST_MODULES, "tests", "test", "conftest", "conftest.py")
# A file that could tell Python or pytest to run other tests, or none.
is_setting = _any_part_like(
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "pyproject.toml", "setup.cfg", "tox.ini"),
    *("sitecustomize*", "usercustomize*", "*.pth", "pyvenv.cfg"),
)
# A build product or a cache, as opposed to source.
is_product = _any_part_like(
    *(".git", FOLDER, "__pycache__", ".*_cache", "*.pyc", "*.pyo", "*.so", "*.dist-info", "*.egg-info")
)


def is_test_module(path: str) -> bool:
    return any(fnmatch.fnmatchcase(path.rpartition("/")[2], pattern) for pattern in _TEST_MODULES)


def changes_between(before: Tree, after: Tree) -> dict[str, bytes | None]:
    paths = sorted(before.keys() | after.keys())
    return {path: after.get(path) for path in paths if before.get(path) != after.get(path)}


def applied(files: Tree, changes: Changes) -> dict[str, bytes]:
    """Applies the changes. They come last, since a sandbox keeps the later of two paths that clash."""
    kept = {path: content for path, content in files.items() if path not in changes}
    return kept | {path: content for path, content in changes.items() if content is not None}


def graded_changes(task: RepairTask, changes: Changes) -> dict[str, bytes | None]:
    """Returns the changes without those to tests, test settings and build products."""
    tests = {*task.tests, *map(file_of, task.named)}
    packages = tuple(path.removesuffix(".py") + "/" for path in tests)  # These would be imported instead.

    def counts(path: str) -> bool:
        protected = path in tests or path.startswith(packages) or is_test(path) or is_setting(path)
        return is_path(path) and not protected and not is_product(path)

    return {path: content for path, content in changes.items() if counts(path)}


def diff(files: Tree, changes: Changes) -> str:
    return "".join(line for path in changes for line in _diff(path, files.get(path), changes[path]))


def _diff(path: str, before: bytes | None, after: bytes | None) -> Iterator[str]:
    sides = before or b"", after or b""
    if not all(len(side) <= _MOST_DIFF_BYTES and is_text(side) for side in sides):
        yield f"The file {path!a} differs\n"
        return
    shown = path if is_path(path) else ascii(path)
    names = ("/dev/null" if before is None else f"a/{shown}", "/dev/null" if after is None else f"b/{shown}")
    old, new = (side.decode().splitlines() for side in sides)
    yield from (f"{line}\n" for line in difflib.unified_diff(old, new, *names, lineterm=""))
