"""Kernels that work on one row at a time: the steps between a layer's products, and the sampler's filters."""

import functools

import chex
import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shaped
from jaxtyping import Array, Float, Int, UInt8

from mimo_jax.native.calls import call, halves, ints
from mimo_jax.sizes import ceil_div

_ROWS_A_PART = 128  # A sum over rows is split among threads in parts of this many rows.


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _like(x: Array) -> Shaped:
    return Shaped(x.shape, x.dtype)


def take_rows(table: Float[Array, "R D"], ids: Int[Array, "*B"]) -> Float[Array, "*B D"]:
    """`table[ids]`, with ids clipped to its range. XLA would first widen the whole table to float32."""
    (rows, width), ids = table.shape, jnp.asarray(ids)
    assert rows > 0
    return call("take_rows", Shaped((*ids.shape, width), table.dtype), *halves(table), *ints(ids.ravel()))


def sum_rows(table: Float[Array, "R D"], ids: Int[Array, "N k"]) -> Float[Array, "N D"]:
    """`table[ids].sum(axis=1)` in float32. Ids out of range add nothing."""
    (_, width), (count, _) = table.shape, ids.shape
    return call("sum_rows", Shaped((count, width), jnp.float32), *halves(table), *ints(ids))


@jax.custom_vjp
def swiglu(gate: Float[Array, "R F"], up: Float[Array, "R F"], scales: Float[Array, "R 1"]) -> Array:
    """silu(gate) · up · scales."""
    chex.assert_shape([up, scales], [gate.shape, (len(gate), 1)])
    chex.assert_type(scales, jnp.float32)
    return call("swiglu", _like(gate), *halves(_rows(gate), _rows(up)), scales)


def _swiglu_backward(inputs: tuple[Array, ...], cotangent: Array) -> tuple[Array, ...]:
    return tuple(call("swiglu_gradients", [_like(x) for x in inputs], *inputs, cotangent))


swiglu.defvjp(lambda *inputs: (swiglu(*inputs), inputs), _swiglu_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def rotate(x: Float[Array, "*B H D"], cos: Float[Array, "*#B 1 D"], sin: Array, half: int) -> Array:
    """Turns the pairs (i, i + half) for i < half. The angles have no gradient."""
    return _rotate(x, cos, sin, half, 1)


def _rotate(x: Array, cos: Array, sin: Array, half: int, sign: int) -> Array:
    *batch, heads, dim = x.shape
    assert 0 <= 2 * half <= dim
    angles = (jnp.broadcast_to(part.astype(jnp.float32), (*batch, 1, dim)) for part in (cos, sin))
    return call("rotate", _like(x), *halves(x.reshape(-1, heads, dim)), *angles, settings=(half, sign))


rotate.defvjp(
    lambda x, cos, sin, half: (rotate(x, cos, sin, half), (cos, sin)),
    lambda half, angles, cotangent: (_rotate(cotangent, angles[0], angles[1], half, -1), None, None),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def rms_norm(x: Float[Array, "*B D"], scale: Float[Array, "D"], eps: float) -> Float[Array, "*B D"]:
    """scale · x / sqrt(mean(x²) + eps), in float32."""
    return _rms_norm_forward(x, scale, eps)[0]


def _rms_norm_forward(x: Array, scale: Array, eps: float) -> tuple[Array, tuple[Array, ...]]:
    chex.assert_type([x, scale], jnp.float32)
    chex.assert_shape(scale, x.shape[-1:])
    results = (_like(x), Shaped(x.shape[:-1], jnp.float32))
    out, inverses = call("rms_norm", results, _rows(x), scale, jnp.float32(eps))
    return out, (x, scale, inverses)


def _rms_norm_backward(eps: float, saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, Array]:
    x, scale, inverses = saved
    parts = Shaped((ceil_div(inverses.size, _ROWS_A_PART), len(scale)), jnp.float32)
    d_x, d_scale = call("rms_norm_gradients", (_like(x), parts), _rows(x), scale, inverses, cotangent)
    return d_x, d_scale.sum(axis=0)


rms_norm.defvjp(_rms_norm_forward, _rms_norm_backward)


@jax.custom_vjp
def exact_product(x: Float[Array, "*B I"], w: Float[Array, "I O"]) -> Float[Array, "*B O"]:
    """`x @ w` in float32. XLA's order of summation depends on the number of rows; this one does not."""
    chex.assert_type([x, w], jnp.float32)
    chex.assert_shape(w, (x.shape[-1], None))
    return call("exact_product", Shaped((*x.shape[:-1], w.shape[1]), jnp.float32), _rows(x), w)


exact_product.defvjp(
    lambda x, w: (exact_product(x, w), (x, w)),
    lambda inputs, cotangent: jax.vjp(jnp.matmul, *inputs)[1](cotangent),
)


def filtered(
    logits: Float[Array, "*B V"], temperature: Float[Array, "*#B"], top_k: Array, top_p: Array
) -> tuple[Array, ...]:
    """The probabilities, and of each row the largest logit, the log-normalizer after it, and the entropy."""
    rows = logits.astype(jnp.float32).reshape(-1, logits.shape[-1])
    settings = (
        jnp.broadcast_to(jnp.asarray(x, dtype), logits.shape[:-1]).ravel()
        for x, dtype in ((temperature, jnp.float32), (top_k, jnp.int32), (top_p, jnp.float32))
    )
    results = (Shaped(logits.shape, jnp.float32), Shaped((*logits.shape[:-1], 3), jnp.float32))
    probs, statistics = call("filter", results, rows, *settings)
    return probs, *jnp.unstack(statistics, axis=-1)


def bitmap(probs: Float[Array, "*B V"]) -> UInt8[Array, "*B bytes"]:
    """One bit for each probability, set if it is positive. The lowest bit comes first."""
    result = Shaped((*probs.shape[:-1], ceil_div(probs.shape[-1], 8)), jnp.uint8)
    return call("bitmap", result, probs.astype(jnp.float32).reshape(-1, probs.shape[-1]))
