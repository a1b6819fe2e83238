"""A row of a user's file, and how its columns are found by name."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    origin: str  # Such as "train.jsonl line 7", for messages.

    def get(self, column: str) -> Any:
        """The value of a column, dotted if nested, in whatever case it is spelled; None if absent."""
        try:
            return lookup(self.values, column)
        except KeyError:
            return None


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
