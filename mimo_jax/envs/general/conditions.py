"""The conditions that a rubric item can put on a text or on a query's result."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from mimo_jax.data.rows import fold, without_nulls
from mimo_jax.data.tables import table_rows
from mimo_jax.envs import numbers
from mimo_jax.envs.fields import Fields
from mimo_jax.envs.general.software import as_text
from mimo_jax.envs.letters import UNSPACED, normalized
from mimo_jax.errors import UserError

PROHIBITIONS = {"lacks", "max_words"}  # An empty text meets these.
_SCALARS = (str, int, float, bool)
# In a script without spaces, each character counts as a word.
_LETTER, _WORD = rf"[^\W{UNSPACED}]", re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")


def read_conditions(fields: Fields, of_query: bool) -> dict[str, Any]:
    found = {key: fields.texts(key) for key in ("contains", "lacks") if key in fields}
    kinds: dict[str, Any] = {"equals": (*_SCALARS, list) if of_query else str, "number": (int, float)}
    kinds |= {"json": (dict, list), "csv": list, "max_words": int}
    fields.objects("csv", None)
    if of_query and any(
        isinstance(cell, list | dict) for row in _rows(fields.values.get("equals")) for cell in row
    ):
        raise UserError(
            f"{fields.where}: 'equals' must be a value, or a list of values or of rows (as lists)"
        )
    return found | {key: fields.get(key, kind) for key, kind in kinds.items() if key in fields}


def text_meets(text: str, conditions: Mapping[str, Any]) -> bool:
    return all(CONDITIONS[name](text, expected) for name, expected in conditions.items())


def text_of(rows: Sequence[Sequence[Any]]) -> str:
    return "\n".join(as_text(cell) for row in rows for cell in row if cell is not None)


def rows_equal(rows: Sequence[Sequence[Any]], expected: Any) -> bool:
    """Compares a query's rows with one cell, or with a list of cells or of rows in any order."""
    wanted = _rows(expected)
    return _same_in_any_order(rows, wanted, lambda a, b: len(a) == len(b) and all(map(_same_cell, a, b)))


def _rows(expected: Any) -> list[list[Any]]:
    listed = expected if isinstance(expected, list) else [expected]
    return [row if isinstance(row, list) else [row] for row in listed]


def _same_in_any_order(found: Sequence[Any], wanted: Sequence[Any], same: Callable[[Any, Any], bool]) -> bool:
    if len(found) != len(wanted):
        return False
    left = list(found)
    for item in wanted:
        if (index := next((i for i, other in enumerate(left) if same(other, item)), None)) is None:
            return False
        del left[index]
    return True


def _same_cell(cell: Any, expected: Any) -> bool:
    """The expected value says whether it is a number: 7 matches "7.0", but "007" does not match 7."""
    if cell is None or expected is None:
        return cell in (None, "") and expected in (None, "")
    if isinstance(expected, bool):
        return as_text(cell).lower() in (as_text(expected), str(int(expected)))
    if isinstance(cell, bytes) or not isinstance(expected, int | float):
        return as_text(cell) == expected
    try:
        return _same_number(cell if isinstance(cell, int) else float(cell), expected)
    except ValueError:
        return False


def _same_number(found: float, expected: float) -> bool:
    if isinstance(found, int) and isinstance(expected, int):
        return found == expected
    in_range = abs(found) < 1e300 and abs(expected) < 1e300  # An int may be too large for a float.
    return in_range and math.isclose(found, expected, rel_tol=1e-12, abs_tol=1e-9)


def _plain(text: str) -> str:
    return " ".join(normalized("NFC", _INVISIBLE.sub("", text).casefold()).split())


def _has_phrase(text: str, phrase: str) -> bool:
    """Matches whole words and whole numbers only, so "12" is in neither "112" nor "12.5"."""
    phrase = _plain(phrase)
    first, last = phrase[:1], phrase[-1:]
    before = f"(?<!{_LETTER})" * bool(re.match(_LETTER, first)) + r"(?<!\d[.,])" * first.isdigit()
    after = f"(?!{_LETTER})" * bool(re.match(_LETTER, last)) + r"(?![.,]\d)" * last.isdigit()
    return re.search(before + re.escape(phrase) + after, _plain(text)) is not None


def _equals(text: str, expected: str) -> bool:
    def lines(text: str) -> list[str]:
        return [line.rstrip() for line in text.strip().splitlines()]

    return lines(text) == lines(expected)


def _number(text: str, expected: float) -> bool:
    found = numbers.final_number(text)
    return found is not None and found.matches(numbers.Number(Decimal(str(expected))))


def _json(text: str, expected: Any) -> bool:
    def same(found: Any, wanted: Any) -> bool:
        if isinstance(found, dict) and isinstance(wanted, dict):
            return found.keys() == wanted.keys() and all(same(found[key], wanted[key]) for key in wanted)
        if isinstance(found, list) and isinstance(wanted, list):
            return len(found) == len(wanted) and all(map(same, found, wanted))
        if {type(found), type(wanted)} <= {int, float}:
            return _same_number(found, wanted)
        return type(found) is type(wanted) and found == wanted

    try:
        return same(without_nulls(json.loads(text)), expected)
    except (ValueError, RecursionError):
        return False


def _csv(text: str, expected: Sequence[Mapping[str, Any]]) -> bool:
    wanted = [{fold(key): cell for key, cell in row.items()} for row in expected]
    columns = {key for row in wanted for key in row}
    try:
        found = [{fold(key): cell for key, cell in row.values.items()} for row in table_rows(text, "")]
    except (UserError, ValueError, OverflowError):
        return False
    if not all(isinstance(cell, str | None) for row in found for cell in row.values()):
        return False  # The reader took it for a chat.

    def same(row: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
        return row.keys() == columns and all(_same_cell(row[key], other.get(key)) for key in columns)

    return _same_in_any_order(found, wanted, same)


CONDITIONS: dict[str, Callable[[str, Any], bool]] = {
    "equals": _equals,
    "contains": lambda text, phrases: all(_has_phrase(text, phrase) for phrase in phrases),
    "lacks": lambda text, phrases: not any(_has_phrase(text, phrase) for phrase in phrases),
    "number": _number,
    "json": _json,
    "csv": _csv,
    "max_words": lambda text, most: len(_WORD.findall(text)) <= most,
}
