"""The two models of the benchmarks: SmolLM2, and a MiMo-shaped mixture of experts of like active size."""

import argparse
import dataclasses
import math
import shutil
import zlib
from pathlib import Path

import numpy as np

from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOE = "moe"
DENSE = "dense"  # SmolLM2's shape with random weights, for a machine that has only its tokenizer and config.
# With plain random weights, top-p would keep most of the vocabulary. At this spread it keeps about ten.
_LOGIT_STD = 9.0


def moe_config(experts: int = 16, layers: int = 12) -> ModelConfig:
    """Flash's first layers in miniature, with SmolLM2's vocabulary.

    By default 137 million weights multiply a token, of 331 million in all. Eight times the experts take
    151 million a layer, so use them with few layers.
    """
    heads = {"heads": 24, "qk_dim": 96, "v_dim": 64, "rope_dim": 32, "value_scale": 0.707}
    sparse = ("global_moe" if depth % 6 == 5 else "window_moe" for depth in range(1, layers))
    return ModelConfig(
        vocab_size=49_152,
        width=768,
        ffn_width=3072,
        layers=("global_dense", *sparse),
        global_attention=AttentionConfig(**heads, kv_heads=2, rope_theta=1e7),
        window_attention=AttentionConfig(**heads, kv_heads=4, rope_theta=1e4, window=129, sinks=True),
        moe=MoEConfig(experts, top_k=4, width=512),
    )


def random_weights(config: ModelConfig, seed: int = 0) -> dict:
    """Float32 masters that give a sampler and a router as much work as trained ones do.

    Candidate sets are small, and the embedding is large enough that tokens spread over the experts.
    """
    from flax import traverse_util

    from mimo_jax.checkpoint.huggingface.tensor_names import tensors

    rng = np.random.default_rng(seed)
    # As the head too, a large embedding would make every token predict itself.
    stds = {"embedding": config.init_std if config.tie_embeddings else 1.0, "sinks": 1.0, "bias": 0.0}

    def draw(path: str, shape: tuple[int, ...]) -> np.ndarray:
        if path.endswith("scale"):
            final = _LOGIT_STD / (config.init_std * math.sqrt(config.width))
            return np.full(shape, final if path.startswith("final_norm") else 1, np.float32)
        std = stds.get(path.split("/")[-1], config.init_std)
        return (rng.random(shape, np.float32) - 0.5) * (std * math.sqrt(12))  # Uniform draws are quicker.

    shapes = {tensor.path: tensor.leaf_shape for tensor in tensors(config)}
    return traverse_util.unflatten_dict({path: draw(path, shape) for path, shape in shapes.items()}, sep="/")


def add_flag(parser: argparse.ArgumentParser) -> None:
    about = f"Hub ids, folders, {MOE} or {DENSE}. Default: {SMOLLM2} {MOE}"
    parser.add_argument("--models", nargs="+", default=[SMOLLM2, MOE], help=about)


def folder(model: str, cache: Path) -> Path:
    """The Hugging Face folder of a hub id or a folder. `MOE` and `DENSE` are exported into `cache` once."""
    from mimo_jax.checkpoint import huggingface

    if model not in (MOE, DENSE):
        return Path(huggingface.locate(model))
    # Named after this file, so that a change to the model is never served from the cache.
    out = cache / f"{model}-{zlib.crc32(Path(__file__).read_bytes()):08x}"
    if not (out / "config.json").exists():  # An export writes that last.
        shutil.rmtree(out, ignore_errors=True)
        card = huggingface.read_card(huggingface.locate(SMOLLM2, weights=False))
        if model == MOE:
            card = dataclasses.replace(card, config=moe_config(), hf_config=None, generation_config={})
        huggingface.export(card, random_weights(card.config), out, "bfloat16")
    return out
