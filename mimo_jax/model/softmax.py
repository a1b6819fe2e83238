"""Softmax attention in pieces: attend to some keys, merge the pieces, then normalise.

Packed rows, cache pages and draft blocks all go through these functions.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mimo_jax.model.execution import Execution
from mimo_jax.model.matmul import matmul

HIDDEN = -1e30  # Finite, so that a query that sees no key of a piece gives no NaN.


class Piece(NamedTuple):
    """Unnormalised attention over some keys. K counts KV heads, and G the query heads of each."""

    peak: Float[Array, "B K G T"]  # The largest logit.
    mass: Float[Array, "B K G T"]  # Σ exp(logit − peak).
    values: Float[Array, "B K G T V"]  # Σ exp(logit − peak) · v.


Attend = Callable[[Array, Array, Array, Array], Piece]  # `attend`, or a kernel in its place.


def group_queries(q: Float[Array, "B T H D"], kv_heads: int) -> Float[Array, "B K G T D"]:
    batch, length, heads, dim = q.shape
    return q.reshape(batch, length, kv_heads, heads // kv_heads, dim).transpose(0, 2, 3, 1, 4)


def by_token(x: Float[Array, "B K G T V"]) -> Float[Array, "B T H V"]:
    """Undoes `group_queries`."""
    return jax.lax.collapse(x.transpose(0, 3, 1, 2, 4), 2, 4)


def by_kv_head(
    q: Float[Array, "B T H D"], k: Float[Array, "B S K D"], v: Float[Array, "B S K V"]
) -> tuple[Float[Array, "B K G T D"], Float[Array, "B K S D"], Float[Array, "B K S V"]]:
    """Reorders the axes of a layer's queries, keys and values for `attend`."""
    return group_queries(q, k.shape[2]), k.swapaxes(1, 2), v.swapaxes(1, 2)


def attend(
    q: Float[Array, "B K G T D"],
    k: Float[Array, "B K S D"],
    v: Float[Array, "B K S V"],
    visible: Bool[Array, "#B T S"],
) -> Piece:
    *heads, group, length, dim = q.shape
    logits = matmul(q.reshape(*heads, group * length, dim), k, transpose=True) * dim**-0.5
    logits = jnp.where(visible[:, None, None], logits.reshape(*heads, group, length, -1), HIDDEN)
    peak = jax.lax.stop_gradient(logits.max(axis=-1))
    weights = jnp.exp(logits - peak[..., None])
    values = matmul(weights.reshape(*heads, group * length, -1), v)
    return Piece(peak, weights.sum(axis=-1), values.reshape(*heads, group, length, -1))


def merge(a: Piece, b: Piece) -> Piece:
    peak = jnp.maximum(a.peak, b.peak)
    scale_a, scale_b = jnp.exp(a.peak - peak), jnp.exp(b.peak - peak)
    values = a.values * scale_a[..., None] + b.values * scale_b[..., None]
    return Piece(peak, a.mass * scale_a + b.mass * scale_b, values)


def merge_devices(piece: Piece, execution: Execution, logical: str) -> Piece:
    """Merges the pieces that the devices along a logical axis hold."""
    if execution.shards(logical) == 1:
        return piece
    peak = execution.max(piece.peak, logical)
    scale = jnp.exp(piece.peak - peak)
    return Piece(peak, *execution.sum((piece.mass * scale, piece.values * scale[..., None]), logical))


def normalize(piece: Piece, sinks: Float[Array, "H"] | None) -> Float[Array, "B T H V"]:
    """p_ij = exp(a_ij) / (exp(s_h) + Σ_j' exp(a_ij')): the sink s_h has no value (report, section 2)."""
    if sinks is not None:
        logit = sinks.astype(jnp.float32).reshape(*piece.peak.shape[1:3], 1)
        peak = jax.lax.stop_gradient(logit)
        piece = merge(piece, Piece(peak, jnp.exp(logit - peak), jnp.zeros(())))
    return by_token(piece.values / piece.mass[..., None])
