"""Grouped-query attention, global or in a sliding window with sinks (report, section 2)."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mimo_jax.model import softmax
from mimo_jax.model.cache import KV, Cursor, Pages, Ring
from mimo_jax.model.config import AttentionConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import Linear, RMSNorm, Rotation, rotate
from mimo_jax.model.layout import Layout
from mimo_jax.shapes import round_up
from pallas_kernels.window_attention import window_attention

# (q [B T H D], the same tokens' keys and values [B T K D], sinks [H]) → [B T H V]
Mix = Callable[[Array, KV, Array | None], Array]

_QUERY_BLOCK = 128
_MAX_QUERY_BLOCKS = 8
_LONG_QUERY_BLOCK = 256
_KERNEL_MIN_QUERIES = 32  # A decode step or a draft block would leave the kernel's tiles empty.


class Attention(nn.Module):
    """The projections of one attention layer. Who sees whom is left to the caller's `mix`."""

    config: AttentionConfig
    width: int
    norm_eps: float
    init_std: float

    def setup(self) -> None:
        config = self.config
        self.q = Linear(config.heads * config.qk_dim, self.init_std, config.qkv_bias)
        self.k = Linear(config.kv_heads * config.qk_dim, self.init_std, config.qkv_bias)
        self.v = Linear(config.kv_heads * config.v_dim, self.init_std, config.qkv_bias)
        self.o = Linear(self.width, self.init_std, config.output_bias)
        self.q_norm, self.k_norm = RMSNorm(self.norm_eps), RMSNorm(self.norm_eps)
        self.sinks = self.param("sinks", nn.initializers.zeros, (config.heads,)) if config.sinks else None

    def _rotated_heads(self, x: Float[Array, "B T HD"], norm: RMSNorm, rotation: Rotation) -> Array:
        heads = x.reshape(*x.shape[:2], -1, self.config.qk_dim)
        return rotate(norm(heads).astype(x.dtype) if self.config.qk_norm else heads, rotation)

    def keys_values(self, x: Float[Array, "B T D"], rotation: Rotation) -> KV:
        k = self._rotated_heads(self.k(x), self.k_norm, rotation)
        return KV(k, self.v(x).reshape(*x.shape[:2], -1, self.config.v_dim))

    def __call__(self, x: Float[Array, "B T D"], rotation: Rotation, mix: Mix) -> tuple[Array, KV]:
        q = self._rotated_heads(self.q(x), self.q_norm, rotation)
        kv = self.keys_values(x, rotation)
        mixed = mix(q, kv, self.sinks).astype(jnp.float32) * self.config.value_scale
        return self.o(mixed.reshape(*x.shape[:2], -1)), kv


def causal_attention(
    q: Float[Array, "B T H D"],
    kv: KV,
    sinks: Float[Array, "H"] | None,
    *,
    layout: Layout,
    window: int | None,
    execution: Execution,
    past: tuple[Ring | Pages, Array, Cursor] | None = None,
) -> Float[Array, "B T H V"]:
    """Attention within packed rows, and to the cached tokens before them if `past` is given.

    `past` is the cache of this kind of layer, the layer's index in it, and the rows' cursor.
    """
    if window and execution.pallas and not layout.shared and q.shape[1] >= _KERNEL_MIN_QUERIES:
        return _window_kernel(q, kv, sinks, layout, window, execution, past)
    queries = softmax.group_queries(q, kv.k.shape[2])
    k, v = kv.k.swapaxes(1, 2), kv.v.swapaxes(1, 2)
    if window and not layout.shared and q.shape[1] > 2 * max(window, _QUERY_BLOCK):
        piece = _banded(queries, k, v, layout, window)
    elif q.shape[1] > _MAX_QUERY_BLOCKS * _LONG_QUERY_BLOCK:
        piece = _block_by_block(queries, k, v, layout, window)
    else:
        piece = _triangular(q, k, v, layout, window)
    if past is not None:
        cache, layer, cursor = past
        piece = cache.attend(queries, piece, layer, cursor, window)
    return softmax.normalize(piece, sinks)


def _triangular(q: Array, k: Array, v: Array, layout: Layout, window: int | None) -> softmax.Piece:
    """Each block of queries meets only the keys up to its own end, which nearly halves the work."""
    length = q.shape[1]
    block = max(_QUERY_BLOCK, -(-length // _MAX_QUERY_BLOCKS))
    pieces = []
    starts = list(range(0, length, block))
    for start, queries in zip(starts, jnp.split(q, starts[1:], axis=1), strict=True):
        end = min(start + block, length)
        visible = layout.visible(jnp.arange(start, end)[None], slice(end), window)
        pieces.append(
            softmax.attend(softmax.group_queries(queries, k.shape[1]), k[:, :, :end], v[:, :, :end], visible)
        )
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=3), *pieces)


def _block_by_block(q: Array, k: Array, v: Array, layout: Layout, window: int | None) -> softmax.Piece:
    """Holds one block of queries' logits at a time, in both passes: memory linear in the length."""
    length = q.shape[3]
    indices = jnp.minimum(jnp.arange(round_up(length, _LONG_QUERY_BLOCK)), length - 1)

    @jax.checkpoint
    def attend(block: Array) -> softmax.Piece:
        return softmax.attend(q[:, :, :, block], k, v, layout.visible(block[None], slice(None), window))

    def joined(x: Array) -> Array:  # [blocks B K G block ...] → [B K G T ...]
        x = jnp.moveaxis(x, 0, 3)
        return x.reshape(*x.shape[:3], -1, *x.shape[5:])[:, :, :, :length]

    return jax.tree.map(joined, jax.lax.map(attend, indices.reshape(-1, _LONG_QUERY_BLOCK)))


def _banded(q: Array, k: Array, v: Array, layout: Layout, window: int) -> softmax.Piece:
    """Each block of queries meets its own keys and the block before: work linear in the length."""
    batch, length = layout.reach.shape
    block = max(window, _QUERY_BLOCK)
    count = -(-length // block)

    def blocks(x: Array, axis: int, with_previous: bool) -> Array:
        """[B ... T ...] → [B·count ... block or 2·block ...]"""
        x = jnp.moveaxis(x, axis, 1)
        x = jnp.pad(x, [(0, 0), (block, count * block - length)] + [(0, 0)] * (x.ndim - 2))
        x = x.reshape(batch, count + 1, block, *x.shape[2:])
        x = jnp.concatenate([x[:, :-1], x[:, 1:]], axis=2) if with_previous else x[:, 1:]
        return jnp.moveaxis(x.reshape(batch * count, *x.shape[2:]), 1, axis)

    def joined(x: Array) -> Array:
        x = jnp.moveaxis(x, 3, 1)
        return jnp.moveaxis(x.reshape(batch, count * block, *x.shape[2:])[:, :length], 1, 3)

    distance = jnp.arange(block, 2 * block)[:, None] - jnp.arange(2 * block)
    together = blocks(layout.reach, 1, False)[:, :, None] == blocks(layout.reach, 1, True)[:, None]
    visible = together & (distance >= 0) & (distance < window)
    piece = softmax.attend(blocks(q, 3, False), blocks(k, 2, True), blocks(v, 2, True), visible)
    return jax.tree.map(joined, piece)


def _window_kernel(
    q: Array,
    kv: KV,
    sinks: Array | None,
    layout: Layout,
    window: int,
    execution: Execution,
    past: tuple[Ring | Pages, Array, Cursor] | None,
) -> Array:
    prefix = None
    if past is not None:
        ring, layer, cursor = past
        assert isinstance(ring, Ring)
        k, v, exists = ring.in_order(layer, cursor)
        prefix = (k, v, jnp.where(exists, layout.reach[:, :1], -1))
    kernel = functools.partial(window_attention, window=window, interpret=execution.kernels == "interpret")

    def run(rows: tuple[Any, ...], sinks: Array | None) -> Array:
        q, (k, v), segment_ids, prefix = rows
        return kernel(q, k, v, segment_ids=segment_ids, sinks=sinks, prefix=prefix)

    return execution.per_shard(run, "batch")((q, kv, layout.reach, prefix), sinks)
