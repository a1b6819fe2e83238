"""Which keys each query sees.

`sees` is the rule. The other functions apply it to each way in which keys are stored, and give XLA's paths
and cuDNN their masks. The Pallas and C++ kernels apply the same rule themselves, one tile at a time.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mimo_jax.model.layout import Layout


def sees(
    key: Array, *, last: Any, first: Any = None, reach: Any = None, distance: Any = None, window: Any = None
) -> Bool[Array, "..."]:
    """Whether first ≤ key ≤ last < reach, and distance < window. A bound that is None does not apply.

    Args:
      key: The key's index. All arguments broadcast against each other.
      last: The index of the last key that the query may see. In causal attention it is the query's own.
      first: The index of the first key that the query may see.
      reach: The key's reach, which keeps packed contexts apart (see `Layout`).
      distance: The query's position in its context, minus the key's.
      window: The number of keys in a sliding window, the query's own included.
    """
    visible = key <= last
    if first is not None:
        visible &= first <= key
    if reach is not None:
        visible &= last < reach
    return visible if window is None else visible & (distance < window)


class Spans(NamedTuple):
    """The bounds of `sees` for T queries and S keys, so that long rows need no mask of T × S."""

    first: Int[Array, "B T"]
    last: Int[Array, "B T"]
    key_reach: Int[Array, "B S"] | None = None  # Needed only in rows that share prefixes.


def row_spans(layout: Layout, indices: Int[Array, "T"] | None = None) -> Spans:
    """Causal attention in packed rows. For one shard of the rows, `indices` are its places in the whole."""
    last = jnp.arange(layout.reach.shape[1]) if indices is None else indices
    last = jnp.broadcast_to(last, layout.reach.shape)
    if not layout.shared:
        return Spans(last - layout.positions, last)
    # A query's first key is the first one whose reach is beyond the query.
    first = jax.vmap(functools.partial(jnp.searchsorted, side="right"))(jax.lax.cummax(layout.reach, 1), last)
    return Spans(jnp.where(layout.real, first, last + 1), last, layout.reach)


def near(spans: Spans, radius: int) -> Spans:
    """An encoder's local attention: the keys of the span that are at most `radius` from the query."""
    own = jnp.arange(spans.first.shape[1])
    return Spans(jnp.maximum(spans.first, own - radius), jnp.minimum(spans.last, own + radius))


def in_spans(spans: Spans, start: Array, size: int) -> Bool[Array, "B T size"]:
    """The mask over the `size` keys from index `start`."""
    reach = spans.key_reach
    if reach is not None:
        reach = jax.lax.dynamic_slice_in_dim(reach, start, size, 1)[:, None]
    return sees(
        start + jnp.arange(size), first=spans.first[..., None], last=spans.last[..., None], reach=reach
    )


def seen_keys(spans: Spans, count: int) -> Bool[Array, "count"]:
    """The keys that some query may see, found without a mask. For a stretch of a causal row it is exact."""
    sighted = spans.first <= spans.last
    first, earliest = (jnp.where(sighted, x, count).min(axis=1, keepdims=True) for x in spans[:2])
    seen = sees(jnp.arange(count), first=first, last=jnp.where(sighted, spans.last, -1).max(1, keepdims=True))
    return (seen if spans.key_reach is None else seen & (earliest < spans.key_reach)).any(axis=0)


def in_rows(
    layout: Layout, queries: Int[Array, "#B Q"], end: int, window: int | None
) -> Bool[Array, "B Q end"]:
    """The causal mask of the tokens at the indices `queries`, over the first `end` keys of packed rows."""
    positions = jnp.take_along_axis(layout.positions, queries, axis=1)
    distance = positions[:, :, None] - layout.positions[:, None, :end]
    reach = layout.reach[:, None, :end]
    return sees(jnp.arange(end), last=queries[:, :, None], reach=reach, distance=distance, window=window)


def in_band(
    queries: Int[Array, "B Q"], keys: Int[Array, "B S"], window: int, two_sided: bool
) -> Bool[Array, "B Q S"]:
    """The window's mask for a block of queries, over the keys from one block before theirs.

    `queries` and `keys` hold each token's reach. Where no prefix is shared, the tokens of one context have
    the same reach, so a block need not know where it lies in the row.
    """
    own = queries.shape[1] + jnp.arange(queries.shape[1])[:, None]
    in_window = sees(jnp.arange(keys.shape[1]), first=own - window + 1, last=own + two_sided * (window - 1))
    return (queries[:, :, None] == keys[:, None]) & in_window


def in_ring(lengths: Int[Array, "B"], size: int, queries: int, window: int) -> Bool[Array, "B queries size"]:
    """The mask of the next `queries` tokens over a ring, which holds position p at index p mod `size`."""
    newest = lengths[:, None, None] - 1
    age = (newest - jnp.arange(size)) % size
    distance = age + jnp.arange(1, queries + 1)[:, None]
    return sees(newest - age, first=0, last=newest, distance=distance, window=window)


def in_pages(lengths: Int[Array, "B"], positions: Int[Array, "B S"]) -> Bool[Array, "B 1 S"]:
    """The mask over cached `positions`. Every new query of a row sees all of its cached tokens."""
    return sees(positions, last=lengths[:, None] - 1)[:, None]


def before_anchors(
    keys: Layout, indices: Int[Array, "S"], anchors: Int[Array, "B A"], positions: Array, window: int
) -> Bool[Array, "B A*block S"]:
    """The mask of DFlash's draft blocks, whose tokens have `positions` [B A block], over packed rows.

    A block sees the context of its anchor. The anchor itself is left out, since it is the block's first
    token, and the tokens of a block all see each other.
    """
    last, reach = anchors[..., None, None], keys.reach[:, None, None]
    distance = positions[..., None] - keys.positions[:, None, None]
    visible = sees(indices, last=last, reach=reach, distance=distance, window=window) & (indices != last)
    return jax.lax.collapse(visible, 1, 3)
