"""All the sounds of some files: sound files themselves, and those that the rows of data files hold."""

from collections.abc import Iterator
from typing import Any

from mimo_jax.data import documents
from mimo_jax.data.held_rows import HeldRows
from mimo_jax.data.media.files import SUFFIXES, open_media
from mimo_jax.data.media.parts import Supply
from mimo_jax.data.rows import Row
from mimo_jax.data.tasks import has_prompt, task_from_row
from mimo_jax.data.transcripts import is_transcript, transcript_of
from mimo_jax.rl.media import Media, media_in


def read_sounds(source: str) -> Iterator[Media]:
    """In a folder that has sound files, the other files are passed over."""
    files = {} if isinstance(source, HeldRows) else documents.all_files(source)
    if sounds := {name: path for name, path in files.items() if name.lower().endswith(SUFFIXES["audio"])}:
        yield from (open_media(path, "audio", name) for name, path in sounds.items())
        return
    for row in documents.each_row(source):
        yield from (media for media in _media_of(row) if media.kind == "audio")


def _media_of(row: Row) -> list[Media]:
    if sounds := (supply := Supply.of(row)).columns.get("audio"):
        return Supply(supply.locate, {"audio": sounds}).rest(row.origin)
    chat: Any
    if has_prompt(row):
        chat = task_from_row(row, prompt_format="chat").prompt
    elif is_transcript(row):
        chat = transcript_of(row).messages
    else:
        return [media for piece in documents.row_pieces(row, None) for media in piece.media]
    return [media for message in chat for media in media_in(message)]
