"""Reads JSONL, JSON, Parquet and CSV, packed or not, from a path or a hub data set.

`pyarrow.json` would change users' rows: it refuses arrays and a column of both numbers and text, and it turns
4 into 4.0 and "2020-01-01" into a date. So `json` parses them, which also gives each row its line.
"""

import collections
import contextlib
import difflib
import functools
import io
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from mimo_jax.data import generated, hub, model_files, unpacking
from mimo_jax.data.parquet import parquet_rows
from mimo_jax.data.rows import Row, checked_row, too_deep
from mimo_jax.data.tables import table_rows
from mimo_jax.errors import UserError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # Joined files leave byte-order marks in the middle.


def read_rows(source: str | os.PathLike[str], *, split: str = "train") -> list[Row]:
    """All rows of a file or a hub data set. `split` serves a hub data set that names none."""
    if isinstance(source, str) and source.startswith(generated.PREFIX):
        return generated.generate_rows(source, split)
    if isinstance(source, str) and hub.is_dataset(source):
        files = hub.download(source, split)
    else:
        path = epath.Path(os.path.expanduser(source))
        files = {path.name: path}
    rows = []
    for name, path in files.items():
        with reading(path):
            rows += [row.beside(path) for row in whole_rows(_opener(path), name)]
    if not rows:
        raise UserError(f"{source} has no rows")
    return rows


def read_each_line(file: str | os.PathLike[str]) -> Iterator[tuple[str, Row | UserError]]:
    """The origin of each line of a JSONL file, with its row or else what is wrong with it."""
    path = epath.Path(os.path.expanduser(file))
    with reading(path):
        text = _decode(_content(_opener(path), path.name), path.name)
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


def _opener(path: epath.Path) -> unpacking.Opener:
    if os.path.isfile(path):
        return functools.partial(path.open, "rb")
    if path.is_dir():
        raise UserError(f"{path} is a folder: name a JSONL, JSON, Parquet or CSV file")
    return functools.partial(io.BytesIO, path.read_bytes())  # A pipe or a bucket is read only once.


def suffix_of(name: str) -> str:
    return os.path.splitext(re.sub(r"\.(gz|zst|zstd)$", "", name.lower()))[1]


def refuse_other_files(head: bytes, name: str) -> None:
    model_files.refuse_lfs_pointer(head, name)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{name} is a spreadsheet or a zip archive: save it as CSV, or unpack it")


def whole_rows(open_file: unpacking.Opener, name: str) -> Iterator[Row]:
    """Reads the whole file into memory. The content decides the format, since files are often misnamed."""
    data, suffix = _content(open_file, name), suffix_of(name)
    if data.startswith(b"PAR1") or (data and suffix == ".parquet"):
        return parquet_rows(io.BytesIO(data), name)
    text = _decode(data, name)
    if suffix in JSON_SUFFIXES or JSON_START.match(text):
        return json_rows(text, name)
    return iter(table_rows(text, name, default_delimiter="\t" if suffix == ".tsv" else ","))


def _content(open_file: unpacking.Opener, name: str) -> bytes:
    unpacking.check_sizes(open_file, name)
    with open_file() as raw, unpacking.unpacked(raw, name) as file:
        refuse_other_files(unpacking.head_of(file), name)
        return file.read()


def _decode(data: bytes, name: str) -> str:
    try:
        # This also turns each kind of line ending into "\n". U+2028 and its kin stay, as data.
        text = io.TextIOWrapper(io.BytesIO(data), unpacking.encoding_of(data)).read()
    except UnicodeDecodeError as error:
        line, encoding = error.object.count(b"\n", 0, error.start) + 1, error.encoding.upper()
        raise UserError(f"{name} line {line} is not {encoding} text: save the file as UTF-8") from None
    return text.rstrip("\x1a")  # The mark with which DOS ends a file.


def json_rows(text: str, name: str, first_line: int = 1) -> Iterator[Row]:
    """A run of JSON values, one a line or not, each an object or an array of objects."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    line, start, end, count = first_line, 0, 0, 0
    while (gap := _BETWEEN_ROWS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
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
