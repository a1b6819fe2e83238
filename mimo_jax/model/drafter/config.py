"""Which drafter a model has, and its size."""

import dataclasses
import math
from typing import Literal

import numpy as np

from mimo_jax.errors import UserError, at_least, require
from mimo_jax.model.config import AttentionConfig, ModelConfig

_MAX_DEPTHS = 3


@dataclasses.dataclass(frozen=True)
class DrafterConfig:
    """A drafter has the width and the head layout of its backbone.

    Attributes:
      layers: The number of DFlash's layers.
      block: The length of a block: the anchor and the drafts after it. MTP has one depth for each draft.
      taps: How many backbone layers it reads, spread from the first to the last. MTP reads the last.
      vocabulary: If set, it drafts only this many tokens, with a head of its own. A pointer needs one.
      temperature: The drafts' temperature, as a multiple of the request's. 0 drafts the most likely token.
      tap_layers: The depths of the layers that it reads. If set, `taps` is ignored.
      value_scale: Like `rope_theta` and `norm_eps`, an override for a released DFlash that needs one.
    """

    kind: Literal["dflash", "mtp", "pointer"] = "dflash"
    layers: int = 5
    block: int = 8
    window: int = 1024
    taps: int = 5
    vocabulary: int | None = None
    temperature: float = 1.0
    tap_layers: tuple[int, ...] = ()
    value_scale: float | None = None
    rope_theta: float | None = None
    norm_eps: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "tap_layers", tuple(self.tap_layers))  # JSON gives lists.
        if list(self.tap_layers) != sorted(set(self.tap_layers)) or min(self.tap_layers, default=0) < 0:
            raise UserError(f"the tapped layers must rise from 0 or more; got {list(self.tap_layers)}")
        for name in ("value_scale", "rope_theta", "norm_eps"):
            require(self, name, (value := getattr(self, name)) is None or 0 < value < math.inf, "above 0")
        at_least(self, 1, "layers", "taps")
        at_least(self, 2, "block", "window", "vocabulary")
        require(self, "temperature", 0 <= self.temperature < math.inf, "0 or more")
        wanted = f"2 to {_MAX_DEPTHS + 1} for MTP, which has block − 1 depths"
        require(self, "block", self.kind != "mtp" or self.block <= _MAX_DEPTHS + 1, wanted)
        require(self, "vocabulary", self.kind != "pointer" or bool(self.vocabulary), "set for a pointer")

    @property
    def in_turn(self) -> bool:
        """Whether each draft depends on the drafts before it."""
        return self.kind != "dflash"

    @property
    def cached_layers(self) -> int:
        """Those with a cache in the sampler. A pointer's one state counts as one."""
        return {"dflash": self.layers, "mtp": self.block - 1, "pointer": 1}[self.kind]

    def tapped(self, backbone: ModelConfig) -> tuple[int, ...]:
        if self.tap_layers and self.kind != "mtp":
            if self.tap_layers[-1] >= len(backbone.layers):
                raise UserError(
                    f"the drafter taps layer {self.tap_layers[-1]}, and the model has {len(backbone.layers)}"
                )
            return self.tap_layers
        depths = np.linspace(len(backbone.layers) - 1, 0, 1 if self.kind == "mtp" else self.taps).round()
        return tuple(sorted({int(depth) for depth in depths}))

    def attention(self, backbone: ModelConfig) -> AttentionConfig:
        base = backbone.window_attention or backbone.global_attention
        value_scale = self.value_scale or base.value_scale
        if self.kind == "mtp":
            theta = self.rope_theta or base.rope_theta
            return dataclasses.replace(base, window=self.window, value_scale=value_scale, rope_theta=theta)
        return AttentionConfig(
            heads=base.heads,
            kv_heads=base.kv_heads,
            qk_dim=base.v_dim,
            v_dim=base.v_dim,
            rope_dim=base.v_dim // 4 * 2,
            rope_theta=self.rope_theta or AttentionConfig.rope_theta,
            window=self.window,
            sinks=True,
            value_scale=value_scale,
            qk_norm=True,
        )
