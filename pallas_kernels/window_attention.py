"""Sliding-window attention with sinks, grouped queries, packed segments and prefix KV.

With a_ij = q_i · k_j / sqrt(Dqk) and the head's sink s, query i returns Σ_j p_ij v_j, where

    p_ij = exp(a_ij) / (exp(s) + Σ_j' exp(a_ij'))

and j runs over the keys of i's segment with 0 ≤ i − j < window. A query always sees its own key.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import _window_kernels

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
    """
    if block < 1 or (block % 128 and not interpret):
        raise ValueError(f"block must be a positive multiple of 128, got {block}.")
    k, v, q_ids, k_ids, sinks = _operands(q, k, v, window, segment_ids, sinks, prefix)
    length = q.shape[1]
    prefix_length = k.shape[1] - length
    window = min(window, k.shape[1])

    # Keys are padded in front so that every query block has the same number of key blocks behind it.
    blocks_behind = pl.cdiv(window - 1, block)
    front, back = blocks_behind * block - prefix_length, -length % block
    band = _window_kernels.Band(window, block, blocks_behind, first_key=front, interpret=interpret)

    def time_last(x: jax.Array, front: int) -> jax.Array:
        return jnp.pad(jnp.moveaxis(x, 1, -1), [(0, 0)] * (x.ndim - 1) + [(front, back)])

    out = _window_kernels.attend(
        band,
        time_last(q, 0),
        time_last(k, front),
        time_last(v, front),
        time_last(q_ids, 0)[:, None, :],
        time_last(k_ids, front)[:, :, None],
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
    """The plain twin of `window_attention`. It computes in float32 and is quadratic in T."""
    k, v, q_ids, k_ids, sinks = _operands(q, k, v, window, segment_ids, sinks, prefix)
    batch, length, heads, width = q.shape
    keys, kv_heads = k.shape[1:3]

    distance = jnp.arange(keys - length, keys)[:, None] - jnp.arange(keys)
    visible = (distance >= 0) & (distance < window) & (q_ids[:, :, None] == k_ids[:, None, :])

    grouped = q.astype(jnp.float32).reshape(batch, length, kv_heads, -1, width)
    logits = jnp.einsum("btngd,bsnd->bngts", grouped, k, precision="highest") * width**-0.5
    logits = jnp.where(visible[:, None, None], logits, -jnp.inf)
    sink = jnp.broadcast_to(sinks.reshape(kv_heads, -1, 1, 1), (*logits.shape[:-1], 1))
    probs = jax.nn.softmax(jnp.concatenate([logits, sink], axis=-1))[..., :-1]
    out = jnp.einsum("bngts,bsnd->btngd", probs, v, precision="highest")
    return out.reshape(batch, length, heads, -1).astype(q.dtype)


def _operands(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    window: int,
    segment_ids: jax.Array | None,
    sinks: jax.Array | None,
    prefix: Prefix | None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]:
    """Checks the arguments and fills in defaults.

    Returns keys and values led by the part of the prefix that is within reach, the segment ids of queries
    and of keys, and sinks.
    """
    if window < 1:
        raise ValueError(f"window counts a query's own key, so it must be at least 1, got {window}.")
    if q.dtype not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"q must be float32 or bfloat16, got {q.dtype}.")
    if any(x.ndim != 4 or x.size == 0 for x in (q, k, v)):
        raise ValueError(f"q, k and v must be non-empty [B, T, H, D], got {q.shape}, {k.shape}, {v.shape}.")
    batch, length, heads, width = q.shape
    kv_heads, value_width = v.shape[2:]
    if heads % kv_heads:
        raise ValueError(f"{heads} query heads do not divide among {kv_heads} KV heads.")

    def checked(name: str, k: jax.Array, v: jax.Array, ids: jax.Array, length: int) -> Prefix:
        _check_shape(f"{name}k", k, (batch, length, kv_heads, width))
        _check_shape(f"{name}v", v, (batch, length, kv_heads, value_width))
        _check_shape(f"{name}segment_ids", ids, (batch, length))
        return k.astype(q.dtype), v.astype(q.dtype), ids.astype(jnp.int32)

    segment_ids = jnp.zeros((batch, length), jnp.int32) if segment_ids is None else segment_ids
    k, v, q_ids = checked("", k, v, segment_ids, length)
    k_ids = q_ids
    if prefix is not None:
        prefix_length = prefix[0].shape[1]
        start = max(prefix_length - (window - 1), 0)
        k, v, k_ids = (
            jnp.concatenate([before[:, start:], own], axis=1)
            for before, own in zip(checked("prefix ", *prefix, prefix_length), (k, v, q_ids), strict=True)
        )
    sinks = jnp.full(heads, -jnp.inf) if sinks is None else sinks
    _check_shape("sinks", sinks, (heads,))
    return k, v, q_ids, k_ids, sinks.astype(jnp.float32)


def _check_shape(name: str, x: jax.Array, expected: tuple[int, ...]) -> None:
    if x.shape != expected:
        raise ValueError(f"{name} must have shape {expected}, got {x.shape}.")
