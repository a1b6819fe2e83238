"""Decodes pictures into arrays, and measures how alike two of them are."""

import math
import struct

import numpy as np
from jaxtyping import Float

from mimo_jax.data.media.pictures import Pixels, read_picture
from mimo_jax.errors import UserError

MAX_SIDE = 2048
_HEADER = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"  # The width and the height follow.
_COLOUR_SCALE = 64.0  # Colours this far apart in RGB differ by 0.39; at three times as far, by 0.99.
_SMALLEST_SIDE = 32
_FLAT = 1e-4  # A picture that differs less from its own shuffle shows nothing.


class NoPicture(Exception):
    """The work cannot be drawn, through a fault of its author."""


class OverLimit(NoPicture):
    """Drawing it takes too much time or memory."""


def decode(png: bytes) -> Pixels:
    """Returns a PNG's pixels, [height, width, 3], on a white background. Raises ValueError."""
    try:
        if not png.startswith(_HEADER):
            raise ValueError("it is not a whole PNG file")
        if max(struct.unpack_from(">II", png, len(_HEADER))) > MAX_SIDE:
            raise ValueError(f"a side is over {MAX_SIDE} pixels")
        return read_picture(png)
    except (UserError, struct.error) as error:
        raise ValueError("it is not a whole PNG file") from error


def similarity(picture: Pixels, target: Pixels) -> float:
    """Cohen's weighted κ between the pixels of two pictures of one size, averaged over scales.

    κ = 1 − (mean difference of pixels in the same place) / (mean difference of pixels paired at random).
    So a picture earns nothing for having the target's colours, only for having them in its places: every
    flat fill has κ = 0. Coarser scales give credit for being near. What noise could reach by luck, four
    standard errors or 0.05, is taken off.
    """
    scores = []
    ours, theirs = picture.astype(np.float32), target.astype(np.float32)
    for _ in range(4):
        if is_flat(theirs):
            break
        kappa = 1 - float(_difference(ours, theirs).mean()) / _difference_by_chance(ours, theirs)
        luck = min(0.5, max(0.05, 4 / math.sqrt(ours[..., 0].size)))
        scores.append(max(0.0, (kappa - luck) / (1 - luck)))
        if min(ours.shape[:2]) < 2 * _SMALLEST_SIDE:
            break
        ours, theirs = _halved(ours), _halved(theirs)
    return sum(scores) / len(scores) if scores else 0.0


def is_flat(picture: np.ndarray) -> bool:
    return _difference_by_chance(picture, picture) < _FLAT


def palette(picture: np.ndarray) -> tuple[Float[np.ndarray, "colours 3"], Float[np.ndarray, "colours"]]:
    """Divides RGB into 12³ bins, and returns the mean colour and the pixel share of each used bin."""
    pixels = picture.reshape(-1, 3)
    boxes = (pixels.astype(np.int32) * 12 // 256) @ np.array([144, 12, 1])
    counts = np.bincount(boxes)
    sums = np.stack([np.bincount(boxes, pixels[:, channel]) for channel in range(3)], axis=1)
    used = counts > 0
    return sums[used] / counts[used, None], counts[used] / len(pixels)


def contrast(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the WCAG 2 contrast ratio of two arrays of colours, from 1 to 21."""
    one, other = _luminance(first) + 0.05, _luminance(second) + 0.05
    return np.maximum(one / other, other / one)


def _luminance(colours: np.ndarray) -> np.ndarray:
    srgb = colours / 255
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    return linear @ np.array([0.2126, 0.7152, 0.0722])


def _difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return -np.expm1(-np.square(first - second).sum(axis=-1) / (2 * _COLOUR_SCALE**2))


def _difference_by_chance(first: np.ndarray, second: np.ndarray) -> float:
    (ours, our_shares), (theirs, their_shares) = palette(first), palette(second)
    return float(our_shares @ _difference(ours[:, None], theirs[None]) @ their_shares)


def _halved(picture: np.ndarray) -> np.ndarray:
    even = picture[: len(picture) // 2 * 2, : picture.shape[1] // 2 * 2]
    return (even[::2, ::2] + even[1::2, ::2] + even[::2, 1::2] + even[1::2, 1::2]) / 4
