"""Attention in which each query sees one span of keys, whose bounds are traced.

Query i sees key j if first[i] ≤ j ≤ last[i] < key_reach[j]. The softmax is that of `window_attention`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import _attention, _flash
from pallas_kernels._attention import time_last
from pallas_kernels._flash import Index

_FAR = 2**31 - 1


def span_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    first: jax.Array,
    last: jax.Array,
    key_reach: jax.Array | None = None,
    sinks: jax.Array | None = None,
    block: int = 512,
    interpret: bool = False,
) -> jax.Array:
    """Attention on a TPU that fetches and multiplies only the blocks of keys that a block of queries sees.

    Differentiable, in reverse mode, in `q`, `k`, `v` and `sinks`.

    Args:
        q: [B, T, H, Dqk], float32 or bfloat16. Keys and values are cast to its dtype.
        k: [B, S, Hkv, Dqk]. Query head h uses KV head h // (H / Hkv).
        v: [B, S, Hkv, Dv].
        first: [B, T], the index of the first key that each query sees.
        last: [B, T], and of the last. A query that sees no key gives zeros.
        key_reach: [B, S]. Hides key j from the queries whose `last` is `key_reach[j]` or more.
        sinks: [H], for each head an extra softmax logit that has no value.
        block: The most queries, and keys, in one grid step. A multiple of 128, except in the interpreter.
        interpret: Runs in Pallas's interpreter, on any device. For tests.

    Returns:
        [B, T, H, Dv] in the dtype of `q`.

    Raises:
        ValueError: A shape, the dtype of `q` or `block` is not as described.
    """
    _attention.check_block(block, interpret)
    k, v, first, last, key_reach, sinks = _operands(q, k, v, first, last, key_reach, sinks)
    length, keys = q.shape[1], k.shape[1]
    blocks = _attention.fitted_block(length, block), _attention.fitted_block(keys, block)
    more_queries, more_keys = -length % blocks[0], -keys % blocks[1]
    first, last = time_last(first, 0, more_queries), time_last(last, 0, more_queries, fill=-1)
    key_reach = None if key_reach is None else time_last(key_reach, 0, more_keys)
    out = _flash.attend(
        _flash.Attention("span_attention", interpret),
        _Spans.of(first, last, key_reach, keys, blocks),
        (jnp.stack([first, last], axis=1), None if key_reach is None else key_reach[:, :, None]),
        time_last(q, 0, more_queries),
        time_last(k, 0, more_keys),
        time_last(v, 0, more_keys),
        sinks,
    )
    return jnp.moveaxis(out[..., :length], -1, 1)


def span_attention_reference(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    first: jax.Array,
    last: jax.Array,
    key_reach: jax.Array | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """The reference for `span_attention`, on any device. It computes in float32, with all T × S logits."""
    k, v, first, last, key_reach, sinks = _operands(q, k, v, first, last, key_reach, sinks)
    key = jnp.arange(k.shape[1])
    visible = (first[:, :, None] <= key) & (key <= last[:, :, None])
    if key_reach is not None:
        visible &= last[:, :, None] < key_reach[:, None, :]
    return _attention.masked_attention(q, k, v, visible, sinks)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Spans:
    """A `_flash.Mask` with three integers for each block. Tables are flat, as scalar memory pads matrices."""

    first_keys: jax.Array  # For each block of queries: the first and last block of keys that it sees,
    last_keys: jax.Array
    least_last: jax.Array  # and the smallest `last` of its queries.
    first_queries: jax.Array  # For each block of keys: the first and last block of queries that sees it,
    last_queries: jax.Array
    most_reach: jax.Array  # and the largest `key_reach` of its keys.
    blocks: tuple[int, int] = jax.tree.static()
    counts: tuple[int, int] = jax.tree.static()  # Blocks of queries, and of keys, in a row.
    keys: int = jax.tree.static()  # The number of real keys. Later ones are padding.

    @classmethod
    def of(
        cls, first: jax.Array, last: jax.Array, reach: jax.Array | None, keys: int, blocks: tuple[int, int]
    ) -> "_Spans":
        batch, counts = first.shape[0], (first.shape[1] // blocks[0], -(-keys // blocks[1]))
        first, last = (x.reshape(batch, counts[0], -1) for x in (first, last))
        real = jnp.maximum(first, 0) <= jnp.minimum(last, keys - 1)
        least_first, least_last = (x.min(axis=2, where=real, initial=_FAR - 1) for x in (first, last))
        most_last = last.max(axis=2, where=real, initial=-1)
        reach = jnp.full((batch, counts[1]), _FAR) if reach is None else reach
        most_reach = reach.reshape(batch, counts[1], -1).max(axis=2)

        # Whether each tile may be visible. Only its row and column extents reach scalar memory.
        starts = jnp.arange(counts[1]) * blocks[1]
        meets = (least_first[:, :, None] < starts + blocks[1]) & (starts <= most_last[:, :, None])
        meets &= least_last[:, :, None] < most_reach[:, None, :]

        def extent(axis: int) -> tuple[jax.Array, jax.Array]:
            index = lax.broadcasted_iota(jnp.int32, meets.shape, axis)
            end = index.max(axis, where=meets, initial=-1)
            return jnp.where(end < 0, 0, index.min(axis, where=meets, initial=_FAR)).ravel(), end.ravel()

        of_queries, of_keys = (*extent(2), least_last.ravel()), (*extent(1), most_reach.ravel())
        return cls(*of_queries, *of_keys, blocks, counts, keys)

    def longest_ranges(self) -> tuple[jax.Array, jax.Array]:
        keys, queries = self.last_keys - self.first_keys, self.last_queries - self.first_queries
        return keys.max(initial=0) + 1, queries.max(initial=0) + 1

    def key_range(self, row: Index, i: Index) -> tuple[Index, Index]:
        at = row * self.counts[0] + i
        return self.first_keys[at], self.last_keys[at]

    def query_range(self, row: Index, j: Index) -> tuple[Index, Index]:
        at = row * self.counts[1] + j
        return self.first_queries[at], self.last_queries[at]

    def meets(self, row: Index, i: Index, j: Index) -> jax.Array:
        first, last = self.key_range(row, i)
        reaches = self.least_last[row * self.counts[0] + i] < self.most_reach[row * self.counts[1] + j]
        return (first <= j) & (j <= last) & reaches

    def visible(self, i: Index, j: Index, query_marks: Any, key_marks: Any) -> jax.Array:
        first, last = query_marks[:1], query_marks[1:]
        key = j * self.blocks[1] + lax.broadcasted_iota(jnp.int32, self.blocks[::-1], 0)
        within = (first <= key) & (key <= jnp.minimum(last, self.keys - 1))
        return within if key_marks is None else within & (last < key_marks[...])


def _operands(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    first: jax.Array,
    last: jax.Array,
    key_reach: jax.Array | None,
    sinks: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array | None, jax.Array]:
    """Checks the arguments, and returns all but `q` in the kernel's dtypes."""
    _attention.check_heads(q, k, v)
    k, v = _attention.keys_and_values(q, k, v, k.shape[1])
    first = _attention.integers("first", first, q.shape[:2])
    last = _attention.integers("last", last, q.shape[:2])
    if key_reach is not None:
        key_reach = _attention.integers("key_reach", key_reach, k.shape[:2])
    return k, v, first, last, key_reach, _attention.sink_logits(sinks, q.shape[2])
