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

MAX_PIXELS = 1 << 26
MAX_SIDE = 65_535
MAX_DECODING_BYTES = 1 << 29  # Most formats take seven a pixel: four in Pillow, and three in the result.
_WEBP_BYTES = 20  # For each pixel. Its decoder keeps two canvases, and hands over a copy.
_STRIP_PIXELS = 1 << 15  # Converted or resized at a time, so that the copies on the way fit the CPU's cache.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_JPEG_SCAN = re.compile(rb"\xff\xda\0[\x08\x0a\x0c\x0e][\x01-\x04]")
_MAX_SCANS = 100  # Each is a pass over all pixels. Encoders write about ten.
_BLANK_WEBP = 1 << 23  # Pixels. At any size, its file has some 30 bytes.
_ORIENTATION = 0x0112

Pixels = UInt8[np.ndarray, "height width 3"]


def check_size(height: int, width: int, most: int = MAX_PIXELS) -> None:
    if not 0 < height * width <= most or max(height, width) > MAX_SIDE:
        raise UserError(
            f"it has {width} × {height} pixels, and the limit is {most:,}, or {MAX_SIDE:,} a side; "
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
    """The EXIF orientation, from 1 to 8. Broken metadata is ignored, as viewers ignore it."""
    with contextlib.suppress(Exception):
        if (orientation := image.getexif().get(_ORIENTATION)) in range(1, 9):
            return int(orientation)
    return 1


def _check_work(content: bytes, form: str, pixels: int) -> None:
    """Refuses a file too small for the pixels that it claims, which the decoders would make up."""
    if form in ("JPEG", "MPO"):  # A block of 64 pixels takes at least a bit.
        if pixels > 64 * 8 * len(content) or len(_JPEG_SCAN.findall(content)) > _MAX_SCANS:
            raise damaged()
    # A PNG's byte 24 has the bits of a sample, and deflate shrinks by 1,032 at most.
    elif form == "PNG" and pixels * content[24] > 8 * 1032 * len(content):
        raise damaged()


def _check_memory(height: int, width: int, bytes_a_pixel: float) -> None:
    if height * width > (most := int(MAX_DECODING_BYTES / bytes_a_pixel)):
        raise UserError(
            f"its {width} × {height} pixels would take over {MAX_DECODING_BYTES >> 20} MiB to decode;"
            f" scale it down to {most:,} pixels, or save it as PNG or as a baseline JPEG"
        )


def _jpeg_bytes(image: Any, content: bytes) -> float:
    """For each pixel: Pillow's four, and two for each coefficient unless one scan holds them all."""
    in_parts = any(scan[-1] < len(image.layer) for scan in _JPEG_SCAN.findall(content))
    samples = [across * down for _, across, down, _ in image.layer]
    return 4 + (2 * sum(samples) / max(*samples, 1) if in_parts or image.info.get("progressive") else 0)


def _check_webp(content: bytes) -> None:
    """Checks the size in the header, since Pillow allocates the canvases as soon as it opens the file."""

    def bits(at: int, skipped: int, count: int) -> int:
        return int.from_bytes(content[at : at + 6], "little") >> skipped & (1 << count) - 1

    if (chunk := content[8:16]) == b"WEBPVP8X":
        width, height = bits(24, 0, 24) + 1, bits(24, 24, 24) + 1
    elif chunk == b"WEBPVP8L":
        width, height = bits(21, 0, 14) + 1, bits(21, 14, 14) + 1
    elif chunk == b"WEBPVP8 ":
        width, height = bits(26, 0, 14), bits(26, 16, 14)
    else:
        return
    if (pixels := height * width) > _BLANK_WEBP + 1024 * len(content):
        raise UserError(f"it unpacks {len(content):,} bytes into {pixels:,} pixels; scale it down")
    _check_memory(height, width, _WEBP_BYTES)


def picture_size(content: bytes) -> tuple[int, int]:
    """The height and width as displayed. The whole picture is decoded, to find any damage now."""
    _check_webp(content)
    with _opened(content) as image:
        _check_work(content, image.format, image.height * image.width)
        if image.format in ("JPEG", "MPO"):
            _check_memory(image.height, image.width, _jpeg_bytes(image, content))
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


def _strips(height: int, width: int) -> list[slice]:
    rows = max(_STRIP_PIXELS // width, 1)
    return [slice(top, min(top + rows, height)) for top in range(0, height, rows)]


def read_picture(content: bytes) -> Pixels:
    """Decodes a picture upright, on white where it is transparent. An animation gives its first frame."""
    with _opened(content) as image:
        image.load()
        pixels, orientation = np.empty((image.height, image.width, 3), np.uint8), _orientation(image)
        for rows in _strips(image.height, image.width):
            pixels[rows] = _on_white(image.crop((0, rows.start, image.width, rows.stop)))
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return np.flip(pixels, ((), (1,), (0, 1), (0,))[(orientation - 1) % 4])


def resized(pixels: Pixels, height: int, width: int) -> Float[np.ndarray, "height width 3"]:
    """Bilinear, between the pixels' centres and without antialiasing, as MiMo's own preparation is."""
    result = np.empty((height, width, 3), np.float32)
    above, below, down = _neighbours(pixels.shape[0], height)
    left, right, across = _neighbours(pixels.shape[1], width)
    # NumPy is slow when its innermost loop runs over three colours only, so no weight is broadcast there.
    down, across = down[:, None, None], np.repeat(across[:, None], 3, 1)
    for strip in _strips(height, max(width, pixels.shape[1])):
        rows = pixels[above[strip]] * (1 - down[strip]) + pixels[below[strip]] * down[strip]
        result[strip] = rows.take(left, 1) * (1 - across) + rows.take(right, 1) * across
    return result


def _neighbours(old: int, new: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new pixel along an axis: the old ones on either side of it, and the share of the second."""
    places = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
    low = places.astype(int)
    return low, np.minimum(low + 1, old - 1), (places - low).astype(np.float32)
