"""Attention that keeps no logits for its backward pass, built from one tile of logits at a time.

The forward pass merges the tiles, and keeps only the output and each query's normaliser, the log of its
softmax's denominator. From those two a tile's gradients follow without any other tile (FlashAttention-2,
section 3.1). So a kernel for one tile needs to know nothing of sinks, of other tiles, or of the gradient of
a normaliser.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.model import softmax, visibility
from mimo_jax.model.backends.interface import Tiles
from mimo_jax.model.matmul import matmul, matmul_gradients
from mimo_jax.model.visibility import Spans
from mimo_jax.native.attending import ATTENDED
from mimo_jax.shapes import in_pieces, padded, rejoined
from mimo_jax.sizes import ceil_div, round_up

_ALIGNMENT = 128


def _attend(q: Array, k: Array, v: Array, visible: Array, causal: bool | None) -> softmax.Piece:
    return softmax.attend(q, k, v, visible)


def _gradients(
    q: Array, k: Array, v: Array, visible: Array, causal: bool | None, *by_query: Array
) -> tuple[Array, Array, Array]:
    """With p = exp(logit − normaliser): ∂/∂logit_j = p_j · ∂/∂out · (v_j − out)."""
    queries, out, normalizer, cotangent = (jax.lax.collapse(x, 2, 4) for x in (q, *by_query))
    scale, visible = q.shape[-1] ** -0.5, jnp.tile(visible, (1, q.shape[2], 1))[:, None]
    logits = matmul(queries, k, transpose=True) * scale
    weights = jnp.exp(jnp.where(visible, logits - normalizer[..., None], -jnp.inf))
    grad_weights, grad_v = matmul_gradients(weights.astype(v.dtype), v, cotangent, False)
    grad_logits = weights * (grad_weights - _dot(out, cotangent)[..., None]) * scale
    grad_q, grad_k = matmul_gradients(queries, k, grad_logits, True)
    return grad_q.reshape(q.shape), grad_k, grad_v


PLAIN = Tiles("XLA's", _attend, _gradients, queries=512, keys=1024)


class _Blocks(NamedTuple):
    """Which keys the blocks of queries see: each block's spans, or the mask of a single tile."""

    by_block: tuple[Int[Array, "N B T"], Int[Array, "N B T"]] | Bool[Array, "1 B T S"]
    key_reach: Int[Array, "B S"] | None = None


def in_one_tile(
    q: Float[Array, "B K G T D"],
    k: Float[Array, "B K S D"],
    v: Float[Array, "B K S V"],
    visible: Bool[Array, "B T S"],
    sinks: Float[Array, "H"] | None,
    tiles: Tiles,
    causal: bool = False,
) -> Float[Array, "B K G T V"]:
    """`causal` promises that no query sees a key after its own index."""
    return _flash(tiles, causal, q[None], k, v, sinks, _Blocks(visible[None]))[0]


def in_spans(
    q: Float[Array, "B K G T D"],
    k: Float[Array, "B K S D"],
    v: Float[Array, "B K S V"],
    spans: Spans,
    sinks: Float[Array, "H"] | None,
    tiles: Tiles,
) -> Float[Array, "B K G T V"]:
    """For long rows. Both passes visit only the tiles in which some query may see a key."""
    length = q.shape[3]
    queries, keys = _even(length, tiles.queries), _even(k.shape[2], tiles.keys)
    bounds = (in_pieces(spans.first, 1, queries), in_pieces(spans.last, 1, queries, fill=-1))
    blocks = _Blocks(bounds, None if spans.key_reach is None else padded(spans.key_reach, 1, keys))
    inputs = (in_pieces(q, 3, queries), padded(k, 2, keys), padded(v, 2, keys), sinks, blocks)
    return rejoined(_flash(dataclasses.replace(tiles, keys=keys), None, *inputs), 3, length)


def _even(length: int, most: int) -> int:
    """The size of equal blocks, such that the last is not mostly padding."""
    return min(length, most, round_up(ceil_div(length, ceil_div(length, most)), _ALIGNMENT))


def _over_keys(visit: Callable[..., Any], state: Any, k: Array, v: Array, block: _Blocks, size: int) -> Any:
    """Folds `visit(state, start, keys, values, visible)` over the tiles of one block of queries."""
    if not isinstance(block.by_block, tuple):
        return visit(state, 0, k, v, block.by_block)
    spans = Spans(*block.by_block, block.key_reach)
    wanted = visibility.seen_keys(spans, k.shape[2]).reshape(-1, size).any(axis=1)
    starts = size * jnp.flatnonzero(wanted, size=len(wanted))

    def step(number: Array, state: Any) -> Any:
        keys, values = (jax.lax.dynamic_slice_in_dim(x, starts[number], size, 2) for x in (k, v))
        return visit(state, starts[number], keys, values, visibility.in_spans(spans, starts[number], size))

    return jax.lax.fori_loop(0, wanted.sum(), step, state)


def _dot(a: Array, b: Array) -> Array:
    return (a.astype(jnp.float32) * b).sum(axis=-1)


def _by_head(sinks: Float[Array, "H"], k: Array) -> Float[Array, "K G 1"]:
    return sinks.astype(jnp.float32).reshape(k.shape[1], -1, 1)


def _forward(tiles: Tiles, causal: bool | None, *inputs: Any) -> tuple[Array, Any]:
    q, k, v, sinks, blocks = inputs

    def attend(block: Any) -> tuple[Array, Array]:
        queries, seen = block

        def visit(piece: softmax.Piece, _: Array, *keys: Array) -> softmax.Piece:
            return softmax.merge(piece, tiles.attend(queries, *keys, causal))

        # The sink is a key without a value. Where there is none, a hidden one keeps padding from 0 / 0.
        rows = queries.shape[:-1]
        peak = jnp.full(rows, softmax.HIDDEN if sinks is None else _by_head(sinks, k), jnp.float32)
        piece = softmax.Piece(peak, jnp.ones(rows), jnp.zeros((*rows, v.shape[-1])))
        piece = _over_keys(visit, piece, k, v, blocks._replace(by_block=seen), tiles.keys)
        return (piece.values / piece.mass[..., None]).astype(v.dtype), piece.peak + jnp.log(piece.mass)

    out, normalizer = (checkpoint_name(x, ATTENDED) for x in jax.lax.map(attend, (q, blocks.by_block)))
    return out, (inputs, out, normalizer)


def _backward(tiles: Tiles, causal: bool | None, saved: Any, cotangent: Array) -> tuple[Array | None, ...]:
    (q, k, v, sinks, blocks), out, normalizer = saved

    def add_block(grad_kv: tuple[Array, Array], block: Any) -> tuple[tuple[Array, Array], Array]:
        queries, seen, *by_query = block

        def visit(grads: Any, start: Array, *keys: Array) -> Any:
            grad_q, *parts = tiles.gradients(queries, *keys, causal, *by_query)

            def added(total: Array, part: Array) -> Array:
                before = jax.lax.dynamic_slice_in_dim(total, start, part.shape[2], 2)
                return jax.lax.dynamic_update_slice_in_dim(total, before + part, start, 2)

            return grads[0] + grad_q, tuple(map(added, grads[1], parts))

        grads = (jnp.zeros(queries.shape), grad_kv)
        grad_q, grad_kv = _over_keys(visit, grads, k, v, blocks._replace(by_block=seen), tiles.keys)
        return grad_kv, grad_q.astype(q.dtype)

    by_block = (q, blocks.by_block, out, normalizer, cotangent)
    (grad_k, grad_v), grad_q = jax.lax.scan(add_block, (jnp.zeros(k.shape), jnp.zeros(v.shape)), by_block)
    grad_sinks = None
    if sinks is not None:
        terms = -jnp.exp(_by_head(sinks, k) - normalizer) * _dot(out, cotangent)
        grad_sinks = terms.sum(axis=(0, 1, 4)).reshape(sinks.shape).astype(sinks.dtype)
    return grad_q, grad_k.astype(k.dtype), grad_v.astype(v.dtype), grad_sinks, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _flash(tiles: Tiles, causal: bool | None, q: Array, k: Array, v: Array, sinks: Any, blocks: Any) -> Array:
    return _forward(tiles, causal, q, k, v, sinks, blocks)[0]


_flash.defvjp(_forward, _backward)
