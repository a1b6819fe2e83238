"""Hashes the reward functions that no file holds, such as a notebook's, so that resuming notices an edit.

A pickle would not do: it records the cell's name and line numbers, which change with every new kernel.
"""

import dis
import functools
import hashlib
import inspect
import numbers
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from mimo_jax.envs.functions import RewardFunction

# (name, the hash that a run left) → the hash that it found. A reward may fill a cache or count its calls.
_FOUND: dict[tuple[str, str], str] = {}
_PLAIN = (str, bytes, numbers.Number, range, types.NoneType, types.EllipsisType, os.PathLike, slice)


class CellCode:
    """Use it as a context around the run, so that what the run itself changes does not count as an edit.

    Attributes:
      hashes: Of each such function, and of each global of the notebook that it reads.
    """

    def __init__(self, functions: Sequence[RewardFunction]) -> None:
        self._functions = [each for each in functions if _beyond_files(each.function)]
        self.hashes = {name: _FOUND.get((name, digest), digest) for name, digest in self._present().items()}

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        for name, digest in self._present().items():
            _FOUND[name, digest] = self.hashes.get(name, digest)

    def _present(self) -> dict[str, str]:
        hashes: dict[str, str] = {}
        walk = _Walk()
        for each in self._functions:
            name = f"the reward {each.name}"
            hashes[name] = _hash(hashes.get(name, ""), walk.hash(each.function))  # Sources may share a name.
        done: set[str] = set()
        while left := sorted(walk.globals.keys() - done):
            done.update(left)
            hashes |= {f"{name}, which the reward reads,": walk.hash(walk.globals[name]) for name in left}
        return hashes


def _hash(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _beyond_files(function: Any) -> bool:
    """Whether it can change while every file stays the same."""
    function = inspect.unwrap(function)
    defined = function if inspect.isroutine(function) else type(function)
    return isinstance(function, functools.partial) or _in_cell(defined)


def _in_cell(thing: Any) -> bool:
    """Whether a function or a class was defined outside any file."""
    if inspect.isclass(thing):
        return thing.__module__ == "__main__" and not _has_file(vars(sys.modules["__main__"]))
    scope = getattr(thing, "__globals__", None)
    return scope is not None and not _has_file(scope)


def _has_file(scope: Mapping[str, Any]) -> bool:
    return os.path.isfile(scope.get("__file__") or "")


def _globals_read(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_read(constant)


class _Walk:
    """Hashes code and plain data by content, and any library's object by its type alone."""

    def __init__(self) -> None:
        self.globals: dict[str, Any] = {}  # Those that the functions met so far read.
        self._hashes: dict[int, tuple[Any, str]] = {}  # By id. Holding the value keeps its id its own.

    def hash(self, value: Any) -> str:
        if isinstance(value, _PLAIN):
            return _hash(repr(value))
        if id(value) not in self._hashes:
            self._hashes[id(value)] = value, "a cycle"
            parts = map(self.hash, self._parts(value))
            self._hashes[id(value)] = (
                value,
                _hash(*(sorted(parts) if isinstance(value, Set | dict) else parts)),
            )
        return self._hashes[id(value)][1]

    def _parts(self, value: Any) -> Sequence[Any]:
        match value:
            case list() | tuple() | set() | frozenset():
                return [*value]
            case dict():
                return [*value.items()]
            case np.ndarray():
                return [value.shape, value.tolist() if value.dtype == object else value.tobytes()]
            case re.Pattern():
                return [value.pattern, value.flags]
            case types.ModuleType():
                return [value.__name__]
            case types.CodeType():
                return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case types.MethodType():
                return [value.__func__, value.__self__]
            case property():
                return [value.fget]
            case types.FunctionType() if _in_cell(value):
                scope = value.__globals__
                self.globals |= {name: scope[name] for name in _globals_read(value.__code__) if name in scope}
                closure = inspect.getclosurevars(value).nonlocals
                return [value.__code__, value.__defaults__, value.__kwdefaults__, closure]
            case type() if _in_cell(value):
                own = {k: x for k, x in vars(value).items() if k == "__call__" or not k.startswith("__")}
                return [value.__bases__, own]
            case _ if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # By `cache` or `jit`.
                return [value.__wrapped__ if inspect.ismemberdescriptor(wrapped) else wrapped]
            case _ if inspect.isclass(value) or inspect.isroutine(value):
                return [value.__name__]
        return [type(value), getattr(value, "__dict__", None) if _in_cell(type(value)) else None]
