"""The log-mel front end of the audio tokenizer."""

import functools

import numpy as np
from jaxtyping import Float

from mimo_jax.model.config import AudioTokenizerConfig

_FLOOR = 1e-7
_FRAMES_AT_ONCE = 1024


@functools.cache
def _filters(config: AudioTokenizerConfig) -> Float[np.ndarray, "frequencies bands"]:
    """Triangles of height 1, evenly spaced on the HTK scale up to half the sample rate."""
    top = config.sample_rate / 2
    edges = 700 * np.expm1(np.linspace(0, np.log1p(top / 700), config.bands + 2))
    hertz = np.linspace(0, top, config.fft // 2 + 1)
    return np.stack([np.interp(hertz, edges[at : at + 3], [0, 1, 0]) for at in range(config.bands)], 1)


def log_mel(
    sound: Float[np.ndarray, "samples"], config: AudioTokenizerConfig
) -> Float[np.ndarray, "F bands"]:
    """ln of the bands' magnitudes, in 1 + samples // hop centred frames under a periodic Hann window."""
    padded = np.pad(sound, (config.fft // 2, config.fft - config.fft // 2), "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, config.fft)[:: config.hop]
    window, mel = np.hanning(config.fft + 1)[:-1], np.empty((len(frames), config.bands), np.float32)
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        magnitudes = np.abs(np.fft.rfft(frames[start : start + _FRAMES_AT_ONCE] * window))
        mel[start : start + _FRAMES_AT_ONCE] = np.log(np.maximum(magnitudes @ _filters(config), _FLOOR))
    return mel
