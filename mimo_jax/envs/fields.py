"""Reads and validates a row's columns and nested objects, from JSON, Parquet or CSV alike."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from mimo_jax.data.rows import CURLY_QUOTES, Row, is_blank, parsed
from mimo_jax.data.tool_calls import strict_json
from mimo_jax.errors import UserError, suggest
from mimo_jax.rl.types import Task

_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", list: "a list"}
_KINDS |= {dict: "an object"}
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
# The start of a list or an object, unlike "{name}".
_NESTED = re.compile(rf"""\s*+(?:\[|\{{\s*+["'{CURLY_QUOTES}}}])""")
_REQUIRED: Any = object()
MOST_SECONDS = 86_400


def row_of(task: Task) -> Row:
    return Row(dict(task.columns), task.origin)


def check_text(value: Any, where: str) -> None:
    """Refuses a value that strict JSON cannot hold: NaN, a lone surrogate, a date or bytes."""
    try:
        strict_json(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(
            f"{where} holds what is neither text nor a finite number ({error}); mend it"
        ) from None


def checked_name(name: str, where: str) -> str:
    """Returns the name if it is safe as a function, a flag, a command and an SQL parameter."""
    if not _NAME.fullmatch(name):
        raise UserError(f"{where}: {name!r:.70} is no name; use up to 64 letters, digits and underscores")
    return name


def checked_choice(value: Any, choices: Collection[str], what: str, where: str) -> str:
    if not (isinstance(value, str) and value in choices):
        raise UserError(f"{where} has the unknown {what} {value!r:.60}; {suggest(str(value), choices)}")
    return value


def as_number(value: Any) -> float:
    """Reads a number, which CSV and flags give as text. Anything else gives NaN, which is in no range."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def is_path(path: Any) -> bool:
    """Returns whether this is a relative path in normal form, which cannot leave a workspace."""
    if not (isinstance(path, str) and path.isprintable() and len(path.encode()) <= 1024):
        return False
    return all(part not in ("", ".", "..") and len(part.encode()) <= 255 for part in path.split("/"))


def checked_path(path: Any, where: str) -> str:
    if not is_path(path):
        raise UserError(f"{where}: {path!r:.80} is no path inside the workspace; write it like notes/a.txt")
    return path


class Fields:
    """Typed access to a JSON object. Unknown keys are refused, since a misspelt check would always pass."""

    def __init__(self, values: Any, where: str, known: Collection[str] | None) -> None:
        if not isinstance(values, dict):
            raise UserError(f"{where} must be an object, not {values!r:.60}")
        if known is not None:
            for key in values:
                checked_choice(key, known, "key", where)
        self.values, self.where = values, where

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, kind: type | tuple[type, ...], default: Any = _REQUIRED) -> Any:
        kinds = kind if isinstance(kind, tuple) else (kind,)
        value = self.values.get(key, default)
        if type(value) in kinds or (key not in self.values and default is not _REQUIRED):
            return value
        wanted = " or ".join(_KINDS[kind] for kind in kinds if not (kind is int and float in kinds))
        if key not in self.values:
            raise UserError(f"{self.where} needs {key!r}, as {wanted}")
        raise UserError(f"{self.where}: {key!r} must be {wanted}, not {value!r:.60}")

    def choice(self, key: str, choices: Collection[str], default: Any = _REQUIRED) -> Any:
        value = self.get(key, str, default)
        return checked_choice(value, choices, key, self.where) if key in self.values else value

    def one_of(self, *keys: str) -> str:
        if len(present := [key for key in keys if key in self.values]) != 1:
            raise UserError(f"{self.where} needs exactly one of {', '.join(keys)}")
        return present[0]

    def texts(self, key: str, default: Any = _REQUIRED) -> tuple[str, ...]:
        """Returns a field that may be one string or a list of strings."""
        value = self.get(key, (str, list), default if default is _REQUIRED else list(default))
        texts = [value] if isinstance(value, str) else value
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise UserError(f"{self.where}: {key!r} must be text or a list of texts, not {value!r:.60}")
        return tuple(texts)

    def objects(self, key: str, known: Collection[str] | None) -> list["Fields"]:
        items = enumerate(self.get(key, list, []))
        return [Fields(item, f"{self.where}: {key}[{index}]", known) for index, item in items]


def structure(row: Row, column: str) -> Any:
    """Returns a column, parsed by `parsed` if its text begins like a list or an object."""
    value = row.get(column)
    is_nested = isinstance(value, str) and _NESTED.match(value)
    return parsed(value, f"{row.origin}: {column!r}") if is_nested else value


def mistake(row: Row, column: str, wanted: str) -> UserError:
    if (value := row.get(column)) is None:
        return UserError(f"{row.origin} has no {column!r}; give {wanted}")
    return UserError(f"{row.origin}: {column!r} is {value!r:.60}; it must be {wanted}")


def text(row: Row, column: str, required: bool = True) -> str:
    if is_blank(value := row.get(column)) and not required:
        return ""
    if not isinstance(value, str) or not value.strip():
        raise mistake(row, column, "text")
    return value


def texts(row: Row, column: str, required: bool = True) -> tuple[str, ...]:
    """A list of texts, or one."""
    value = structure(row, column)
    items = [] if is_blank(value) else [value] if isinstance(value, str) else value
    valid = isinstance(items, list | tuple) and all(isinstance(item, str) and item.strip() for item in items)
    if not valid or (required and not items):
        raise mistake(row, column, "a list of texts, with one at least" if required else "a list of texts")
    return tuple(items)


def seconds(row: Row, column: str) -> float | None:
    if (value := row.get(column)) is None:
        return None
    if not 0 < as_number(value) <= MOST_SECONDS:
        raise mistake(row, column, f"a number of seconds, above 0 and up to {MOST_SECONDS}")
    return float(value)


def files(row: Row, column: str) -> dict[str, str]:
    """Returns a column of file contents by path. Parquet gives pairs, or nulls for other rows' paths."""
    value, where = structure(row, column) or {}, f"{row.origin}: {column!r}"
    if isinstance(value, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        value = {checked_path(path, where): content for path, content in value}
    if not isinstance(value, Mapping) or not all(isinstance(item, str | None) for item in value.values()):
        raise mistake(row, column, 'an object such as {"a/path": "its text"}')
    return {checked_path(path, where): item for path, item in value.items() if item is not None}
