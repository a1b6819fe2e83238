"""Opens a media file: what it is, whether it is whole, and whether it is within the limits."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import stat
import threading
from collections.abc import Hashable, Iterator

import cachetools
from etils import epath

from mimo_jax import storage
from mimo_jax.data import readers
from mimo_jax.data.data_files import refuse_other_files
from mimo_jax.data.media import containers, pictures, streams
from mimo_jax.errors import UserError, about
from mimo_jax.plugins import require_extra
from mimo_jax.rl.media import Kind, Media

MAX_BYTES = 1 << 30
SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "image": (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a"),
    "video": (".mp4", ".mov", ".webm", ".mkv"),
}
# By a file's first bytes: its format, under a name that FFmpeg and data URLs know, and what it can be.
_SIGNATURES: dict[bytes, tuple[str, tuple[Kind, ...]]] = {
    rb"\x89PNG": ("png", ("image",)),
    rb"\xff\xd8\xff": ("jpeg", ("image",)),
    rb"RIFF....WEBP": ("webp", ("image",)),
    rb"GIF8": ("gif", ("image",)),
    rb"BM": ("bmp", ("image",)),
    rb"(RIFF|RF64)....WAVE": ("wav", ("audio",)),
    rb"fLaC": ("flac", ("audio",)),
    rb"OggS": ("ogg", ("audio",)),
    rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]": ("mp3", ("audio",)),
    rb"....(ftyp|moov|mdat|wide|free|skip)": ("mp4", ("video", "audio")),
    rb"\x1a\x45\xdf\xa3": ("webm", ("video", "audio")),
}
_STILLS = re.compile(rb"....ftyp(he[iv]|avi[fs]|m[is]f)", re.DOTALL)  # They share MP4's container.


def format_of(content: bytes, kind: Kind) -> str:
    """Detects the format from the first bytes, since files are often misnamed."""
    if not content:
        raise UserError("it is empty")
    refuse_other_files(content[:64], "it")
    if _STILLS.match(content):
        raise UserError("it is a HEIC or AVIF picture, which cannot be read; save it as JPEG or PNG")
    start = containers.after_tag(content)
    head = content[start : start + 16]
    for signature, (form, kinds) in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL) and not (start and kinds != ("audio",)):
            if kind not in kinds:
                raise UserError(f"it holds {kinds[0]}, and is given as {kind}")
            return form
    if start >= len(content):
        raise containers.damaged()
    known = ", ".join(suffix[1:].upper() for suffix in SUFFIXES[kind] if suffix != ".jpg")
    raise UserError(f"it is no {kind} that can be read; save it as one of {known}")


def _stamp(path: epath.Path) -> tuple[int, Hashable]:
    """The file's length and modification times. A pipe or a device is refused, as it might never end."""
    with readers.reading(path):
        if storage.is_local(path):
            own = os.stat(path)
            plain, stamp = stat.S_ISREG(own.st_mode), (own.st_size, (own.st_mtime_ns, own.st_ctime_ns))
        else:
            far = path.stat()
            plain, stamp = not far.is_directory, (far.length, (far.mtime, 0))
    if not plain:
        raise UserError("it is a folder, a pipe or a device; name a file")
    return stamp


def _read(path: epath.Path) -> bytes:
    _check_bytes(length := _stamp(path)[0])
    with readers.reading(path), path.open("rb") as file:
        return file.read(length)  # type: ignore[return-value]


def _check_bytes(length: int) -> None:
    if length > MAX_BYTES:
        raise UserError(f"it has {length:,} bytes, and the limit is {MAX_BYTES:,}; shorten or compress it")


def _measured(content: bytes, kind: Kind) -> Media:
    _check_bytes(len(content))
    return _with_size(kind, hashlib.sha256(content).hexdigest(), content)


@cachetools.cached(cachetools.LRUCache(1 << 15), lambda kind, digest, _: (kind, digest), threading.Lock())
def _with_size(kind: Kind, digest: str, content: bytes) -> Media:
    """Cached, because each turn of a chat brings all its media."""
    form = format_of(content, kind)
    if kind == "image":
        return Media(kind, digest, *pictures.picture_size(content), 0.0)
    if kind == "audio":
        return Media(kind, digest, 0, 0, streams.sound_seconds(content, form))
    return Media(kind, digest, *streams.video_size(content, form))


@functools.lru_cache(maxsize=1 << 16)
def _measured_file(path: str, stamp: Hashable, kind: Kind) -> Media:
    """Cached, because many rows may name one file."""
    return _measured(_read(epath.Path(path)), kind)


def require_decoder(kind: Kind) -> None:
    require_extra(f"reading {kind}", "media", "PIL" if kind == "image" else "av")


def open_media(source: bytes | epath.Path, kind: Kind, origin: str) -> Media:
    """Checks and measures a media file. `origin` names it in messages. Of a path, no bytes are kept."""
    with about(origin):
        require_decoder(kind)
        if isinstance(source, bytes):
            return dataclasses.replace(_measured(source, kind), content=source, origin=origin)
        stamp, path = _stamp(source), os.fspath(source.resolve())
        return dataclasses.replace(_measured_file(path, stamp, kind), content=path, origin=origin)


@contextlib.contextmanager
def reopened(media: Media) -> Iterator[tuple[bytes, str]]:
    """Yields the file's bytes and format. An error raised inside the block gets the file's name."""
    with about(media.origin):
        assert media.content is not None, "a stored rollout has no pixels"
        content = media.content if isinstance(media.content, bytes) else _read(epath.Path(media.content))
        if content is not media.content and hashlib.sha256(content).hexdigest() != media.digest:
            raise UserError("it has changed since it was first read; start again")
        yield content, format_of(content, media.kind)
