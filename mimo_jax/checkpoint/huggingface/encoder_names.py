"""Maps each stored tensor of MiMo's encoders to the parameter tree. None of them is ever quantised."""

import dataclasses
import re

from mimo_jax.checkpoint.huggingface.tensor_names import (
    TOKENIZER,
    Tensor,
    layer,
    linear,
    norm,
    renamed,
    stacked,
    swiglu,
    under,
)
from mimo_jax.model.config import MEL_FRAMES_PER_CODE, AudioConfig, ModelConfig, VisionConfig

VISION, AUDIO = ("visual.",), ("audio_encoder.", "speech_embeddings.")  # Prefixes of their names.
TOKENIZER_WEIGHTS = f"{TOKENIZER}/model.safetensors"
# The released tokenizer's tensors that we do not use: its decoder, and its codebooks' running means.
UNMODELLED = re.compile(r"^(decoder|vocoder)\.|\._codebook\.(cluster_size|embed_avg|inited)$|\.inv_freq$")
# Where a layer's names are not the backbone's. The ViT's QKV is plain Q;K;V in every layout.
_VISION_NAMES = {
    "input_layernorm": "norm1",
    "post_attention_layernorm": "norm2",
    **{f"self_attn.{x}_proj": f"attn.qkv[{x}]" for x in "qkv"},
    "self_attn.o_proj": "attn.proj",
    "self_attn.attention_sink_bias": "attn.sinks",
}
_TOKENIZER_NAMES = {
    "input_layernorm": "self_attn_layer_norm",
    "post_attention_layernorm": "final_layer_norm",
    "o_proj": "out_proj",
}


def tensors(config: ModelConfig) -> list[Tensor]:
    """Lists the encoders' tensors that are stored in the same files as the backbone's."""
    return [
        *(_vision(config.vision, config.width) if config.vision else ()),
        *(_audio(config.audio, config.width) if config.audio else ()),
    ]


def tokenizer_tensors(model: ModelConfig) -> list[Tensor]:
    """Lists the audio tokenizer's tensors, which are stored in `TOKENIZER_WEIGHTS`."""
    if model.audio is None:
        return []
    config = model.audio.tokenizer
    width, hidden = config.width, config.ffn_width
    ffn = linear("fc1", "up", hidden, width, bias=True) + linear("fc2", "down", width, hidden, bias=True)
    one = renamed(layer(config.attention, width, ffn, norm_bias=True), _TOKENIZER_NAMES)
    kinds = [("local", "global")[depth % 2] for depth in range(config.layers)]
    found = [
        *linear("encoder.conv1", "conv1", width, config.bands, 3, bias=True),
        *linear("encoder.conv2", "conv2", width, width, 3, bias=True),
        *stacked("encoder.layers", kinds, dict.fromkeys(kinds, one)),
        *norm("encoder.layer_norm", "norm", width, bias=True),
        *linear("encoder.down_sample_layer.0", "pool", width, width, 2),
        *norm("encoder.down_sample_norm", "pool_norm", width, bias=True),
        *(
            Tensor(f"encoder.quantizer.vq.layers.{level}._codebook.embed", f"codebook_{level}", (size, width))
            for level, size in enumerate(config.codebooks)
        ),
    ]
    if config.decoder_width:
        frames = MEL_FRAMES_PER_CODE * config.bands
        found += linear("mimo_jax_decoder.up", "decoder_up", config.decoder_width, width, bias=True)
        found += linear("mimo_jax_decoder.down", "decoder_down", frames, config.decoder_width, bias=True)
    return under("", f"{TOKENIZER}/", found)


def _vision(config: VisionConfig, out: int) -> list[Tensor]:
    width, joined = config.width, config.merge**2 * config.width
    ffn = [*swiglu(width, config.ffn_width, bias=True)]
    local = dataclasses.replace(config.attention, sinks=config.sinks != "none")
    heads = {"global": config.attention, "local": local}
    layers = {kind: renamed(layer(own, width, ffn), _VISION_NAMES) for kind, own in heads.items()}
    found = [
        *linear("visual.patch_embed.proj", "patches", width, 3, config.frames, config.patch, config.patch),
        *stacked("visual.blocks", [kind if kind == "global" else "local" for kind in config.layers], layers),
        *norm("visual.merger.ln_q", "norm", width),
        *linear("visual.merger.mlp.0", "merger/up", joined, joined),
        *linear("visual.merger.mlp.2", "merger/down", out, joined),
    ]
    return under("", "vision/", found)


def _audio(config: AudioConfig, out: int) -> list[Tensor]:
    width, joined, levels = config.width, config.group * config.width, len(config.tokenizer.codebooks)
    layers = {"global": layer(config.attention, width, swiglu(width, config.ffn_width))}
    table = (config.vocab_size, width)
    found = [
        *(Tensor(f"speech_embeddings.{n}.weight", "tables", table, (n,), (levels,)) for n in range(levels)),
        *stacked("audio_encoder.input_local_transformer.layers", ["global"] * config.layers, layers),
        *norm("audio_encoder.input_local_transformer.norm", "norm", width),
        *linear("audio_encoder.projection.mlp.0", "projector/up", 4 * joined, joined),
        *linear("audio_encoder.projection.mlp.2", "projector/down", out, 4 * joined),
    ]
    return under("", "audio/", found)
