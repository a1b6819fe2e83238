"""Sliding-window attention with sinks, grouped queries, packed segments and prefix KV.

With a_ij = q_i · k_j / sqrt(Dqk) and the head's sink s, query i returns Σ_j p_ij v_j, where

    p_ij = exp(a_ij) / (exp(s) + Σ_j' exp(a_ij'))

and j runs over the keys of i's segment with 0 ≤ i − j < window. A query always sees its own key.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import _attention, _flash
from pallas_kernels._attention import time_last
from pallas_kernels._flash import Index

Prefix = tuple[jax.Array, jax.Array, jax.Array]


def window_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    window: int,
    segment_ids: jax.Array | None = None,
    sinks: jax.Array | None = None,
    prefix: Prefix | None = None,
    block: int = 128,
    interpret: bool = False,
) -> jax.Array:
    """Sliding-window attention on a TPU, in time and memory linear in T.

    Differentiable, in reverse mode, in `q`, `k`, `v`, `sinks` and the prefix's keys and values.

    Args:
        q: [B, T, H, Dqk], float32 or bfloat16. Keys and values are cast to its dtype.
        k: [B, T, Hkv, Dqk]. Query head h uses KV head h // (H / Hkv).
        v: [B, T, Hkv, Dv].
        window: How many keys a query sees, its own included.
        segment_ids: [B, T] integers; a query sees only keys of its own id. By default all are 0.
        sinks: [H], for each head an extra softmax logit that has no value.
        prefix: Keys [B, P, Hkv, Dqk], values [B, P, Hkv, Dv] and their segment ids [B, P], which stand
            immediately before index 0.
        block: Queries, and keys, in one grid step. A multiple of 128, except in the interpreter.
        interpret: Runs in Pallas's interpreter, on any device. For tests.

    Returns:
        [B, T, H, Dv] in the dtype of `q`.

    Raises:
        ValueError: A shape, the dtype of `q`, `window` or `block` is not as described.
    """
    _attention.check_block(block, interpret)
    k, v, q_ids, k_ids, sinks = _operands(q, k, v, window, segment_ids, sinks, prefix)
    length = q.shape[1]
    prefix_length = k.shape[1] - length
    window = min(window, k.shape[1])

    # Keys are padded in front so that every query block has the same number of key blocks behind it.
    blocks_behind = pl.cdiv(window - 1, block)
    front, back = blocks_behind * block - prefix_length, -length % block
    out = _flash.attend(
        _flash.Attention("window_attention", interpret),
        _Band(window, block, blocks_behind, query_blocks=pl.cdiv(length, block), first_key=front),
        (time_last(q_ids, 0, back)[:, None, :], time_last(k_ids, front, back)[:, :, None]),
        time_last(q, 0, back),
        time_last(k, front, back),
        time_last(v, front, back),
        sinks,
    )
    return jnp.moveaxis(out[..., :length], -1, 1)


def window_attention_reference(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    window: int,
    segment_ids: jax.Array | None = None,
    sinks: jax.Array | None = None,
    prefix: Prefix | None = None,
) -> jax.Array:
    """The reference for `window_attention`, on any device. It computes in float32 and is quadratic in T."""
    k, v, q_ids, k_ids, sinks = _operands(q, k, v, window, segment_ids, sinks, prefix)
    length, keys = q.shape[1], k.shape[1]
    distance = jnp.arange(keys - length, keys)[:, None] - jnp.arange(keys)
    visible = (distance >= 0) & (distance < window) & (q_ids[:, :, None] == k_ids[:, None, :])
    return _attention.masked_attention(q, k, v, visible, sinks)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Band:
    """A `_flash.Mask`: query block i sees key blocks i to i + blocks_behind. Its own keys are the last."""

    window: int
    block: int
    blocks_behind: int
    query_blocks: int
    first_key: int  # Keys before this index are padding.

    @property
    def blocks(self) -> tuple[int, int]:
        return self.block, self.block

    def longest_ranges(self) -> tuple[int, int]:
        return self.blocks_behind + 1, self.blocks_behind + 1

    def key_range(self, row: Index, i: Index) -> tuple[Index, Index]:
        return jnp.maximum(i, self.first_key // self.block), i + self.blocks_behind

    def query_range(self, row: Index, j: Index) -> tuple[Index, Index]:
        last = jnp.where(j < self.first_key // self.block, -1, jnp.minimum(j, self.query_blocks - 1))
        return jnp.maximum(j - self.blocks_behind, 0), last

    def meets(self, row: Index, i: Index, j: Index) -> bool:
        return True

    def visible(self, i: Index, j: Index, query_marks: Any, key_marks: Any) -> jax.Array:
        key = j * self.block + lax.broadcasted_iota(jnp.int32, self.blocks, 0)
        query = (i + self.blocks_behind) * self.block + lax.broadcasted_iota(jnp.int32, self.blocks, 1)
        near = (key <= query) & (query - key < self.window)
        return near & (key >= self.first_key) & (query_marks[...] == key_marks[...])


def _operands(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    window: int,
    segment_ids: jax.Array | None,
    sinks: jax.Array | None,
    prefix: Prefix | None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]:
    """Checks the arguments. Returns k and v after the visible prefix, q's and k's segment ids, and sinks."""
    if window < 1:
        raise ValueError(f"window counts a query's own key, so it must be at least 1, got {window}.")
    _attention.check_heads(q, k, v)
    batch, length, heads, _ = q.shape
    k, v = _attention.keys_and_values(q, k, v, length)
    segment_ids = jnp.zeros((batch, length), jnp.int32) if segment_ids is None else segment_ids
    q_ids = k_ids = _attention.integers("segment_ids", segment_ids, (batch, length))
    if prefix is not None:
        size = prefix[0].shape[1]
        kv = _attention.keys_and_values(q, prefix[0], prefix[1], size, "prefix ", heads_like=v)
        ids = _attention.integers("prefix segment_ids", prefix[2], (batch, size))
        before = [x[:, max(size - (window - 1), 0) :] for x in (*kv, ids)]
        k, v, k_ids = (jnp.concatenate(pair, axis=1) for pair in zip(before, (k, v, q_ids), strict=True))
    return k, v, q_ids, k_ids, _attention.sink_logits(sinks, heads)
