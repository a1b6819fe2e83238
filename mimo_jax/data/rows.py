"""A row of a user's file, and how its columns are found by name."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping
from typing import Any

from etils import epath


@dataclasses.dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    origin: str  # Such as "train.jsonl line 7", for messages.
    folder: str | None = dataclasses.field(default=None, compare=False)  # Of its file, for relative paths.

    def beside(self, file: epath.Path) -> "Row":
        return Row(self.values, self.origin, os.fspath(file.parent))

    def get(self, column: str) -> Any:
        """The value of a column, dotted if nested, in whatever case it is spelled; None if absent."""
        try:
            return lookup(self.values, column)
        except KeyError:
            return None

    @property
    def names(self) -> str:
        """Its first columns, for a message."""
        return ", ".join(f"{key!r:.60}" for key in list(self.values)[:20]) or "an empty object"

    def has(self, column: str) -> bool:
        """Even if its value is None."""
        try:
            lookup(self.values, column)
        except KeyError:
            return False
        return True


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """The form in which column names are compared: "Ground Truth" is "ground_truth"."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def lookup(values: Any, column: str) -> Any:
    """`values[column]`; else the key that folds to the same; else a dotted path. Raises KeyError."""
    if not isinstance(values, Mapping):
        raise KeyError(column)
    if column in values:
        return values[column]
    for key, value in values.items():
        if fold(key) == fold(column):
            return value
    outer, dot, inner = column.partition(".")
    if not dot:
        raise KeyError(column)
    return lookup(lookup(values, outer), inner)
