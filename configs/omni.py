"""A small MiMo that sees and hears, from random weights (report, section 2). It needs the `media` extra.

    mimo-jax train --config=omni:digits --workdir=runs/digits

`omni:digits`, the default, names handwritten digits, and `omni:flashes` the order of four colours in a video.
`omni:svg` copies a picture as SVG: a little SFT, then GRPO on the pixels' similarity; it needs `visual` too.
`omni:speech` trains the audio tokenizer, and then names spoken digits, from rows such as
{"audio": "7_theo_5.wav", "question": "?", "answer": "7"}:

    mimo-jax train --config=omni:speech --workdir=runs/speech --config.audio_tokenizer.sounds=train.jsonl \
        --config.data.train=train.jsonl --config.data.eval=test.jsonl

docs/results.md has their times and figures.
"""

import string
from typing import Literal

import ml_collections

import mimo_jax

_VISION = {
    "width": 64,
    "ffn_width": 128,
    "layers": ("global", "rows", "columns", "global"),
    "heads": 4,
    "kv_heads": 2,
    "head_dim": 16,
    "window": 8,
    "patch": 4,
    "init_std": 0.05,
    "min_pixels": 16 * 16,
    "max_pixels": 128 * 128,
    "max_video_pixels": 64 * 64,
}
_SIZES = {"width": 64, "ffn_width": 128, "layers": 2, "heads": 4, "init_std": 0.05}
_TOKENIZER = {"skip_layer": 1, "window": 9, "codebooks": (32, 32, *[16] * 18), "decoder_width": 128}
_TELEPHONE = {"sample_rate": 8000, "fft": 320, "hop": 80, "bands": 40}
_AUDIO = _SIZES | {"vocab_size": 32, "tokenizer": _SIZES | _TOKENIZER | _TELEPHONE}
_SFT_STEPS = {"digits": 400, "flashes": 300, "speech": 600, "svg": 200}


def get_config(
    variant: Literal["digits", "flashes", "speech", "svg"] = "digits",
) -> ml_collections.ConfigDict:
    config = mimo_jax.read_config("nano")
    config.model.update(alphabet="0123456789:?rgby", mxfp4=False, remat="none")
    config.model.architecture.update(vocab_size=32, vision=_VISION, audio=_AUDIO)
    config.steps = config.draft.steps = 0
    config.sft.update(steps=_SFT_STEPS[variant], eval_every=100, until_pass_rate=None)
    config.sft.optimizer.schedule = "cosine"
    config.rollout.update(max_new_tokens=6, draft_block=0)
    config.eval.n = 1
    config.checkpoint.every = 200
    config.data.update(train=f"generated:{variant}:train", eval=f"generated:{variant}:test")

    if variant == "speech":
        config.data.update(train=None, eval=None)
        config.audio_tokenizer.update(steps=400, batch=16, length=64, eval_every=100)
        config.audio_tokenizer.optimizer.update(learning_rate=3e-3, warmup=20, schedule="cosine")
    if variant == "svg":
        config.model.update(alphabet=string.printable, merges=40)
        config.model.architecture.vocab_size = 160
        config.env.update(name="visual", options={"show": True})
        config.reward = mimo_jax.default_config().reward
        config.agent.update(harnesses=("silent+xml",), concurrency=128)
        config.data.update(train="generated:tiny_pictures:train", eval="generated:tiny_pictures:test")
        config.rollout.update(max_prompt_tokens=16, max_new_tokens=32)
        config.micro_batch.update(rows=2, tokens=256)
        config.sft.eval_every = 0
        config.steps = 60
    return config
