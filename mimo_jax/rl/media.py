"""References to images, video and audio in trajectories. Files stay encoded, and a hash identifies each."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Int

Kind = Literal["image", "video", "audio"]
MARK = "\ufffc"  # A message's content has this placeholder for each of its "media", in order.


@dataclasses.dataclass(frozen=True)
class Media:
    """A media file that has been validated. It is decoded again only to make an encoder's input."""

    kind: Kind
    digest: str  # SHA-256 of the file.
    height: int = 0  # As it is shown, after any rotation.
    width: int = 0
    seconds: float = 0.0
    # The file's bytes, or else its path. Stored rollouts keep neither.
    content: bytes | str | None = dataclasses.field(default=None, compare=False, repr=False)
    origin: str = dataclasses.field(default="", compare=False, repr=False)  # For messages.

    def __str__(self) -> str:
        return f"<{self.kind} {self.digest}>"


@dataclasses.dataclass(frozen=True)
class Item:
    """What an encoder takes in one piece: an image, a slice of a video, or a segment of a sound."""

    media: Media
    part: int
    shape: tuple[int, ...]  # Rows and columns of patches, or mel frames.
    tokens: int  # How many embeddings the encoder makes of it.
    parts: int = 1  # How many items its file is split into. This decides which frames a video's slice shows.


class Inset(NamedTuple):
    """An item whose embeddings replace those of the tokens from `start` on. Either end may be cut off."""

    start: int
    item: Item

    @property
    def stop(self) -> int:
        return self.start + self.item.tokens


Insets = tuple[Inset, ...]


def media_in(message: Mapping[str, Any]) -> tuple[Media, ...]:
    """A message's media. A "media" field of any other type is the data set's own, and is ignored."""
    media = message.get("media")
    return media if isinstance(media, tuple) and all(isinstance(each, Media) for each in media) else ()


def shifted(insets: Iterable[Inset], by: int) -> Insets:
    return tuple(Inset(start + by, item) for start, item in insets)


def within(insets: Iterable[Inset], start: int, stop: int) -> Insets:
    """The insets that overlap the tokens from `start` to `stop`, with positions relative to `start`."""
    return shifted((inset for inset in insets if max(inset.start, start) < min(inset.stop, stop)), -start)


def identities(tokens: Int[np.ndarray, "length"], insets: Insets) -> Int[np.ndarray, "length"]:
    """The tokens, with a unique number for each media placeholder, so that two images never compare equal."""
    if not insets:
        return tokens
    numbers = tokens.astype(np.int64)
    for start, item in insets:
        places = np.arange(max(start, 0), min(start + item.tokens, len(tokens)))
        numbers[places] = -1 - (int(item.media.digest[:15], 16) + (item.part << 32) + places - start)
    return numbers
