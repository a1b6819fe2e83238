"""Which column of a row plays which part: the one that the user names, or else a usual one."""

from collections.abc import Mapping, Sequence
from typing import Any

from mimo_jax.data.column_names import USUAL
from mimo_jax.data.row_options import NO_COLUMN
from mimo_jax.data.rows import Row, fold, is_blank, lookup
from mimo_jax.errors import UserError, suggest


class Columns:
    """One row's.

    Attributes:
      values: The row's, with None for each column that only other rows of its file have.
      read: The columns that have found a part, folded, without what follows a dot.
    """

    def __init__(self, row: Row, values: Mapping[str, Any], named: Mapping[str, str]) -> None:
        self.row, self.values, self.named, self.read = row, values, named, set[str]()
        self._present = {*map(fold, values)}

    def candidates(self, role: str) -> Sequence[str]:
        """Those that the file has. A column that the user names must be among them."""
        if (name := self.named.get(role)) is None:
            return [x for x in USUAL[role] if x in self._present or ("." in x and self.has(x))]
        if name == NO_COLUMN and not self.has(name):
            return []
        self.require(name)
        return [name]

    def find(self, role: str) -> tuple[str | None, Any]:
        """The first candidate that this row fills, with its value; or else the first, with None."""
        candidates = self.candidates(role)
        filled = ((column, value) for column in candidates if (value := self.get(column)) is not None)
        return next(filled, (candidates[0] if candidates else None, None))

    def get(self, column: str) -> Any:
        """None if it is blank."""
        return None if is_blank(value := self.row.get(column)) else value

    def has(self, column: str) -> bool:
        try:
            lookup(self.values, column)
        except KeyError:
            return self.row.has(column)
        return True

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
