"""Attention over whole rows in plain JAX, computed in blocks. Each path returns an unnormalised `Piece`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model import softmax, visibility
from mimo_jax.model.layout import Layout
from mimo_jax.model.matmul import matmul, matmul_gradients
from mimo_jax.model.visibility import Spans
from mimo_jax.shapes import ceil_div, in_pieces, padded, rejoined

QUERY_BLOCK = 128
_MAX_QUERY_BLOCKS = 8
_LEAST_BLOCK = 16
_SPAN_BLOCK = (512, 1024)  # Queries and keys.


def triangular(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B K T D"],
    v: Float[Array, "B K T V"],
    layout: Layout,
    window: int | None,
) -> softmax.Piece:
    """For short rows. Each block of queries attends only to the keys up to its end, which halves the work."""
    length = q.shape[1]
    block = max(QUERY_BLOCK, ceil_div(length, _MAX_QUERY_BLOCKS))
    pieces = []
    starts = list(range(0, length, block))
    for start, queries in zip(starts, jnp.split(q, starts[1:], axis=1), strict=True):
        end = min(start + block, length)
        visible = visibility.in_rows(layout, jnp.arange(start, end)[None], end, window)
        pieces.append(
            softmax.attend(softmax.group_queries(queries, k.shape[1]), k[:, :, :end], v[:, :, :end], visible)
        )
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=3), *pieces)


def banded(
    q: Float[Array, "B K G T D"],
    k: Float[Array, "B K S D"],
    v: Float[Array, "B K S V"],
    segments: Int[Array, "B S"],
    window: int,
    two_sided: bool = False,
) -> softmax.Piece:
    """For windows. Each block of queries attends to its own and adjacent blocks, so the work is linear in T.

    The first S − T keys, fewer than the window, come before the first query. Segment 0 is padding.
    """
    batch, length = len(q), q.shape[3]
    block = max(window - 1, _LEAST_BLOCK) if two_sided else max(window, min(QUERY_BLOCK, length))
    count, ahead = ceil_div(length, block), 1 if two_sided else 0
    seen = 2 + ahead  # The previous block, its own, and the next if two-sided.

    def blocks(x: Array, axis: int, with_neighbours: bool) -> Array:
        """[B ... T or S ...] → [B·count ... block or seen·block ...]"""
        x = jnp.moveaxis(x, axis, 1)
        padding = (block + length - x.shape[1], (count + ahead) * block - length)
        x = jnp.pad(x, [(0, 0), padding] + [(0, 0)] * (x.ndim - 2))
        x = x.reshape(batch, -1, block, *x.shape[2:])
        x = jnp.concatenate([x[:, at : at + count] for at in (range(seen) if with_neighbours else [1])], 2)
        return jnp.moveaxis(x.reshape(batch * count, *x.shape[2:]), 1, axis)

    def joined(x: Array) -> Array:
        x = jnp.moveaxis(x, 3, 1)
        return jnp.moveaxis(x.reshape(batch, count * block, *x.shape[2:])[:, :length], 1, 3)

    visible = visibility.in_band(blocks(segments, 1, False), blocks(segments, 1, True), window, two_sided)
    piece = softmax.attend(blocks(q, 3, False), blocks(k, 2, True), blocks(v, 2, True), visible)
    return jax.tree.map(joined, piece)


def spanned(
    q: Float[Array, "B K G T D"], k: Float[Array, "B K S D"], v: Float[Array, "B K S V"], spans: Spans
) -> softmax.Piece:
    """For long rows. Both passes hold one block of logits, and visit only the keys within the spans."""
    length = q.shape[3]
    queries, keys = min(_SPAN_BLOCK[0], length), min(_SPAN_BLOCK[1], k.shape[2])
    reach = None if spans.key_reach is None else padded(spans.key_reach, 1, keys)
    bounds = (in_pieces(spans.first, 1, queries), in_pieces(spans.last, 1, queries, fill=-1))
    piece = _spanned(in_pieces(q, 3, queries), padded(k, 2, keys), padded(v, 2, keys), bounds, reach)
    return jax.tree.map(lambda x: rejoined(x, 3, length), piece)


def _over_keys(visit: Callable[..., Any], state: Any, k: Array, v: Array, spans: Spans) -> Any:
    """Folds `visit(state, start, keys, values, visible)` over the blocks of keys that some query sees."""
    size = min(_SPAN_BLOCK[1], k.shape[2])
    first, last = spans.first, spans.last

    def step(number: Array, state: Any) -> Any:
        start = number * size
        keys, values = (jax.lax.dynamic_slice_in_dim(x, start, size, 2) for x in (k, v))
        return visit(state, start, keys, values, visibility.in_spans(spans, start, size))

    sees = first <= last
    lowest, highest = jnp.where(sees, first, k.shape[2]).min(), jnp.where(sees, last, 0).max()
    # Visits at least one block, so that padding queries do not divide by a mass of zero.
    return jax.lax.fori_loop(jnp.minimum(lowest, highest) // size, highest // size + 1, step, state)


def _forward(q: Array, k: Array, v: Array, bounds: tuple[Array, Array], reach: Array | None) -> softmax.Piece:
    def attend(block: tuple[Array, tuple[Array, Array]]) -> softmax.Piece:
        q, bounds = block

        def visit(piece: softmax.Piece, _: Array, *keys: Array) -> softmax.Piece:
            return softmax.merge(piece, softmax.attend(q, *keys))

        rows = q.shape[:-1]
        empty = softmax.Piece(jnp.full(rows, -jnp.inf), jnp.zeros(rows), jnp.zeros((*rows, v.shape[-1])))
        return _over_keys(visit, empty, k, v, Spans(*bounds, reach))

    return jax.lax.map(attend, (q, bounds))


def _backward(saved: Any, cotangent: softmax.Piece) -> tuple[Array, Array, Array, None, None]:
    """With w = exp(logit − peak): ∂/∂logit_j = w_j · (∂/∂mass + ∂/∂values · v_j). The peak is fixed."""
    (q, k, v, bounds, reach), peak = saved
    scale = q.shape[-1] ** -0.5

    def flat(x: Array) -> Array:  # [B K G Q ...] → [B K G·Q ...]
        return x.reshape(*x.shape[:2], -1, *x.shape[4:])

    def add_block(grad_kv: tuple[Array, Array], block: Any) -> tuple[tuple[Array, Array], Array]:
        (first, last), *by_query = block
        queries, peak, grad_mass, grad_values = map(flat, by_query)

        def visit(grads: Any, start: Array, keys: Array, values: Array, visible: Array) -> Any:
            logits = matmul(queries, keys, transpose=True) * scale
            visible = jnp.tile(visible, (1, q.shape[3], 1))[:, None]
            weights = jnp.exp(jnp.where(visible, logits - peak[..., None], -jnp.inf))
            grad_weights, grad_v = matmul_gradients(weights.astype(v.dtype), values, grad_values, False)
            grad_logits = weights * (grad_weights + grad_mass[..., None]) * scale
            grad_q, grad_k = matmul_gradients(queries, keys, grad_logits, True)

            def added(total: Array, part: Array) -> Array:
                before = jax.lax.dynamic_slice_in_dim(total, start, part.shape[2], 2)
                return jax.lax.dynamic_update_slice_in_dim(total, before + part, start, 2)

            return grads[0] + grad_q, jax.tree.map(added, grads[1], (grad_k, grad_v))

        grad_q, grad_kv = _over_keys(
            visit, (jnp.zeros(queries.shape), grad_kv), k, v, Spans(first, last, reach)
        )
        return grad_kv, grad_q.reshape(q.shape[1:]).astype(q.dtype)

    blocks = (bounds, q, peak, cotangent.mass, cotangent.values)
    (grad_k, grad_v), grad_q = jax.lax.scan(add_block, (jnp.zeros(k.shape), jnp.zeros(v.shape)), blocks)
    return grad_q, grad_k.astype(k.dtype), grad_v.astype(v.dtype), None, None


def _recording(*inputs: Any) -> tuple[softmax.Piece, Any]:
    piece = _forward(*inputs)
    return piece, (inputs, piece.peak)


_spanned = jax.custom_vjp(_forward)
_spanned.defvjp(_recording, _backward)
