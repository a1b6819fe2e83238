"""DFlash: drafts a whole block of tokens in one pass (report, sections 2 and 6.4).

A block is the anchor (the newest token, not yet fed to the backbone) followed by mask vectors. Its
rows see each other in both directions, and see the context through keys and values made from the
backbone's hidden states. Row r predicts the token r places after the anchor.
"""

import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model import context, softmax, visibility
from mimo_jax.model.cache import KV
from mimo_jax.model.drafter.base import Drafter
from mimo_jax.model.layers import Linear, RMSNorm, rotation
from mimo_jax.model.layout import Layout
from mimo_jax.shapes import in_pieces, rejoined

# (queries [B K G A·block D], their attention within the block, the layer) → with the context added
AttendContext = Callable[[Array, softmax.Piece, int], softmax.Piece]

_HELD_LOGITS = 2048 * 2048  # The most attention logits that training holds for each row and head.
_ANCHORS_AT_A_TIME = 16


class DFlash(Drafter):
    def setup(self) -> None:
        model = self.backbone
        self.fuse = Linear(model.width, model.init_std, self.execution)
        self.context_norm, self.final_norm = RMSNorm(model.norm_eps), RMSNorm(model.norm_eps)
        width = model.width // self.execution.shards("width")
        self.mask = self.param("mask", nn.initializers.normal(model.init_std), (width,))
        self.blocks = [self._block() for _ in range(self.config.layers)]
        self._declare_vocabulary()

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
        """The hidden states of the drafts that follow each anchor. `anchors` come from `backbone.embed`."""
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
        hidden = self.final_norm(self.execution.gather(x, "width", -1))
        return hidden.reshape(batch, count, block, -1)[:, :, 1:]

    def over_packed_rows(
        self,
        tokens: Int[Array, "B T"],
        embedded: Float[Array, "B T D"],
        targets: Int[Array, "B N"],
        taps: Float[Array, "B T taps D"],
        layout: Layout,
    ) -> Float[Array, "B N block-1 D"]:
        """Drafts a block at every target in one pass. Each block sees only the context before its anchor."""
        block, window = self.config.block, self.config.window
        positions = jnp.take_along_axis(layout.positions, targets, axis=1)
        own = (jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2), self.context(taps, layout.positions)), layout)
        kv, keys = context.joined(context.halo(own, window - 1, self.execution), own)
        start = self.execution.index("sequence") * taps.shape[1]
        indices = start + jnp.arange(taps.shape[1] - keys.reach.shape[1], taps.shape[1])

        def attend(layer: int, q: Array, anchors: Array, positions: Array) -> softmax.Piece:
            visible = visibility.before_anchors(
                keys, indices, anchors, positions[..., None] + jnp.arange(block), window
            )
            k, v = (x[:, :, layer].swapaxes(1, 2) for x in kv)
            return softmax.attend(q, k, v, visible)

        def attend_context(q: Array, own: softmax.Piece, layer: int) -> softmax.Piece:
            whole = q.shape[3] * len(indices) <= _HELD_LOGITS
            run = attend if whole else functools.partial(_few_anchors_at_a_time, attend)
            return softmax.merge(own, run(layer, q, start + targets, positions))

        anchors = jnp.take_along_axis(embedded, targets[..., None], axis=1)
        return self(anchors, positions, block, attend_context)


def _few_anchors_at_a_time(
    attend: Callable[..., softmax.Piece], layer: int, q: Array, anchors: Array, positions: Array
) -> softmax.Piece:
    """Runs `attend` in parts, so that the memory of both passes is linear in the row's length."""
    length, size = q.shape[3], math.gcd(anchors.shape[1], _ANCHORS_AT_A_TIME)
    block = length // anchors.shape[1]
    parts = (in_pieces(q, 3, size * block), in_pieces(anchors, 1, size), in_pieces(positions, 1, size))
    pieces = jax.lax.map(jax.checkpoint(lambda part: attend(layer, *part)), parts)
    return jax.tree.map(lambda x: rejoined(x, 3, length), pieces)


def _within_blocks(q: Float[Array, "B T H D"], kv: KV, block: int) -> softmax.Piece:
    batch = len(q)
    q, k, v = (x.reshape(-1, block, *x.shape[2:]) for x in (q, *kv))
    everything = jnp.ones((1, block, block), bool)
    piece = softmax.attend(*softmax.by_kv_head(q, k, v), everything)

    def end_to_end(x: Array) -> Array:  # [B·A K G block ...] → [B K G A·block ...]
        x = jnp.moveaxis(x.reshape(batch, -1, *x.shape[1:]), 1, 3)
        return x.reshape(*x.shape[:3], -1, *x.shape[5:])

    return jax.tree.map(end_to_end, piece)
