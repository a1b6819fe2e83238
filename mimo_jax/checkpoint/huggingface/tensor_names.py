"""Maps each tensor of a Hugging Face checkpoint to its place in the backbone's parameter tree."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mimo_jax.model.config import DELTA, AttentionConfig, DeltaConfig, ModelConfig

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
TOKENIZER = "audio_tokenizer"  # The name of its folder, and its key in the parameter tree.
_NESTED = "model.language_model."  # Where a multimodal checkpoint keeps its text model.


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One stored tensor, `name`. It is `params[path][index]`, transposed if it is a kernel."""

    name: str
    path: str  # Keys joined by "/".
    shape: tuple[int, ...]  # As stored: kernels are [out, in], and convolutions [channels, 1, taps].
    index: tuple[int, ...] = ()  # The layer within its stack, then the expert.
    stack: tuple[int, ...] = ()  # The sizes of those axes.
    axes: tuple[int, ...] = ()  # The stored input axes of an encoder's convolution, which we flatten.

    @property
    def transposed(self) -> bool:
        is_backbone_matrix = self.path.startswith("layers/") and len(self.shape) > 1
        return is_backbone_matrix or self.path.endswith("kernel")

    @property
    def leaf_shape(self) -> tuple[int, ...]:
        return self.stack + (self.shape[::-1] if self.transposed else self.shape)

    @property
    def always_float32(self) -> bool:
        """Rounding would change which experts or audio codes are chosen, or spoil an exponent or an id."""
        is_router_or_exponent = "/router/" in self.path or self.path.endswith("/log_rate")
        return is_router_or_exponent or self.path.startswith(TOKENIZER) or self.path == "tokens"

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.shape[0], *self.axes) if self.axes else self.shape

    def from_stored(self, rows: np.ndarray) -> np.ndarray:
        """Conv1d stores its inputs as [channel, tap], whereas ours are whole frames side by side."""
        return (rows.swapaxes(1, 2) if len(self.axes) == 2 else rows).reshape(len(rows), *self.shape[1:])

    def to_stored(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows), *self.axes[::-1]).swapaxes(1, 2) if len(self.axes) == 2 else rows


def tensors(config: ModelConfig) -> list[Tensor]:
    """Lists every tensor of the backbone, in order of depth."""
    table = (config.vocab_size, config.width)
    found = [Tensor(EMBEDDING, "embedding", table)]
    for depth, kind in enumerate(config.layers):
        depths = config.depths(kind)
        found += [
            Tensor(
                f"model.layers.{depth}.{part.name}",
                f"layers/{kind}/{part.path}",
                part.shape,
                (depths.index(depth), *part.index),
                (len(depths), *part.stack),
            )
            for part in _layer(config, kind)
        ]
    found.append(Tensor("model.norm.weight", "final_norm/scale", (config.width,)))
    return found if config.tie_embeddings else [*found, Tensor(HEAD, "head", table)]


def fusions(config: ModelConfig) -> dict[str, list[str]]:
    """Maps each stored tensor that joins several of `tensors` by rows to its parts, in order.

    A part that is listed n times contributes the next n-th of its rows each time.
    """
    found = {}
    for depth, kind in enumerate(config.layers):
        layer = f"model.layers.{depth}"
        if kind == DELTA:
            for stored in ("in_proj_qkv", "conv1d"):
                name = f"{layer}.linear_attn.{stored}"
                found[f"{name}.weight"] = [f"{name}.{part}" for part in "qkv"]
        elif (heads := config.attention(kind)).gated:  # Each head's query is followed by its gate.
            name = f"{layer}.self_attn.q_proj"
            for leaf in ("weight", "bias") if heads.qkv_bias else ("weight",):
                found[f"{name}.{leaf}"] = [f"{name}.query.{leaf}", f"{name}.gate.{leaf}"] * heads.heads
    return found


def carried(config: ModelConfig) -> tuple[str, ...]:
    """Returns the name prefixes of the stored tensors that the model does not use and an export keeps."""
    return ("model.visual.", "mtp.") if config.centered_norms else ()  # Only Qwen3.5 has such norms.


def plain_name(stored: str) -> str:
    """Converts a stored tensor's name to the form that `tensors` and `fusions` use."""
    return "model." + stored.removeprefix(_NESTED) if stored.startswith(_NESTED) else stored


def stored_name(plain: str, hf_config: Mapping[str, Any]) -> str:
    """Converts a name from `tensors` to its stored form in a checkpoint with this `config.json`."""
    nested = hf_config["model_type"] == "qwen3_5" and plain.startswith("model.")
    return _NESTED + plain.removeprefix("model.") if nested else plain


def _layer(config: ModelConfig, kind: str) -> Iterator[Tensor]:
    width = config.width
    yield Tensor("input_layernorm.weight", "attention_norm/scale", (width,))
    heads = config.mixer(kind)
    yield from _delta_net(heads, width) if isinstance(heads, DeltaConfig) else _attention(heads, width)
    yield Tensor("post_attention_layernorm.weight", "ffn_norm/scale", (width,))
    if kind.endswith("dense"):
        for name, shape in swiglu(width, config.ffn_width).items():
            yield Tensor(f"mlp.{name}_proj.weight", f"ffn/{name}/kernel", shape)
        return
    assert config.moe is not None
    experts = config.moe.experts
    yield Tensor("mlp.gate.weight", "ffn/router/kernel", (experts, width))
    yield Tensor("mlp.gate.e_score_correction_bias", "ffn/router/bias", (experts,))
    for expert in range(experts):
        for name, shape in swiglu(width, config.moe.width).items():
            stored = f"mlp.experts.{expert}.{name}_proj.weight"
            yield Tensor(stored, f"ffn/experts/{name}", shape, (expert,), (experts,))


def projections(config: AttentionConfig, width: int) -> dict[str, tuple[int, int]]:
    return {
        "q": (config.heads * config.qk_dim, width),
        "k": (config.kv_heads * config.qk_dim, width),
        "v": (config.kv_heads * config.v_dim, width),
        "o": (width, config.heads * config.v_dim),
    }


def _attention(config: AttentionConfig, width: int) -> Iterator[Tensor]:
    shapes = projections(config, width)
    stored = {name: f"self_attn.{name}_proj" for name in shapes}
    if config.gated:
        shapes["z"] = (config.heads * config.v_dim, width)
        stored |= {"q": "self_attn.q_proj.query", "z": "self_attn.q_proj.gate"}
    for name, shape in shapes.items():
        yield Tensor(f"{stored[name]}.weight", f"attention/{name}/kernel", shape)
        biased = config.output_bias if name == "o" else config.qkv_bias
        if biased:
            yield Tensor(f"{stored[name]}.bias", f"attention/{name}/bias", shape[:1])
    if config.qk_norm:
        for name in ("q_norm", "k_norm"):
            yield Tensor(f"self_attn.{name}.weight", f"attention/{name}/scale", (config.qk_dim,))
    if config.sinks:
        yield Tensor("self_attn.attention_sink_bias", "attention/sinks", (config.heads,))


def _delta_net(config: DeltaConfig, width: int) -> Iterator[Tensor]:
    heads, values = config.value_heads, config.widths["v"]
    for name, size in config.widths.items():
        yield Tensor(f"linear_attn.in_proj_qkv.{name}", f"attention/{name}/kernel", (size, width))
        yield Tensor(f"linear_attn.conv1d.{name}", f"attention/{name}_taps", (size, 1, config.conv_taps))
    for name, size in {"z": values, "a": heads, "b": heads}.items():
        yield Tensor(f"linear_attn.in_proj_{name}.weight", f"attention/{name}/kernel", (size, width))
    yield Tensor("linear_attn.A_log", "attention/log_rate", (heads,))
    yield Tensor("linear_attn.dt_bias", "attention/a_bias", (heads,))
    yield Tensor("linear_attn.norm.weight", "attention/scale", (config.value_dim,))
    yield Tensor("linear_attn.out_proj.weight", "attention/o/kernel", (width, values))


def swiglu(width: int, hidden: int) -> dict[str, tuple[int, int]]:
    return {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
