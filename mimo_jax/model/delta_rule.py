"""The gated delta rule (Yang et al., "Gated Delta Networks", 2024), in float32.

Each head holds a matrix S, from keys to values. For each token:

    S ← exp(g) S;    u = β (v − Sᵀk);    S ← S + k uᵀ;    o = Sᵀq

A context begins with a decay of zero. A token with g = β = 0 leaves S as it is.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mimo_jax.shapes import in_pieces, rejoined

CHUNK = 64
FORGET = -1e4  # A g whose exponential is exactly 0. It is finite, so that it can be multiplied by 0.

State = Float[Array, "*B K V"]
_dot = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


class Tokens(NamedTuple):
    q: Float[Array, "*B T K"]
    k: Float[Array, "*B T K"]
    v: Float[Array, "*B T V"]
    g: Float[Array, "*B T"]
    beta: Float[Array, "*B T"]


class Results(NamedTuple):
    o: Float[Array, "*B T V"]
    u: Float[Array, "*B T V"]


def recurrent(state: State, tokens: Tokens) -> tuple[State, Results]:
    """Applies the rule one token at a time. Decoding uses it, and tests compare `chunked` with it."""

    def step(state: State, token: Tokens) -> tuple[State, Results]:
        q, k, v, g, beta = token
        decay = jnp.exp(g)[..., None]
        # Both are read from the old state, so that a decode step need not compute the new one.
        by_key, by_query = (decay * (x[..., None] * state).sum(axis=-2) for x in (k, q))
        u = beta[..., None] * (v - by_key)
        o = by_query + (q * k).sum(axis=-1, keepdims=True) * u
        return decay[..., None] * state + k[..., None] * u[..., None, :], Results(o, u)

    axis = state.ndim - 2
    state, results = jax.lax.scan(step, state, _moved(tokens, axis, 0))
    return state, _moved(results, 0, axis)


def chunked(state: State, tokens: Tokens, chunk: int = CHUNK) -> tuple[State, Results]:
    """Applies the rule by matrix products, with one step of the state for each chunk.

    With D[i,j] the decay from token j to token i, and d[i] that from the chunk's start, the u of a chunk
    solve (I + A) U = β (V − d K S), where A[i,j] = β[i] D[i,j] k[i]·k[j] for j < i.
    """
    axis, length = state.ndim - 2, tokens.g.shape[-1]
    chunk = min(chunk, length)
    q, k, v, g, beta = jax.tree.map(lambda x: in_pieces(x, axis, chunk), tokens)
    upto, before = np.tri(chunk, dtype=np.float32), np.tri(chunk, k=-1, dtype=np.float32)
    # Each decay is summed directly. A difference of running sums would lose its digits next to FORGET.
    between = jnp.exp(_dot(g[..., None, :] * upto, before)) * upto
    from_start, beta = jnp.exp(_dot(g, upto.T))[..., None], beta[..., None]
    inverse = _unit_lower_inverse(beta * between * before * _dot(k, k.mT))
    fresh, stale = _dot(inverse, beta * v), _dot(inverse, beta * from_start * k)
    scores, to_end = between * _dot(q, k.mT), between[..., -1:, :] * k.mT

    def step(state: State, piece: tuple[Array, ...]) -> tuple[State, Results]:
        fresh, stale, queries, scores, to_end, decay = piece
        u = fresh - _dot(stale, state)
        return decay * state + _dot(to_end, u), Results(_dot(queries, state) + _dot(scores, u), u)

    pieces = (fresh, stale, from_start * q, scores, to_end, from_start[..., -1:, :])
    state, results = jax.lax.scan(step, state, pieces)
    return state, jax.tree.map(lambda x: rejoined(x, axis, length), results)


def advanced(state: State, k: Float[Array, "*B T K"], u: Float[Array, "*B T V"], g: Array) -> State:
    """The state after tokens whose u are known."""
    if g.shape[-1] == 1:  # Without a product, XLA updates the state in one pass.
        return jnp.exp(g)[..., None] * state + k.mT * u
    later = _dot(g, np.tri(g.shape[-1], k=-1, dtype=np.float32))
    return jnp.exp(g.sum(axis=-1))[..., None, None] * state + _dot(k.mT, jnp.exp(later)[..., None] * u)


@jax.custom_jvp
def _unit_lower_inverse(a: Float[Array, "*B C C"]) -> Float[Array, "*B C C"]:
    """(I + a)⁻¹ for a strictly lower triangular `a`, from diagonal blocks that double in size.

    The shorter method, a series in powers of `a`, loses all of float32's precision when keys repeat.
    """
    index = np.arange(a.shape[-1])
    level = np.frexp(index[:, None] ^ index)[1]  # Of the smallest diagonal block that holds an entry.
    inverse = jnp.eye(len(index)) - jnp.where(level == 1, a, 0)
    for size in range(2, level.max() + 1):
        inverse -= _dot(_dot(inverse, jnp.where(level == size, a, 0)), inverse)
    return inverse


_unit_lower_inverse.defjvps(lambda tangent, inverse, _: -_dot(_dot(inverse, tangent), inverse))


def _moved(tree: Any, source: int, target: int) -> Any:
    return jax.tree.map(lambda x: jnp.moveaxis(x, source, target), tree)
