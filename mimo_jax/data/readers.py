"""Reads JSONL, JSON, Parquet and CSV, gzipped or not, from a path or a hub data set."""

import codecs
import collections
import contextlib
import difflib
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any

from etils import epath

from mimo_jax.data import generated, hub
from mimo_jax.data.rows import Row
from mimo_jax.data.tables import table_rows
from mimo_jax.errors import UserError

_BYTE_ORDER_MARKS = (  # UTF-32's first, since UTF-16's is a prefix of it.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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
    rows = [row.beside(path) for name, path in files.items() for row in parse_rows(read_file(path), name)]
    if not rows:
        raise UserError(f"{source} has no rows")
    return rows


def read_each_line(file: str | os.PathLike[str]) -> Iterator[tuple[str, Row | UserError]]:
    """The origin of each line of a JSONL file, with its row or else what is wrong with it."""
    path = epath.Path(os.path.expanduser(file))
    for number, line in enumerate(_decode(read_file(path), path.name).split("\n"), 1):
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


def read_file(path: epath.Path) -> bytes:
    with reading(path):
        if path.is_dir():
            raise UserError(f"{path} is a folder: name a JSONL, JSON, Parquet or CSV file")
        return path.read_bytes()


def suffix_of(name: str) -> str:
    return os.path.splitext(re.sub(r"\.(gz|zst|zstd)$", "", name.lower()))[1]


def refuse_other_files(head: bytes, name: str) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer, not the data: run `git lfs pull`")
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{name} is a spreadsheet or a zip archive: save it as CSV, or unpack it")


def parse_rows(data: bytes, name: str) -> Iterator[Row]:
    """Goes by the content wherever it can, since files are often misnamed."""
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"{name} is a damaged gzip file ({error}): copy it again") from None
    suffix = suffix_of(name)
    refuse_other_files(data, name)
    if data.startswith(b"PAR1") or (data and suffix == ".parquet"):
        return parquet_rows(io.BytesIO(data), name)
    text = _decode(data, name)
    if suffix in JSON_SUFFIXES or JSON_START.match(text):
        return json_rows(text, name)
    return table_rows(text, name, default_delimiter="\t" if suffix == ".tsv" else ",")


def encoding_of(head: bytes) -> str:
    encoding = next((codec for mark, codec in _BYTE_ORDER_MARKS if head.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in head[:2]:  # UTF-16 without its mark.
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return encoding


def _decode(data: bytes, name: str) -> str:
    try:
        text = data.decode(encoding := encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{name} line {line} is not {encoding.upper()} text: save the file as UTF-8"
        ) from None
    # Not splitlines(): U+2028 and its kin are data inside a string.
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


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
        except (ValueError, RecursionError) as error:
            raise UserError(f"{name} line {line} cannot be read ({error}): mend or remove it") from None
        if isinstance(value, list) and (count == 0 or (value and isinstance(value[0], dict))):
            for item in value:
                count += 1
                yield _row(item, f"{name} row {count}")
        else:
            count += 1
            yield _row(value, f"{name} line {line}")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        [(repeated, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated!r} occurs twice")
    return values


def parquet_rows(file: Any, name: str, at_once: int = 65_536) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        # None of Arrow's threads: one that lets go of `file` while Python exits aborts the process.
        # Pre-buffering would also keep every row group that it has read.
        opened = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = opened.iter_batches(at_once, use_threads=False)
        for number, record in enumerate((each for batch in batches for each in batch.to_pylist()), 1):
            yield _row(record, f"{name} row {number}")
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        problem = " ".join(str(error).split())
        raise UserError(f"{name} is not a whole Parquet file ({problem}): copy it again") from None


def _row(value: Any, origin: str) -> Row:
    if not isinstance(value, dict):
        raise UserError(
            f'{origin} is {value!r:.40}, not an object: write rows as {{"prompt": …, "answer": …}}'
        )
    stripped = {key.strip(): item for key, item in value.items()}
    return Row(stripped if len(stripped) == len(value) else value, origin)
