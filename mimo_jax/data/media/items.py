"""Splits a media file into items (an image, a video slice, an audio segment), and decodes each to values."""

import dataclasses
import math
import threading
from collections.abc import Hashable
from typing import NamedTuple

import cachetools
import numpy as np
from jaxtyping import Float

from mimo_jax.data.media import files, pictures, streams
from mimo_jax.data.media.mel import log_mel
from mimo_jax.errors import UserError
from mimo_jax.model.config import AudioConfig, AudioTokenizerConfig, ModelConfig, VisionConfig
from mimo_jax.rl.media import Item, Media
from mimo_jax.sizes import ceil_div, round_up

_RUN_BYTES = 1 << 26  # Video slices are decoded in runs of up to this size, since opening a video is slow.


class Encoders(NamedTuple):
    vision: VisionConfig | None = None
    audio: AudioConfig | None = None

    @classmethod
    def of(cls, model: ModelConfig) -> "Encoders":
        return cls(model.vision, model.audio)


def items_of(media: Media, encoders: Encoders) -> list[Item]:
    if media.kind == "audio" and (audio := encoders.audio):
        frames, segment = mel_frames(media, audio.tokenizer), audio.tokenizer.segment
        lengths = [min(segment, frames - start) for start in range(0, frames, segment)]
        return [
            Item(media, part, (n,), ceil_div(n, audio.frames_per_token), len(lengths))
            for part, n in enumerate(lengths)
        ]
    if media.kind != "audio" and (vision := encoders.vision):
        rows, columns = _units(media, vision)
        shape, parts = (rows * vision.merge, columns * vision.merge), _slices(media, vision)
        return [Item(media, part, shape, rows * columns, parts) for part in range(parts)]
    raise UserError(
        f"it has {media.kind}, and this model has no encoder for that; remove it, or choose another"
    )


def tokens_of(media: Media, encoders: Encoders) -> int:
    """Counts a file's tokens without making its items. It is 0 if the model has no encoder for it."""
    if media.kind == "audio" and (audio := encoders.audio):
        segment = audio.tokenizer.segment
        full, rest = divmod(mel_frames(media, audio.tokenizer), segment)
        return full * ceil_div(segment, audio.frames_per_token) + ceil_div(rest, audio.frames_per_token)
    if media.kind != "audio" and (vision := encoders.vision):
        return math.prod(_units(media, vision)) * _slices(media, vision)
    return 0


def _units(media: Media, config: VisionConfig) -> tuple[int, int]:
    """The rows and columns of tokens nearest to the picture's size, scaled to fit the limits on pixels."""
    side, sides = config.patch * config.merge, (media.height, media.width)
    most = config.max_pixels if media.kind == "image" else config.max_video_pixels
    least, units = min(config.min_pixels, most), [max(round(each / side), 1) for each in sides]
    # In the order of Qwen2-VL's operations, since round sizes fall on the edges of floor and ceil.
    if math.prod(units) * side**2 > most:
        units = [max(math.floor(each / math.sqrt(math.prod(sides) / most) / side), 1) for each in sides]
    elif math.prod(units) * side**2 < least:
        units = [math.ceil(each * math.sqrt(least / math.prod(sides)) / side) for each in sides]
    rows, columns = (min(each, max(most // side**2, 1)) for each in units)  # A sliver's short side stays 1.
    return rows, columns


def _slices(media: Media, config: VisionConfig) -> int:
    return 1 if media.kind == "image" else len(frame_times(media, config))


def frame_times(video: Media, config: VisionConfig) -> Float[np.ndarray, "slices frames"]:
    """The times in seconds of the frames to sample, evenly spread at about `config.fps`."""
    count = round_up(min(max(round(video.seconds * config.fps), 1), config.max_frames), config.frames)
    return (np.arange(count) * video.seconds / count).reshape(-1, config.frames)


def _samples(sound: Media, config: AudioTokenizerConfig) -> int:
    return max(round(sound.seconds * config.sample_rate), 1)


def mel_frames(sound: Media, config: AudioTokenizerConfig) -> int:
    return 1 + _samples(sound, config) // config.hop


def recent_arrays(limit: int) -> cachetools.LRUCache[Hashable, np.ndarray]:
    """An LRU cache of up to `limit` bytes. The newest array always stays, whatever its size."""
    return cachetools.LRUCache(limit, lambda array: min(array.nbytes, limit))


def without_content(item: Item) -> Hashable:
    """A key that keeps no file in memory."""
    return item.media.digest, item.part, item.shape


# An item is decoded for the sampler, and again for the trainer.
_DECODED, _LOCK = recent_arrays(1 << 28), threading.Lock()


def _run_length(item: Item, config: VisionConfig) -> int:
    return max(_RUN_BYTES // (4 * math.prod(item.shape) * config.patch_values), 1)


@cachetools.cached(_DECODED, lambda item, config: (without_content(item), config), _LOCK)
def _run_from(item: Item, config: VisionConfig) -> Float[np.ndarray, "slices patches values"]:
    (rows, columns), patch, merge = item.shape, config.patch, config.merge
    with files.reopened(item.media) as (content, form):
        if item.media.kind == "image":
            frames, per_slice = iter([pictures.read_picture(content)]), 1
        else:
            times = frame_times(item.media, config)[item.part :][: _run_length(item, config)]
            frames, per_slice = streams.read_frames(content, form, times.ravel().tolist()), config.frames
        pixels = np.stack([pictures.resized(frame, rows * patch, columns * patch) for frame in frames])
    lines = pixels.reshape(-1, columns * patch * 3)  # In place and by whole lines, which is much quicker.
    lines /= 255
    lines -= np.resize(np.array(config.mean, np.float32), lines.shape[1])
    lines /= np.resize(np.array(config.std, np.float32), lines.shape[1])
    grid = pixels.reshape(-1, per_slice, rows // merge, merge, patch, columns // merge, merge, patch, 3)
    grid = np.broadcast_to(grid, (len(grid), config.frames, *grid.shape[2:]))
    return grid.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(len(grid), rows * columns, -1)


def patches_of(item: Item, config: VisionConfig) -> Float[np.ndarray, "patches values"]:
    """The normalised patches, token by token in row-major order. An image fills every frame of its slice."""
    place = item.part % _run_length(item, config)
    return _run_from(dataclasses.replace(item, part=item.part - place), config)[place]


@cachetools.cached(_DECODED, lambda sound, config: (sound.digest, config), _LOCK)
def mel_of(sound: Media, config: AudioTokenizerConfig) -> Float[np.ndarray, "frames bands"]:
    with files.reopened(sound) as (content, form):
        samples = streams.read_sound(content, form, config.sample_rate, _samples(sound, config))
    return log_mel(samples, config)


def values_of(item: Item, encoders: Encoders) -> Float[np.ndarray, "length values"]:
    """The encoder's input for an item: its patches, or its mel frames."""
    if item.media.kind != "audio":
        assert encoders.vision is not None
        return patches_of(item, encoders.vision)
    assert encoders.audio is not None
    config = encoders.audio.tokenizer
    return mel_of(item.media, config)[item.part * config.segment :][: config.segment]
