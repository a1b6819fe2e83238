"""Grouped-query attention, global or in a sliding window with sinks (report, section 2)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mimo_jax.model import blockwise, context, flash, self_check, softmax, visibility
from mimo_jax.model.attention_trial import AttentionTrial
from mimo_jax.model.backends.interface import Tiles
from mimo_jax.model.cache import KV, Past
from mimo_jax.model.config import AttentionConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import Linear, RMSNorm, Rotation, rotate
from mimo_jax.model.layout import Layout
from mimo_jax.model.visibility import Spans

# (q [B T H D], the same tokens' keys and values [B T K D], sinks [H]) → [B T H V]
Mix = Callable[[Array, KV, Array | None], Array]

_SHORT_ROW = 2048  # Up to this length, a row is one tile, or XLA holds all of its logits at once.
_LEAST_TILE = 64  # The queries of a decode step or a draft block would leave a back end's tile empty.


def local_heads(config: AttentionConfig, execution: Execution) -> AttentionConfig:
    """The heads that one device computes. With fewer KV heads than devices, several devices share one."""
    shards = execution.shards("heads")
    return dataclasses.replace(
        config, heads=config.heads // shards, kv_heads=max(1, config.kv_heads // shards)
    )


class Attention(nn.Module):
    """The projections of one attention layer, for this device's heads. `mix` does the attention itself."""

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
        # Each device has computed only a part of one head.
        heads = execution.gather(x, "kv_heads", -1).reshape(*x.shape[:2], count, dim)
        return jax.lax.dynamic_slice_in_dim(heads, execution.index("kv_heads") * count // shards, 1, axis=2)

    def _rotated(self, heads: Float[Array, "B T H D"], norm: RMSNorm, rotation: Rotation) -> Array:
        backend = self.execution.backend(heads.dtype)
        if self.config.qk_norm:
            heads = norm(heads, backend).astype(heads.dtype)
        if backend.rotate:
            return backend.rotate(heads, rotation.cos, rotation.sin, self.config.rope_dim // 2)
        return rotate(heads, rotation)

    def keys_values(self, x: Float[Array, "B T D"], rotation: Rotation) -> KV:
        k = self._rotated(self._kv_heads(self.k(x), self.config.qk_dim), self.k_norm, rotation)
        return KV(k, self._kv_heads(self.v(x), self.config.v_dim))

    def __call__(self, x: Float[Array, "B T D"], rotation: Rotation, mix: Mix) -> tuple[Array, KV]:
        """Returns this device's term of the output's sum over heads, and its keys and values."""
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

    Without `past`, the arrays are one shard of the rows if the mesh splits the sequence. All paths give the
    same result. The back end's kernel is tried first. The other paths use its tiles, if it has any.
    """
    backend, length = execution.backend(q.dtype), q.shape[1]
    if past is None and execution.shards("sequence") > 1:
        return _over_shards(q, kv, sinks, layout, window, execution)
    split_pages = past is not None and not window and execution.shards("cached_tokens") > 1
    kernel = None if split_pages else backend.causal_attention
    if kernel and (out := kernel(q, kv, sinks, layout, window, past)) is not None:
        return out
    if past is None and window and not layout.shared and length > 2 * max(window, blockwise.QUERY_BLOCK):
        return _in_window(q, kv, sinks, layout.reach, window, None, execution)
    if past is None and not window and length > _SHORT_ROW:
        return _in_spans(q, kv, sinks, visibility.row_spans(layout), execution)

    grouped, k, v = softmax.by_kv_head(q, *kv)
    attend: softmax.Attend = softmax.attend
    if tiles := _checked_tiles(q, kv, execution):
        visible = visibility.in_rows(layout, jnp.arange(length)[None], length, window)
        if past is None:
            return softmax.by_token(flash.in_one_tile(grouped, k, v, visible, sinks, tiles, causal=True))
        piece, attend = (
            tiles.attend(grouped, k, v, visible, True),
            functools.partial(tiles.attend, causal=False),
        )
    else:
        piece = blockwise.triangular(q, k, v, layout, window)
    if past is not None:
        cache, layer, cursor = past
        piece = cache.attend(grouped, piece, layer, cursor, window, execution, attend)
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
    """Bidirectional attention within each context. With `radius`, a query sees only keys that near to it."""
    if radius is None:
        return _in_spans(q, kv, sinks, contexts, execution)
    if kernel := execution.backend(q.dtype).span_attention:
        return kernel(q, kv, sinks, visibility.near(contexts, radius), narrow=True)
    return _in_band(q, kv, sinks, contexts.last + 1, radius + 1, execution, two_sided=True)


def _checked_tiles(q: Array, kv: KV, execution: Execution) -> Tiles | None:
    """The back end's tiles, if it has any and they are right for these heads on these devices."""
    tiles = execution.backend(q.dtype).attention_tiles
    if tiles is None or q.shape[1] < _LEAST_TILE:
        return None
    device = jax.local_devices()[0] if execution.mesh is None else execution.mesh.devices.flat[0]
    if max(widths := (q.shape[3], kv.v.shape[3])) > tiles.widest(device):
        return None
    trial = AttentionTrial(tiles, q.shape[2], kv.k.shape[2], *widths, q.dtype)
    return tiles if self_check.passes(trial, execution.mesh) else None


def _in_band(
    q: Array, kv: KV, sinks: Array | None, reach: Array, window: int, execution: Execution, two_sided: bool
) -> Array:
    banded = functools.partial(blockwise.banded, *softmax.by_kv_head(q, *kv), reach, window, two_sided)
    if tiles := _checked_tiles(q, kv, execution):
        return softmax.by_token(banded(functools.partial(flash.in_one_tile, sinks=sinks, tiles=tiles)))
    return softmax.normalize(banded(), sinks)


def _in_window(
    q: Array, kv: KV, sinks: Array | None, reach: Array, window: int, before: Any, execution: Execution
) -> Array:
    """`before` holds the keys, values and reach of the tokens that come just before the row."""
    if kernel := execution.backend(q.dtype).window_attention:
        return kernel(q, kv, sinks, reach, window, before)
    k, v, reach = (*kv, reach) if before is None else context.joined(before, (*kv, reach))
    return _in_band(q, KV(k, v), sinks, reach, window, execution, two_sided=False)


def _in_spans(q: Array, kv: KV, sinks: Array | None, spans: Spans, execution: Execution) -> Array:
    if kernel := execution.backend(q.dtype).span_attention:
        return kernel(q, kv, sinks, spans, narrow=False)
    tiles = _checked_tiles(q, kv, execution) or flash.PLAIN
    return softmax.by_token(flash.in_spans(*softmax.by_kv_head(q, *kv), spans, sinks, tiles))


def _over_shards(
    q: Array, kv: KV, sinks: Array | None, layout: Layout, window: int | None, execution: Execution
) -> Array:
    """Context parallelism. A window layer fetches one window of keys, and a global layer fetches all."""
    assert not layout.shared, "a shared prefix would have to be sent to every shard"
    if window:
        before = context.halo((*kv, layout.reach), window - 1, execution)
        return _in_window(q, kv, sinks, layout.reach, window, before, execution)
    with jax.named_scope("gather_kv"):
        whole = execution.gather(kv, "sequence", 1)
    spans = visibility.row_spans(layout, context.row_indices(q.shape[1], execution))

    def attend(queries: tuple[Array, Spans]) -> Array:
        return _in_spans(queries[0], whole, sinks, queries[1], execution)

    return context.balanced(attend, (q, spans), execution)
