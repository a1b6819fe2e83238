"""Balances media items over the devices by size, and only then decodes them (report, section 6.2)."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mimo_jax.data.media.items import Encoders, items_of, values_of
from mimo_jax.errors import UserError
from mimo_jax.model.encoders.audio_tokenizer import Frames
from mimo_jax.model.encoders.embedding import Inputs, Round
from mimo_jax.model.encoders.vision import Patches
from mimo_jax.model.layout import Layout
from mimo_jax.rl.media import Inset, Item, Media

_SHORT_ROWS = (32, 128, 512)  # In tokens. Longer rows double from there, and only for an item that needs it.


class Deal(NamedTuple):
    """Items for one encoder, in a row of `tokens` for each device."""

    places: Mapping[Item, tuple[int, int]]  # The device, and the first token in its row.
    devices: int
    tokens: int


def row_tokens(needed: int) -> int:
    """Rounds a row's length up to one of a few buckets, since each length is compiled separately."""
    return next((length for length in _SHORT_ROWS if length >= needed), 1 << (needed - 1).bit_length())


def room_for(largest: int) -> int:
    """The longest row of a deal whose largest item has so many tokens."""
    return row_tokens(max(largest, _SHORT_ROWS[-1]))


def deal(items: Iterable[Item], devices: int) -> Iterator[Deal]:
    """Assigns each distinct item, largest first, to the device with the fewest tokens so far."""
    ordered = sorted(dict.fromkeys(items), key=lambda item: -item.tokens)
    for heard in (False, True):
        loads, places, room = list[tuple[int, int]](), dict[Item, tuple[int, int]](), 0
        for item in (item for item in ordered if (item.media.kind == "audio") == heard):
            if places and loads[0][0] + item.tokens > room:
                yield Deal(places, devices, row_tokens(max(loads)[0]))
                places = {}
            if not places:
                loads, room = [(0, at) for at in range(devices)], room_for(item.tokens)
            load, device = loads[0]
            heapq.heapreplace(loads, (load + item.tokens, device))
            places[item] = (device, load)
        if places:
            yield Deal(places, devices, row_tokens(max(loads)[0]))


def inputs_of(deal: Deal, encoders: Encoders) -> Inputs:
    return (_frames if next(iter(deal.places)).media.kind == "audio" else _patches)(deal, encoders)


def _patches(deal: Deal, encoders: Encoders) -> Patches:
    assert encoders.vision is not None
    merge, unit = encoders.vision.merge, encoders.vision.merge**2
    own = np.tile(np.arange(deal.tokens * unit, dtype=np.int32), (deal.devices, 1))
    values = np.zeros((*own.shape, encoders.vision.patch_values), np.float32)
    patches = Patches(values, np.zeros((*own.shape, 2), np.int32), own, own.copy(), own.copy())
    for item, (device, token) in deal.places.items():
        start, stop = token * unit, (token + item.tokens) * unit
        units = (item.shape[0] // merge, item.shape[1] // merge)
        grid = np.moveaxis(np.indices(item.shape), 0, -1).reshape(units[0], merge, units[1], merge, 2)
        by_column = np.arange(start, stop).reshape(*units, unit).swapaxes(0, 1).ravel()
        fields = (values_of(item, encoders), grid.swapaxes(1, 2).reshape(-1, 2), start, stop - 1, by_column)
        for array, field in zip(patches, fields, strict=True):
            array[device, start:stop] = field  # type: ignore[index]
    return patches


def _frames(deal: Deal, encoders: Encoders) -> Frames:
    assert encoders.audio is not None
    unit = encoders.audio.frames_per_token
    shape = (deal.devices, deal.tokens * unit)
    mel = np.zeros((*shape, encoders.audio.tokenizer.bands), np.float32)
    positions, reach = np.full(shape, -1, np.int32), np.full(shape, shape[1], np.int32)
    for item, (device, token) in deal.places.items():
        start, (length,), stop = token * unit, item.shape, (token + item.tokens) * unit
        mel[device, start : start + length] = values_of(item, encoders)
        positions[device, start : start + length], reach[device, start:stop] = np.arange(length), stop
    return Frames(mel, Layout(positions, reach))


class Run(NamedTuple):
    """An item's place in a batch row. Of its tokens, only those in the columns [low, high) are present."""

    row: int
    inset: Inset
    low: int
    high: int


def rounds_of(runs: Sequence[Run], shape: tuple[int, int], encoders: Encoders, devices: int) -> list[Round]:
    rounds, by_item, of_media = [], dict[Item, list[Run]](), dict[Media, set[Item]]()
    for run in runs:
        by_item.setdefault(run.inset.item, []).append(run)
        of_media.setdefault(run.inset.item.media, set()).add(run.inset.item)
    # A teacher is checked against the tasks' media at set-up, but what tools show is known only now.
    for media, own in of_media.items():
        if not own.issubset(items_of(media, encoders)):
            raise UserError(
                f"{media.origin}: the teacher makes other tokens of it; choose one with the same encoders"
            )
    for dealt in deal(by_item, devices):
        sources = np.full(shape, -1, np.int32)
        for item, (device, token) in dealt.places.items():
            for row, inset, low, high in by_item[item]:
                sources[row, low:high] = device * dealt.tokens + token + np.arange(low, high) - inset.start
        rounds.append(Round(inputs_of(dealt, encoders), sources))
    return rounds
