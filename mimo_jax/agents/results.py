"""What a tool gives back: text, or content parts with images, sound or video."""

from collections.abc import Mapping
from typing import Any

from mimo_jax.data.media.parts import PART_KINDS, marked, pieces_of
from mimo_jax.rl.media import MARK, Media
from mimo_jax.serving.media import Damaged, opened

Result = str | list[str | Media]

_MAX_MEDIA = 16  # Of one result.


def result_of(value: Any, tool: str) -> Result:
    """Converts a tool's return value. Unreadable media become error text: a policy may have made them."""
    parts = value if isinstance(value, list | tuple) else [value]
    if not (any(map(_is_part, parts)) and all(isinstance(x, str) or _is_part(x) for x in parts)):
        return str(value)
    pieces, count = list[str | Media](), 0
    for number, part in enumerate(parts, 1):
        if isinstance(part, str) or part["type"] == "text":
            pieces.append(part if isinstance(part, str) else str(part["text"]))
        elif (count := count + 1) <= _MAX_MEDIA:
            try:
                pieces.append(opened(part[part["type"]], PART_KINDS[part["type"]], f"{tool}, part {number}"))
            except Damaged as error:
                pieces.append(unshown(error))
    if count > _MAX_MEDIA:
        pieces.append(f"[{count - _MAX_MEDIA} more media left out]")
    return pieces if any(isinstance(piece, Media) for piece in pieces) else "".join(map(str, pieces))


def _is_part(value: Any) -> bool:
    """Whether this is a content part, and not just a record with a "type" field."""
    kind = value.get("type") if isinstance(value, Mapping) else None
    return isinstance(kind, str) and (kind == "text" or kind in PART_KINDS) and kind in value


def unshown(error: Damaged) -> str:
    return f"[Error: {error}]"


def pieces(result: Result) -> list[str | Media]:
    return [result] if isinstance(result, str) else result


def clipped(result: Result, characters: int) -> Result:
    """Cuts the middle out of a text of more than `characters`, and keeps any media there."""
    message, half = marked(pieces(result)), characters // 2
    text, media = message["content"].encode(errors="replace").decode(), message.get("media", ())
    if len(text) - len(media) > characters:
        middle = text[half : len(text) - half]
        marks = MARK * middle.count(MARK) if media else ""
        note = f"\n[{len(middle) - len(marks)} characters left out]\n"
        text = text[:half] + note + marks + text[len(text) - half :]
    return pieces_of({"content": text, "media": media}) if media else text
