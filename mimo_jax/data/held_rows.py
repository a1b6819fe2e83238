"""How a config holds rows that were given in memory, and the types of the keys that name data."""

import copy
import dataclasses
import datetime
import hashlib
import json
import numbers
import os
import re
import uuid
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from mimo_jax.data.in_memory import copied_rows, plain_copy
from mimo_jax.data.rows import Row
from mimo_jax.errors import UserError

_Value = TypeVar("_Value")
_DESCRIPTION = re.compile(r"<\d+ rows? in memory, hash [0-9a-f]+>")
_PRINTABLE = (datetime.date, datetime.time, datetime.timedelta, numbers.Number, uuid.UUID)


class HeldRows(str):
    """A private copy of some rows, under the config key `key`.

    Its text, such as "<7 rows in memory, hash 3fa1…>", stands where a path would. So a config is stored,
    printed and compared in the same way whichever it has, and the rows are never written out.
    """

    key: str
    _rows: list[Row]

    @classmethod
    def of(cls, data: Any, key: str, text_column: str | None = None) -> "HeldRows":
        if isinstance(data, HeldRows):
            held, rows = cls(data), data._rows
        elif rows := copied_rows(data, f"{key} row", text_column):
            held = cls(f"<{len(rows)} row{'s' * (len(rows) > 1)} in memory, hash {_digest(rows)}>")
        else:
            raise UserError(f"{key} has no rows")
        held.key, held._rows = key, rows
        return held

    def rows(self) -> list[Row]:
        """Each reader gets a copy, since a user's environment may change the rows that it is given."""
        numbered = enumerate(self._rows, 1)
        return [Row(plain_copy(x.values), f"{self.key} row {at}", padded=x.padded) for at, x in numbered]


def _digest(rows: list[Row]) -> str:
    def stand_in(value: Any) -> Any:
        if isinstance(value, bytes):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, _PRINTABLE):
            return str(value)
        if isinstance(value, set):
            return sorted(map(repr, value))
        # Such an object may print its address, and a resumed run could then not recognise its data.
        raise TypeError(f"it holds a {type(value).__name__}")

    digest, encode = hashlib.sha256(bytes([rows[0].padded])), json.JSONEncoder(default=stand_in).encode
    for row in rows:
        try:
            digest.update(encode(row.values).encode())
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{row.origin} is not data that a file could hold ({error}); use text, numbers, lists"
                " and mappings"
            ) from None
    return digest.hexdigest()[:16]


def is_in_memory(value: Any) -> bool:
    """Whether a key or a section has rows in memory, in a loaded config or in a stored one."""
    if isinstance(value, list | tuple | dict):
        return any(map(is_in_memory, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_DESCRIPTION.fullmatch(value))


def refuse_stored(source: str) -> None:
    """Refuses the description that a stored config has in place of its rows."""
    if is_in_memory(source):
        raise UserError(
            f"the data was given from Python, as {source}, and a workdir stores no rows; give the same rows"
            " again, from Python or in a file"
        )


def without_rows(config: _Value) -> _Value:
    """A config or a section with only the descriptions of its rows, for a process that reads no data."""
    value: Any = config
    if isinstance(value, HeldRows):
        value = str(value)
    elif type(value) is tuple:
        value = tuple(map(without_rows, value))
    elif type(value) is dict:
        value = {name: without_rows(item) for name, item in value.items()}
    elif dataclasses.is_dataclass(value) and not callable(value):  # A reward may be a dataclass too.
        fields = without_rows(vars(value))
        value = copy.copy(config)
        vars(value).update(fields)
    return value


def _held(value: Any, key: str, text_column: str | None = None) -> Any:
    if isinstance(value, str | os.PathLike) and not isinstance(value, HeldRows):
        return os.fspath(value)
    return HeldRows.of(value, key, text_column)


def _each_held(value: Any, key: str) -> Any:
    """A list of strings is a list of paths, so documents that are bare strings go in a list of their own."""
    if type(value) is not HeldRows and isinstance(value, str):
        return value
    if not isinstance(value, list | tuple) or (value and _is_row(value[0])):
        value = [value]
    return [_held(x, f"{key}[{at}]" if len(value) > 1 else key, "text") for at, x in enumerate(value)]


def _is_row(value: Any) -> bool:
    return isinstance(value, Mapping) and not any(hasattr(x, "with_format") for x in value.values())


# `sections` passes a key's value through the function, and then checks the result against the type.
DataKey = Annotated[str, _held]
DataKeys = Annotated[tuple[str, ...], _each_held]
