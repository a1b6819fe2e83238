"""Maps each stored tensor of MiMo's encoders to the parameter tree. None of them is ever quantised."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence

from mimo_jax.checkpoint.huggingface import tensor_names
from mimo_jax.checkpoint.huggingface.tensor_names import TOKENIZER, Tensor
from mimo_jax.model.config import (
    MEL_FRAMES_PER_CODE,
    AttentionConfig,
    AudioConfig,
    ModelConfig,
    VisionConfig,
)

VISION, AUDIO = ("visual.",), ("audio_encoder.", "speech_embeddings.")  # Prefixes of their names.
TOKENIZER_WEIGHTS = f"{TOKENIZER}/model.safetensors"
# The released tokenizer's tensors that we do not use: its decoder, and its codebooks' running means.
UNMODELLED = re.compile(r"^(decoder|vocoder)\.|\._codebook\.(cluster_size|embed_avg|inited)$|\.inv_freq$")


def tensors(config: ModelConfig) -> list[Tensor]:
    """Lists the encoders' tensors that are stored in the same files as the backbone's."""
    return [
        *(_vision(config.vision, config.width) if config.vision else ()),
        *(_audio(config.audio, config.width) if config.audio else ()),
    ]


def fusions(config: ModelConfig) -> dict[str, list[str]]:
    """As `tensor_names.fusions`: the ViT's QKV is plain Q;K;V in every layout."""
    fused = [f"visual.blocks.{n}.attn.qkv" for n in range(len(config.vision.layers) if config.vision else 0)]
    return {
        f"{name}.{leaf}": [f"{name}.{x}.{leaf}" for x in "qkv"]
        for name in fused
        for leaf in ("weight", "bias")
    }


def tokenizer_tensors(model: ModelConfig) -> list[Tensor]:
    """Lists the audio tokenizer's tensors, which are stored in `TOKENIZER_WEIGHTS`."""
    if model.audio is None:
        return []
    config = model.audio.tokenizer
    width = config.width

    def layer(kind: str) -> Iterator[Tensor]:
        names = {x: f"self_attn.{'out' if x == 'o' else x}_proj" for x in "qkvo"}
        yield from _attention(config.attention, width, names)
        yield from _norm("self_attn_layer_norm", "attention_norm", width, bias=True)
        yield from _norm("final_layer_norm", "ffn_norm", width, bias=True)
        yield from _linear("fc1", "up", config.ffn_width, width, bias=True)
        yield from _linear("fc2", "down", width, config.ffn_width, bias=True)

    found = [
        *_linear("encoder.conv1", "conv1", width, config.bands, 3, bias=True),
        *_linear("encoder.conv2", "conv2", width, width, 3, bias=True),
        *_layers("encoder.layers", [("local", "global")[n % 2] for n in range(config.layers)], layer),
        *_norm("encoder.layer_norm", "norm", width, bias=True),
        *_linear("encoder.down_sample_layer.0", "pool", width, width, 2),
        *_norm("encoder.down_sample_norm", "pool_norm", width, bias=True),
        *(
            Tensor(f"encoder.quantizer.vq.layers.{level}._codebook.embed", f"codebook_{level}", (size, width))
            for level, size in enumerate(config.codebooks)
        ),
    ]
    if hidden := config.decoder_width:
        frames = MEL_FRAMES_PER_CODE * config.bands
        found += _linear("mimo_jax_decoder.up", "decoder_up", hidden, width, bias=True)
        found += _linear("mimo_jax_decoder.down", "decoder_down", frames, hidden, bias=True)
    return _under(TOKENIZER, found)


def _vision(config: VisionConfig, out: int) -> list[Tensor]:
    width, joined = config.width, config.merge**2 * config.width

    def layer(kind: str) -> Iterator[Tensor]:
        yield from _attention(
            config.attention, width, {x: f"attn.qkv.{x}" for x in "qkv"} | {"o": "attn.proj"}
        )
        if kind == "local" and config.sinks != "none":
            yield Tensor("attn.sinks", "attention/sinks", (config.heads,))
        yield from _norms_and_swiglu(("norm1", "norm2"), width, config.ffn_width, bias=True)

    found = [
        *_linear("visual.patch_embed.proj", "patches", width, 3, config.frames, config.patch, config.patch),
        *_layers("visual.blocks", [kind if kind == "global" else "local" for kind in config.layers], layer),
        *_norm("visual.merger.ln_q", "norm", width),
        *_linear("visual.merger.mlp.0", "merger/up", joined, joined),
        *_linear("visual.merger.mlp.2", "merger/down", out, joined),
    ]
    return _under("vision", found)


def _audio(config: AudioConfig, out: int) -> list[Tensor]:
    width, joined, levels = config.width, config.group * config.width, len(config.tokenizer.codebooks)

    def layer(kind: str) -> Iterator[Tensor]:
        yield from _attention(config.attention, width, {x: f"self_attn.{x}_proj" for x in "qkvo"})
        yield from _norms_and_swiglu(("input_layernorm", "post_attention_layernorm"), width, config.ffn_width)

    table = (config.vocab_size, width)
    found = [
        *(Tensor(f"speech_embeddings.{n}.weight", "tables", table, (n,), (levels,)) for n in range(levels)),
        *_layers("audio_encoder.input_local_transformer.layers", ["global"] * config.layers, layer),
        *_norm("audio_encoder.input_local_transformer.norm", "norm", width),
        *_linear("audio_encoder.projection.mlp.0", "projector/up", 4 * joined, joined),
        *_linear("audio_encoder.projection.mlp.2", "projector/down", out, 4 * joined),
    ]
    return _under("audio", found)


def _under(encoder: str, parts: Sequence[Tensor]) -> list[Tensor]:
    return [dataclasses.replace(part, path=f"{encoder}/{part.path}") for part in parts]


def _layers(name: str, kinds: list[str], layer: Callable[[str], Iterator[Tensor]]) -> Iterator[Tensor]:
    for depth, kind in enumerate(kinds):
        place = (kinds[:depth].count(kind),), (kinds.count(kind),)
        for part in layer(kind):
            yield Tensor(f"{name}.{depth}.{part.name}", f"layers/{kind}/{part.path}", part.shape, *place)


def _linear(name: str, path: str, out: int, *inputs: int, bias: bool = False) -> Iterator[Tensor]:
    yield Tensor(f"{name}.weight", f"{path}/kernel", (out, math.prod(inputs)), axes=inputs)
    if bias:
        yield Tensor(f"{name}.bias", f"{path}/bias", (out,))


def _norm(name: str, path: str, width: int, bias: bool = False) -> Iterator[Tensor]:
    yield Tensor(f"{name}.weight", f"{path}/scale", (width,))
    if bias:
        yield Tensor(f"{name}.bias", f"{path}/bias", (width,))


def _attention(config: AttentionConfig, width: int, names: dict[str, str]) -> Iterator[Tensor]:
    for x, shape in tensor_names.projections(config, width).items():
        bias = {"k": config.key_bias, "o": config.output_bias}.get(x, True)
        yield from _linear(names[x], f"attention/{x}", *shape, bias=bias)


def _norms_and_swiglu(
    norms: tuple[str, str], width: int, hidden: int, bias: bool = False
) -> Iterator[Tensor]:
    yield from _norm(norms[0], "attention_norm", width)
    yield from _norm(norms[1], "ffn_norm", width)
    for name, shape in tensor_names.swiglu(width, hidden).items():
        yield from _linear(f"mlp.{name}_proj", f"ffn/{name}", *shape, bias=bias)
