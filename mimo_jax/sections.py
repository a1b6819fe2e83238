"""Converts nested dicts to the dataclasses of a config, and back.

`ml_collections.config_flags` cannot do this: it takes a flag's type from the key's present value, so it can
set neither a key that is None nor a new one, such as `sources.NAME.share`. A validation library would not
give the one-line errors that name the key and suggest another.
"""

import ast
import contextlib
import dataclasses
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

import ml_collections

from mimo_jax.errors import UserError, suggest

Section = TypeVar("Section")
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def checked(kind: type[Section], values: Mapping[str, Any], finite: bool = False) -> Section:
    """Builds a section from a user's values. Refuses an unknown key, a wrong type or a bad value.

    `finite` refuses infinite numbers too. A config may need one, as for a clip bound that never binds.
    """
    return _Reader(kind, stored=False, finite=finite).section(values, kind, "")


def as_stored(kind: type[Section], values: Mapping[str, Any]) -> Section:
    """Builds a section from what `to_json` once wrote. Keys that are newer than that take their defaults."""
    return _Reader(kind, stored=True).section(values, kind, "")


def to_json(section: Any) -> dict[str, Any]:
    """The section as a workdir stores it. A function, such as a reward, appears under its name."""

    def name(function: Any) -> str:
        function = getattr(function, "func", function)
        return getattr(function, "__qualname__", type(function).__qualname__)

    return json.loads(json.dumps(plain(section), default=name))


class FlagText(str):
    """Text from a command line, which the key's type gives a meaning."""


def plain(value: Any) -> Any:
    """Turns sections and ConfigDicts into dicts, and paths into text."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not callable(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, ml_collections.ConfigDict | Mapping):
        return {key: plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse(text: str, kind: Any) -> Any:
    origin, stripped = typing.get_origin(kind), text.strip()
    bracketed = stripped.startswith(("[", "(", "{"))
    if kind is str or origin is Literal or (kind is Any and not bracketed):
        return str(text)
    if origin is dict and not bracketed:
        return dict(item.partition("=")[::2] for item in stripped.split(",") if item)
    if origin is tuple and not bracketed:
        return [FlagText(item) for item in stripped.split(",")]
    for reader in (json.loads, ast.literal_eval, float):
        try:
            return reader(stripped)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            pass
    return _WORDS.get(stripped.lower(), str(text))


def _is_mapping(value: Any) -> bool:
    return value.lstrip().startswith("{") if isinstance(value, FlagText) else isinstance(value, dict)


@dataclasses.dataclass(frozen=True)
class _Reader:
    root: type
    stored: bool
    finite: bool = False
    _converted: dict[tuple[int, Any], Any] = dataclasses.field(default_factory=dict)

    def value(self, value: Any, kind: Any, key: str) -> Any:
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin in (types.UnionType, typing.Union):  # `X | None`, or `X | dict[str, X] | None`.
            absent = value is None or (isinstance(value, FlagText) and value.lower() in ("", "none", "null"))
            is_named = len(arguments) > 2 and _is_mapping(value)
            return None if absent else self.value(value, arguments[is_named], key)
        if origin is Annotated:
            return self.value(self._convert(value, arguments[1], key), arguments[0], key)
        if isinstance(value, FlagText):
            value = _parse(value, kind)
        if kind is Any:
            return value
        if dataclasses.is_dataclass(kind):
            return self.section(value, kind, key)
        if origin is Literal:
            if value not in arguments:
                raise UserError(f"{key} is {value!r}; {suggest(str(value), arguments)}")
            return value
        if origin is dict and isinstance(value, dict):
            return {name: self.value(item, arguments[1], f"{key}.{name}") for name, item in value.items()}
        if origin is tuple and isinstance(value, list | tuple):
            return tuple(self.value(item, arguments[0], key) for item in value)
        if self.finite and value in (math.inf, -math.inf):
            raise UserError(f"{key} must be finite, not {value!r}")
        return _scalar(value, origin or kind, key)

    def _convert(self, value: Any, convert: Callable[[Any, str], Any], key: str) -> Any:
        """Keys that inherit one value start from its first conversion: it may be large, or an iterator."""
        known = id(value), convert
        _, start = self._converted.get(known, (value, value))
        self._converted[known] = value, convert(start, key)  # Holding the value keeps its id from reuse.
        return self._converted[known][1]

    def section(self, values: Any, kind: Any, key: str) -> Any:
        kinds, prefix = typing.get_type_hints(kind, include_extras=True), f"{key}." if key else ""
        if not isinstance(values, dict):
            raise UserError(f"{key} is a section; set one of its keys, such as {prefix}{next(iter(kinds))}")
        if not self.stored and (unknown := [name for name in values if name not in kinds]):
            raise self._unknown(unknown[0], prefix, kinds)
        fields = {
            name: self.value(x, kinds[name], prefix + name) for name, x in values.items() if name in kinds
        }
        for field in dataclasses.fields(kind):
            if field.name in fields:
                continue
            if field.default is field.default_factory is dataclasses.MISSING:
                raise UserError(f"{prefix}{field.name} is missing; give it a value")
            fields[field.name] = field.default_factory() if callable(field.default_factory) else field.default
        if self.stored:  # A check that is newer than the run must not make the run unreadable.
            vars(section := object.__new__(kind)).update(fields)
            return section
        try:
            return kind(**fields)
        except UserError as error:  # Each section's messages start with the name of a field.
            raise UserError(f"{prefix}{error}") from error

    def _unknown(self, name: str, prefix: str, known: Iterable[str]) -> UserError:
        remedy = suggest(prefix + name, [prefix + other for other in known])
        # A real key in the wrong section is a likelier meaning than a similar one in this section.
        if misplaced := [key for key in _keys(self.root) if key.rpartition(".")[2] == name]:
            nearby = [key for key in misplaced if prefix and key.startswith(prefix)]
            remedy = f"did you mean {' or '.join(map(repr, nearby or misplaced))}?"
        return UserError(f"unknown config key {prefix}{name}: {remedy}")


def _scalar(value: Any, kind: type, key: str) -> Any:
    number = isinstance(value, numbers.Real) and not isinstance(value, bool) and value == value
    if kind is str and isinstance(value, str):
        return value
    if kind is bool and value in (0, 1):
        return bool(value)
    if number and (kind is float or (kind is int and value % 1 == 0)):
        with contextlib.suppress(OverflowError):
            return kind(value)
    wanted = {str: "text", bool: "true or false", int: "a whole number", float: "a number", tuple: "a list"}
    raise UserError(f"{key} is {value!r}; give {wanted.get(kind, 'names and values, as a=b,c=d')}")


def _keys(section: Any, prefix: str = "") -> Iterator[str]:
    for name, kind in typing.get_type_hints(section).items():
        yield from _keys(kind, f"{prefix}{name}.") if dataclasses.is_dataclass(kind) else [prefix + name]
