"""Where each tensor of a Hugging Face checkpoint lives in the backbone's parameter tree."""

import dataclasses
from collections.abc import Iterator

from mimo_jax.model.config import AttentionConfig, ModelConfig

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Tensor:
    """`params[path][index]` is the stored tensor `name`, transposed if it is a kernel."""

    name: str
    path: str  # Keys joined by "/".
    shape: tuple[int, ...]  # As stored: kernels are [out, in].
    index: tuple[int, ...] = ()  # The layer within its stack, then the expert.
    stack: tuple[int, ...] = ()  # The sizes of those axes.

    @property
    def transposed(self) -> bool:
        return bool(self.stack) and len(self.shape) == 2

    @property
    def leaf_shape(self) -> tuple[int, ...]:
        return self.stack + (self.shape[::-1] if self.transposed else self.shape)

    @property
    def always_float32(self) -> bool:
        """Rounding the router or its bias changes which experts are chosen."""
        return "/router/" in self.path


def tensors(config: ModelConfig) -> list[Tensor]:
    """Every tensor of a checkpoint, in order of depth."""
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


def _layer(config: ModelConfig, kind: str) -> Iterator[Tensor]:
    width = config.width
    yield Tensor("input_layernorm.weight", "attention_norm/scale", (width,))
    yield from _attention(config.attention(kind), width)
    yield Tensor("post_attention_layernorm.weight", "ffn_norm/scale", (width,))
    if kind.endswith("dense"):
        for name, shape in _swiglu(width, config.ffn_width).items():
            yield Tensor(f"mlp.{name}_proj.weight", f"ffn/{name}/kernel", shape)
        return
    assert config.moe is not None
    experts = config.moe.experts
    yield Tensor("mlp.gate.weight", "ffn/router/kernel", (experts, width))
    yield Tensor("mlp.gate.e_score_correction_bias", "ffn/router/bias", (experts,))
    for expert in range(experts):
        for name, shape in _swiglu(width, config.moe.width).items():
            stored = f"mlp.experts.{expert}.{name}_proj.weight"
            yield Tensor(stored, f"ffn/experts/{name}", shape, (expert,), (experts,))


def _attention(config: AttentionConfig, width: int) -> Iterator[Tensor]:
    shapes = {
        "q": (config.heads * config.qk_dim, width),
        "k": (config.kv_heads * config.qk_dim, width),
        "v": (config.kv_heads * config.v_dim, width),
        "o": (width, config.heads * config.v_dim),
    }
    for name, shape in shapes.items():
        yield Tensor(f"self_attn.{name}_proj.weight", f"attention/{name}/kernel", shape)
        if config.output_bias if name == "o" else config.qkv_bias:
            yield Tensor(f"self_attn.{name}_proj.bias", f"attention/{name}/bias", shape[:1])
    if config.qk_norm:
        for name in ("q_norm", "k_norm"):
            yield Tensor(f"self_attn.{name}.weight", f"attention/{name}/scale", (config.qk_dim,))
    if config.sinks:
        yield Tensor("self_attn.attention_sink_bias", "attention/sinks", (config.heads,))


def _swiglu(width: int, hidden: int) -> dict[str, tuple[int, int]]:
    return {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
