"""Opens a data file, gzipped, in Zstandard or neither, and refuses one that would unpack past the limits."""

import contextlib
import functools
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, Literal

from etils import epath

from mimo_jax.data import model_files, rows
from mimo_jax.errors import UserError

# A file may unpack to this many bytes, or else to `MAX_RATIO` times its size. Text packs about four times.
MAX_UNPACKED = 1 << 30
MAX_RATIO = 100
# It may also have this many lines or rows beyond one for each of its bytes, since each costs memory too.
MAX_EXTRA_LINES = 1 << 22
_HEAD = 4096
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_BLOCK = 1 << 20
_JSON_START = re.compile(r'(\[\s*)?\{\s*"')


class DataFile:
    """A user's file that is within the limits. Its content decides its format, as files are often misnamed.

    Args:
      whole: Whether all its rows will be held anyway, so that it need not be streamed.
      prose: Whether a file that does not look like rows is one long text, and not a table.
    """

    format: Literal["parquet", "lines", "json", "table", "prose"]  # "lines" is JSON, read a line at a time.

    def __init__(self, path: epath.Path, name: str, *, whole: bool = False, prose: bool = False) -> None:
        self.path, self.name, self.suffix = path, name, suffix_of(re.sub(r"(\.\d+)+$", "", name))
        self._open: Callable[[], Any] = functools.partial(path.open, "rb")
        if whole and not os.path.isfile(path):  # A pipe or a bucket is read only once.
            if path.is_dir():
                raise UserError(f"{path} is a folder: name a JSONL, JSON, Parquet or CSV file")
            self._open = functools.partial(io.BytesIO, path.read_bytes())
        with self.opened() as (raw, content):
            head, self.is_packed = content.read(_HEAD), content.raw is not raw
        refuse_other_files(head, name)
        self._encoding = json.detect_encoding(head)
        start = head.decode(self._encoding, "ignore").lstrip()
        opens_as_json = _JSON_START.match(start) and not (prose and self.suffix == ".txt")
        if head.startswith(b"PAR1") or self.suffix == ".parquet":
            self.format = "parquet"
        elif opens_as_json or self.suffix in (".json", ".jsonl", ".ndjson"):
            self.format = "json" if whole or re.match(r"\[|\{\s*[\r\n]", start) else "lines"
        else:
            self.format = "prose" if prose and self.suffix not in (".csv", ".tsv") else "table"
        # A plain file that is streamed is as large as it looks, and is not worth reading twice.
        if self.is_packed or self.format in ("json", "table"):
            self._check_sizes(is_array=start.startswith("["))

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[IO[bytes], io.BufferedReader]]:
        """The file as it is stored, and its unpacked content."""
        with self._open() as raw:
            content, magic = raw, raw.read(4)
            raw.seek(0)
            if magic.startswith(_GZIP):
                content = gzip.GzipFile(fileobj=raw)
            elif magic == _ZSTD:
                import pyarrow

                content = pyarrow.CompressedInputStream(raw, "zstd")
            try:
                yield raw, io.BufferedReader(content, _HEAD)
            except (OSError, EOFError, zlib.error, UnicodeError) as error:
                if content is raw and isinstance(error, OSError):
                    raise
                raise UserError(f"{self.name} is damaged or cut off ({error}): copy it again") from None

    def texts(self, read: Callable[[IO[str]], str]) -> Iterator[tuple[int, str]]:
        """Calls `read` until the text ends, and yields each part after the line on which it starts."""
        with self.opened() as (_, content):
            # This also turns each kind of line ending into "\n". U+2028 and its kin stay, as data.
            file, line = io.TextIOWrapper(content, self._encoding, "surrogateescape"), 1
            while part := read(file):
                try:
                    part.encode()
                except UnicodeEncodeError as error:
                    raise self.not_text(line + part.count("\n", 0, error.start)) from None
                yield line, part.rstrip("\x1a")  # The mark with which DOS ends a file.
                line += part.count("\n")

    def text(self) -> str:
        return "".join(part for _, part in self.texts(lambda file: file.read()))

    def not_text(self, line: int) -> UserError:
        return UserError(f"{self.name} line {line} is not UTF-8 text: save it as UTF-8, or leave it out")

    def _check_sizes(self, is_array: bool) -> None:
        """Reads through the file and keeps nothing, so that one past a limit is refused in little memory."""
        edges = (b"\n", b"\r", b"{") if is_array else (b"\n", b"\r")  # A JSON array may be all on one line.
        size, lines, row = 0, 0, 0
        with self.opened() as (raw, content):
            while block := content.read(_BLOCK):
                last = max(map(block.rfind, edges))
                row = row + len(block) if last < 0 else len(block) - last - 1
                if row > rows.MAX_SIZE and self.format not in ("parquet", "prose"):
                    raise rows.too_large(f"{self.name} line {lines + 1}")
                lines += block.count(b"\n") or block.count(b"\r")
                check_unpacked(self.name, size := size + len(block), lines, raw.tell())


def suffix_of(name: str) -> str:
    return os.path.splitext(re.sub(r"\.(gz|zst|zstd)$", "", name.lower()))[1]


def refuse_other_files(head: bytes, name: str) -> None:
    model_files.refuse_lfs_pointer(head, name)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{name} is a spreadsheet or a zip archive: save it as CSV, or unpack it")


def check_unpacked(name: str, size: int, lines: int, packed: int) -> None:
    if size > max(MAX_UNPACKED, MAX_RATIO * packed):
        excess = f"over {MAX_UNPACKED >> 30} GiB and over {MAX_RATIO} times its size"
    elif lines > MAX_EXTRA_LINES + packed:
        excess = f"over {MAX_EXTRA_LINES:,} lines more than it has bytes"
    else:
        return
    raise UserError(
        f"{name} unpacks to {excess}, which is the limit; if it is meant so, save it as plain JSONL"
    )
