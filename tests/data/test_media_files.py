"""Files that other libraries wrote, whole and broken."""

import functools
import importlib.util
import io
import os
import re
import select
import socket
import struct
import subprocess
import sys
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
from etils import epath
from PIL import Image, ImageOps
from support.media import ENCODERS, VISION, noise, png

from mimo_jax.data.media import files, items, pictures, streams
from mimo_jax.data.media.files import format_of, open_media
from mimo_jax.errors import UserError

BLOCKS = noise(2, 3).repeat(16, 0).repeat(16, 1)
ALPHA = noise(32, 48, 1)[..., :1]
GREY = BLOCKS[..., :1]


def saved(image, form, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def raw_png(width, height, bits, colour, rows):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    head = struct.pack(">IIBBBBB", width, height, bits, colour, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def deep_png(values, colour):
    return raw_png(48, 32, 16, colour, [(row * np.uint16(257)).astype(">u2").tobytes() for row in values])


def on_white(colours, alpha=ALPHA):
    return colours * (alpha / 255) + 255 - alpha


def palette():
    image = Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3).repeat(16, 0).repeat(16, 1))
    image.putpalette(noise(2, 3).tobytes())
    return image


FIRST = (BLOCKS[0, 0] == BLOCKS).all(-1, keepdims=True)
PICTURES = {  # The file, what it shows, and the tolerance.
    "alpha": (png(np.dstack([BLOCKS, ALPHA])), on_white(BLOCKS), 1),
    "grey": (png(GREY[..., 0]), GREY, 0),
    "grey, alpha": (png(np.dstack([GREY, ALPHA])), on_white(GREY), 1),
    "one bit": (png(GREY[..., 0] > 99), (GREY > 99) * 255, 0),
    "palette": (saved(palette(), "PNG"), BLOCKS, 0),
    "palette, clear": (saved(palette(), "PNG", transparency=0), np.where(FIRST, 255, BLOCKS), 0),
    "palette, faint": (saved(palette(), "PNG", transparency=b"\x40"), on_white(BLOCKS, 255 - 191 * FIRST), 1),
    "keyed": (saved(BLOCKS, "PNG", transparency=(*BLOCKS[0, 0].tolist(),)), np.where(FIRST, 255, BLOCKS), 0),
    "deep grey": (png(GREY[..., 0] * np.uint16(257)), GREY, 0),
    "deep grey, keyed": (
        saved(GREY[..., 0] * np.uint16(257), "PNG", transparency=int(GREY[0, 0, 0]) * 257),
        np.where(FIRST, 255, GREY),
        0,
    ),
    "deep colour": (deep_png(BLOCKS, 2), BLOCKS, 0),
    "deep grey, alpha": (deep_png(np.dstack([GREY, ALPHA]), 4), on_white(GREY), 1),
    "deep colour, alpha": (deep_png(np.dstack([BLOCKS, ALPHA]), 6), on_white(BLOCKS), 1),
    "CMYK": (saved(Image.fromarray(BLOCKS).convert("CMYK"), "JPEG", quality=98), BLOCKS, 3),
    "progressive": (saved(BLOCKS, "JPEG", quality=98, progressive=True, subsampling=0), BLOCKS, 3),
    "broken EXIF": (saved(GREY[..., 0], "JPEG", quality=98, exif=b"Exif\0\0II*\0\xff\xff"), GREY, 3),
    "WebP": (saved(np.dstack([BLOCKS, ALPHA]), "WEBP", lossless=True), on_white(BLOCKS), 1),
    "lossy WebP": (saved(GREY[..., 0], "WEBP", quality=98), GREY, 5),
    "GIF": (saved(palette(), "GIF", save_all=True, append_images=[Image.new("P", (48, 32))]), BLOCKS, 0),
    "BMP": (saved(BLOCKS, "BMP"), BLOCKS, 0),
}


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_reads_as_it_is_shown(name):
    content, expected, tolerance = PICTURES[name]
    media, pixels = open_media(content, "image", name), pictures.read_picture(content)
    assert pixels.shape == (media.height, media.width, 3) == BLOCKS.shape and pixels.dtype == np.uint8
    assert np.abs(pixels - expected.astype(float)).max() <= tolerance


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_picture_is_turned_as_its_exif_says(orientation, form):
    (exif := Image.Exif())[0x0112] = orientation
    content = saved(BLOCKS, form, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    media = open_media(content, "image", "")
    assert (media.height, media.width) == ((48, 32) if 5 <= orientation <= 8 else (32, 48))
    assert np.array_equal(pictures.read_picture(content), expected)


def tones(rate, channels, seconds=0.5):
    times = np.arange(round(seconds * rate))[:, None] / rate
    return 0.5 * np.sin(2 * np.pi * times * (200 + 110 * np.arange(channels)))


def recorded(form, subtype=None, rate=16_000, channels=1, samples=None, **options):
    samples = tones(rate, channels) if samples is None else samples
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=form, **options)
    return file.getvalue()


def heard(content, rate=24_000):
    seconds = open_media(content, "audio", "").seconds
    return streams.read_sound(content, format_of(content, "audio"), rate, round(seconds * rate))


@pytest.mark.parametrize(
    ("form", "subtype", "rate", "channels", "tolerance"),
    [
        ("WAV", "PCM_U8", 8000, 1, 0.02),
        ("WAV", "PCM_16", 11_025, 2, 1e-3),
        ("WAV", "PCM_24", 44_100, 3, 1e-3),
        ("WAV", "PCM_32", 24_000, 1, 1e-6),
        ("WAV", "FLOAT", 48_000, 8, 1e-3),
        ("WAV", "DOUBLE", 22_050, 16, 1e-3),
        ("WAV", "ULAW", 8000, 1, 0.03),
        ("WAVEX", "PCM_24", 48_000, 6, 1e-3),
        ("RF64", "PCM_16", 32_000, 2, 1e-3),
        ("FLAC", "PCM_S8", 8000, 1, 0.02),
        ("FLAC", "PCM_16", 44_100, 2, 1e-3),
        ("FLAC", "PCM_24", 48_000, 8, 1e-3),
        ("MP3", None, 8000, 1, 0.03),
        ("MP3", None, 22_050, 2, 0.03),
        ("MP3", None, 44_100, 2, 0.03),
        ("MP3", None, 48_000, 1, 0.03),
        ("OGG", "VORBIS", 44_100, 2, 0.03),
        ("OGG", "OPUS", 48_000, 1, 0.05),
    ],
)
def test_a_sound_reads_as_the_mean_of_its_channels(form, subtype, rate, channels, tolerance):
    sound = heard(recorded(form, subtype, rate, channels))
    assert abs(len(sound) - 12_000) <= (100 if subtype == "VORBIS" else 1)  # FFmpeg trims a short one more.
    assert np.abs(sound[600:11_400] - tones(24_000, channels).mean(1)[600:11_400]).max() < tolerance


def id3(cover):
    body = b"\0image/png\0\3\0" + cover
    frame = b"APIC" + struct.pack(">I", len(body)) + b"\0\0" + body + bytes(50)
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame


def encoded(form, codec, rate=44_100, **options):
    with av.open(file := io.BytesIO(), "w", form, options) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.float32(tones(rate, 1).T), "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


WAV, FLAC, MP3 = recorded("WAV"), recorded("FLAC"), recorded("MP3")
BARE_MP3 = encoded("mp3", "libmp3lame", write_xing="0", id3v2_version="0")
COVER, OLD_TAG = id3(png(noise(40, 40))), b"TAG" + b"a title".ljust(125)
APE_TAG = b"APETAGEX" + struct.pack("<IIII", 2000, 32, 0, 0) + bytes(8)


def test_a_title_that_is_not_utf8_does_not_change_a_sound():
    info = b"INFOINAM" + struct.pack("<I", 6) + "Grüße\0".encode("latin-1")
    body = WAV[8:36] + b"LIST" + struct.pack("<I", len(info)) + info + WAV[36:]
    assert np.array_equal(heard(b"RIFF" + struct.pack("<I", len(body)) + body), heard(WAV))


def test_tags_and_covers_do_not_change_a_sound():
    assert b"Xing" in MP3[:60] and not re.search(b"Xing|Info", BARE_MP3[:60])
    for plain in (MP3, BARE_MP3):
        for tagged in (COVER + plain + OLD_TAG, plain + APE_TAG + OLD_TAG, plain + bytes(300)):
            assert np.array_equal(heard(tagged), heard(plain))
    assert np.array_equal(heard(COVER + FLAC), heard(FLAC))
    piped = WAV[:4] + b"\xff" * 4 + WAV[8:40] + b"\xff" * 4 + WAV[44:]
    assert np.array_equal(heard(piped), heard(WAV)) and np.array_equal(
        heard(WAV + b"id3 \0\0\0\0"), heard(WAV)
    )


def test_an_mp3_without_a_xing_header_keeps_the_encoders_delay_and_joined_ones_are_heard_in_turn():
    sound, expected = heard(BARE_MP3, 44_100), tones(44_100, 1)[:, 0]
    assert np.abs(sound[1105:][2000:20_000] - expected[2000:20_000]).max() < 0.05
    other = encoded("mp3", "libmp3lame", 16_000, write_xing="0")
    joined, parts = heard(BARE_MP3 + OLD_TAG + other), np.concatenate([heard(BARE_MP3), heard(other)])
    assert abs(len(joined) - len(parts)) < 700  # FFmpeg gives a frame at the joint the other rate.
    assert np.abs(joined[-9000:-2000] - parts[-9000:-2000]).max() < 0.05


@pytest.mark.parametrize(("form", "codec"), [("mp4", "aac"), ("webm", "libopus")])
def test_a_sound_may_lie_in_a_videos_container(form, codec):
    sound = heard(encoded(form, codec, 48_000))
    assert 12_000 <= len(sound) < 12_600
    assert np.abs(sound[2000:10_000] - tones(24_000, 1)[2000:10_000, 0]).max() < 0.05


STEADY = tuple(range(0, 3000, 100))


def filmed(times=STEADY, form="mp4", codec="libx264", turn=0, stretch=None, x264="", **options):
    """Frame n, at times[n] milliseconds, is grey 8 n, with a red corner at the top left."""
    own = (
        {"x264-params": f"keyint=8:bframes=3:b-adapt=0:scenecut=0:qp=10{x264}"} if codec == "libx264" else {}
    )
    with av.open(file := io.BytesIO(), "w", form, options) as container:
        stream = container.add_stream(codec, 10, own or {"g": "8", "crf": "4"})
        stream.height, stream.width, stream.thread_count = 32, 48, 1
        stream.codec_context.time_base = Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(turn)
        if stretch:
            stream.codec_context.sample_aspect_ratio = stretch
        for number, time in enumerate(times):
            pixels = np.full((32, 48, 3), 8 * number, np.uint8)
            pixels[:8, :8] = (255, 0, 0)
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


FRAGMENTS = {"movflags": "frag_keyframe+empty_moov"}
UNEVEN = (*np.cumsum([0, *np.random.default_rng(0).choice([20, 50, 400], 25)]).tolist(),)
VIDEOS = {
    "B-frames": {},
    "open groups": {"x264": ":open-gop=1"},
    "no edit list": {"use_editlist": "0"},
    "start cut by an edit": {"times": tuple(time - 500 for time in STEADY)},
    "late start": {"times": tuple(time + 700 for time in STEADY)},
    "fragmented": FRAGMENTS,
    "uneven": {"times": UNEVEN},
    "uneven fragments": {"times": UNEVEN, **FRAGMENTS},
    "one frame": {"times": (0,)},
    "QuickTime": {"form": "mov"},
    "VP9": {"form": "webm", "codec": "libvpx-vp9"},
    "live VP8": {"form": "webm", "codec": "libvpx", "live": "1", "times": UNEVEN},
    "Matroska": {"form": "matroska"},
}


@functools.cache
def video(name):
    return filmed(**VIDEOS[name])


@pytest.mark.parametrize("name", VIDEOS)
def test_each_time_of_a_video_gives_the_frame_then_on_show(name):
    content, times = video(name), np.array(VIDEOS[name].get("times", STEADY)) / 1000
    times -= max(times[0], 0)
    media, form = open_media(content, "video", name), format_of(content, "video")
    assert (media.height, media.width) == (32, 48)
    assert times[-1] < media.seconds <= times[-1] + (0.41 if "times" in VIDEOS[name] else 0.101)
    asked = np.arange(0, media.seconds + 0.2, 0.1) + 0.004
    expected = np.searchsorted(times, asked) - 1
    together = [*streams.read_frames(content, form, asked.tolist())]
    apart = [next(streams.read_frames(content, form, [time])) for time in asked.tolist()]
    for frames in (together, apart):
        assert [round(frame[20:, 20:].mean() / 8) for frame in frames] == expected.tolist()


@pytest.mark.parametrize(("turn", "corner"), [(0, (0, 0)), (90, (-1, 0)), (180, (-1, -1)), (-90, (0, -1))])
def test_a_video_is_turned_anticlockwise_by_its_matrix(turn, corner):
    media = open_media(content := filmed((0,), turn=turn), "video", "")
    (frame,) = streams.read_frames(content, "mp4", [0.0])
    assert frame.shape[:2] == (media.height, media.width) == ((48, 32) if turn % 180 else (32, 48))
    assert np.abs(frame[corner] - np.array([255, 0, 0])).max() < 12


@pytest.mark.parametrize(("form", "codec"), [("mp4", "aac"), ("mov", "pcm_s16le")])
def test_a_film_with_sound_reads_as_either(form, codec):
    with av.open(file := io.BytesIO(), "w", form) as both:
        tracks = [av.open(io.BytesIO(each)) for each in (video("B-frames"), encoded(form, codec, 48_000))]
        copies = [both.add_stream_from_template(track.streams[0]) for track in tracks]
        for track, copy in zip(tracks, copies, strict=True):
            for packet in (packet for packet in track.demux() if packet.size):
                packet.stream = copy
                both.mux(packet)
    assert open_media(file.getvalue(), "video", "").seconds == pytest.approx(3, abs=0.1)
    assert round(next(streams.read_frames(file.getvalue(), "mp4", [2.05]))[20:].mean() / 8) == 20
    assert np.abs(heard(file.getvalue())[2000:10_000] - tones(24_000, 1)[2000:10_000, 0]).max() < 0.05


def test_a_video_with_wide_pixels_is_as_wide_as_it_is_shown():
    assert open_media(filmed((0,), stretch=Fraction(4, 3)), "video", "").width == 64


@pytest.mark.parametrize("run_bytes", [1, 1 << 26])
@pytest.mark.parametrize(("name", "expected"), [("B-frames", [[0, 7], [15, 22]]), ("one frame", [[0, 0]])])
def test_a_videos_slices_hold_its_frames_in_order(name, expected, run_bytes, monkeypatch, request):
    monkeypatch.setattr(items, "_RUN_BYTES", run_bytes)
    items._DECODED.clear()
    request.addfinalizer(items._DECODED.clear)  # Its keys leave out the length of a run.
    monkeypatch.setattr(streams, "read_frames", counted := Counted(streams.read_frames))
    found = []
    for item in items.items_of(open_media(video(name), "video", ""), ENCODERS):
        red = items.values_of(item, ENCODERS)[-1].reshape(3, 2, 4)[0].mean(-1)
        found.append(np.rint((red * VISION.std[0] + VISION.mean[0]) * 255 / 8).tolist())
    assert found == expected and counted.calls == (len(expected) if run_bytes == 1 else 1)


class Counted:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def __call__(self, *args):
        self.calls += 1
        return self.function(*args)


def whole_files():
    yield from (("image", PICTURES[name][0]) for name in ("alpha", "progressive", "CMYK", "WebP", "BMP"))
    sounds = (WAV, recorded("RF64"), FLAC, MP3, COVER + BARE_MP3, recorded("OGG"), encoded("mp4", "aac"))
    yield from (("audio", content) for content in sounds)
    yield from (("video", video(name)) for name in ("B-frames", "fragmented", "VP9"))


def test_a_file_that_is_cut_off_is_refused():
    for kind, content in whole_files():
        for share in (0.02, 0.31, 0.52, 0.77, 0.93):
            with pytest.raises(UserError, match=r"^row 3: it (is damaged or cut off|is no)"):
                open_media(content[: int(share * len(content))], kind, "row 3")


def test_a_file_with_random_faults_is_refused_or_else_gives_values_of_the_right_shape():
    rng, accepted = np.random.default_rng(0), 0
    for kind, content in whole_files():
        for _ in range(12):
            broken = np.frombuffer(content, np.uint8).copy()
            places = rng.integers(
                *[(0, 60), (-min(900, len(broken)), 0), (0, len(broken))][rng.integers(3)], 2
            )
            broken[places] = rng.choice([0, 1, 127, 255], 2)
            try:
                item = items.items_of(open_media(broken.tobytes(), kind, "row 3"), ENCODERS)[-1]
                values = items.values_of(item, ENCODERS)
            except UserError as error:
                assert str(error).startswith("row 3: ") and "\n" not in str(error)
                continue
            accepted += 1
            assert len(values) == np.prod(item.shape) and np.isfinite(values).all()
    assert accepted > 30


def patched(content, at, new):
    return content[:at] + new + content[at + len(new) :]


def in_box(name, offset, *numbers, of="B-frames"):
    return patched(video(of), video(of).rindex(name) + 4 + offset, struct.pack(f">{len(numbers)}I", *numbers))


def claiming_jpeg(side, **options):
    small = saved(BLOCKS, "JPEG", subsampling=0, **options)
    return patched(small, small.index(b"\xff\xc2") + 5, struct.pack(">2H", side, side)) + bytes(1 << 18)


def blank_video(width, height, pixels):
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 10, {"preset": "ultrafast"})
        stream.width, stream.height, stream.pix_fmt, stream.thread_count = width, height, pixels, 1
        frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), format="rgb24")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


JPEG = PICTURES["progressive"][0]
BLANK = saved(Image.new("RGB", (8, 8)), "WEBP", lossless=True)
BAD = {
    "empty": ("image", lambda: b"", "it is empty"),
    "page": ("image", lambda: b"<!DOCTYPE html>", "no image that can be read"),
    "LFS": ("audio", lambda: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    "HEIC": ("image", lambda: b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
    "other kind": ("image", lambda: WAV, "it holds audio"),
    "silent film": ("audio", lambda: video("one frame"), "no audio track"),
    "no film": ("video", lambda: encoded("mp4", "aac"), "no video track"),
    "PNG's checksum": ("image", lambda: patched(png(BLOCKS), len(png(BLOCKS)) - 15, b"xx"), "damaged"),
    "FLAC's checksum": ("audio", lambda: patched(FLAC, len(FLAC) // 2, b"xx"), "damaged"),
    "MP3 with a hole": ("audio", lambda: patched(MP3, 700, b"x" * 600), "damaged"),
    "MP4 with a hole": ("video", lambda: patched(video("B-frames"), 1000, b"x" * 200), "damaged"),
    "large PNG": ("image", lambda: raw_png(9000, 9000, 1, 0, [bytes(1125)] * 9000), "9000 × 9000 pixels"),
    "huge PNG": ("image", lambda: raw_png(1 << 30, 1 << 30, 8, 0, []), "over 67,108,864 pixels"),
    "hollow PNG": ("image", lambda: raw_png(8192, 8192, 8, 0, [bytes(8192)]), "damaged"),
    "blank WebP": ("image", lambda: patched(BLANK, 21, struct.pack("<I", 8191 << 14 | 8191)), "unpacks"),
    "padded WebP": (
        "image",
        lambda: patched(BLANK, 21, struct.pack("<I", 8191 << 14 | 8191)) + bytes(70_000),
        "8192 × 8192 pixels would take over 512 MiB",
    ),
    "progressive JPEG": ("image", lambda: claiming_jpeg(8192, progressive=True), "would take over 512 MiB"),
    "8K video": ("video", lambda: blank_video(7680, 4320, "yuv420p"), "7680 × 4320 pixels, and the limit"),
    "deep video": ("video", lambda: blank_video(4096, 2160, "yuv444p10le"), "unpack to over 32 MiB"),
    "thread of a PNG": ("image", lambda: raw_png(1, 1 << 25, 8, 0, []), "65,535 a side"),
    "hollow JPEG": ("image", lambda: patched(JPEG, JPEG.index(b"\xff\xc2") + 5, b"\x1f\0\x1f\0"), "damaged"),
    "endless scans": (
        "image",
        lambda: JPEG[:-2] + JPEG[JPEG.rindex(b"\xff\xda") : -2] * 200 + JPEG[-2:],
        "dam",
    ),
    "slow WAV": ("audio", lambda: recorded("WAV", rate=1, samples=np.zeros(3000)), "its rate is 1 Hz"),
    "fast WAV": ("audio", lambda: patched(WAV, 24, struct.pack("<I", 1 << 30)), "its rate is 1,073"),
    "no samples": ("audio", lambda: recorded("WAV", samples=np.zeros(0)), "no sound"),
    "NaN": ("audio", lambda: recorded("WAV", "FLOAT", samples=np.full(99, np.nan)), "no numbers"),
    "long FLAC": ("audio", lambda: patched(FLAC, 22, b"\xff" * 4), "over 3600 seconds"),
    "long video": ("video", lambda: filmed((0, 2_000_000, 4_000_000), "matroska"), "over 3600 seconds"),
    "many samples": ("video", lambda: in_box(b"stsz", 4, 1, 80_000_000), "damaged"),
    "many in a chunk": ("video", lambda: in_box(b"stsc", 12, 1 << 30), "its tables"),
    "many edits": ("video", lambda: in_box(b"elst", 4, 1 << 20), "its tables"),
    "many in a fragment": ("video", lambda: in_box(b"trun", 0, 1, 80_000_000, of="fragmented"), "damaged"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_cause(name, tmp_path):
    kind, content, message = BAD[name]
    (tmp_path / "file").write_bytes(content())
    with pytest.raises(UserError, match=f"^row 3: .*{message}"):
        open_media(epath.Path(tmp_path / "file"), kind, "row 3")


@pytest.mark.parametrize(
    ("limit", "value", "kind", "message"),
    [
        ("MAX_FPS", 9, "video", "10 frames a second"),
        ("MAX_PIXELS_A_SECOND", 32 * 48 * 9, "video", "10 frames a second"),
        ("MAX_SAMPLES", 15_999, "audio", "over 15,999 samples"),
        ("MAX_SECONDS", 0.4, "audio", "over 0.4 seconds"),
    ],
)
def test_the_work_of_decoding_is_limited(limit, value, kind, message, monkeypatch):
    monkeypatch.setattr(streams, limit, value)
    files._with_size.cache_clear()
    with pytest.raises(UserError, match=message):
        open_media(video("B-frames") if kind == "video" else recorded("WAV", channels=2), kind, "")


@pytest.mark.parametrize(("mode", "lossless"), [("RGB", False), ("RGB", True), ("RGBA", False)])
def test_each_kind_of_webp_is_measured_before_it_is_opened(mode, lossless, monkeypatch):
    content = saved(Image.new(mode, (300, 70)), "WEBP", lossless=lossless)
    monkeypatch.setattr(pictures, "MAX_DECODING_BYTES", 1000)
    monkeypatch.setattr(Image, "open", None)
    with pytest.raises(UserError, match="its 300 × 70 pixels"):
        pictures.picture_size(content)


def test_a_picture_is_the_same_in_strips(monkeypatch):
    def prepared():
        found = [pictures.read_picture(content) for content, *_ in PICTURES.values()]
        return [*found, *(pictures.resized(found[0], *size) for size in ((7, 100), (100, 7)))]

    whole = prepared()
    monkeypatch.setattr(pictures, "_STRIP_PIXELS", 250)
    assert all(map(np.array_equal, prepared(), whole))


PEAK = """
import re, sys
from PIL import Image
from mimo_jax.data.media import pictures

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

content, before = sys.stdin.buffer.read(), peak()
pictures.picture_size(content)
pictures.resized(pictures.read_picture(content), 2880, 2880)
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak of memory from /proc")
@pytest.mark.parametrize(
    ("form", "mode", "side", "options"),
    [
        ("PNG", "RGBA", 8192, {"compress_level": 1}),
        ("WEBP", "RGBA", 5181, {"method": 0}),
        ("JPEG", "RGB", 7200, {"progressive": True, "subsampling": 0}),
    ],
)
def test_the_largest_pictures_are_decoded_within_the_limit(form, mode, side, options):
    content = saved(Image.new(mode, (side, side)), form, **options) + bytes(70_000)
    done = subprocess.run([sys.executable, "-c", PEAK], input=content, capture_output=True, check=True)
    assert side**2 * 3 < int(done.stdout) <= pictures.MAX_DECODING_BYTES


def test_what_is_no_plain_file_or_too_large_is_never_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.wav")
    for path in (tmp_path / "pipe.wav", tmp_path, os.devnull):
        with pytest.raises(UserError, match="a folder, a pipe or a device"):
            open_media(epath.Path(path), "audio", "")
    (tmp_path / "large.wav").touch()
    os.truncate(tmp_path / "large.wav", 1 << 36)
    with pytest.raises(UserError, match="it has 68,719,476,736 bytes"):
        open_media(epath.Path(tmp_path / "large.wav"), "audio", "")


def test_a_file_makes_ffmpeg_open_no_other(tmp_path, monkeypatch):
    (tmp_path / "other.wav").write_bytes(WAV)
    monkeypatch.chdir(tmp_path)
    concat = b"ffconcat version 1.0\nfile other.wav\n"
    with av.open(io.BytesIO(concat), options={"protocol_whitelist": "file"}) as unguarded:
        assert next(unguarded.decode(audio=0)).sample_rate == 16_000
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n".encode()
        for text in (concat, playlist):
            for start in (b"", COVER, WAV[:12], b"fLaC", b"\0\0\0\x08ftyp", b"\x1a\x45\xdf\xa3"):
                with pytest.raises(UserError):
                    open_media(start + text, "audio", "")
        with pytest.raises(UserError):  # Even if a playlist were let in.
            streams.sound_seconds(concat, "concat")
        assert not select.select([server], [], [], 0)[0]


def test_a_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_read", counted := Counted(files._read))
    (path := epath.Path(tmp_path / "a.png")).write_bytes(png(noise(8, 8, 77)))
    first, second = (open_media(path, "image", f"row {n}") for n in (1, 2))
    assert first == second and second.origin == "row 2" and counted.calls == 1
    path.write_bytes(png(noise(8, 12)))
    assert open_media(path, "image", "").width == 12
    with pytest.raises(UserError, match="row 1: it has changed"):
        items.values_of(items.items_of(first, ENCODERS)[0], ENCODERS)


@pytest.mark.parametrize(("kind", "content"), [("image", JPEG), ("audio", WAV)], ids=["image", "audio"])
def test_a_missing_decoder_names_its_extra(kind, content, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=re.escape("pip install 'mimo-jax[media]'")):
        open_media(content, kind, "")
