"""The architecture of a backbone. MiMo, Llama and Qwen differ only in these fields."""

import dataclasses

from mimo_jax.errors import UserError


def _require_positive(config: object, *names: str) -> None:
    for name in names:
        if not getattr(config, name) > 0:
            raise UserError(f"{name} must be above 0; got {getattr(config, name)}")


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3's stretch of the slow rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """One kind of attention layer."""

    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    rope_dim: int  # The leading dimensions of each head that rotate.
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    window: int | None = None  # Keys that a query sees, itself included. None is global attention.
    sinks: bool = False
    value_scale: float = 1.0
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False

    def __post_init__(self) -> None:
        _require_positive(self, "heads", "kv_heads", "qk_dim", "v_dim", "rope_theta")
        if self.heads % self.kv_heads:
            raise UserError(
                f"attention heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})"
            )
        if self.rope_dim % 2 or not 0 <= self.rope_dim <= self.qk_dim:
            raise UserError(f"rope_dim ({self.rope_dim}) must be even and at most qk_dim ({self.qk_dim})")
        if self.window is not None and self.window < 1:
            raise UserError(f"window ({self.window}) must be at least 1")


@dataclasses.dataclass(frozen=True)
class MoEConfig:
    """A sigmoid top-k mixture of SwiGLU experts."""

    experts: int
    top_k: int
    width: int
    normalize: bool = True  # Whether the chosen experts' gates sum to 1.
    scale: float = 1.0

    def __post_init__(self) -> None:
        _require_positive(self, "width")
        if not 1 <= self.top_k <= self.experts:
            raise UserError(f"top_k ({self.top_k}) must be between 1 and experts ({self.experts})")


LAYER_KINDS = ("global_dense", "window_dense", "window_moe", "global_moe")


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A decoder-only transformer (report, section 2).

    `layers` stores the pattern, one of `LAYER_KINDS` for each layer. The parameters of all layers
    of one kind are stacked on a leading axis, in order of depth.
    """

    vocab_size: int
    width: int
    ffn_width: int
    layers: tuple[str, ...]
    global_attention: AttentionConfig
    window_attention: AttentionConfig | None = None
    moe: MoEConfig | None = None
    norm_eps: float = 1e-6
    tie_embeddings: bool = False
    max_positions: int = 32_768
    init_std: float = 0.02

    def __post_init__(self) -> None:
        _require_positive(self, "vocab_size", "width", "ffn_width", "max_positions")
        if not self.layers or not set(self.layers) <= set(LAYER_KINDS):
            raise UserError(f"layers must list one or more of {', '.join(LAYER_KINDS)}; got {self.layers}")
        windowed = self.window_attention is not None and self.window_attention.window is not None
        if not windowed and any(kind.startswith("window") for kind in self.layers):
            raise UserError("layers has window layers: set window_attention and its window")
        if self.moe is None and self.moe_layers:
            raise UserError("layers has MoE layers: set moe")

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of layer that occur."""
        return tuple(kind for kind in LAYER_KINDS if kind in self.layers)

    @property
    def moe_layers(self) -> int:
        return sum(kind.endswith("moe") for kind in self.layers)

    def depths(self, kind: str) -> tuple[int, ...]:
        """Where the layers of one stack stand in the model."""
        return tuple(depth for depth, other in enumerate(self.layers) if other == kind)

    def attention(self, kind: str) -> AttentionConfig:
        if kind.startswith("global"):
            return self.global_attention
        assert self.window_attention is not None
        return self.window_attention
