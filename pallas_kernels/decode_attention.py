"""Attention from a few new tokens to a KV cache: a pool of pages, or a ring for each row. No gradient.

A cache is [layers, pages or rows, tokens, width]. A token's heads lie side by side in its last axis, which
zeros fill up to a multiple of 128. So a new token is one contiguous write, a page is one contiguous read,
and a pair of 192-wide keys needs no padding.

The result is unnormalised, so that it merges with attention to the new tokens themselves and to sinks.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels._common import LANES
from pallas_kernels._decode_kernel import NO_KEYS, Partial, Window, attend_to_pages

_RING_PAGE = 128


def ring_size(tokens: int) -> int:
    """The smallest ring that holds `tokens`, and that `ring_attention` can fetch in parts if it is long."""
    unit = 16 if tokens <= _RING_PAGE else _RING_PAGE
    return max(-(-tokens // unit), 1) * unit


def paged_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    layer: jax.Array | int,
    lengths: jax.Array,
    tables: jax.Array,
    *,
    v_dim: int,
    block: int = 1024,
    interpret: Any = False,
) -> Partial:
    """Every query of a row attends to all of its cached tokens, on a TPU. Only those tokens' pages are read.

    Args:
        q: [B, K, G, T, D]: T tokens of the G query heads of each KV head. Logits are scaled by D^−0.5.
        k: [layers, pages, page size, K · D, padded], float32 or bfloat16. A page holds a multiple of 16.
        v: [layers, pages, page size, K · v_dim, padded].
        layer: The index into the first axis, which may be traced.
        lengths: [B]: the cached tokens of each row.
        tables: [B, W]: each row's pages, in order. Entries past its length may hold anything.
        v_dim: The width of one head's values.
        block: The most keys that are fetched at a time, in whole pages.
        interpret: True, or `InterpretParams`, runs in Pallas's interpreter, on any device. For tests.

    Returns:
        In float32, the largest logit `peak` and Σ exp(logit − peak), both [B, K, G, T], and
        Σ exp(logit − peak) · v, [B, K, G, T, v_dim]. A query that sees no key gets −1e30, 0 and zeros.

    Raises:
        ValueError: A shape or the cache's dtype is not as described.
    """
    _check(q, k, v, lengths, v_dim)
    return attend_to_pages(q, k, v, layer, lengths, tables, None, v_dim, block, interpret)


def ring_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    layer: jax.Array | int,
    lengths: jax.Array,
    *,
    window: int,
    v_dim: int,
    block: int = 1024,
    interpret: Any = False,
) -> Partial:
    """`paged_attention` for ring buffers, with its result, its errors and its other arguments.

    Args:
        k: [layers, B or more, size, K · D, padded]. Position p lies at p mod size. Extra rings are not read.
        v: [layers, B or more, size, K · v_dim, padded].
        window: Query t stands at position `lengths + t`, and sees the keys that are less than this before it.
    """
    _check(q, k, v, lengths, v_dim)
    layers, rows, size, _ = k.shape
    if rows < len(q):
        raise ValueError(f"Each of the {len(q)} rows needs its own ring, got {rows}.")
    count = 1 if size % _RING_PAGE else size // _RING_PAGE
    k, v = (x.reshape(layers, rows * count, size // count, -1) for x in (k, v))
    tables = jnp.arange(len(q) * count).reshape(-1, count)
    return attend_to_pages(
        q, k, v, layer, lengths, tables, Window(window, q.shape[3]), v_dim, block, interpret
    )


def paged_attention_reference(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    layer: jax.Array | int,
    lengths: jax.Array,
    tables: jax.Array,
    *,
    v_dim: int,
) -> Partial:
    """The reference for `paged_attention`, on any device. It gathers every page of every table."""
    _check(q, k, v, lengths, v_dim)
    k, v = (x.at[layer, tables].get(mode="clip").reshape(len(q), -1, x.shape[3]) for x in (k, v))
    return _attend(q, k, v, (jnp.arange(k.shape[1]) < lengths[:, None])[:, None], v_dim)


def ring_attention_reference(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    layer: jax.Array | int,
    lengths: jax.Array,
    *,
    window: int,
    v_dim: int,
) -> Partial:
    """The reference for `ring_attention`, on any device."""
    _check(q, k, v, lengths, v_dim)
    newest = lengths[:, None, None] - 1
    age = (newest - jnp.arange(k.shape[2])) % k.shape[2]
    visible = (age <= newest) & (age + 1 + jnp.arange(q.shape[3])[:, None] < window)
    return _attend(q, k[layer, : len(q)], v[layer, : len(q)], visible, v_dim)


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, v_dim: int) -> Partial:
    """Attention to tokens [B, S, width], of which each query sees those in `visible` [B, T or 1, S]."""
    _, heads, _, _, qk_dim = q.shape
    q = q.astype(k.dtype).astype(jnp.float32)
    v = jnp.where(visible.any(axis=1)[..., None], v, 0)  # A weight of 0 does not cancel a NaN.
    k, v = (
        x[..., : heads * dim].reshape(*x.shape[:2], heads, dim).astype(jnp.float32)
        for x, dim in ((k, qk_dim), (v, v_dim))
    )
    logits = jnp.einsum("bkgtd,bskd->bkgts", q, k, precision=lax.Precision.HIGHEST) * qk_dim**-0.5
    logits = jnp.where(visible[:, None, None], logits, -jnp.inf)
    peak = logits.max(axis=-1, initial=NO_KEYS)
    weights = jnp.exp(logits - peak[..., None])
    values = jnp.einsum("bkgts,bskd->bkgtd", weights, v, precision=lax.Precision.HIGHEST)
    return peak, weights.sum(axis=-1), values


def _check(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, v_dim: int) -> None:
    if q.ndim != 5 or lengths.shape != q.shape[:1]:
        raise ValueError(f"q must be [B, K, G, T, D] and lengths [B], got {q.shape} and {lengths.shape}.")
    if k.dtype != v.dtype or k.dtype not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"k and v must both be float32 or bfloat16, got {k.dtype} and {v.dtype}.")
    for name, x, dim in (("k", k, q.shape[4]), ("v", v, v_dim)):
        width = -(-q.shape[1] * dim // LANES) * LANES
        if x.ndim != 4 or x.shape != (*k.shape[:3], width) or x.shape[2] % 16:
            raise ValueError(
                f"{name} must be [layers, pages or rows, a multiple of 16, {width}], got {x.shape}."
            )
