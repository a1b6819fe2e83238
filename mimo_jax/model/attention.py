"""Grouped-query attention, global or in a sliding window with sinks (report, section 2)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mimo_jax import native
from mimo_jax.model import blockwise, context, softmax
from mimo_jax.model.blockwise import Spans
from mimo_jax.model.cache import KV, Cursor, Pages, Ring
from mimo_jax.model.config import AttentionConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import Linear, RMSNorm, Rotation, rotate
from mimo_jax.model.layout import Layout
from pallas_kernels import splash
from pallas_kernels.span_attention import span_attention
from pallas_kernels.window_attention import window_attention

# (q [B T H D], the same tokens' keys and values [B T K D], sinks [H]) → [B T H V]
Mix = Callable[[Array, KV, Array | None], Array]
Past = tuple[Ring | Pages, Array, Cursor]  # This kind of layer's cache, the layer's index in it, the cursor.

_SHORT_ROW = 2048  # Up to here, XLA may hold a row's logits.
_SPAN_BLOCK = 512
_KERNEL_MIN_QUERIES = 32  # A decode step or a draft block would leave the kernels' tiles empty.


def local_heads(config: AttentionConfig, execution: Execution) -> AttentionConfig:
    """One device's share. With fewer KV heads than devices, several have the same one."""
    shards = execution.shards("heads")
    return dataclasses.replace(
        config, heads=config.heads // shards, kv_heads=max(1, config.kv_heads // shards)
    )


class Attention(nn.Module):
    """The projections of one attention layer, for this device's heads. The caller's `mix` attends."""

    config: AttentionConfig
    width: int
    norm_eps: float
    init_std: float
    execution: Execution = Execution()
    centered_norms: bool = False

    def setup(self) -> None:
        config, shards = self.config, self.execution.shards("heads")
        heads = config.heads // shards
        self.q = Linear(heads * config.qk_dim, self.init_std, self.execution, config.qkv_bias)
        key_bias = config.qkv_bias and config.key_bias
        self.k = Linear(config.kv_heads * config.qk_dim // shards, self.init_std, self.execution, key_bias)
        self.v = Linear(
            config.kv_heads * config.v_dim // shards, self.init_std, self.execution, config.qkv_bias
        )
        self.o = Linear(self.width, self.init_std, self.execution, config.output_bias)
        if config.gated:
            self.z = Linear(heads * config.v_dim, self.init_std, self.execution, config.qkv_bias)
        self.q_norm, self.k_norm = (RMSNorm(self.norm_eps, self.centered_norms) for _ in range(2))
        self.sinks = self.param("sinks", nn.initializers.zeros, (heads,)) if config.sinks else None

    def _kv_heads(self, x: Float[Array, "B T columns"], dim: int) -> Float[Array, "B T K D"]:
        execution, count = self.execution, self.config.kv_heads
        if count >= (shards := execution.shards("kv_heads")):
            return x.reshape(*x.shape[:2], -1, dim)
        heads = execution.gather(x, "kv_heads", -1).reshape(*x.shape[:2], count, dim)  # Each had part of one.
        return jax.lax.dynamic_slice_in_dim(heads, execution.index("kv_heads") * count // shards, 1, axis=2)

    def _rotated(self, heads: Float[Array, "B T H D"], norm: RMSNorm, rotation: Rotation) -> Array:
        natively = self.execution.native(heads.dtype)
        if self.config.qk_norm:
            heads = norm(heads, natively).astype(heads.dtype)
        if natively:
            return native.rotate(heads, rotation.cos, rotation.sin, self.config.rope_dim // 2)
        return rotate(heads, rotation)

    def keys_values(self, x: Float[Array, "B T D"], rotation: Rotation) -> KV:
        k = self._rotated(self._kv_heads(self.k(x), self.config.qk_dim), self.k_norm, rotation)
        return KV(k, self._kv_heads(self.v(x), self.config.v_dim))

    def __call__(self, x: Float[Array, "B T D"], rotation: Rotation, mix: Mix) -> tuple[Array, KV]:
        """These heads' part of the output, and their keys and values."""
        q = self._rotated(self.q(x).reshape(*x.shape[:2], -1, self.config.qk_dim), self.q_norm, rotation)
        kv = self.keys_values(x, rotation)
        mixed = mix(q, kv, self.sinks).astype(jnp.float32) * self.config.value_scale
        mixed = mixed.reshape(*x.shape[:2], -1)
        if self.config.gated:
            mixed *= jax.nn.sigmoid(self.z(x).astype(jnp.float32))
        return self.o(mixed), kv


def causal_attention(
    q: Float[Array, "B T H D"],
    kv: KV,
    sinks: Float[Array, "H"] | None,
    *,
    layout: Layout,
    window: int | None,
    execution: Execution,
    past: Past | None = None,
) -> Float[Array, "B T H V"]:
    """Attention within packed rows, and to the cached tokens before them if `past` is given.

    Without `past`, these are one shard of the rows if the mesh splits the sequence. Every path computes the
    same: across shards, in C++, in linear time for a window, in blocks for a long row, or else plainly.
    """
    length = q.shape[1]
    kernel = execution.pallas and length >= _KERNEL_MIN_QUERIES
    if past is None and execution.shards("sequence") > 1:
        assert not layout.shared, "a shared prefix would have to be sent to every shard"
        if window:
            before = context.halo((*kv, layout.reach), window - 1, execution)
            return _in_window(q, kv, sinks, layout, window, execution, before)
        return _over_shards(q, kv, sinks, layout, execution)
    if execution.native(q.dtype) and (past is None or window or execution.shards("cached_tokens") == 1):
        return native.attention(q, *kv, sinks, layout.positions, layout.reach, window, past and _cached(past))
    if window and not layout.shared:
        if kernel:
            return _in_window(q, kv, sinks, layout, window, execution, past and _from_ring(past, kv, layout))
        if past is None and length > 2 * max(window, blockwise.QUERY_BLOCK):
            return _in_window(q, kv, sinks, layout, window, execution, None)
    if not window and past is None:
        if kernel and not layout.shared and length <= splash.MAX_LENGTH:
            options = {"segment_ids": layout.reach, "sinks": sinks, "interpret": execution.interpret}
            return splash.splash_attention(q, *kv, **options)
        if kernel or length > _SHORT_ROW:
            return _in_spans(q, kv, sinks, _spans(layout), execution)

    piece = blockwise.triangular(q, kv.k.swapaxes(1, 2), kv.v.swapaxes(1, 2), layout, window)
    if past is not None:
        cache, layer, cursor = past
        piece = cache.attend(softmax.group_queries(q, kv.k.shape[2]), piece, layer, cursor, window, execution)
    return softmax.normalize(piece, sinks)


def two_sided_attention(
    q: Float[Array, "B T H D"],
    kv: KV,
    sinks: Float[Array, "H"] | None,
    *,
    contexts: Spans,
    radius: int | None,
    execution: Execution,
) -> Float[Array, "B T H V"]:
    """Each query sees the keys of its context, before and after it; with `radius`, only those so near."""
    if radius is None:
        return _in_spans(q, kv, sinks, contexts, execution)
    if execution.pallas:
        own = jnp.arange(q.shape[1])
        near = Spans(jnp.maximum(contexts.first, own - radius), jnp.minimum(contexts.last, own + radius))
        return _in_spans(q, kv, sinks, near, execution, blockwise.QUERY_BLOCK)
    piece = blockwise.banded(*softmax.by_kv_head(q, *kv), contexts.last + 1, radius + 1, two_sided=True)
    return softmax.normalize(piece, sinks)


def _cached(past: Past) -> native.Cached:
    cache, layer, cursor = past
    return native.Cached(*cache.kv, layer, cursor.lengths, cursor.pages if isinstance(cache, Pages) else None)


def _from_ring(past: Past, like: KV, layout: Layout) -> tuple[Array, Array, Array]:
    ring, layer, cursor = past
    assert isinstance(ring, Ring)
    k, v, exists = ring.in_order(layer, cursor, like)
    return k, v, jnp.where(exists, layout.reach[:, :1], 0)


def _in_window(
    q: Array,
    kv: KV,
    sinks: Array | None,
    layout: Layout,
    window: int,
    execution: Execution,
    before: tuple[Array, Array, Array] | None,
) -> Array:
    """`before` holds the keys, values and reach of the tokens that come just before the row."""
    if execution.pallas:
        kernel = functools.partial(window_attention, window=window, interpret=execution.interpret)
        return kernel(q, *kv, segment_ids=layout.reach, sinks=sinks, prefix=before)
    own = (*kv, layout.reach)
    k, v, reach = own if before is None else context.joined(before, own)
    return softmax.normalize(blockwise.banded(*softmax.by_kv_head(q, k, v), reach, window), sinks)


def _spans(layout: Layout) -> Spans:
    last = jnp.broadcast_to(jnp.arange(layout.reach.shape[1]), layout.reach.shape)
    if not layout.shared:
        return Spans(last - layout.positions, last)
    # A query's first key is the first that reaches past it.
    first = jax.vmap(functools.partial(jnp.searchsorted, side="right"))(jax.lax.cummax(layout.reach, 1), last)
    return Spans(jnp.where(layout.real, first, last + 1), last, layout.reach)


def _in_spans(
    q: Array, kv: KV, sinks: Array | None, spans: Spans, execution: Execution, block: int = _SPAN_BLOCK
) -> Array:
    if execution.pallas:
        options: Any = {"sinks": sinks, "block": block, "interpret": execution.interpret}
        return span_attention(q, kv.k, kv.v, **spans._asdict(), **options)
    return softmax.normalize(blockwise.spanned(*softmax.by_kv_head(q, *kv), spans), sinks)


def _over_shards(q: Array, kv: KV, sinks: Array | None, layout: Layout, execution: Execution) -> Array:
    """A query's own position says where its context starts, so only keys and values are gathered."""
    with jax.named_scope("gather_kv"):
        whole = execution.gather(kv, "sequence", 1)
    last = jnp.broadcast_to(context.row_indices(q.shape[1], execution), layout.positions.shape)

    def attend(queries: tuple[Array, Spans]) -> Array:
        return _in_spans(queries[0], whole, sinks, queries[1], execution)

    return context.balanced(attend, (q, Spans(last - layout.positions, last)), execution)
