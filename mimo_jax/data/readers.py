"""Reads JSONL, JSON, Parquet and CSV, packed or not, from a path or a hub data set.

`pyarrow.json` would change users' rows: it refuses arrays and a column of both numbers and text, and it turns
4 into 4.0 and "2020-01-01" into a date. So `json` parses them, which also gives each row its line.
"""

import collections
import contextlib
import difflib
import io
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from mimo_jax.data import generated, hub
from mimo_jax.data.data_files import DataFile
from mimo_jax.data.held_rows import HeldRows, refuse_stored
from mimo_jax.data.in_memory import Data, copied_rows
from mimo_jax.data.parquet import parquet_rows
from mimo_jax.data.rows import MAX_SIZE, Row, checked_row, too_deep, too_large
from mimo_jax.data.tables import table_rows
from mimo_jax.errors import UserError

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # Joined files leave byte-order marks in the middle.


def read_rows(source: Data, *, split: str = "train") -> list[Row]:
    """All rows of a file, a hub data set or data in memory. `split` serves a hub data set that names none."""
    if isinstance(source, HeldRows):
        return source.rows()
    if not isinstance(source, str | os.PathLike):
        if not (rows := copied_rows(source)):
            raise UserError("the data has no rows")
        return rows
    refuse_stored(os.fspath(source))
    if isinstance(source, str) and source.startswith(generated.PREFIX):
        return generated.generate_rows(source, split)
    if isinstance(source, str) and hub.is_dataset(source):
        files = hub.download(source, split)
    else:
        path = epath.Path(os.path.expanduser(source))
        files = {path.name: path}
    if not (rows := [row for name, path in files.items() for row in file_rows(name, path, whole=True)]):
        raise UserError(f"{source} has no rows")
    return rows


def name_of(source: Data) -> str:
    """What messages call the data."""
    if isinstance(source, HeldRows):
        return source.key
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "The rows"


def read_each_line(file: str | os.PathLike[str]) -> Iterator[tuple[str, Row | UserError]]:
    """The origin of each line of a JSONL file, with its row or else what is wrong with it."""
    path = epath.Path(os.path.expanduser(file))
    with reading(path):
        text = DataFile(path, path.name, whole=True).text()
    for number, line in enumerate(text.split("\n"), 1):
        origin = f"{path.name} line {number}"
        try:
            yield from [(origin, Row(row.values, origin)) for row in json_rows(line, path.name)]
        except UserError as error:
            yield origin, UserError(re.sub(r"\b(line|row) 1\b", f"line {number}", str(error)))


@contextlib.contextmanager
def reading(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        names = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
        close = difflib.get_close_matches(path.name, names, n=1)
        remedy = f"did you mean {path.parent / close[0]}?" if close else "check the path"
        raise UserError(f"{path}: no such file; {remedy}") from None
    except (OSError, ImportError) as error:  # A bucket needs its own file-system package.
        raise UserError(f"cannot read {path}: {' '.join(str(error).split())}") from error


def file_rows(name: str, path: epath.Path, whole: bool = False) -> Iterator[Row]:
    """One file's rows. JSONL and Parquet are streamed, unless they are wanted `whole`."""
    with reading(path):
        yield from rows_in(DataFile(path, name, whole=whole))


def rows_in(file: DataFile) -> Iterator[Row]:
    folder = os.fspath(file.path.parent)
    return (Row(row.values, row.origin, folder, row.padded) for row in _parsed(file))


def _parsed(file: DataFile) -> Iterator[Row]:
    if file.format == "parquet":
        with file.opened() as (raw, content):
            yield from parquet_rows(io.BytesIO(content.read()) if file.is_packed else raw, file.name)
    elif file.format == "lines":
        for number, line in file.texts(lambda text: text.readline(MAX_SIZE + 1)):
            if len(line) > MAX_SIZE:
                raise too_large(f"{file.name} line {number}")
            yield from json_rows(line, file.name, number)
    elif file.format == "json":
        yield from json_rows(file.text(), file.name)
    else:
        yield from table_rows(file.text(), file.name, "\t" if file.suffix == ".tsv" else ",")


def json_rows(text: str, name: str, first_line: int = 1) -> Iterator[Row]:
    """A run of JSON values, one a line or not, each an object or an array of objects."""
    line, start, end, count = first_line, 0, 0, 0
    while (gap := _BETWEEN_ROWS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # An unfinished line of JSONL is noticed only on the next one, so blame the row's own.
            noticed = error.lineno + first_line - 1
            at = noticed if text[start] == "[" else line
            problem = f"{error.msg.removesuffix(' at')} at line {noticed}, column {error.colno}"
            raise UserError(f"{name} line {at} is not valid JSON ({problem}): mend or remove it") from None
        except RecursionError:
            raise too_deep(f"{name} line {line}") from None
        except ValueError as error:
            raise UserError(f"{name} line {line} cannot be read ({error}): mend or remove it") from None
        if isinstance(value, list) and (count == 0 or (value and isinstance(value[0], dict))):
            for item in value:
                count += 1
                yield checked_row(item, f"{name} row {count}")
        else:
            count += 1
            yield checked_row(value, f"{name} line {line}")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        [(repeated, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated!r} occurs twice")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)
