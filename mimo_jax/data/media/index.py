"""The media of a tokenized corpus, on the disk, where each window finds its own."""

import bisect
import contextlib
import dataclasses
import json
import os
import pathlib
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Int, UInt8

from mimo_jax.rl.media import Inset, Insets, Item, Media, within

_PLACES, _RECORDS, _FILES = "media_places", "media_records", "media"


@dataclasses.dataclass(frozen=True)
class MediaIndex:
    places: Int[np.ndarray, "items 4"]  # The bounds of each item's tokens, and of its record.
    records: UInt8[np.ndarray, "bytes"]

    @classmethod
    def mapped(cls, folder: pathlib.Path, items: int) -> "MediaIndex":
        places = np.memmap(folder / _PLACES, "<i8", "r", shape=(items, 4))
        return cls(places, np.memmap(folder / _RECORDS, np.uint8, "r", shape=int(places[-1, -1])))

    def within(self, start: int, stop: int) -> Insets:
        low, high = (bisect.bisect(self.places[:, side], at) for side, at in ((1, start), (0, stop - 1)))
        return within(map(self._inset, self.places[low:high].tolist()), start, stop)

    def _inset(self, place: list[int]) -> Inset:
        record = json.loads(self.records[place[2] : place[3]].tobytes())
        record |= {"media": Media(**record["media"]), "shape": tuple(record["shape"])}
        return Inset(place[0], Item(**record))


@contextlib.contextmanager
def index_writer(folder: pathlib.Path) -> Iterator[Callable[[Inset], None]]:
    """Files stay where they are. Media that a row held itself are written out, once each."""
    (folder / _FILES).mkdir()
    with open(folder / _PLACES, "wb") as places, open(folder / _RECORDS, "wb") as records:

        def write(inset: Inset) -> None:
            record, media = dataclasses.asdict(inset.item), inset.item.media
            if isinstance(media.content, bytes):
                record["media"]["content"] = os.fspath(path := folder / _FILES / media.digest)
                if not path.exists():
                    path.write_bytes(media.content)
            record["media"]["origin"] = f"{media.origin} (remove {folder} to read it anew)"
            start = records.tell()
            records.write(json.dumps(record).encode())
            places.write(np.array([inset.start, inset.stop, start, records.tell()], "<i8").tobytes())

        yield write
