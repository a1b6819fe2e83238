"""Each packed media token finds its own embedding. No model runs: an item's values are its name."""

import numpy as np
import pytest
from support.media import ENCODERS

from mimo_jax.data.media import rounds
from mimo_jax.data.media.items import items_of
from mimo_jax.data.packing import BatchShape, Example, pack
from mimo_jax.model.encoders.vision import Patches
from mimo_jax.rl.media import Inset, Media

MEDIA = [
    *(Media("image", digit * 64, 8, 12) for digit in "12"),  # Equal tokens, and other pixels.
    Media("image", "3" * 64, 4, 4),
    *(Media("image", digit * 64, 64, 48) for digit in "456"),  # Too many for one round.
    Media("video", "7" * 64, 8, 8, 4.0),
    Media("audio", "8" * 64, seconds=0.7),
    Media("audio", "9" * 64, seconds=0.72),
]
ITEMS = [item for media in MEDIA for item in items_of(media, ENCODERS)]
NUMBERS = {item: 1000 * number for number, item in enumerate(ITEMS, 1)}
PAD, TOKENS = 9, 480


def named_values(item, encoders):
    unit = encoders.audio.frames_per_token if item.media.kind == "audio" else encoders.vision.merge**2
    return (NUMBERS[item] + np.arange(np.prod(item.shape)) // unit)[:, None]


def random_example(rng, number):
    """With what each of its tokens embeds. Its ends may cut an item, as a corpus's window does."""
    names, insets = [], []
    for _ in range(rng.integers(1, 6)):
        if rng.random() < 0.7:
            insets.append(Inset(len(names), item := ITEMS[rng.integers(rng.choice([2, len(ITEMS)]))]))
            names += range(NUMBERS[item], NUMBERS[item] + item.tokens)
        else:
            names += [rng.integers(2)] * rng.integers(1, 3)
    names = np.array(names)
    values = {"name": names, "example": np.full(len(names), number)}
    whole = Example(np.minimum(names, PAD).astype(np.int32), np.arange(len(names)), values, media=(*insets,))
    start = rng.integers(len(names)) * (rng.random() < 0.2)
    return whole.cut(start, min(start + rng.choice([3, TOKENS, TOKENS]), len(names)))


def embedded(batch, devices):
    names = batch.tokens.copy()
    for inputs, sources in batch.media:
        seen = isinstance(inputs, Patches)
        values, unit = (inputs.values, 4) if seen else (inputs.mel, ENCODERS.audio.frames_per_token)
        assert len(values) == devices and (names[sources >= 0] == PAD).all()
        names[sources >= 0] = values[:, ::unit, 0].ravel()[sources[sources >= 0]]
    return names


@pytest.mark.parametrize("mode", ["plain", "shared", "windows"])
@pytest.mark.parametrize("seed", range(12))
def test_every_token_of_every_context_embeds_its_own_item(seed, mode, monkeypatch):
    monkeypatch.setattr(rounds, "values_of", named_values)
    rng = np.random.default_rng(seed)
    examples = [random_example(rng, number) for number in range(25)]
    windows, devices = rng.choice([2, 8, 60]) if mode == "windows" else 1, rng.choice([1, 2, 5])
    targets = TOKENS * (3 if mode == "shared" else 1)
    shape = BatchShape(
        3, TOKENS, targets, 10, mode == "shared", windows, mode == "windows", windows, ENCODERS, devices
    )
    count = held = 0
    for batch in pack(examples, shape):
        names = embedded(batch, devices)
        assert PAD not in names
        assert (np.take_along_axis(names, batch.index, 1) == batch.values["name"])[batch.mask].all()
        count, held = count + batch.mask.sum(), held + batch.layout.real.sum()
    assert count == sum(len(example.tokens) for example in examples)
    assert (held < count) == (mode == "shared")
