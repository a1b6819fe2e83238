"""Computes what an agent changed in a repository, and which of those changes are graded."""

import difflib
import fnmatch
import re
from collections.abc import Iterator

from mimo_jax.envs.code.programs import FOLDER
from mimo_jax.envs.code.repair_rows import Changes, RepairTask, Tree, file_of, is_text
from mimo_jax.envs.fields import is_path


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)))


# Each is matched against every part of a path, since a folder can stand in for a module.
_TEST_MODULES = ("test_*.py", "*_test.py", "tests.py")
_TEST_MODULE = _any_of(*_TEST_MODULES)
_TESTS = _any_of(*_TEST_MODULES, "tests", "test", "conftest", "conftest.py")
_SETTINGS = _any_of(
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "pyproject.toml", "setup.cfg", "tox.ini"),
    *("sitecustomize*", "usercustomize*", "*.pth", "pyvenv.cfg"),
)
_PRODUCTS = _any_of(
    *(".git", FOLDER, "__pycache__", ".*_cache", "*.pyc", "*.pyo", "*.so", "*.dist-info", "*.egg-info")
)
_MOST_DIFF_BYTES = 200_000  # For one file, since difflib takes quadratic time.


def _has(pattern: re.Pattern[str], path: str) -> bool:
    return any(map(pattern.match, path.split("/")))


def is_test_module(path: str) -> bool:
    return bool(_TEST_MODULE.match(path.rpartition("/")[2]))


def is_test(path: str) -> bool:
    """Returns whether the path is a test, or a test's data or helper."""
    return _has(_TESTS, path)


def is_setting(path: str) -> bool:
    """Returns whether the file could tell Python or pytest to run other tests, or none."""
    return _has(_SETTINGS, path)


def is_product(path: str) -> bool:
    """Returns whether the path is a build product or a cache, as opposed to source."""
    return _has(_PRODUCTS, path)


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
