"""The preparation of pictures and sounds, against other libraries'."""

import numpy as np
import pytest
import soundfile
from etils import epath
from support.media import noise, png

from mimo_jax.data.media import items, pictures, streams
from mimo_jax.data.media.files import open_media
from mimo_jax.data.media.mel import log_mel
from mimo_jax.model.config import AudioTokenizerConfig, VisionConfig
from mimo_jax.rl.media import Media

pytestmark = pytest.mark.oracle


def test_real_recordings_read_as_libsndfile_reads_them(test_data):
    signal = pytest.importorskip("scipy.signal")
    paths, errors = sorted((test_data / "fsdd").glob("*.wav")), []
    for path in paths[::5]:
        expected, rate = soundfile.read(path, dtype="float32")
        media = open_media(epath.Path(path), "audio", path.name)
        assert round(media.seconds * rate) == len(expected)
        assert np.array_equal(streams.read_sound(path.read_bytes(), "wav", rate, len(expected)), expected)
        faster = streams.read_sound(path.read_bytes(), "wav", 3 * rate, 3 * len(expected))
        errors.append(np.linalg.norm(faster - signal.resample_poly(expected, 3, 1)) / np.linalg.norm(faster))
    assert len(errors) == 60 and np.median(errors) < 0.02


@pytest.mark.parametrize("samples", [500, 24_000, 300_001])
def test_log_mel_is_that_of_transformers(samples):
    utils = pytest.importorskip("transformers.audio_utils")
    sound = np.random.default_rng(0).normal(0, 0.1, samples).astype(np.float32)
    sound[2000:6000] = 0
    filters = utils.mel_filter_bank(481, 128, 0, 12_000, 24_000, norm=None, mel_scale="htk")
    window = utils.window_function(960, "hann")
    expected = utils.spectrogram(
        sound, window, 960, 240, mel_filters=filters, mel_floor=1e-7, log_mel="log"
    ).T
    found = log_mel(sound, AudioTokenizerConfig())
    assert found.shape == expected.shape and np.abs(found - expected).max() < 1e-5


def test_resizing_is_torchs():
    torch, worst = pytest.importorskip("torch"), 0
    for old_height, old_width, *size in np.random.default_rng(0).integers(1, 200, (40, 4)).tolist():
        pixels = noise(old_height, old_width)
        batch = torch.tensor(pixels).permute(2, 0, 1)[None].double()
        expected = torch.nn.functional.interpolate(batch, size, mode="bilinear")[0].permute(1, 2, 0).numpy()
        worst = max(worst, np.abs(pictures.resized(pixels, *size) - expected).max())
    assert worst < 1e-4


QWEN = "transformers.models.qwen2_vl.image_processing_pil_qwen2_vl"


@pytest.mark.parametrize("most", [8_388_608, 1 << 20, 200_704])
def test_sides_are_rounded_as_for_qwen2_vl(most):
    smart_resize, config = pytest.importorskip(QWEN).smart_resize, VisionConfig(max_pixels=most)
    sizes = np.exp(np.random.default_rng(0).uniform(np.log(17), np.log(3400), (3000, 2))).astype(int).tolist()
    for height, width in [*sizes, *((n, n) for n in range(1, 8192)), (3024, 4032), (4320, 7680)]:
        (item,) = items.items_of(Media("image", "", height, width), items.Encoders(config))
        expected = smart_resize(height, width, 32, config.min_pixels, most)
        assert (16 * item.shape[0], 16 * item.shape[1]) == expected


def test_patches_are_in_the_order_of_qwen2_vl():
    processor, config = pytest.importorskip(QWEN).Qwen2VLImageProcessorPil(patch_size=16), VisionConfig()
    pixels = noise(96, 160)
    (item,) = items.items_of(open_media(png(pixels), "image", ""), items.Encoders(config))
    expected = processor(pixels, do_resize=False, return_tensors="np")["pixel_values"]
    assert np.abs(items.patches_of(item, config) - expected).max() < 1e-5
