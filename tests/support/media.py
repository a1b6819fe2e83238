"""A tiny model that sees and hears, and media for it."""

import base64
import dataclasses
import io

import numpy as np
import soundfile
from PIL import Image
from support.models import MIMO

from mimo_jax.checkpoint.huggingface import ModelCard
from mimo_jax.data.media.files import open_media
from mimo_jax.data.media.items import Encoders
from mimo_jax.data.media.placeholders import special_tokens
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.model.config import AudioConfig, AudioTokenizerConfig, VisionConfig

RATE = 8000
VISION = VisionConfig(
    16, 32, ("global", "rows", "columns"), 4, 2, 8, window=5, patch=2, min_pixels=16, max_pixels=4096
)
TOKENIZER = AudioTokenizerConfig(
    16, 32, 3, 2, 4, 2, codebooks=(16, 8, 8), decoder_width=32, sample_rate=RATE, fft=320, hop=80, bands=8
)
AUDIO = AudioConfig(TOKENIZER, 16, 32, layers=2, heads=2, vocab_size=16)
OMNI = dataclasses.replace(MIMO, layers=MIMO.layers[:2], vision=VISION, audio=AUDIO)
ENCODERS = Encoders.of(OMNI)


def omni_card(config=OMNI):
    tokenizer = Tokenizer.characters("0123456789:abc ", specials=special_tokens(Encoders.of(config)))
    return ModelCard(config, tokenizer, (tokenizer.eos_id,))


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def wav(seconds, seed=0):
    """A tone that wanders."""
    steps = np.random.default_rng(seed).uniform(0.2, 2.5, 1 + int(seconds * 20)).repeat(RATE // 20)
    soundfile.write(
        file := io.BytesIO(), 0.5 * np.sin(steps.cumsum())[: int(seconds * RATE)], RATE, format="WAV"
    )
    return file.getvalue()


def picture(height=8, width=12, seed=0):
    return open_media(png(noise(height, width, seed)), "image", "a picture")


def sound(seconds=0.5, seed=0):
    return open_media(wav(seconds, seed), "audio", "a sound")


def image_part(content):
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(content).decode()}"},
    }


def audio_part(content):
    return {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(content).decode(), "format": "wav"},
    }
