"""Small tasks with pictures and video, which need no download."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from mimo_jax.plugins import require_extra

_COLOURS = {"r": (230, 30, 30), "g": (30, 200, 30), "b": (40, 60, 255), "y": (240, 230, 40)}
_VIDEOS, _SIDE = 2256, 16


def digit_rows(split: slice) -> list[dict[str, Any]]:
    """The 1,797 handwritten digits of Alpaydin and Kaynak (1998), from scikit-learn, in a fixed shuffle."""
    require_extra("generated:digits", "media", "PIL", "sklearn")
    from PIL import Image
    from sklearn.datasets import load_digits

    def row(ink: np.ndarray, digit: int) -> dict[str, Any]:
        Image.fromarray(np.uint8(255 - ink * 255 / 16)).save(file := io.BytesIO(), "PNG")
        return {"image": file.getvalue(), "question": "?", "answer": str(digit)}

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))[split]
    return [row(digits.images[at], digits.target[at]) for at in order]


def mp4(frames: Sequence[np.ndarray]) -> bytes:
    """A frame a second."""
    import av

    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream: Any = container.add_stream("mpeg4", 1, {"qmin": "2", "qmax": "2", "flags": "+bitexact"})
        codec = stream.codec_context
        (codec.height, codec.width), codec.thread_count = frames[0].shape[:2], 1
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


def flash_rows(split: slice) -> list[dict[str, Any]]:
    """Four colours flash, a second each, at random places. The answer is their order."""
    require_extra("generated:flashes", "media", "av")

    def row(number: int) -> dict[str, Any]:
        rng, frames = np.random.default_rng(number), np.zeros((len(_COLOURS), _SIDE, _SIDE, 3), np.uint8)
        order = rng.permutation(list(_COLOURS))
        for frame, colour in zip(frames, order, strict=True):
            size = rng.integers(4, 9)
            top, left = rng.integers(_SIDE - size + 1, size=2)
            frame[top : top + size, left : left + size] = _COLOURS[colour]
        return {"video": mp4(list(frames)), "question": "?", "answer": "".join(order)}

    return [row(number) for number in range(_VIDEOS)[split]]
