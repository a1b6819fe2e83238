"""Detects truncated audio and video files, which FFmpeg would read as shorter ones without an error."""

import re
from collections.abc import Callable

import numpy as np

from mimo_jax.errors import UserError

_STREAMED = 0x7FFF0000  # A WAV that was written to a pipe claims at least this many bytes.
_MAX_PARTS = 1 << 18  # An hour of MP3 has up to 150,000 frames.
_MP3_KILOBITS = (  # Of MPEG-2 and of MPEG-1.
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
)
_MP3_END = re.compile(rb"TAG|APETAGEX|LYRICSBEGIN|\Z")
_ZEROS = re.compile(rb"\0*")


def damaged(cause: object = None) -> UserError:
    return UserError(f"it is damaged or cut off{f' ({cause})' if cause else ''}; copy it again")


def _too_many_parts() -> UserError:
    return UserError(f"it has over {_MAX_PARTS:,} frames or chunks; cut it into parts")


def after_tag(content: bytes, at: int = 0) -> int:
    """The offset after the ID3 tag at `at` and its padding, or `at` if there is no tag."""
    if not content.startswith(b"ID3", at) or len(head := content[at : at + 10]) < 10:
        return at
    size = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))  # Seven bits a byte.
    footer = 10 if head[5] & 16 else 0
    return _after_zeros(content, at + 10 + size + footer)


def _after_zeros(content: bytes, at: int) -> int:
    zeros = _ZEROS.match(content, at)
    return max(at, zeros.end()) if zeros else at


def _check_wav(content: bytes) -> None:
    at = 12
    for _ in range(_MAX_PARTS):
        name, size = content[at : at + 4], int.from_bytes(content[at + 4 : at + 8], "little")
        if name == b"data" and content.startswith(b"RF64"):
            size = int.from_bytes(content[28:36], "little")
        elif name == b"data" and size >= _STREAMED:
            return
        if at + 8 + size > len(content):
            raise damaged()
        if name == b"data":
            return
        at += 8 + size + size % 2
    raise _too_many_parts()


def _check_ogg(content: bytes) -> None:
    """Checks that the last page is complete."""
    page = content[max(content.rfind(b"OggS\0"), 0) :]
    if len(page) < 27 or 27 + page[26] + sum(page[27 : 27 + page[26]]) > len(page):
        raise damaged()


def _check_webm(content: bytes) -> None:
    """After the header comes the segment, whose size a live recording leaves open."""
    at = 0
    for _ in range(2):
        width = 9 - int.from_bytes(content[at + 4 : at + 5]).bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(content[at + 4 : at + 4 + width]) & unknown
        if size != unknown:
            at += 4 + width + size
            if at > len(content):
                raise damaged()


def _check_mp4(content: bytes) -> None:
    at, name, tables = 0, b"", []
    for _ in range(_MAX_PARTS):
        if at + 8 > len(content):
            break
        size, name = int.from_bytes(content[at : at + 4]), content[at + 4 : at + 8]
        stop = at + int.from_bytes(content[at + 8 : at + 16]) if size == 1 else at + size
        stop = stop if stop >= at + 8 else len(content)
        if stop > len(content) and name in (b"moov", b"moof", b"mdat"):
            raise damaged()
        tables += [] if name == b"mdat" else [content[at:stop]]
        at = stop
    else:
        raise _too_many_parts()
    if name == b"moof":
        raise damaged()
    _check_mp4_tables(b"".join(tables), len(content))


def _check_mp4_tables(tables: bytes, length: int) -> None:
    """Refuses inflated sample tables: FFmpeg allocates for every sample claimed, once for each edit."""

    def total(before: bytes) -> int:
        return sum(map(int.from_bytes, re.findall(before + b"(.{4})", tables, re.DOTALL)))

    samples, edits = total(rb"(?:st(?:sz|z2)\0.{7}|trun[\0\1].{3})"), total(rb"elst[\0\1]\0{3}")
    chunks, in_a_chunk, stop = total(rb"(?:stco|co64)\0{4}"), 0, 0
    for box in re.finditer(rb"stsc\0{4}(.{4})", tables, re.DOTALL):
        count = min(int.from_bytes(box[1]), (len(tables) - box.end()) // 12)
        if box.start() < stop:
            raise damaged()
        runs, stop = np.frombuffer(tables, ">u4", 3 * count, box.end()), box.end() + 12 * count
        in_a_chunk = max(in_a_chunk, int(runs[1::3].max(initial=0)))
    hidden = re.search(rb"cmov.{4}dcom", tables, re.DOTALL)  # Compressed, as QuickTime once could.
    if hidden or samples > length or samples * edits > 16 * length or chunks * in_a_chunk > 256 * length:
        raise damaged("its tables cannot be trusted")


def _mp3_frame(head: int) -> int:
    """The bytes of the Layer III frame with this header, or 0 if it is none."""
    version, rate = head >> 19 & 3, head >> 10 & 3
    kilobits = _MP3_KILOBITS[version == 3][head >> 12 & 15]
    if head & 0xFFE60000 != 0xFFE20000 or version == 1 or rate == 3 or not kilobits:
        return 0
    return 144_000 * kilobits * (2 if version == 0 else 1) // (44100, 48000, 32000)[rate] + (head >> 9 & 1)


def _mp3_frames(content: bytes) -> bytes:
    """Strips the tags, which FFmpeg would take for broken frames at the end or between joined files."""
    at, frames = 0, list[bytes]()
    for _ in range(_MAX_PARTS):
        if size := _mp3_frame(int.from_bytes(content[at : at + 4])):
            frames.append(content[at : at + size])
            at += size
        elif content.startswith(b"TAG", at) and at + 128 < len(content) and frames:
            at += 128 if not content.startswith(b"TAG+", at) else 227
        elif (after := max(after_tag(content, at), _after_zeros(content, at))) > at:
            at = after
        else:
            break
    else:
        raise _too_many_parts()
    if not frames or at > len(content) or not _MP3_END.match(content, at):
        raise damaged()
    claim = re.search(rb"(?:Xing|Info)\0\0\0(.)(.{4})", frames[0][:52], re.DOTALL)
    if claim and claim[1][0] & 1 and int.from_bytes(claim[2]) > len(frames):
        raise damaged()
    return b"".join(frames)


_CHECKS: dict[str, Callable[[bytes], None]] = {
    "wav": _check_wav,
    "ogg": _check_ogg,
    "webm": _check_webm,
    "mp4": _check_mp4,
}


def whole(content: bytes, form: str) -> bytes:
    """Checks that the file is complete, and returns the bytes for FFmpeg. FLAC is checked while decoding."""
    if form == "mp3":
        return _mp3_frames(content)
    content = content[after_tag(content) :]
    if form in _CHECKS:
        _CHECKS[form](content)
    return content
