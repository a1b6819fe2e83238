"""Which keys each query sees."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mimo_jax.model.layout import Layout


class Spans(NamedTuple):
    """Query i sees key j if first[i] ≤ j ≤ last[i], and, in rows that share prefixes, last[i] < reach[j]."""

    first: Int[Array, "B T"]
    last: Int[Array, "B T"]
    key_reach: Int[Array, "B S"] | None = None


def row_spans(layout: Layout) -> Spans:
    last = jnp.broadcast_to(jnp.arange(layout.reach.shape[1]), layout.reach.shape)
    if not layout.shared:
        return Spans(last - layout.positions, last)
    # A query's first key is the first that reaches past it.
    first = jax.vmap(functools.partial(jnp.searchsorted, side="right"))(jax.lax.cummax(layout.reach, 1), last)
    return Spans(jnp.where(layout.real, first, last + 1), last, layout.reach)
