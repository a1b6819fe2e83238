"""Maps each tensor of a Hugging Face checkpoint to its place in the backbone's parameter tree."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mimo_jax.model.config import AttentionConfig, DeltaConfig, ModelConfig, MoEConfig

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
TOKENIZER = "audio_tokenizer"  # The name of its folder, and its key in the parameter tree.
_NESTED = "model.language_model."  # Where a multimodal checkpoint keeps its text model.


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One stored tensor, `name`. It is `params[path][index]`, transposed if it is a kernel.

    Tensors whose names differ only in brackets, as `qkv[q].bias` and `qkv[k].bias`, are stored as one.
    """

    name: str
    path: str  # Keys joined by "/".
    shape: tuple[int, ...]  # As stored: kernels are [out, in], and convolutions [channels, 1, taps].
    index: tuple[int, ...] = ()  # The layer within its stack, then the expert.
    stack: tuple[int, ...] = ()  # The sizes of those axes.
    axes: tuple[int, ...] = ()  # The stored input axes of an encoder's convolution, which we flatten.
    turns: int = 1  # The times that it alternates with the others that it is stored with, row after row.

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
    table, width = (config.vocab_size, config.width), config.width

    def of_kind(kind: str) -> list[Tensor]:
        sparse = config.moe if kind.endswith("moe") else None
        ffn = _experts(sparse, width) if sparse else swiglu(width, config.ffn_width)
        return layer(config.mixer(kind), width, ffn)

    layers = stacked("model.layers", config.layers, {kind: of_kind(kind) for kind in config.kinds})
    found = [Tensor(EMBEDDING, "embedding", table), *layers, *norm("model.norm", "final_norm", width)]
    return found if config.tie_embeddings else [*found, Tensor(HEAD, "head", table)]


def plain_name(stored: str) -> str:
    """Converts a stored tensor's name to the form that `tensors` uses."""
    return "model." + stored.removeprefix(_NESTED) if stored.startswith(_NESTED) else stored


def stored_name(plain: str, hf_config: Mapping[str, Any]) -> str:
    """Converts a name from `tensors` to its stored form in a checkpoint with this `config.json`."""
    nested = hf_config["model_type"] == "qwen3_5" and plain.startswith("model.")
    return _NESTED + plain.removeprefix("model.") if nested else plain


def stacked(name: str, kinds: Sequence[str], layers: Mapping[str, Sequence[Tensor]]) -> Iterator[Tensor]:
    """Lists the tensors of `layers[kind]` at each depth. In the tree, the layers of a kind are stacked."""
    for depth, kind in enumerate(kinds):
        at, count = kinds[:depth].count(kind), kinds.count(kind)
        for part in layers[kind]:
            names = f"{name}.{depth}.{part.name}", f"layers/{kind}/{part.path}"
            yield Tensor(*names, part.shape, (at, *part.index), (count, *part.stack), part.axes, part.turns)


def under(name: str, path: str, parts: Iterable[Tensor]) -> list[Tensor]:
    """Puts prefixes before the stored names and before the paths."""
    return [dataclasses.replace(part, name=name + part.name, path=path + part.path) for part in parts]


def renamed(parts: Iterable[Tensor], names: Mapping[str, str]) -> list[Tensor]:
    """Replaces these pieces of the stored names."""
    old = re.compile("|".join(map(re.escape, names)))
    return [dataclasses.replace(x, name=old.sub(lambda found: names[found[0]], x.name)) for x in parts]


def linear(name: str, path: str, out: int, *inputs: int, bias: bool = False, turns: int = 1) -> list[Tensor]:
    kernel = Tensor(f"{name}.weight", f"{path}/kernel", (out, math.prod(inputs)), axes=inputs, turns=turns)
    return [kernel, Tensor(f"{name}.bias", f"{path}/bias", (out,), turns=turns)] if bias else [kernel]


def norm(name: str, path: str, width: int, bias: bool = False) -> list[Tensor]:
    scale = Tensor(f"{name}.weight", f"{path}/scale", (width,))
    return [scale, Tensor(f"{name}.bias", f"{path}/bias", (width,))] if bias else [scale]


def layer(
    mixer: AttentionConfig | DeltaConfig, width: int, ffn: Iterable[Tensor], norm_bias: bool = False
) -> list[Tensor]:
    """Lists one layer of a backbone, a drafter or an encoder, under the backbone's names."""
    return [
        *norm("input_layernorm", "attention_norm", width, norm_bias),
        *(_delta_net(mixer, width) if isinstance(mixer, DeltaConfig) else _attention(mixer, width)),
        *norm("post_attention_layernorm", "ffn_norm", width, norm_bias),
        *ffn,
    ]


def swiglu(width: int, hidden: int, bias: bool = False) -> Iterator[Tensor]:
    for name, shape in _swiglu_shapes(width, hidden).items():
        yield from linear(f"mlp.{name}_proj", f"ffn/{name}", *shape, bias=bias)


def _experts(config: MoEConfig, width: int) -> Iterator[Tensor]:
    yield from linear("mlp.gate", "ffn/router", config.experts, width)
    if config.biased:
        yield Tensor("mlp.gate.e_score_correction_bias", "ffn/router/bias", (config.experts,))
    for expert in range(config.experts):
        for name, shape in _swiglu_shapes(width, config.width).items():
            stored = f"mlp.experts.{expert}.{name}_proj.weight"
            yield Tensor(stored, f"ffn/experts/{name}", shape, (expert,), (config.experts,))


def _swiglu_shapes(width: int, hidden: int) -> dict[str, tuple[int, int]]:
    return {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}


def _attention(config: AttentionConfig, width: int) -> Iterator[Tensor]:
    shapes = {
        "q": (config.heads * config.qk_dim, width),
        "k": (config.kv_heads * config.qk_dim, width),
        "v": (config.kv_heads * config.v_dim, width),
        "o": (width, config.heads * config.v_dim),
    }
    stored = {name: f"self_attn.{name}_proj" for name in shapes}
    if config.gated:
        shapes["z"] = (config.heads * config.v_dim, width)
        stored |= {"q": "self_attn.q_proj[query]", "z": "self_attn.q_proj[gate]"}
    for name, shape in shapes.items():
        bias = {"k": config.qkv_bias and config.key_bias, "o": config.output_bias}.get(name, config.qkv_bias)
        turns = config.heads if config.gated and name in "qz" else 1  # A head's gate follows its query.
        yield from linear(stored[name], f"attention/{name}", *shape, bias=bias, turns=turns)
    if config.qk_norm:
        for name in ("q_norm", "k_norm"):
            yield from norm(f"self_attn.{name}", f"attention/{name}", config.qk_dim)
    if config.sinks:
        yield Tensor("self_attn.attention_sink_bias", "attention/sinks", (config.heads,))


def _delta_net(config: DeltaConfig, width: int) -> Iterator[Tensor]:
    heads, values, taps = config.value_heads, config.widths["v"], config.conv_taps
    for name, size in config.widths.items():
        yield from linear(f"linear_attn.in_proj_qkv[{name}]", f"attention/{name}", size, width)
        yield Tensor(f"linear_attn.conv1d[{name}].weight", f"attention/{name}_taps", (size, 1, taps))
    for name, size in {"z": values, "a": heads, "b": heads}.items():
        yield from linear(f"linear_attn.in_proj_{name}", f"attention/{name}", size, width)
    yield Tensor("linear_attn.A_log", "attention/log_rate", (heads,))
    yield Tensor("linear_attn.dt_bias", "attention/a_bias", (heads,))
    yield from norm("linear_attn.norm", "attention", config.value_dim)
    yield from linear("linear_attn.out_proj", "attention/o", width, values)
