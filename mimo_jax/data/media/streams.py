"""Sound and video files, through FFmpeg's libraries."""

import contextlib
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from mimo_jax.data.media.containers import damaged, whole
from mimo_jax.data.media.pictures import Pixels, check_size
from mimo_jax.errors import UserError

MAX_SECONDS = 3600
MAX_SAMPLES = MAX_SECONDS * 48_000 * 2  # Of all channels together.
RATES = (4000, 384_000)
MAX_FPS = 1024
MAX_FRAME_PIXELS = 1 << 24
MAX_FRAME_BYTES = 1 << 25  # Unpacked. A decoder may keep 16 frames to refer to.
MAX_PIXELS_A_SECOND = 1 << 31
_LOUDEST = 2.0**32  # Some programs write floats on the scale of integers.
_CHECKED_PIXELS = 1 << 26  # Decoded when a video is opened.
_SOONER = 1e-3  # Seconds. WebM rounds its times to these.
# Of a frame. They leave room for its padding, and for 8K video to be refused with its size.
_LIMITS = {"max_pixels": str(2 * MAX_FRAME_PIXELS), "max_samples": str(1 << 24)}


@contextlib.contextmanager
def _opened(
    content: bytes, form: str, track: Literal["audio", "video"], strict: bool = False
) -> Iterator[tuple[Any, Any]]:
    """The `form` is never guessed: a playlist would make FFmpeg open the files and URLs that it lists."""
    import av

    file, options = io.BytesIO(whole(content, form)), {"protocol_whitelist": "none", **_LIMITS}
    # Tags need not be UTF-8. From version 19, PyAV allows that by itself, and has no such argument.
    lenient: Any = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        with av.open(file, "r", form, options, **lenient) as container:
            stream = container.streams.best(track)
            if stream is None or stream.codec_context is None or _is_cover(stream):
                raise UserError(f"it has no {track} track that can be read")
            stream.codec_context.options = _LIMITS | ({"err_detect": "crccheck+explode"} if strict else {})
            yield container, stream
    except UserError:
        raise
    except Exception as error:  # PyAV also passes on what a wild offset or a missing time raises in Python.
        raise damaged(getattr(error, "strerror", None)) from error


def _is_cover(stream: Any) -> bool:
    return bool(stream.disposition & type(stream.disposition).attached_pic)


def _check_seconds(seconds: float) -> None:
    if round(seconds, 3) > MAX_SECONDS:
        raise UserError(f"it is over {MAX_SECONDS} seconds long; cut it into parts")


def _check_sound(seconds: float, samples: float, rate: int) -> None:
    if not RATES[0] <= rate <= RATES[1]:
        raise UserError(f"its rate is {rate:,} Hz; resample it to between {RATES[0]:,} and {RATES[1]:,}")
    _check_seconds(seconds)
    if samples > MAX_SAMPLES:
        raise UserError(f"its channels have over {MAX_SAMPLES:,} samples together; cut it into parts")


def _mono(frame: Any) -> Float[np.ndarray, "samples"]:
    """The mean of its channels, with integers scaled to ±1."""
    values = frame.to_ndarray()
    channels = values if frame.format.is_planar else values.reshape(frame.samples, -1).T
    if values.dtype.kind == "f" and not np.abs(values).max() <= _LOUDEST:
        raise damaged("some samples are no numbers, or far too large")
    mean = sum(channels[1:], channels[0].astype(np.float32)).astype(np.float32) / len(channels)
    if values.dtype.kind == "f":
        return mean
    scaled = mean / 2.0 ** (8 * values.itemsize - 1)
    return scaled - 1 if values.dtype.kind == "u" else scaled


def sound_seconds(content: bytes, form: str) -> float:
    """The sound's duration. All of it is decoded, to find any damage now."""
    seconds, samples = 0.0, 0
    with _opened(content, form, "audio", strict=form == "flac") as (container, stream):
        # Other formats' lengths may be estimates.
        claimed = float((stream.duration or 0) * stream.time_base) if form in ("flac", "mp4") else 0.0
        codec = stream.codec_context
        _check_sound(claimed, claimed * codec.rate * codec.channels, codec.rate)
        for frame in container.decode(stream):
            seconds += frame.samples / frame.sample_rate
            samples += frame.samples * codec.channels
            _check_sound(seconds, samples, frame.sample_rate)
            if frame.format.name.startswith(("flt", "dbl")):
                _mono(frame)
    if form == "flac" and seconds < claimed - 1e-6:
        raise damaged()
    if not seconds:
        raise UserError("it holds no sound")
    return round(seconds, 9)


def _resampled(frames: Iterator[Any], rate: int) -> Iterator[Any]:
    """Rate and channels may change on the way, as in MP3 files that were joined."""
    import av

    for own_rate, run in itertools.groupby(frames, lambda frame: frame.sample_rate):
        resampler = av.AudioResampler("flt", "mono", rate, threads=1)
        for frame in run:
            mono = av.AudioFrame.from_ndarray(_mono(frame)[None], "flt", "mono")
            mono.sample_rate = own_rate
            yield from resampler.resample(mono)
        yield from resampler.resample(None)


def read_sound(content: bytes, form: str, rate: int, samples: int) -> Float[np.ndarray, "samples"]:
    """Decodes a sound to mono, resampled to `rate`."""
    sound, filled = np.zeros(samples, np.float32), 0
    with _opened(content, form, "audio") as (container, stream):
        for frame in _resampled(container.decode(stream), rate):
            part = frame.to_ndarray()[0, : samples - filled]
            sound[filled : filled + len(part)] = part
            filled += len(part)
    return sound


def _quarter_turns(frame: Any) -> int:
    return round(frame.rotation / 90)


def _check_frame(codec: Any) -> None:
    height, width = codec.height or 1, codec.width or 1
    check_size(height, width, MAX_FRAME_PIXELS)
    bits = codec.format.padded_bits_per_pixel if codec.format else 0
    if height * width * bits > 8 * MAX_FRAME_BYTES and not codec.codec.intra_only:
        raise UserError(
            f"its frames of {width} × {height} pixels unpack to over {MAX_FRAME_BYTES >> 20} MiB each;"
            " scale it down, or save it in 8 bits and 4:2:0"
        )


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    """Decodes the frames and checks each, since their size may change within a video."""
    for frame in container.decode(stream):
        _check_frame(stream.codec_context)
        yield frame


def _shown(frame: Any) -> Pixels:
    return np.rot90(frame.to_ndarray(format="rgb24", threads=1), _quarter_turns(frame))


def _video_seconds(container: Any, stream: Any) -> float:
    """Measures the duration from the packets, since a header's may be missing or wrong."""
    count, last, lasts = 0, None, 0
    for packet in (packet for packet in container.demux(stream) if packet.size):
        if packet.is_corrupt:
            raise damaged()
        count += 1
        if not packet.is_discard and (last is None or packet.pts > last):  # An edit list discards some.
            last, lasts = packet.pts, packet.duration
    if last is None:
        raise damaged()
    span = last - (stream.start_time or 0)
    seconds = max(float((span + (lasts or span / max(count - 1, 1))) * stream.time_base), 0.0)
    _check_seconds(seconds)
    fps = count / max(seconds, 1)
    if fps > MAX_FPS or fps * stream.codec_context.height * stream.codec_context.width > MAX_PIXELS_A_SECOND:
        raise UserError(f"it has {fps:,.0f} frames a second, too many for their size; save it with fewer")
    return seconds


def video_size(content: bytes, form: str) -> tuple[int, int, float]:
    """Height and width as shown, and seconds. Every packet is read, and the first frames are decoded."""
    with _opened(content, form, "video") as (container, stream):
        _check_frame(stream.codec_context)
        seconds, stretch = _video_seconds(container, stream), stream.sample_aspect_ratio or 1
    with _opened(content, form, "video", strict=True) as (container, stream):
        frames, pixels = _frames(container, stream), 0
        if (first := next(frames, None)) is None:
            raise damaged()
        _shown(first)
        for frame in frames:
            pixels += max(frame.height * frame.width, 1 << 16)
            if pixels > _CHECKED_PIXELS:
                break
        size = (first.height, round(first.width * float(stretch)))
        check_size(*size)
        height, width = size[::-1] if _quarter_turns(first) % 2 else size
    return height, width, seconds


def read_frames(content: bytes, form: str, times: Sequence[float]) -> Iterator[Pixels]:
    """The frames that are on screen at these times, which must ascend."""
    # A seek goes by the order of decoding, and so may land too late.
    for early in (times[0], times[0] - 10, 0):
        with _opened(content, form, "video") as (container, stream):
            start = stream.start_time or 0
            if early > 0:
                container.seek(start + int(early / stream.time_base), stream=stream)
            timed = (
                (float((x.pts - start) * stream.time_base) - _SOONER, x) for x in _frames(container, stream)
            )
            coming = next(timed, None)
            if coming is None or (early > 0 and coming[0] > times[0]):
                continue
            shown = coming[1]
            for time in times:
                while coming and coming[0] <= time:
                    shown, coming = coming[1], next(timed, None)
                yield _shown(shown)
            return
    raise damaged()
