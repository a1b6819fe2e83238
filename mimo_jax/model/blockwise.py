"""Attention in blocks whose places are known when it is compiled. `flash.py` has the path for long rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model import softmax, visibility
from mimo_jax.model.layout import Layout
from mimo_jax.sizes import ceil_div

QUERY_BLOCK = 128
_MAX_QUERY_BLOCKS = 8
_LEAST_BLOCK = 16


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
    attend: Callable[..., Any] = softmax.attend,
) -> Any:
    """For windows. Each block of queries attends to its own and adjacent blocks, so the work is linear in T.

    The first S − T keys, fewer than the window, come before the first query. Segment 0 is padding.
    Returns what `attend(q, k, v, visible)` does, for the whole rows.
    """
    batch, length = len(q), q.shape[3]
    block = max(window - 1, _LEAST_BLOCK if two_sided else min(QUERY_BLOCK, length))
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
    return jax.tree.map(joined, attend(blocks(q, 3, False), blocks(k, 2, True), blocks(v, 2, True), visible))
