"""Attention over packed rows and cached keys, and its gradient."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shaped
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from mimo_jax.native.calls import call, halves, ints

ATTENDED = "attended"  # The name under which a remat policy may keep attention's results.
_NO_WINDOW = 2**31


class Cached(NamedTuple):
    """The keys and values before each row's tokens. Without a table, row b is a ring in page b."""

    k: Float[Array, "layers pages K size D"]
    v: Float[Array, "layers pages K size V"]
    layer: Int[Array, ""]
    lengths: Int[Array, "B"]
    table: Int[Array, "B most"] | None


def attention(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T K D"],
    v: Float[Array, "B T K V"],
    sinks: Float[Array, "H"] | None,
    positions: Int[Array, "B T"],
    reach: Int[Array, "B T"],
    window: int | None,
    cached: Cached | None = None,
) -> Float[Array, "B T H V"]:
    """Query i sees key j if j ≤ i < reach[j], and any cached key, within the window. Padding gives 0.

    It has a gradient unless there are cached keys.
    """
    (batch, length, heads, dim), (*_, kv_heads, v_dim) = q.shape, v.shape
    chex.assert_shape([k, v], [(batch, length, kv_heads, dim), (batch, length, kv_heads, v_dim)])
    chex.assert_shape([positions, reach], (batch, length))
    chex.assert_is_divisible(heads, kv_heads)
    logits = jnp.zeros(0, jnp.float32) if sinks is None else sinks.astype(jnp.float32).reshape(heads)
    inputs = (*halves(q, k, v), *ints(positions, reach), logits)
    if cached is None:
        return _attention(window or _NO_WINDOW, *inputs)
    layers, pages, _, size, _ = cached.k.shape
    chex.assert_shape([*cached[:2]], [(layers, pages, kv_heads, size, width) for width in (dim, v_dim)])
    where = ints(*(x for x in cached[2:] if x is not None))
    chex.assert_shape([*where], [(), (batch,), (batch, None)][: len(where)])
    return _attend(window or _NO_WINDOW, *inputs, *halves(cached.k, cached.v), *where)[0]


def _attend(window: int, *inputs: Array) -> tuple[Array, Array]:
    q, _, v = inputs[:3]
    results = (Shaped((*q.shape[:3], v.shape[3]), jnp.bfloat16), Shaped(q.shape[:3], jnp.float32))
    return call("attention", results, *inputs, settings=(window,))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(window: int, *inputs: Array) -> Array:
    return _attend(window, *inputs)[0]


def _attention_forward(window: int, *inputs: Array) -> tuple[Array, Any]:
    out, normalizers = (checkpoint_name(x, ATTENDED) for x in _attend(window, *inputs))
    return out, (inputs, out, normalizers)


def _attention_backward(window: int, saved: Any, cotangent: Array) -> tuple[Array | None, ...]:
    inputs, out, normalizers = saved
    results = [Shaped(x.shape, x.dtype) for x in (*inputs[:3], normalizers)]
    *grads, d_normalizers = call(
        "attention_gradients", results, *inputs, out, cotangent, normalizers, settings=(window,)
    )
    sinks = inputs[5]
    if sinks.size:  # Padding has no normalizer to keep the exponential finite, and no gradient.
        sinks = (jnp.exp(jnp.minimum(sinks - normalizers, 0)) * d_normalizers).sum(axis=(0, 1))
    return *grads, None, None, sinks


_attention.defvjp(_attention_forward, _attention_backward)
