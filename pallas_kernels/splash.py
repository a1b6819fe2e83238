"""JAX's splash attention, for causal attention over packed rows. `span_attention_reference` checks it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from pallas_kernels import _attention

# Splash finds its tiles by evaluating the whole T × T mask in NumPy, and keeps tables of all tiles in scalar
# memory. docs/kernels/global_attention.md has the measurements.
MAX_LENGTH = 32_768

_BLOCK = 512


def splash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    segment_ids: jax.Array,
    sinks: jax.Array | None = None,
    interpret: bool = False,
) -> jax.Array:
    """Each query attends to the keys of its segment up to its own, with the softmax of `window_attention`.

    Differentiable, in reverse mode, in `q`, `k`, `v` and `sinks`.

    Args:
        q: [B, T, H, Dqk], float32 or bfloat16, with T ≤ MAX_LENGTH. Keys and values are cast to its dtype.
        k: [B, T, Hkv, Dqk]. Query head h uses KV head h // (H / Hkv).
        v: [B, T, Hkv, Dv].
        segment_ids: [B, T] integers.
        sinks: [H], for each head an extra softmax logit that has no value. Cast to the dtype of `q`.
        interpret: Runs in Pallas's interpreter, on any device. For tests.

    Returns:
        [B, T, H, Dv] in the dtype of `q`.

    Raises:
        ValueError: T is above `MAX_LENGTH`, or a shape or the dtype of `q` is not as described.
    """
    _attention.check_heads(q, k, v)
    batch, length, heads, width = q.shape
    if length > MAX_LENGTH:
        raise ValueError(
            f"splash attention takes up to {MAX_LENGTH} tokens, got {length}: use span_attention."
        )
    k, v = _attention.keys_and_values(q, k, v, length)
    segment_ids = _attention.integers("segment_ids", segment_ids, (batch, length))
    # Splash gives the gradient of the sinks the dtype of `q`, whatever theirs.
    sinks = None if sinks is None else _attention.sink_logits(sinks, heads).astype(q.dtype)
    scaled = (q.astype(jnp.float32) * width**-0.5).astype(q.dtype)
    return _attend(interpret, segment_ids, scaled, k, v, sinks)


def block_sizes(block: int) -> splash.BlockSizes:
    """Square tiles in all three kernels."""
    names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    blocks: dict[str, Any] = dict.fromkeys(names, block)
    return splash.BlockSizes(**blocks)


def _precision(x: jax.Array) -> Any:
    """Splash uses JAX's default precision, which must not be "highest" for bfloat16: Mosaic refuses that."""
    return jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "bfloat16")


def _splash(
    interpret: bool, ids: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None
) -> jax.Array:
    length, heads = q.shape[1:3]
    block = _attention.fitted_block(length, _BLOCK)
    padding = -length % block  # Padding comes last, so the causal mask hides it from every real query.
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((length + padding, length + padding))] * heads),
        block_sizes=block_sizes(block),
        interpret=interpret,
    )

    def row(ids: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        q, k, v = (jnp.pad(x.swapaxes(0, 1), [(0, 0), (0, padding), (0, 0)]) for x in (q, k, v))
        ids = jnp.pad(ids, (0, padding))
        return kernel(q, k, v, splash.SegmentIds(ids, ids), sinks=sinks)[:, :length].swapaxes(0, 1)

    with _precision(q):
        return jax.vmap(row)(ids, q, k, v)


def _forward(interpret: bool, ids: jax.Array, *arrays: Any) -> tuple[jax.Array, Any]:
    with _precision(arrays[0]):
        return jax.vjp(functools.partial(_splash, interpret, ids), *arrays)


def _backward(interpret: bool, pullback: Any, d_out: jax.Array) -> tuple[jax.Array | None, ...]:
    with _precision(d_out):
        return None, *pullback(d_out)


_attend = jax.custom_vjp(_splash, nondiff_argnums=(0,))
_attend.defvjp(_forward, _backward)
