"""Recognises by their paths the files that builds and tests leave behind, for cleaning and probing."""

import fnmatch
import re
from collections.abc import Iterable

from mimo_jax.envs.code.changes import is_product, is_test

HISTORY, CACHE, PRODUCT, LOG, PATCH = "Git history", "a cache", "a build product", "a log", "a patch"
PACKAGE_FOLDERS = ("site-packages", "dist-packages", "node_modules")
_DEPENDENCIES = {*PACKAGE_FOLDERS, ".venv", "venv", "vendor", "third_party", "bower_components"}
# Each is matched against every part of a path.
_PATTERNS = {
    HISTORY: ".git .hg .svn *.bundle",
    CACHE: "__pycache__ *.pyc *.pyo .*_cache .cache .tox .nox .hypothesis .ipynb_checkpoints .gradle .ccache",
    PRODUCT: "build dist target CMakeFiles *.egg-info *.egg *.whl *.o *.a *.so *.dylib *.class a.out",
    LOG: "*.log nohup.out .coverage coverage.xml htmlcov junit*.xml TEST-*.xml .bash_history .python_history",
    PATCH: "*.patch *.diff *.orig *.rej *.bak *.swp *~",
}
_KINDS = {
    kind: re.compile("|".join(map(fnmatch.translate, text.split()))) for kind, text in _PATTERNS.items()
}
_ALSO_SOURCE = ("build", "dist", "target")  # Names that packages and scripts have too.
_NOT_PROJECTS = ("setup", "conftest", "noxfile", "docs", "examples", "scripts", "benchmarks")


def dependency_folder(path: str) -> str | None:
    """Returns the outermost folder of third-party code on this path, if there is one."""
    parts = path.split("/")
    return next(("/".join(parts[: n + 1]) for n, part in enumerate(parts) if part in _DEPENDENCIES), None)


def leftover(path: str) -> tuple[str, str] | None:
    """Returns the outermost part of a path that a tool left behind, and its kind, or None.

    Among dependencies, only history and caches count, since the rest is needed to build offline. Among tests,
    logs and patches are test data and do not count.
    """
    parts, installed = path.split("/"), False
    for depth, part in enumerate(parts):
        kind = next((kind for kind, pattern in _KINDS.items() if pattern.match(part)), None)
        kind = kind or (PRODUCT if is_product(part) else None)
        if part in _ALSO_SOURCE and (depth or len(parts) == 1):
            kind = None
        if kind in (HISTORY, CACHE) or (kind and not installed and (kind == PRODUCT or not is_test(path))):
            return "/".join(parts[: depth + 1]), kind
        installed = installed or part in _DEPENDENCIES
    return None


def leftovers(paths: Iterable[str], named_in: str = "") -> dict[str, tuple[str, str]]:
    """Applies `leftover` to each file. It spares a `build` package, and files that `named_in` mentions."""
    listed, found = set(paths), {}
    for path in sorted(listed):
        if not (left := leftover(path)):
            continue
        top, kind = left
        is_package = top in _ALSO_SOURCE and f"{top}/__init__.py" in listed
        if is_package and (left := leftover(f"source{path[len(top) :]}")):
            found[path] = top + left[0].removeprefix("source"), left[1]
        elif not is_package and not (kind in (LOG, PATCH) and top.rpartition("/")[2] in named_in):
            found[path] = top, kind
    return found


def own_modules(paths: Iterable[str]) -> dict[str, str]:
    """Maps the installed path of each of the project's Python files to its path in the repository."""
    modules = {}
    for path in paths:
        installed = path.removeprefix("src/")
        own = path.endswith(".py") and not (is_test(path) or leftover(path) or dependency_folder(path))
        if own and installed.partition("/")[0].removesuffix(".py") not in _NOT_PROJECTS:
            modules[installed] = path
    return modules


def installed_path(path: str) -> str | None:
    """Returns the part of a path after its innermost folder of installed packages, if it has one."""
    found = re.fullmatch(rf"(?:.*/)?(?:{'|'.join(PACKAGE_FOLDERS)})/(.+)", path, re.DOTALL)
    return found[1] if found else None


def is_copy(one: bytes, other: bytes) -> bool:
    """Whether two files share half the lines of the shorter, as two versions of one do."""
    ours, theirs = ({line.strip() for line in text.splitlines()} - {b""} for text in (one, other))
    return bool(ours & theirs) and 2 * len(ours & theirs) >= min(len(ours), len(theirs))
