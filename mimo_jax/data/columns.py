"""Finds the column for each role (prompt, answer…): the one that the user names, or else a usual one."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from mimo_jax.data.column_names import USUAL
from mimo_jax.data.row_options import NO_COLUMN
from mimo_jax.data.rows import Row, contains, fold, is_blank
from mimo_jax.errors import UserError, suggest


@functools.lru_cache(maxsize=64)
def _usual_among(names: tuple[str, ...]) -> dict[str, list[str]]:
    """The usual columns among `names`, by role. It is cached because a file's rows share their names."""
    present = {*map(fold, names)}
    return {role: [x for x in usual if {x, x.partition(".")[0]} & present] for role, usual in USUAL.items()}


class Columns:
    """The columns of one row, and a record of which have been used.

    Attributes:
      values: The row's values, with None for each column that only other rows of its file have.
      read: The folded names of the columns used so far. A dotted name also marks its outer column.
    """

    def __init__(self, row: Row, values: Mapping[str, Any], named: Mapping[str, str]) -> None:
        self.row, self.values, self.named, self.read = row, values, named, set[str]()
        self._usual = _usual_among(tuple(values))

    def candidates(self, role: str) -> Sequence[str]:
        """The file's columns that could have this role. Raises if the user names one that is absent."""
        if (name := self.named.get(role)) is None:
            return [column for column in self._usual[role] if "." not in column or self.has(column)]
        if name == NO_COLUMN and not self.has(name):
            return []
        self.require(name)
        return [name]

    def find(self, role: str) -> tuple[str | None, Any]:
        """The first candidate that this row fills, with its value; or else the first, with None."""
        for column in (candidates := self.candidates(role)):
            if (value := self.get(column)) is not None:
                return column, value
        return (candidates[0] if candidates else None), None

    def get(self, column: str) -> Any:
        """The column's value, or None if that is blank."""
        return None if is_blank(value := self.row.get(column)) else value

    def has(self, column: str) -> bool:
        return contains(self.values, column) or self.row.has(column)

    def require(self, column: str, remedy: str = "") -> None:
        if not self.has(column):
            inner = (
                f"{key}.{x}" for key, item in self.values.items() if isinstance(item, Mapping) for x in item
            )
            known = [*self.values, *inner]
            raise UserError(f"{self.row.origin} has no column {column!r}; {suggest(column, known)}{remedy}")

    def mark_read(self, *columns: str | None) -> None:
        self.read |= {fold(part) for column in columns if column for part in (column, column.split(".")[0])}

    def where(self, column: str | None) -> str:
        return f"{self.row.origin}: column {column!r}"
