"""Rows that a caller passes in place of a file: a list, a `datasets.Dataset`, a pandas or an Arrow table.

Those libraries are known by their methods and never imported, so none of them is a dependency.
"""

import collections
import io
import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from mimo_jax.data.rows import Row, checked_row, parsed, too_deep
from mimo_jax.errors import UserError

Data: TypeAlias = str | os.PathLike[str] | Iterable[Any]  # The name of some data, or the rows themselves.

_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})
_MISSING = ("NAType", "NaTType")  # The types of pandas' empty cells, besides NaN.
_BINS = ("Interval", "Period")  # What `pandas.cut` and `to_period` make. A CSV file has them as text.
_FORMS = "a file's path, a list of rows, a datasets.Dataset, a pandas DataFrame or an Arrow table"


def copied_rows(data: Any, label: str = "row", text_column: str | None = None) -> list[Row]:
    """Copies the rows, with the values that they would have in a file.

    Args:
      label: What messages call a row, before its number.
      text_column: If given, a row may be a bare string, which is then the value of this column.
    """
    records, padded = _records(data, label.removesuffix("row").strip() or "the data")
    rows = []
    for number, record in enumerate(records, 1):
        origin = f"{label} {number}"
        if text_column and isinstance(record, str):
            record = {text_column: record}
        if isinstance(record, Mapping):
            try:
                record = {str(name): _cell(value) for name, value in record.items()}
            except RecursionError:
                raise too_deep(origin) from None
            # `read_csv` leaves verl's object as text, in which the answer would not be found.
            if isinstance(text := record.get("reward_model"), str) and text.startswith("{"):
                record["reward_model"] = parsed(text, f"{origin}: column 'reward_model'")
        rows.append(checked_row(record, origin, padded))
    if rows:
        _restore_integers([row.values for row in rows], hasattr(data, "iloc") or hasattr(data, "with_format"))
    return rows


def _restore_integers(rows: list[dict[str, Any]], is_table: bool) -> None:
    """pandas makes floats of integers that have a gap, and prompts and answers would have "4.0" for "4".

    In a `DataFrame`, or a `Dataset` read from CSV, they stay floats once the gap's row is dropped.
    """
    for name in rows[0]:
        filled = (x for row in rows if (x := row.get(name)) is not None)
        whole = all(type(x) is float and x.is_integer() and abs(x) <= 2**53 for x in filled)
        if whole and (is_table or any(row.get(name, 0) is None for row in rows)):
            for row in rows:
                if row.get(name) is not None:
                    row[name] = int(row[name])


def _records(data: Any, subject: str) -> tuple[Iterable[Any], bool]:
    """Returns the rows, and whether Arrow has padded their objects with nulls, as it does in Parquet."""
    if isinstance(data, Mapping):
        first = next(iter(data), "train")
        if hasattr(data.get(first), "with_format"):
            raise UserError(f"{subject} has the splits {', '.join(data)}; pick one, as in dataset[{first!r}]")
        raise UserError(f"{subject} is one mapping; give a list with a mapping for each row")
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return _of_frame(data, subject)
    if hasattr(data, "with_format"):
        return _of_dataset(data, subject)
    if hasattr(data, "to_pylist"):
        _require_distinct(getattr(data, "column_names", ()), subject)
        return data.to_pylist(), True
    # A set has another order in each process.
    if isinstance(data, bytes | set | frozenset | io.IOBase) or not isinstance(data, Iterable):
        raise UserError(f"{subject} is {reprlib.repr(data)}; give {_FORMS}")
    return data, False


def _of_dataset(dataset: Any, subject: str) -> tuple[Iterable[Any], bool]:
    if not hasattr(dataset, "__len__"):
        raise UserError(
            f"{subject} is a stream, which may never end; take some rows, as in list(dataset.take(10_000))"
        )
    form = dataset.format
    if form["type"] == "custom":  # A transform runs only when rows are fetched.
        return dataset, True
    if not form["output_all_columns"] and form["columns"] != dataset.column_names:
        dataset = dataset.select_columns(form["columns"])
    return dataset.to_list(), True  # Unlike iterating, this leaves media encoded.


def _of_frame(frame: Any, subject: str) -> tuple[Iterable[Any], bool]:
    """An index with a name is a column. One without only numbers the rows."""
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    _require_distinct(frame.columns, subject)
    columns = [column.tolist() for _, column in frame.items()]
    # Arrow hands its lists to pandas as NumPy arrays, unless the column keeps Arrow's own type.
    padded = any(hasattr(dtype, "pyarrow_dtype") for dtype in frame.dtypes) or any(
        kind.__name__ == "ndarray" for column in columns for kind in {*map(type, column)}
    )
    names = [*frame.columns]
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True)), padded


def _require_distinct(names: Iterable[Any], subject: str) -> None:
    for name, count in collections.Counter(map(str, names)).items():
        if count > 1:
            raise UserError(f"{subject} has {count} columns called {name!r}; rename or drop all but one")


def _cell(value: Any) -> Any:
    value = plain_copy(value)
    return None if type(value) is float and value != value else value  # NaN is an empty cell.


def _plain_key(key: Any) -> Any:
    return key.item() if hasattr(key, "item") else key


def plain_copy(value: Any) -> Any:
    """Copies lists and mappings. Arrays become lists, paths text, and Pillow's images PNG files."""
    if (kind := type(value)) in _PLAIN:
        return value
    if kind is dict or isinstance(value, Mapping):
        return {
            key if type(key) is str else _plain_key(key): x if type(x) in _PLAIN else plain_copy(x)
            for key, x in value.items()
        }
    if kind is list or isinstance(value, list | tuple):
        return [x if type(x) in _PLAIN else plain_copy(x) for x in value]
    if kind.__name__ in _MISSING:
        return None
    if kind.__name__ in _BINS:
        return str(value)
    if hasattr(value, "tolist"):
        return plain_copy(value.tolist())
    if kind.__module__.startswith("PIL."):
        image = value if value.mode in ("1", "L", "LA", "P", "RGBA", "I;16") else value.convert("RGB")
        image.save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
