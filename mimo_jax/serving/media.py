"""Opens media from untrusted sources: a client, or a policy through its tools."""

from typing import Any, NoReturn

from mimo_jax.data.media.files import require_decoder
from mimo_jax.data.media.parts import Supply
from mimo_jax.errors import UserError, about
from mimo_jax.rl.media import Kind, Media


class Damaged(UserError):
    """A file that cannot be used. `media` is set if it opened, and failed only when it was decoded."""

    def __init__(self, message: str, media: Media | None = None) -> None:
        super().__init__(message)
        self.media, self.origin = media, media.origin if media else None


def _refuse(name: str) -> NoReturn:
    raise UserError("no path or URL is read here; give the file's bytes, or a data URL")


def opened(source: Any, kind: Kind, where: str) -> Media:
    """Opens media from bytes or a data URL. A path or any other URL is refused."""
    with about(where):
        require_decoder(kind)  # A missing decoder is not the file's fault.
    try:
        return Supply(_refuse).open(source, kind, where)
    except UserError as error:
        raise Damaged(str(error)) from error
    except Exception as error:  # A decoder may raise anything on a file that was made to break it.
        raise Damaged(f"{where}: its {kind} is damaged") from error
