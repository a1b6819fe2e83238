"""The architecture of a model and of its encoders. MiMo, Llama and Qwen differ only in these fields."""

import dataclasses
from typing import Literal

from mimo_jax.errors import UserError, above_zero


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
    gated: bool = False  # Whether a sigmoid of the layer's input scales each head's output.
    key_bias: bool = True  # Whether `qkv_bias` includes the keys.

    def __post_init__(self) -> None:
        above_zero(self, "heads", "kv_heads", "qk_dim", "v_dim", "rope_theta")
        if self.heads % self.kv_heads:
            raise UserError(
                f"attention heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})"
            )
        if self.rope_dim % 2 or not 0 <= self.rope_dim <= self.qk_dim:
            raise UserError(f"rope_dim ({self.rope_dim}) must be even and at most qk_dim ({self.qk_dim})")
        if self.window is not None and self.window < 1:
            raise UserError(f"window ({self.window}) must be at least 1")


@dataclasses.dataclass(frozen=True)
class DeltaConfig:
    """A gated DeltaNet layer. Each query and key serves `value_heads / key_heads` neighbouring heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int = 4

    def __post_init__(self) -> None:
        above_zero(self, "key_heads", "value_heads", "key_dim", "value_dim", "conv_taps")
        if self.value_heads % self.key_heads:
            raise UserError(
                f"value_heads ({self.value_heads}) must be a multiple of key_heads ({self.key_heads})"
            )

    @property
    def widths(self) -> dict[str, int]:
        keys = self.key_heads * self.key_dim
        return {"q": keys, "k": keys, "v": self.value_heads * self.value_dim}

    @property
    def channels(self) -> int:
        """The number of channels that the convolution has."""
        return sum(self.widths.values())


@dataclasses.dataclass(frozen=True)
class MoEConfig:
    """A top-k mixture of SwiGLU experts."""

    experts: int
    top_k: int
    width: int
    normalize: bool = True  # Whether the chosen experts' gates sum to 1.
    scale: float = 1.0
    scoring: Literal["sigmoid", "softmax"] = "sigmoid"  # MiMo's router, or Qwen3-MoE's.

    def __post_init__(self) -> None:
        above_zero(self, "width")
        if not 1 <= self.top_k <= self.experts:
            raise UserError(f"top_k ({self.top_k}) must be between 1 and experts ({self.experts})")

    @property
    def biased(self) -> bool:
        """Whether the router has a bias that steers its choice towards idle experts."""
        return self.scoring == "sigmoid"


@dataclasses.dataclass(frozen=True)
class VisionConfig:
    """MiMo-ViT, and how pictures are prepared for it. The defaults are the released encoder's."""

    width: int = 1280
    ffn_width: int = 4608
    layers: tuple[str, ...] = ("global", *["rows"] * 4, *["columns"] * 4) * 3 + ("global",)
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 64
    window: int = 64  # The patches that a local layer sees on either side, in its order.
    # A local layer's sink is a logit without a value; or, as in Xiaomi's code, a bias on the first patch.
    sinks: Literal["logit", "first_patch", "none"] = "logit"
    patch: int = 16  # The side of a patch, in pixels.
    frames: int = 2  # The video frames in one patch.
    merge: int = 2  # A square of merge × merge patches becomes one token.
    init_std: float = 0.02
    min_pixels: int = 8192
    max_pixels: int = 8_388_608
    max_video_pixels: int = 8_388_608  # Of each frame.
    fps: float = 1.0
    max_frames: int = 3600
    mean: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)
    std: tuple[float, ...] = (0.26862954, 0.26130258, 0.27577711)
    norm_eps, centered_norms = 1e-6, False  # Fixed, and so not fields.

    def __post_init__(self) -> None:
        sizes = ("width", "ffn_width", "window", "patch", "frames", "merge", "fps", "max_frames")
        above_zero(self, *sizes, "min_pixels", "max_pixels", "max_video_pixels")
        if not self.layers or not set(self.layers) <= {"global", "rows", "columns"}:
            raise UserError(f"layers must list one or more of global, rows, columns; got {self.layers}")
        if self.head_dim % 4:
            raise UserError(f"head_dim ({self.head_dim}) must be a multiple of 4, for rows and columns")
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise UserError("mean and std must each have three numbers, and std's must be above 0")
        if self.min_pixels > self.max_pixels:
            raise UserError(f"min_pixels ({self.min_pixels}) is over max_pixels ({self.max_pixels})")
        _ = self.attention

    @property
    def patch_values(self) -> int:
        return 3 * self.frames * self.patch**2

    @property
    def inputs(self) -> tuple[int, ...]:
        """The input width of each of the encoder's matrices is a multiple of one of these."""
        return self.patch_values, self.width, self.ffn_width, self.heads * self.head_dim

    @property
    def attention(self) -> AttentionConfig:
        dims = (self.head_dim,) * 3
        return AttentionConfig(self.heads, self.kv_heads, *dims, qkv_bias=True, output_bias=True)


MEL_FRAMES_PER_CODE = 4


@dataclasses.dataclass(frozen=True)
class AudioTokenizerConfig:
    """The tokenizer, which turns four mel frames into one frame of codes. The defaults are the release's."""

    width: int = 1024
    ffn_width: int = 4096
    layers: int = 24  # The first has a window, the second none, and so on.
    heads: int = 16
    window: int = 129
    skip_layer: int = 3  # The output of this layer, counted from 1, is added to the last layer's.
    rope_theta: float = 10_000.0
    codebooks: tuple[int, ...] = (1024, 1024, 256, *[128] * 17)
    decoder_width: int = 0  # The width of the layer that reconstructs mel frames. Training needs one.
    init_std: float = 0.02
    sample_rate: int = 24_000
    fft: int = 960
    hop: int = 240
    bands: int = 128
    segment: int = 6000  # The mel frames that are encoded together.

    def __post_init__(self) -> None:
        above_zero(self, "width", "ffn_width", "layers", "heads", "sample_rate", "fft", "hop", "bands")
        if self.width % (2 * self.heads):
            raise UserError(f"width ({self.width}) must be a multiple of twice the heads ({self.heads})")
        if not 1 <= self.skip_layer <= self.layers:
            raise UserError(f"skip_layer ({self.skip_layer}) must be between 1 and layers ({self.layers})")
        if not self.codebooks or min(self.codebooks) < 1 or self.decoder_width < 0 or self.segment < 1:
            raise UserError("codebooks and segment must be above 0, and decoder_width at least 0")
        _ = self.attention

    @property
    def attention(self) -> AttentionConfig:
        dims = (self.width // self.heads,) * 3
        own = AttentionConfig(self.heads, self.heads, *dims, self.rope_theta, None, self.window)
        return dataclasses.replace(own, qkv_bias=True, key_bias=False, output_bias=True)


@dataclasses.dataclass(frozen=True)
class AudioConfig:
    """The patch encoder, which makes one embedding of each `group` frames of the tokenizer's codes."""

    tokenizer: AudioTokenizerConfig = AudioTokenizerConfig()
    width: int = 1024
    ffn_width: int = 4096
    layers: int = 6
    heads: int = 16
    rope_theta: float = 640_000.0
    group: int = 4
    vocab_size: int = 1280  # The rows of each codebook's table.
    init_std: float = 0.02
    norm_eps, centered_norms = 1e-6, False  # Fixed, and so not fields.

    def __post_init__(self) -> None:
        above_zero(self, "width", "ffn_width", "layers", "heads", "group")
        if self.width % (2 * self.heads):
            raise UserError(f"width ({self.width}) must be a multiple of twice the heads ({self.heads})")
        if self.vocab_size < max(self.tokenizer.codebooks):
            raise UserError(f"vocab_size ({self.vocab_size}) must hold the tokenizer's largest codebook")

    @property
    def frames_per_token(self) -> int:
        """The mel frames that make one of the backbone's tokens."""
        return MEL_FRAMES_PER_CODE * self.group

    @property
    def inputs(self) -> tuple[int, ...]:
        """The input width of each matrix, the tokenizer's included, is a multiple of one of these."""
        own = self.tokenizer
        return self.width, self.ffn_width, own.width, own.ffn_width, 3 * own.bands, own.decoder_width

    @property
    def attention(self) -> AttentionConfig:
        dims = (self.width // self.heads,) * 3
        return AttentionConfig(self.heads, self.heads, *dims, self.rope_theta, qkv_bias=True)


DELTA = "delta_dense"
LAYER_KINDS = ("global_dense", "window_dense", "window_moe", "global_moe", DELTA)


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
    delta: DeltaConfig | None = None
    centered_norms: bool = False  # Whether RMSNorm scales by 1 + w. DeltaNet's own norm never does.
    vision: VisionConfig | None = None
    audio: AudioConfig | None = None

    def __post_init__(self) -> None:
        above_zero(self, "vocab_size", "width", "ffn_width", "max_positions")
        if not self.layers or not set(self.layers) <= set(LAYER_KINDS):
            raise UserError(f"layers must list one or more of {', '.join(LAYER_KINDS)}; got {self.layers}")
        windowed = self.window_attention is not None and self.window_attention.window is not None
        if not windowed and any(kind.startswith("window") for kind in self.layers):
            raise UserError("layers has window layers: set window_attention and its window")
        if self.moe is None and self.moe_layers:
            raise UserError("layers has MoE layers: set moe")
        if self.delta is None and self.recurrent:
            raise UserError(f"layers has {DELTA} layers: set delta")

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of layer that occur."""
        return tuple(kind for kind in LAYER_KINDS if kind in self.layers)

    @property
    def attention_kinds(self) -> tuple[str, ...]:
        """The kinds of layer that occur and use attention, not DeltaNet."""
        return tuple(kind for kind in self.kinds if kind != DELTA)

    @property
    def text_only(self) -> "ModelConfig":
        return dataclasses.replace(self, vision=None, audio=None)

    @property
    def moe_layers(self) -> int:
        return sum(kind.endswith("moe") for kind in self.layers)

    @property
    def recurrent(self) -> bool:
        """Whether some layers carry a state from token to token, where others attend."""
        return DELTA in self.layers

    def with_context(self, max_positions: int, rope_theta: float) -> "ModelConfig":
        """Extends the context, as mid-training does (report, section 3). Only global layers get the base."""
        heads = dataclasses.replace(self.global_attention, rope_theta=rope_theta)
        return dataclasses.replace(self, global_attention=heads, max_positions=max_positions)

    def depths(self, kind: str) -> tuple[int, ...]:
        """The depths in the model of the layers of one kind."""
        return tuple(depth for depth, other in enumerate(self.layers) if other == kind)

    def attention(self, kind: str) -> AttentionConfig:
        if kind.startswith("global"):
            return self.global_attention
        assert kind != DELTA and self.window_attention is not None
        return self.window_attention

    def mixer(self, kind: str) -> AttentionConfig | DeltaConfig:
        """The config of the part that mixes tokens in this kind of layer: attention or DeltaNet."""
        return self.delta if self.delta and kind == DELTA else self.attention(kind)


LayerOwner = ModelConfig | VisionConfig | AudioConfig  # Each gives its layers their width and their norms.
