"""The versions of the code that a run's exact results depend on."""

import contextlib
import functools
import hashlib
import importlib.metadata
import pathlib
import platform
from collections.abc import Iterable

_PACKAGES = (
    "mimo-jax",
    "jax",
    "jaxlib",
    "libtpu",
    "flax",
    "optax",
    "orbax-checkpoint",
    "grain",
    "numpy",
    "tokenizers",
)
_SOURCE_SUFFIXES = (".py", ".cc", ".h", ".js", ".sh", ".toml")


@functools.cache  # What this process runs does not change with the files.
def versions() -> dict[str, str]:
    return installed(_PACKAGES) | {"code": _code_hash()}


def installed(packages: Iterable[str]) -> dict[str, str]:
    """The versions of Python, and of those of the packages that are installed."""
    found = {"python": platform.python_version()}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _code_hash() -> str:
    """Hashes the source, since the package's version stays the same while a checkout changes."""
    digest, root = hashlib.sha256(), pathlib.Path(__file__).parents[2]
    for file in sorted([*root.glob("mimo_jax/**/*.*"), *root.glob("pallas_kernels/**/*.*")]):
        if file.suffix in _SOURCE_SUFFIXES and "configs" not in file.relative_to(root).parts:
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
