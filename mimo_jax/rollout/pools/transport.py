"""Pickles requests and replies without their media files, so that each is sent once (report, section 6.4)."""

import asyncio
import dataclasses
import io
import pickle
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import cachetools

from mimo_jax.rl.media import Media
from mimo_jax.rl.types import Context, Segment
from mimo_jax.sampling.requests import Request

_BYTES = 1 << 30
_ENTRY_BYTES = 1024  # Added to each file's size, so that many tiny files also fill the cache.

Files = Mapping[str, Media]  # By digest.


class Parcel(NamedTuple):
    pickled: bytes
    digests: tuple[str, ...]  # They name the files that were taken out.


def packed(value: Any) -> Parcel:
    digests: dict[str, None] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> Media | None:
            if not (isinstance(each, Media) and isinstance(each.content, bytes)):
                return None
            digests[each.digest] = None
            return dataclasses.replace(each, content=None)

    Pickler(file := io.BytesIO()).dump(value)
    return Parcel(file.getvalue(), tuple(digests))


def unpacked(parcel: Parcel, files: Files) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, hollow: Media) -> Media:
            return dataclasses.replace(hollow, content=files[hollow.digest].content)

    return Unpickler(io.BytesIO(parcel.pickled)).load()


def files_in(requests: Iterable[Request]) -> Files:
    media = (inset.item.media for request in requests for inset in request.insets)
    return {each.digest: each for each in media if isinstance(each.content, bytes)}


def without_records(request: Request) -> Request:
    """Drops the records of a request's history, since the engine reads only tokens, media and routes."""
    if (history := request.history) is None:
        return request
    whole = Segment(history.tokens, media=history.media)
    return dataclasses.replace(request, history=Context((whole,), history.routes))


class Depot:
    """The driver's cache of recently used media files, shared by all actors."""

    def __init__(self, limit: int = _BYTES) -> None:
        self._held = cachetools.LRUCache[str, Any](limit, lambda x: min(len(x.content) + _ENTRY_BYTES, limit))
        self._arriving: dict[str, asyncio.Event] = {}

    def keep(self, files: Iterable[Media]) -> None:
        for media in files:
            if isinstance(media.content, bytes):
                self._held[media.digest] = media

    async def open(self, parcel: Parcel, fetch: Callable[[Sequence[str]], Awaitable[Files]]) -> Any:
        """Unpickles a parcel, fetching the files that are not cached. Returns None if the sender lost one."""
        while arriving := next(filter(None, map(self._arriving.get, parcel.digests)), None):
            await arriving.wait()  # The rollouts of a group often send the same file at once.
        files = {digest: held for digest in parcel.digests if (held := self._held.get(digest))}
        if missing := [digest for digest in parcel.digests if digest not in files]:
            self._arriving |= dict.fromkeys(missing, arrived := asyncio.Event())
            try:
                files |= (new := await fetch(missing))
                self.keep(new.values())
            finally:
                for digest in missing:
                    del self._arriving[digest]
                arrived.set()
        return unpacked(parcel, files) if len(files) == len(parcel.digests) else None
