"""The documents of a corpus, a piece at a time, so that no file has to fit in memory."""

import glob
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from etils import epath

from mimo_jax.data import hub, readers
from mimo_jax.data.data_files import DataFile
from mimo_jax.data.held_rows import HeldRows, refuse_stored
from mimo_jax.data.media.files import SUFFIXES
from mimo_jax.data.media.parts import Supply, beside, marked, read_content
from mimo_jax.data.messages import checked_text
from mimo_jax.data.row_options import RowOptions
from mimo_jax.data.rows import Row
from mimo_jax.data.transcripts import Transcript, is_transcript, transcript_of
from mimo_jax.errors import UserError
from mimo_jax.rl.media import Media

PIECE = 1 << 20  # Characters.
_TEXT_COLUMNS = ("text", "content", "document")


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
    refuse_stored(source)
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


def each_row(source: str, split: str = "train") -> Iterator[Row]:
    """The rows of all the source's files, or those that it holds."""
    if isinstance(source, HeldRows):
        return iter(source.rows())
    return (row for name, path in find_files(source, split).items() for row in readers.file_rows(name, path))


def read_pieces(source: str, column: str | None) -> Iterator[Piece]:
    if isinstance(source, HeldRows):
        return (piece for row in source.rows() for piece in row_pieces(row, column))
    files = find_files(source).items()
    return (piece for name, path in files for piece in read_documents(name, path, column))


def read_documents(name: str, path: epath.Path, column: str | None = None) -> Iterator[Piece]:
    """A text file is one document. So is each row of any other, with text or with a chat."""
    with readers.reading(path):
        if (file := DataFile(path, name, prose=True)).format == "prose":
            yield from _pieces(_blocks(file))
        else:
            yield from (piece for row in readers.rows_in(file) for piece in row_pieces(row, column))


def read_transcripts(source: str, split: str, options: RowOptions | None = None) -> Iterator[Transcript]:
    return (transcript_of(row, options) for row in each_row(source, split))


def _blocks(file: DataFile) -> Iterator[str]:
    for line, block in file.texts(lambda text: text.read(PIECE)):
        if "\0" in block:
            raise file.not_text(line + block.count("\n", 0, block.index("\0")))
        yield block.replace("\ufeff", "")


def _pieces(blocks: Iterable[str]) -> Iterator[Piece]:
    """Cuts one document into pieces of up to `PIECE` characters, where a token is likely to begin."""
    text, start, begun = "", 0, False
    for block in blocks:
        text, start = text[start:] + block, 0
        while len(text) - start > PIECE:
            low, high = start + PIECE // 2, start + PIECE
            stop = text.rfind("\n", low, high) + 1 or max(text.rfind(" ", low, high), 0) or high
            yield Piece(text[start:stop], False)
            start, begun = stop, True
    if begun or text.strip():
        yield Piece(text[start:], True)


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
        yield from _pieces([checked_text(text, row.origin)])
    elif text is not None:
        raise UserError(f"{row.origin} holds {text!r:.60} where its text should be")
    elif not any(map(row.has, names)):  # Otherwise the document is only empty.
        raise UserError(
            f"{row.origin} has no column {names[0]!r}, only {row.names}: name it in the key `column`"
        )
