"""A row of a user's file, and how its columns are found by name."""

import dataclasses
import functools
import json
import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from mimo_jax import storage
from mimo_jax.data.python_text import python_literal
from mimo_jax.errors import UserError

MAX_DEPTH = 100  # The deepest nesting of lists and objects.
MAX_SIZE = 1 << 27  # Of one row: its bytes in a file of lines, or else its characters and list entries.
CURLY_QUOTES = "“”„‟‘’‚‛«»"  # Word processors put these in place of JSON's.
_CURLED = re.compile(rf"[\[{{,:]\s*+[{CURLY_QUOTES}]")  # Where a key or a value would begin.
_ABSENT = object()
_TEXTS, _LISTS = (str, bytes), (list, tuple)  # A union such as `str | bytes` is built anew at each use.


@dataclasses.dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    origin: str  # Such as "train.jsonl line 7", for messages.
    folder: str | None = dataclasses.field(default=None, compare=False)  # Relative paths start here.
    padded: bool = dataclasses.field(default=False, compare=False)  # Whether it is from Parquet or Arrow.

    def unpadded(self, value: Any) -> Any:
        """Drops the nulls with which Parquet pads objects, or each call would have every tool's arguments."""
        return without_nulls(value) if self.padded else value

    def get(self, column: str) -> Any:
        """The value of a column, dotted if nested, in whatever case it is spelled; None if absent."""
        return None if (value := _lookup(self.values, column)) is _ABSENT else value

    @property
    def names(self) -> str:
        """Its first columns, for a message."""
        return ", ".join(f"{key!r:.60}" for key in list(self.values)[:20]) or "an empty object"

    def has(self, column: str) -> bool:
        """Whether the column exists, even if its value is None."""
        return contains(self.values, column)


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """The form in which column names are compared: "Ground Truth" is "ground_truth"."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def _lookup(values: Any, column: str) -> Any:
    """`values[column]`; else the key that folds to the same; else a dotted path; else `_ABSENT`."""
    if not isinstance(values, Mapping):
        return _ABSENT
    if column in values:
        return values[column]
    folded = fold(column)
    for key, value in values.items():
        if fold(key) == folded:
            return value
    outer, dot, inner = column.partition(".")
    return _lookup(_lookup(values, outer), inner) if dot else _ABSENT


def contains(values: Any, column: str) -> bool:
    return _lookup(values, column) is not _ABSENT


def parsed(value: Any, where: str) -> Any:
    """Decodes a string that holds JSON, or a Python literal as pandas writes one. Other values are kept."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, python_literal):
        try:
            return check_value(parse(value.strip()), where)
        except RecursionError:
            raise too_deep(where) from None
        except (ValueError, TypeError, SyntaxError):
            continue
    remedy = "put straight quotes in place of the curly ones" if _CURLED.search(value) else "mend it"
    raise UserError(f"{where} is {value!r:.60}, which is not valid JSON; {remedy}")


def start_of_objects(*keys: str) -> re.Pattern[str]:
    """Matches text that begins as a list of objects with one of these keys, in quotes of any kind."""
    quote = rf"""\s*+["'{CURLY_QUOTES}]\s*+"""
    return re.compile(rf"\s*+\[\s*+\{{{quote}({'|'.join(keys)}){quote}:", re.IGNORECASE)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def without_nulls(value: Any) -> Any:
    """Parquet spells an absent field as null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple) else value


def as_text(value: Any) -> str:
    """A column's value as prompt text. A list of strings becomes paragraphs, and other structures JSON."""
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    is_nested = isinstance(value, list | tuple | Mapping)
    return json.dumps(value, ensure_ascii=False, default=str) if is_nested else str(value)


def checked_row(value: Any, origin: str, padded: bool = False) -> Row:
    if not isinstance(value, dict):
        shown = reprlib.repr(value)
        raise UserError(f'{origin} is {shown:.40}, not an object: write rows as {{"prompt": …, "answer": …}}')
    stripped = {key.strip(): item for key, item in check_value(value, origin).items()}
    return Row(stripped if len(stripped) == len(value) else value, origin, padded=padded)


def check_version(row: Row, known: int) -> None:
    """A row without a `format_version` has version 1. CSV gives it as text, and pandas perhaps as 1.0."""
    version = 1 if is_blank(given := row.get("format_version")) else given
    if not (whole := re.fullmatch(r"([1-9]\d{0,8})(\.0+)?", str(version).strip())):
        raise UserError(f"{row.origin} has the format_version {version!r:.40}; write {known}")
    storage.check_format_version(int(whole[1]), known, row.origin)


def check_value(value: Any, where: str, depth: int = MAX_DEPTH) -> Any:
    """Returns the value. Raises if it is too large, or too deep for the recursive code that will read it."""
    level, size = [value], 0
    for _ in range(depth + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, _TEXTS):
                size += len(item)
            elif isinstance(item, dict):
                below += item.values()
            elif isinstance(item, _LISTS):
                below += item
        if (size := size + len(below)) > MAX_SIZE:
            raise too_large(where)
        if not (level := below):
            return value
    raise too_deep(where)


def too_large(where: str) -> UserError:
    return UserError(f"{where} is over the limit of {MAX_SIZE >> 20} MiB for one row; split or remove it")


def too_deep(where: str) -> UserError:
    return UserError(f"{where} is nested over the limit of {MAX_DEPTH} levels; flatten or remove it")
