"""Media in a prompt's text and tokens.

While a chat is rendered, a key stands for each file. It holds half a surrogate pair, which no valid text
does, so neither a user nor a model can write one.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from mimo_jax.data.media.items import Encoders, frame_times, items_of, tokens_of
from mimo_jax.data.media.parts import pieces_of
from mimo_jax.errors import UserError
from mimo_jax.rl.media import Item, Kind, Media, media_in
from mimo_jax.rl.types import Message

KEY = re.compile("\ud801((image|video|audio):[0-9a-f]{64})\ud801")
PLACEHOLDERS: dict[Kind, tuple[str, str, str]] = {  # Before an item, for each of its embeddings, and after.
    "image": ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    "video": ("<|vision_start|>", "<|video_pad|>", "<|vision_end|>"),
    "audio": ("<|mimo_audio_start|>", "<|audio_pad|>", "<|mimo_audio_end|>"),
}
_AROUND_VIDEO = ("<|mimo_video_start|>", "<|mimo_video_end|>")
_MAX_MEDIA_TOKENS = 1 << 22  # Of one text. A small file can stand for many more.


def special_tokens(encoders: Encoders) -> list[str]:
    """The special tokens that a tokenizer needs for these encoders."""
    seen = [*tokens_for("image"), *tokens_for("video")] if encoders.vision else []
    return [*dict.fromkeys([*seen, *(PLACEHOLDERS["audio"] if encoders.audio else ())])]


def _key(media: Media) -> str:
    return f"{media.kind}:{media.digest}"


def by_key(messages: Iterable[Message]) -> dict[str, Media]:
    return {_key(media): media for message in messages for media in media_in(message)}


def media_tokens(messages: Iterable[Message], encoders: Encoders) -> int:
    """The embeddings of their media, counted without spelling them out."""
    return sum(tokens_of(media, encoders) for message in messages for media in media_in(message))


def tokens_for(kind: Kind) -> tuple[str, ...]:
    return PLACEHOLDERS[kind] + (_AROUND_VIDEO if kind == "video" else ())


def keyed(message: Message) -> Message:
    """The message with a key in place of each media mark. Media whose marks were cut off are left out."""
    if not media_in(message):
        return message
    content = "".join(x if isinstance(x, str) else f"\ud801{_key(x)}\ud801" for x in pieces_of(message))
    return {name: x for name, x in message.items() if name != "media"} | {"content": content}


def shown(text: str) -> str:
    """Replaces each key by MiMo's placeholder tokens, for people and reward functions to read."""
    return KEY.sub(lambda key: "".join(PLACEHOLDERS[key[2]]), text)  # type: ignore[index]


def around_items(
    pieces: Sequence[str], media: Mapping[str, Media], encoders: Encoders
) -> tuple[list[list[str]], list[Item]]:
    """The items that the keys in `pieces` stand for, and the runs of pieces before, between and after."""
    keys = [key for piece in pieces for key, _ in KEY.findall(piece)]
    if not media.keys() >= set(keys):
        raise UserError("the text holds half a character, '\\ud801': remove it")
    if (count := sum(tokens_of(media[key], encoders) for key in keys)) > _MAX_MEDIA_TOKENS:
        raise UserError(
            f"its media take {count:,} tokens, over the limit of {_MAX_MEDIA_TOKENS:,}; "
            "shorten them, or scale them down"
        )
    texts, items = [list[str]()], list[Item]()
    for piece in pieces:
        first, *rest = KEY.split(piece)  # Then a key, its kind and the text after it, for each key.
        texts[-1].append(first)
        for key, text in zip(rest[::3], rest[2::3], strict=True):
            for part in (*spelt(media[key], encoders), text):
                if isinstance(part, str):
                    texts[-1][-1] += part
                else:
                    items.append(part)
                    texts.append(["", ""])
    return texts, items


def spelt(media: Media, encoders: Encoders) -> Iterator[str | Item]:
    """Text, and the items that stand within it. Each slice of a video follows its time."""
    items, (before, _, after) = items_of(media, encoders), PLACEHOLDERS[media.kind]
    if media.kind != "video":
        yield before
        yield from items
        yield after
        return
    assert encoders.vision is not None
    yield _AROUND_VIDEO[0]
    for item, times in zip(items, frame_times(media, encoders.vision), strict=True):
        yield from ("{:02d}:{:02d}".format(*divmod(int(times[0]), 60)) + before, item, after)
    yield _AROUND_VIDEO[1]
