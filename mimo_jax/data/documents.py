"""The documents of a corpus, a piece at a time, so that no file has to fit in memory."""

import contextlib
import functools
import glob
import io
import os
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from etils import epath

from mimo_jax.data import hub, readers, unpacking
from mimo_jax.data.media.files import SUFFIXES
from mimo_jax.data.media.parts import Supply, beside, marked, read_content
from mimo_jax.data.messages import checked_text
from mimo_jax.data.parquet import parquet_rows
from mimo_jax.data.row_options import RowOptions
from mimo_jax.data.rows import MAX_SIZE, Row, too_large
from mimo_jax.data.transcripts import Transcript, is_transcript, transcript_of
from mimo_jax.errors import UserError
from mimo_jax.rl.media import Media

PIECE = 1 << 20  # Characters.
_TEXT_COLUMNS = ("text", "content", "document")
_PARQUET_ROWS = 256


class Piece(NamedTuple):
    content: str | Transcript
    ends: bool  # Whether this is the last piece of its document.
    media: tuple[Media, ...] = ()  # For the marks in a text.


def find_files(source: str, split: str = "train") -> dict[str, epath.Path]:
    """Like `all_files`, but leaves out media files that lie beside the data files whose rows name them."""
    files, media = all_files(source, split), tuple(x for each in SUFFIXES.values() for x in each)
    return {name: path for name, path in files.items() if not name.lower().endswith(media)} or files


def all_files(source: str, split: str = "train") -> dict[str, epath.Path]:
    """The files of a path, a folder, a pattern or a hub data set, in order, keyed by a name for messages."""
    if hub.is_dataset(source) and not glob.has_magic(source):
        return hub.download(source, split)
    path = epath.Path(os.path.expanduser(source))
    with readers.reading(path):
        if path.is_dir():
            paths = list(_walk(path))
        elif glob.has_magic(source) and not path.exists():
            fixed = next(parent for parent in path.parents if not glob.has_magic(os.fspath(parent)))
            pattern = os.fspath(path.relative_to(fixed))
            if "**" in pattern:
                raise UserError(f"{source}: ** is not supported; name the folder, and all below it is read")
            paths = sorted(each for each in fixed.glob(pattern) if not (each.is_dir() or _hidden(each)))
        else:
            path.stat()
            return {path.name: path}
    if not paths:
        raise UserError(f"{source} has no files")
    return {os.fspath(each): each for each in paths}


def _hidden(path: epath.Path) -> bool:
    return path.name.startswith(".") or path.name in ("__MACOSX", "Thumbs.db", "desktop.ini", "_SUCCESS")


def _walk(folder: epath.Path) -> Iterator[epath.Path]:
    for path in sorted(each for each in folder.iterdir() if not _hidden(each)):
        yield from _walk(path) if path.is_dir() else [path]


def read_documents(name: str, path: epath.Path, column: str | None = None) -> Iterator[Piece]:
    """A text file is one document. So is each row of any other, with text or with a chat."""
    with _opened(path, name) as file:
        if (rows := _rows(file, name, path)) is None:
            _check_if_packed(path, name, has_rows=False)
            yield from _text_pieces(_as_text(file), name)
        for row in rows or ():
            yield from row_pieces(row.beside(path), column)


def read_transcripts(source: str, split: str, options: RowOptions | None = None) -> Iterator[Transcript]:
    for name, path in find_files(source, split).items():
        yield from (transcript_of(row, options) for row in stream_rows(name, path))


def stream_rows(name: str, path: epath.Path) -> Iterator[Row]:
    with _opened(path, name) as file:
        rows = _rows(file, name, path) or readers.whole_rows(lambda: path.open("rb"), name)
        yield from (row.beside(path) for row in rows)


def _as_text(file: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(file, unpacking.encoding_of(unpacking.head_of(file)), "surrogateescape")


def _rows(file: IO[bytes], name: str, path: epath.Path) -> Iterator[Row] | None:
    """The file's rows, or None if it is plain text. Parquet and JSONL are streamed."""
    head, suffix = unpacking.head_of(file), readers.suffix_of(re.sub(r"(\.\d+)+$", "", name))
    readers.refuse_other_files(head, name)
    if head.startswith(b"PAR1") or suffix == ".parquet":
        return _parquet_rows(path, name)
    start = head.decode(unpacking.encoding_of(head), errors="ignore").lstrip()
    is_json = suffix in readers.JSON_SUFFIXES or (suffix != ".txt" and readers.JSON_START.match(start))
    if is_json and not re.match(r"\[|\{\s*[\r\n]", start):
        _check_if_packed(path, name, has_rows=True)
        return _line_rows(_as_text(file), name)
    is_whole = is_json or suffix in (".csv", ".tsv")
    return readers.whole_rows(lambda: path.open("rb"), name) if is_whole else None


@contextlib.contextmanager
def _opened(path: epath.Path, name: str) -> Iterator[IO[bytes]]:
    with readers.reading(path), path.open("rb") as raw, unpacking.unpacked(raw, name) as file:
        yield file


def _check_if_packed(path: epath.Path, name: str, has_rows: bool) -> None:
    """A plain file is as large as it looks, and is not worth reading twice."""
    if unpacking.is_packed(open_file := functools.partial(path.open, "rb")):
        unpacking.check_sizes(open_file, name, has_rows)


def _checked(text: str, name: str, line: int) -> str:
    if bad := re.search("[\0\ud800-\udfff]", text):
        line += text.count("\n", 0, bad.start())
        raise UserError(f"{name} line {line} is not UTF-8 text: save the file as UTF-8, or leave it out")
    return text


def _text_pieces(file: IO[str], name: str) -> Iterator[Piece]:
    line, rest = 1, ""
    while block := file.read(PIECE):
        *pieces, rest = _cut(rest + _checked(block, name, line).replace("\ufeff", ""))
        yield from (Piece(piece, False) for piece in pieces)
        line += block.count("\n")
    if rest.strip() or file.tell() > PIECE:
        yield Piece(rest.rstrip("\x1a"), True)


def _cut(text: str) -> list[str]:
    """Splits text into pieces of up to `PIECE` characters, at places where a token is likely to begin."""
    pieces, start = [], 0
    while len(text) - start > PIECE:
        low, high = start + PIECE // 2, start + PIECE
        stop = text.rfind("\n", low, high) + 1 or max(text.rfind(" ", low, high), 0) or high
        pieces.append(text[start:stop])
        start = stop
    return [*pieces, text[start:]]


def _line_rows(file: IO[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_SIZE + 1), ""), 1):
        if len(line) > MAX_SIZE:
            raise too_large(f"{name} line {number}")
        yield from readers.json_rows(_checked(line, name, number).rstrip("\x1a"), name, number)


def _parquet_rows(path: epath.Path, name: str) -> Iterator[Row]:
    with path.open("rb") as file:
        yield from parquet_rows(file, name, _PARQUET_ROWS)


def row_pieces(row: Row, column: str | None) -> Iterator[Piece]:
    """A row's media stand at their parts or tags, or else before its text. A named `column` is read alone."""
    names = [column] if column else list(_TEXT_COLUMNS)
    if not column and not is_transcript(row):
        names.append("caption")
    text = next((value for name in names if (value := row.get(name)) is not None), None)
    supply = Supply(beside(row.folder)) if column else Supply.of(row)
    in_parts = isinstance(text, list) and bool(text) and isinstance(text[0], dict)
    if text is None and not column and is_transcript(row):
        yield Piece(transcript_of(row), True)
    elif text is not None and (in_parts or (isinstance(text, str) and supply.columns)):
        parts = read_content(text, row.origin, supply)
        whole = marked([*supply.rest(row.origin), *parts])
        yield Piece(whole["content"], True, whole.get("media", ()))
    elif isinstance(text, str):
        *pieces, last = _cut(checked_text(text, row.origin))
        yield from (Piece(piece, False) for piece in pieces)
        if pieces or last.strip():
            yield Piece(last, True)
    elif text is not None:
        raise UserError(f"{row.origin} holds {text!r:.60} where its text should be")
    elif not any(map(row.has, names)):  # Otherwise the document is only empty.
        raise UserError(
            f"{row.origin} has no column {names[0]!r}, only {row.names}: name it in the key `column`"
        )
