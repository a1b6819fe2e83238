"""Delays `site` until an import needs an installed package. Most code needs none, and starts sooner."""

from __future__ import annotations

import sys


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: object, target: object = None) -> object:
        import importlib.util
        import site

        sys.meta_path.remove(cls)  # type: ignore[arg-type]
        site.main()
        return importlib.util.find_spec(name)


def install() -> None:
    """Installs the import hook, in an interpreter that was started with -S."""
    sys.meta_path.append(_Finder)  # type: ignore[arg-type]
