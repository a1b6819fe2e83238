"""Opens a data file, gzipped, in Zstandard or neither, and refuses one that would unpack past the limits."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from mimo_jax.data import rows
from mimo_jax.errors import UserError

# A file may unpack to this many bytes, or else to `MAX_RATIO` times its size. Text packs about four times.
MAX_UNPACKED = 1 << 30
MAX_RATIO = 100
# It may also have this many lines or rows beyond one for each of its bytes, since each costs memory too.
MAX_EXTRA_LINES = 1 << 22
HEAD = 4096
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_BLOCK = 1 << 20

Opener = Callable[[], IO[bytes]]


@contextlib.contextmanager
def unpacked(raw: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    file: Any = raw
    magic = raw.read(4)
    raw.seek(0)
    if magic.startswith(_GZIP):
        file = gzip.GzipFile(fileobj=raw)
    elif magic == _ZSTD:
        import pyarrow

        file = pyarrow.CompressedInputStream(raw, "zstd")
    try:
        yield io.BufferedReader(file, HEAD)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        if file is raw and isinstance(error, OSError):
            raise
        raise UserError(f"{name} is damaged or cut off ({error}): copy it again") from None


def is_packed(open_file: Opener) -> bool:
    with open_file() as raw:
        return raw.read(4).startswith((_GZIP, _ZSTD))


def head_of(file: Any) -> bytes:
    return file.peek(HEAD)[:HEAD]


def encoding_of(head: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, told apart as the standard library does for JSON."""
    return json.detect_encoding(head)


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


def check_sizes(open_file: Opener, name: str, has_rows: bool = True) -> None:
    """Reads through the file and keeps nothing, so that one past a limit is refused in little memory."""
    with open_file() as raw, unpacked(raw, name) as file:
        head = head_of(file)
        if head.startswith(b"PAR1"):
            has_rows = False
        # A JSON array may be all on one line.
        is_array = head.decode(encoding_of(head), "ignore").lstrip().startswith("[")
        size, lines, row = 0, 0, 0
        while block := file.read(_BLOCK):
            last = max(block.rfind(edge) for edge in (b"\n", b"\r", b"{" if is_array else b"\n"))
            row = row + len(block) if last < 0 else len(block) - last - 1
            if has_rows and row > rows.MAX_SIZE:
                raise rows.too_large(f"{name} line {lines + 1}")
            if last >= 0:
                lines += block.count(b"\n") or block.count(b"\r")
            check_unpacked(name, size := size + len(block), lines, raw.tell())
