"""Runs a repository's tests in one sandbox, and its code in another that holds no hidden test.

In the tests' sandbox, each module of the repository is a proxy that forwards through the channel.
"""

from __future__ import annotations

import builtins
import importlib
import importlib.machinery
import json
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

from . import workspace
from .channel import READY, Channel, Remote

# A test runner would act on these, if a module had them.
_RUNNERS_NAMES = ("__", "pytest", "load_tests")


def main() -> None:
    """Serves calls in the sandbox of the policy's code. Nothing here is trusted."""
    job = json.loads(sys.stdin.readline())
    del sys.path[0]
    sys.path += job["spare_packages"]

    def load(name: str, folders: list[str]) -> types.ModuleType:
        sys.path[:0] = [folder for folder in map(os.path.abspath, folders) if folder not in sys.path]
        return importlib.import_module(name)

    def public(module: types.ModuleType) -> list[str]:
        return list(getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")]))

    channel = Channel({"load": load, "public": public}, permits=lambda operation, values: True)
    workspace.put_on_path(job)
    channel.write(READY)
    channel.serve()


def import_from_afar(test_files: Sequence[str]) -> None:
    """In the tests' sandbox, makes each import of the repository's code give a proxy."""
    sys.meta_path.insert(0, _Importer(test_files))  # type: ignore[arg-type]


class _TestsChannel(Channel):
    """Passes only functions by reference. A proxy of any other object could break honest code."""

    def __init__(self) -> None:
        super().__init__({}, permits=lambda operation, values: operation == "call")

    def _refer(self, value: Any) -> list[Any]:
        if type(value) not in (Remote, types.FunctionType, types.BuiltinFunctionType):
            raise TypeError(f"a {type(value).__name__} cannot leave the tests' sandbox")
        return super()._refer(value)


class _Importer:
    def __init__(self, test_files: Sequence[str]) -> None:
        self._root, self._tests = os.getcwd() + os.sep, set(map(os.path.abspath, test_files))
        self._channel = _TestsChannel()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in sys.builtin_module_names:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        origin = os.path.abspath(spec.origin) if spec and spec.origin else ""
        if spec is None or not origin.startswith(self._root) or origin in self._tests:
            return None
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        inside = [entry for entry in sys.path if os.path.abspath(entry).startswith(self._root)]
        theirs = self._channel.ask("load", module.__name__, [*map(os.path.relpath, inside)])

        def attribute(name: str) -> Any:
            if name == "__all__":  # `import *` must not replace what the test's module has already.
                taken = {*vars(builtins), *sys._getframe(1).f_globals}
                names = self._channel.ask("public", theirs)
                return [each for each in names if each not in taken and not each.startswith(_RUNNERS_NAMES)]
            if name.startswith(_RUNNERS_NAMES):
                raise AttributeError(name)
            return self._channel.ask("getattr", theirs, name)

        vars(module)["__getattr__"] = attribute
