"""What the attention kernels share: argument checks, and the softmax of their reference versions."""

import jax
import jax.numpy as jnp

from pallas_kernels._common import LANES


def check_shape(name: str, x: jax.Array, expected: tuple[int, ...]) -> None:
    if x.shape != expected:
        raise ValueError(f"{name} must have shape {expected}, got {x.shape}.")


def check_heads(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    if q.dtype not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"q must be float32 or bfloat16, got {q.dtype}.")
    if any(x.ndim != 4 or x.size == 0 for x in (q, k, v)):
        raise ValueError(f"q, k and v must be non-empty [B, T, H, D], got {q.shape}, {k.shape}, {v.shape}.")
    if q.shape[2] % v.shape[2]:
        raise ValueError(f"{q.shape[2]} query heads do not divide among {v.shape[2]} KV heads.")


def check_block(block: int, interpret: bool) -> None:
    if block < 1 or (block % LANES and not interpret):
        raise ValueError(f"block must be a positive multiple of {LANES}, got {block}.")


def fitted_block(length: int, largest: int) -> int:
    """The block, at most `largest`, that covers `length` in the fewest steps and then with least padding."""
    steps = -(-length // largest)
    return min(-(-length // (steps * LANES)) * LANES, largest)


def keys_and_values(
    q: jax.Array, k: jax.Array, v: jax.Array, length: int, name: str = "", heads_like: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Checks that there are `length` keys and values that suit `q`, and casts them to its dtype."""
    kv_heads, value_width = (v if heads_like is None else heads_like).shape[2:]
    check_shape(f"{name}k", k, (q.shape[0], length, kv_heads, q.shape[3]))
    check_shape(f"{name}v", v, (q.shape[0], length, kv_heads, value_width))
    return k.astype(q.dtype), v.astype(q.dtype)


def integers(name: str, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    check_shape(name, x, shape)
    return x.astype(jnp.int32)


def sink_logits(sinks: jax.Array | None, heads: int) -> jax.Array:
    """Finite logits [H]. A missing sink gets the lowest, so that it has weight only if no key is visible."""
    sinks = jnp.full(heads, -jnp.inf) if sinks is None else sinks
    check_shape("sinks", sinks, (heads,))
    return jnp.maximum(sinks.astype(jnp.float32), jnp.finfo(jnp.bfloat16).min.astype(jnp.float32))


def time_last(x: jax.Array, front: int, back: int, fill: int = 0) -> jax.Array:
    """[B, T, ...] → [B, ..., front + T + back]"""
    return jnp.pad(jnp.moveaxis(x, 1, -1), [(0, 0)] * (x.ndim - 1) + [(front, back)], constant_values=fill)


def masked_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, sinks: jax.Array
) -> jax.Array:
    """Attention in float32 where `visible` [B, T, S] allows it. A query that sees no key gives zeros."""
    batch, length, heads, width = q.shape
    kv_heads = k.shape[2]
    grouped = q.astype(jnp.float32).reshape(batch, length, kv_heads, -1, width)
    logits = jnp.einsum("btngd,bsnd->bngts", grouped, k, precision="highest") * width**-0.5
    logits = jnp.where(visible[:, None, None], logits, -jnp.inf)
    sink = jnp.broadcast_to(sinks.reshape(kv_heads, -1, 1, 1), (*logits.shape[:-1], 1))
    probs = jax.nn.softmax(jnp.concatenate([logits, sink], axis=-1))[..., :-1]
    out = jnp.einsum("bngts,bsnd->btngd", probs, v, precision="highest")
    return out.reshape(batch, length, heads, -1).astype(q.dtype)
