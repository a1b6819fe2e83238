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
    count, last = 1 + len(sound) // config.hop, len(sound) - 1
    window, mel = np.hanning(config.fft + 1)[:-1], np.empty((count, config.bands), np.float32)
    for start in range(0, count, _FRAMES_AT_ONCE):
        stop = min(start + _FRAMES_AT_ONCE, count)
        places = np.arange(start * config.hop, (stop - 1) * config.hop + config.fft) - config.fft // 2
        # The ends are mirrored by index, since a padded copy of an hour would take 330 MiB.
        stretch = sound[last - np.abs(places % max(2 * last, 1) - last)]
        frames = np.lib.stride_tricks.sliding_window_view(stretch, config.fft)[:: config.hop]
        magnitudes = np.abs(np.fft.rfft(frames * window))
        mel[start:stop] = np.log(np.maximum(magnitudes @ _filters(config), _FLOOR))
    return mel
