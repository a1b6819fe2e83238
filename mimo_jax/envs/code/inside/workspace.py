"""Makes a repository's code importable."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import Any


def put_on_path(job: dict[str, Any]) -> None:
    _remove_shadows(job["new_modules"])
    roots = [os.path.abspath(root) for root in job["roots"]]
    given = [os.path.abspath(entry) for entry in os.environ.pop("GIVEN_PYTHONPATH").split(":") if entry]
    sys.path[:0] = roots
    sys.path += [entry for entry in given if entry not in sys.path]  # Last, where they hide no library.
    os.environ["PYTHONPATH"] = ":".join([*roots, *given])


def _remove_shadows(new_modules: dict[str, list[str]]) -> None:
    """A new file must not be imported in the place of a library that the tests rely on."""
    for name, paths in new_modules.items():
        try:
            origin = getattr(importlib.util.find_spec(name), "origin", None)  # A namespace package has none.
        except ValueError:  # It is loaded, and has no file: `__main__`.
            origin = None
        if origin and not origin.startswith(os.getcwd() + os.sep):
            for path in filter(os.path.isfile, paths):
                os.remove(path)
