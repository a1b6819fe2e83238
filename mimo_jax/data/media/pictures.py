"""Image files as RGB arrays, the way a viewer shows them."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from mimo_jax.data.media.containers import damaged
from mimo_jax.errors import UserError

MAX_PIXELS = 1 << 26  # Of an image, or of a frame of a video.
MAX_SIDE = 65_535
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_JPEG_SCAN = re.compile(rb"\xff\xda\0[\x08\x0a\x0c\x0e][\x01-\x04]")
_MAX_SCANS = 100  # Each is a pass over all pixels. Encoders write about ten.
_BLANK_WEBP = 1 << 23  # Pixels. At any size it takes some 30 bytes, and then 16 a pixel to decode.
_ORIENTATION = 0x0112

Pixels = UInt8[np.ndarray, "height width 3"]


def check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS or max(height, width) > MAX_SIDE:
        raise UserError(
            f"it has {width} × {height} pixels, and the limit is {MAX_PIXELS:,}, or {MAX_SIDE:,} a side; "
            "scale it down"
        )


@contextlib.contextmanager
def _opened(content: bytes) -> Iterator[Any]:
    from PIL import Image

    warnings.filterwarnings("ignore", module=r"PIL\.")  # For good: catch_warnings is unsafe among threads.
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            check_size(image.height, image.width)
            yield image
    except Image.DecompressionBombError:
        raise UserError(f"it has over {MAX_PIXELS:,} pixels; scale it down") from None
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise many kinds.
        raise damaged(None if isinstance(error, Image.UnidentifiedImageError) else error) from None


def _orientation(image: Any) -> int:
    """EXIF's, from 1 to 8. Like a viewer, this passes over broken metadata."""
    with contextlib.suppress(Exception):
        if (orientation := image.getexif().get(_ORIENTATION)) in range(1, 9):
            return int(orientation)
    return 1


def _check_work(content: bytes, form: str, pixels: int) -> None:
    """The decoders would fill in whatever pixels a file claims and does not hold."""
    if form in ("JPEG", "MPO"):  # A block of 64 pixels takes at least a bit.
        if pixels > 64 * 8 * len(content) or len(_JPEG_SCAN.findall(content)) > _MAX_SCANS:
            raise damaged()
    elif form == "PNG":  # Byte 24 has the bits of a sample, and deflate shrinks by 1,032 at most.
        if pixels * content[24] > 8 * 1032 * len(content):
            raise damaged()
    elif form == "WEBP" and pixels > _BLANK_WEBP + 1024 * len(content):
        raise UserError(f"it unpacks {len(content):,} bytes into {pixels:,} pixels; scale it down")


def picture_size(content: bytes) -> tuple[int, int]:
    """Height and width as it is shown. All of it is decoded."""
    with _opened(content) as image:
        _check_work(content, image.format, image.height * image.width)
        image.verify()  # A PNG's checksums, which decoding passes over.
    with _opened(content) as image:
        image.load()
        return image.size if _orientation(image) > 4 else image.size[::-1]


def _on_white(image: Any) -> Pixels:
    from PIL import Image

    if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, not scale them.
        levels = np.rint(np.arange(1 << 16) / 257).astype(np.uint8)
        levels[image.info.get("transparency", [])] = 255
        return np.repeat(levels[np.asarray(image)][..., None], 3, -1)
    if not image.has_transparency_data:
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    white = Image.new("RGB", image.size, "white")
    white.paste(layer := image if image.mode == "RGBA" else image.convert("RGBA"), mask=layer)
    return np.asarray(white)


def read_picture(content: bytes) -> Pixels:
    """Upright, and on white where it is transparent. Of an animation, the first frame."""
    with _opened(content) as image:
        pixels, orientation = _on_white(image), _orientation(image)
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return np.flip(pixels, ((), (1,), (0, 1), (0,))[(orientation - 1) % 4])


def resized(pixels: Pixels, height: int, width: int) -> Float[np.ndarray, "height width 3"]:
    """Bilinear, between the pixels' centres and without antialiasing, as MiMo's own preparation is."""
    result: np.ndarray = pixels
    for axis, size in sorted(enumerate((height, width)), key=lambda pair: pair[1] / pixels.shape[pair[0]]):
        old = result.shape[axis]
        places = np.clip((np.arange(size) + 0.5) * old / size - 0.5, 0, old - 1)
        low = places.astype(int)
        share = (places - low).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        before, after = (result[(slice(None),) * axis + (at,)] for at in (low, np.minimum(low + 1, old - 1)))
        result = before * (1 - share) + after * share
    return result
