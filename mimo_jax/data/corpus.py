"""Text for pre-training: tokenized once into the user's cache, and read from there in windows by Grain."""

import dataclasses
import hashlib
import itertools
import json
import os
import pathlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import filelock
import numpy as np
from etils import epath
from jaxtyping import Int

from mimo_jax import compile_cache, progress, storage
from mimo_jax.data import documents
from mimo_jax.data.chat_format import ChatFormat, conversation_before
from mimo_jax.data.documents import Piece, read_pieces
from mimo_jax.data.held_rows import HeldRows
from mimo_jax.data.media.index import MediaIndex, index_writer
from mimo_jax.data.media.placeholders import by_key, keyed
from mimo_jax.data.readers import name_of
from mimo_jax.data.stream import shuffled
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.data.transcripts import Transcript
from mimo_jax.errors import UserError, about
from mimo_jax.rl.media import Insets, shifted
from mimo_jax.rl.types import Segment
from mimo_jax.sizes import ceil_div

FORMAT_VERSION = 2  # Of the cache. It changes whenever a text would get other tokens.
_BATCH_CHARACTERS = 4 * documents.PIECE
_BATCH_PIECES = 4096
_MANIFEST = "manifest.json"

Tokens = Int[np.ndarray, "tokens"]
_Encoded = tuple[list[int], bool, Insets]  # A piece, whether its document ends, and its media.


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The tokens of all documents, concatenated. The arrays are memory-mapped from the cache."""

    tokens: Tokens
    ends: Int[np.ndarray, "documents"]
    digest: str  # Of the tokens and the ends.
    start: int  # This and `stop` bound the part in use.
    stop: int
    media: MediaIndex | None = None

    @property
    def size(self) -> int:
        return self.stop - self.start

    def split(self, tail: int) -> tuple["Corpus", "Corpus"]:
        cut = self.stop - tail
        return dataclasses.replace(self, stop=cut), dataclasses.replace(self, start=cut)

    def windows(self, length: int) -> int:
        return ceil_div(self.size - 1, length)

    def window(self, length: int, number: int) -> list[Segment]:
        """The documents' parts within `length` + 1 tokens. The last token is also the next window's first."""
        start = self.start + number * length
        stop = min(start + length + 1, self.stop)
        low, high = np.searchsorted(self.ends, [start + 1, stop])
        return [
            Segment(np.array(self.tokens[a:b], np.int32), media=self.media.within(a, b) if self.media else ())
            for a, b in itertools.pairwise([start, *self.ends[low:high].tolist(), stop])
            if b - a > 1
        ]


def mixture(corpora: Sequence[Corpus], weights: Sequence[float], length: int, seed: Sequence[int]) -> Any:
    """An endless Grain data set of (corpus index, window) pairs, with random access."""
    import grain  # Here, because importing Grain imports JAX.

    def windows(place: int, corpus: Corpus) -> Any:
        numbers = shuffled(corpus.windows(length), [*seed, place])
        return numbers.map(lambda number: (place, corpus.window(length, int(number))))

    return grain.MapDataset.mix([windows(*pair) for pair in enumerate(corpora)], list(weights))


def cache_folder() -> pathlib.Path:
    if (compiled := compile_cache.default_folder()) is None:
        raise UserError("tokenized text needs a cache folder, and there is no home; set XDG_CACHE_HOME")
    return pathlib.Path(compiled).with_name("corpora")


def open_corpus(source: str, column: str | None, tokenizer: Tokenizer, end_token: int) -> Corpus:
    """Tokenizes the source, unless the cache already has tokens for files of the same sizes and times."""
    stats, name = _stamps(source), name_of(source)
    key = json.dumps([FORMAT_VERSION, stats, column, tokenizer.digest, repr(tokenizer.encoders), end_token])
    folder = cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:32]
    dtype = np.dtype("<u2" if max(tokenizer.vocab_size, end_token + 1) <= 1 << 16 else "<u4")
    with storage.explained("write", folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if (corpus := _mapped(folder, dtype)) is None:
                progress.say(f"Tokenizing {name} into {folder}")
                _write(folder, _encoded(read_pieces(source, column), tokenizer, end_token), dtype, name)
                corpus = _mapped(folder, dtype)
    assert corpus is not None
    return corpus


def _stamps(source: str) -> list[Any]:
    if isinstance(source, HeldRows):
        return [source, os.getcwd()]  # Its rows' paths of media start there.
    paths = documents.find_files(source).values()
    with storage.explained("read", source):
        return [(os.fspath(path.resolve()), (s := path.stat()).length, _time(path, s)) for path in paths]


def _time(path: epath.Path, stat: Any) -> int:
    return os.stat(path).st_mtime_ns if storage.is_local(path) else stat.mtime


def _mapped(folder: pathlib.Path, dtype: np.dtype) -> Corpus | None:
    """The cached corpus, or None if any part is missing, since a cache may be cleaned at any time."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        tokens = np.memmap(folder / "tokens", dtype, "r", shape=manifest["tokens"])
        ends = np.memmap(folder / "ends", "<i8", "r", shape=manifest["documents"])
        media = MediaIndex.mapped(folder, manifest["items"]) if manifest["items"] else None
    except (FileNotFoundError, ValueError):
        return None
    return Corpus(tokens, ends, manifest["digest"], 0, len(tokens), media)


def _write(folder: pathlib.Path, encoded: Iterable[_Encoded], dtype: np.dtype, source: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    digests, count, whole, items = (hashlib.sha256(), hashlib.sha256()), 0, 0, 0
    try:
        with (
            open(folder / "tokens", "wb") as tokens,
            open(folder / "ends", "wb") as ends,
            index_writer(folder) as add,
        ):
            for ids, last, media in encoded:
                for inset in shifted(media, count):
                    add(inset)
                    digests[0].update(inset.item.media.digest.encode())
                count, whole, items = count + len(ids), whole + last, items + len(media)
                parts = np.array(ids, dtype).tobytes(), count.to_bytes(8, "little") * last
                for file, digest, part in zip((tokens, ends), digests, parts, strict=True):
                    file.write(part)
                    digest.update(part)
            for file in (tokens, ends):
                file.flush()
                os.fsync(file.fileno())
        if not count:
            raise UserError(f"{source} has no text")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    both = hashlib.sha256(digests[0].digest() + digests[1].digest()).hexdigest()
    manifest = {"format_version": FORMAT_VERSION, "source": source, "tokens": count, "documents": whole}
    storage.write_whole(folder / _MANIFEST, json.dumps(manifest | {"items": items, "digest": both}))


def _encoded(pieces: Iterable[Piece], tokenizer: Tokenizer, end_token: int) -> Iterator[_Encoded]:
    """A text gets the tokenizer's BOS, if any, and `end_token`. A chat is as its template writes it."""
    opening, chats, begins = tokenizer.encode_prompts([""])[0], ChatFormat(tokenizer, reads_calls=False), True
    for batch in _batches(pieces):
        texts = iter(tokenizer.encode_texts([x for x, _, media in batch if isinstance(x, str) and not media]))
        for content, ends, media in batch:
            if media:
                with about(media[0].origin):
                    message = {"content": content, "media": media}
                    own = tokenizer.encode_turn([keyed(message)["content"]], [message])
                yield [*opening, *own.tokens, end_token], True, shifted(own.media, len(opening))
            elif isinstance(content, str):
                yield opening * begins + next(texts) + [end_token] * ends, ends, ()
            elif content.raw:
                yield opening + tokenizer.encode(text_of(content)) + [end_token], True, ()
            else:
                own = _chat_tokens(content, chats, tokenizer)
                yield own.tokens.tolist(), True, own.media
            begins = ends


def text_of(content: str | Transcript) -> str:
    return content if isinstance(content, str) else "".join(m["content"] for m in content.messages)


def _chat_tokens(chat: Transcript, format: ChatFormat, tokenizer: Tokenizer) -> Segment:
    with about(chat.origin):
        pieces = format.answered(conversation_before(chat, len(chat.messages) - 1), chat.messages[-1])
        return tokenizer.encode_turn(pieces, chat.messages)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        held = piece.media if isinstance(piece.content, str) else by_key(piece.content.messages).values()
        characters += len(text_of(piece.content)) + sum(len(media.content or "") for media in held)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    yield batch
