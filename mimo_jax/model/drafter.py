"""DFlash: drafts a whole block of tokens in one pass (report, sections 2 and 6.4).

A block is the anchor (the newest token, not yet fed to the backbone) followed by mask vectors. Its
rows see each other in both directions, and see the context through keys and values made from the
backbone's hidden states. Row r predicts the token r places after the anchor. The embedding and the
head are the backbone's.
"""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mimo_jax.errors import UserError
from mimo_jax.model import softmax
from mimo_jax.model.backbone import Block, Params
from mimo_jax.model.cache import KV
from mimo_jax.model.config import AttentionConfig, ModelConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import Linear, RMSNorm, rotation
from mimo_jax.model.layout import Layout

# (queries [B K G A·block D], their attention within the block, the layer) → with the context added
AttendContext = Callable[[Array, softmax.Piece, int], softmax.Piece]


@dataclasses.dataclass(frozen=True)
class DrafterConfig:
    """A drafter's size. It has the width and the head layout of its backbone."""

    layers: int = 5
    block: int = 8  # The anchor and the tokens drafted after it, in training.
    window: int = 1024
    taps: int = 5  # Backbone layers whose outputs it reads, spread from the first to the last.

    def __post_init__(self) -> None:
        for name, least in {"layers": 1, "block": 2, "window": 2, "taps": 1}.items():
            if getattr(self, name) < least:
                raise UserError(f"{name} must be at least {least}; got {getattr(self, name)}")

    def tapped(self, backbone: ModelConfig) -> tuple[int, ...]:
        depths = np.linspace(len(backbone.layers) - 1, 0, self.taps).round()
        return tuple(sorted({int(depth) for depth in depths}))

    def attention(self, backbone: ModelConfig) -> AttentionConfig:
        base = backbone.window_attention or backbone.global_attention
        return AttentionConfig(
            heads=base.heads,
            kv_heads=base.kv_heads,
            qk_dim=base.v_dim,
            v_dim=base.v_dim,
            rope_dim=base.v_dim // 4 * 2,
            window=self.window,
            sinks=True,
            value_scale=base.value_scale,
            qk_norm=True,
        )


class Drafter(nn.Module):
    config: DrafterConfig
    backbone: ModelConfig
    execution: Execution = Execution()

    def setup(self) -> None:
        model, heads = self.backbone, self.config.attention(self.backbone)
        self.fuse = Linear(model.width, model.init_std)
        self.context_norm, self.final_norm = RMSNorm(model.norm_eps), RMSNorm(model.norm_eps)
        self.mask = self.param("mask", nn.initializers.normal(model.init_std), (model.width,))
        self.blocks = [
            Block(model, heads, model.ffn_width, self.execution) for _ in range(self.config.layers)
        ]

    def context(self, taps: Float[Array, "B T taps D"], positions: Int[Array, "B T"]) -> KV:
        """Each layer's keys and values [L B T K D] for context tokens. They never change: cache them."""
        features = self.context_norm(self.fuse(taps.reshape(*taps.shape[:2], -1)))
        angles = rotation(self.config.attention(self.backbone), positions)
        layers = [block.attention.keys_values(features, angles) for block in self.blocks]
        return jax.tree.map(lambda *xs: jnp.stack(xs), *layers)

    def __call__(
        self,
        anchors: Float[Array, "B A D"],
        positions: Int[Array, "B A"],
        block: int,
        attend_context: AttendContext,
    ) -> Float[Array, "B A block-1 D"]:
        """The hidden states of the drafts that follow each embedded anchor."""
        batch, count, width = anchors.shape
        first = (jnp.arange(block) == 0)[:, None]
        x = jnp.where(first, anchors[:, :, None], self.mask).astype(jnp.float32).reshape(batch, -1, width)
        rows = (positions[..., None] + jnp.arange(block)).reshape(batch, -1)
        angles = rotation(self.config.attention(self.backbone), rows)

        def mix(layer: int, q: Array, kv: KV, sinks: Array | None) -> Array:
            queries = softmax.group_queries(q, kv.k.shape[2])
            return softmax.normalize(attend_context(queries, _within_blocks(q, kv, block), layer), sinks)

        for layer, module in enumerate(self.blocks):
            x, _, _ = module(x, angles, functools.partial(mix, layer))
        return self.final_norm(x).reshape(batch, count, block, width)[:, :, 1:]

    def over_packed_rows(
        self,
        embedded: Float[Array, "B A D"],
        anchors: Int[Array, "B A"],
        taps: Float[Array, "B T taps D"],
        layout: Layout,
    ) -> Float[Array, "B A block-1 D"]:
        """Training: blocks at many anchors in one pass, each seeing only the context before its own."""
        block = self.config.block
        context = self.context(taps, layout.positions)
        positions = jnp.take_along_axis(layout.positions, anchors, axis=1)
        before = layout.visible(anchors, slice(None), None) & (jnp.arange(taps.shape[1]) < anchors[..., None])
        distance = (positions[..., None] + jnp.arange(block))[..., None] - layout.positions[:, None, None]
        visible = (before[:, :, None] & (distance < self.config.window)).reshape(len(taps), -1, taps.shape[1])

        def attend_context(q: Array, own: softmax.Piece, layer: int) -> softmax.Piece:
            k, v = (x[layer].swapaxes(1, 2) for x in context)
            return softmax.merge(own, softmax.attend(q, k, v, visible))

        return self(embedded, positions, block, attend_context)


def _within_blocks(q: Float[Array, "B T H D"], kv: KV, block: int) -> softmax.Piece:
    batch = len(q)
    q, k, v = (x.reshape(-1, block, *x.shape[2:]) for x in (q, *kv))
    everything = jnp.ones((1, block, block), bool)
    piece = softmax.attend(
        softmax.group_queries(q, k.shape[2]), k.swapaxes(1, 2), v.swapaxes(1, 2), everything
    )

    def end_to_end(x: Array) -> Array:  # [B·A K G block ...] → [B K G A·block ...]
        x = jnp.moveaxis(x.reshape(batch, -1, *x.shape[1:]), 1, 3)
        return x.reshape(*x.shape[:3], -1, *x.shape[5:])

    return jax.tree.map(end_to_end, piece)


@functools.partial(jax.jit, static_argnums=(0, 1))
def init_drafter(config: DrafterConfig, backbone: ModelConfig, key: Array) -> Params:
    """Random float32 parameters."""
    embedded, anchors = jnp.zeros((1, 1, backbone.width)), jnp.zeros((1, 1), jnp.int32)
    taps = jnp.zeros((1, 1, len(config.tapped(backbone)), backbone.width))
    inputs = (embedded, anchors, taps, Layout.causal((1, 1)))
    return Drafter(config, backbone).init(key, *inputs, method=Drafter.over_packed_rows)["params"]
