"""Opens the media that a request's messages hold or name, within limits."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from mimo_jax.data.media.items import Encoders, tokens_of
from mimo_jax.data.media.parts import marked
from mimo_jax.errors import UserError, about
from mimo_jax.rl.media import Kind, Media
from mimo_jax.serving.access import Access, Allowance
from mimo_jax.serving.errors import ApiError, invalid
from mimo_jax.serving.media import opened


class Attachment(NamedTuple):
    kind: Kind
    url: str


Content = str | list[str | Attachment]


class TooManyTokens(Exception):
    """The media alone would overfill the context."""


@dataclasses.dataclass(frozen=True)
class Attachments:
    encoders: Encoders
    max_media: int
    max_tokens: int
    access: Access = dataclasses.field(default_factory=Access)

    def read(self, contents: Sequence[Content]) -> list[dict[str, Any]]:
        """Opens the media, which may block, and returns each message's "content" and "media"."""
        places = {
            f"messages[{at}].content[{number}]": part
            for at, content in enumerate(contents)
            if isinstance(content, list)
            for number, part in enumerate(content)
            if isinstance(part, Attachment)
        }
        self._check(places)
        found, tokens, left = [], 0, Allowance()
        for place, part in places.items():
            found.append(media := self._open(part, place, left))
            if (tokens := tokens + tokens_of(media, self.encoders)) > self.max_tokens:
                raise TooManyTokens(f"the media take at least {tokens} tokens")
        in_order = iter(found)

        def pieces(content: Content) -> list[str | Media]:
            parts = [content] if isinstance(content, str) else content
            return [part if isinstance(part, str) else next(in_order) for part in parts]

        return [marked(pieces(content)) for content in contents]

    def _check(self, places: dict[str, Attachment]) -> None:
        for place, (kind, _) in places.items():
            if (self.encoders.audio if kind == "audio" else self.encoders.vision) is None:
                reason = "has no encoder for it" if any(self.encoders) else "reads only text"
                raise invalid(place, f"it is {kind}, and this model {reason}", "unsupported_media")
        if len(places) > self.max_media:
            problem = f"they have {len(places)} media, and the limit is {self.max_media}"
            raise invalid("messages", problem, "too_many_media")

    def _open(self, part: Attachment, place: str, left: Allowance) -> Media:
        try:
            with about(place):
                source = part.url if part.url.startswith("data:") else self.access.read(part.url, left)
            return dataclasses.replace(opened(source, part.kind, place), origin=place)
        except UserError as error:
            raise ApiError(400, str(error), place, "invalid_media") from error
