"""Decode state for each kind of layer: a ring for window attention, pages for global attention.

The model only reads a cache, and returns the new keys and values beside its output. `commit` then
writes those of the tokens that are kept, so a rejected draft never has to be undone.
"""

from typing import NamedTuple, Self

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.model import softmax
from mimo_jax.model.config import AttentionConfig
from mimo_jax.model.execution import Execution, from_storage
from mimo_jax.shapes import AnyArray

PAGE_SIZE = 16
_ROW_READ = 32  # Keys read at a time by each row,
_TILE_READ = 128  # and by each tile of rows that share them.
_TILE = 8


class KV(NamedTuple):
    k: Float[Array, "..."]
    v: Float[Array, "..."]


class Cursor(NamedTuple):
    """Where each row of a batch stands in the cache."""

    lengths: Int[AnyArray, "B"]  # Tokens already committed.
    pages: Int[AnyArray, "B pages"]  # The page table.


def _shared_prefix(cursor: Cursor) -> Cursor:
    """For each tile of rows, the full pages that all of its rows that hold anything begin with."""
    lengths, tables = (x.reshape(-1, _TILE, *x.shape[1:]) for x in cursor)
    longest = jnp.take_along_axis(tables, lengths.argmax(axis=1)[:, None, None], axis=1)
    full = jnp.arange(tables.shape[2]) < lengths[..., None] // PAGE_SIZE
    common = jnp.all((tables == longest) & full | (lengths == 0)[..., None], axis=1) & full.any(axis=1)
    first_other = jnp.where(common, tables.shape[2], jnp.arange(tables.shape[2])).min(axis=1)
    return Cursor(first_other * PAGE_SIZE, longest[:, 0])


def _allocate(
    config: AttentionConfig, layers: int, rows: int, size: int, dtype: jnp.dtype, execution: Execution
) -> KV:
    shape = (layers, rows, config.kv_heads, size)
    return execution.to_storage(KV(*(jnp.zeros((*shape, d), dtype) for d in (config.qk_dim, config.v_dim))))


def _write(
    stored: KV, new: KV, rows: Int[Array, "#B #T"], offsets: Int[Array, "B T"], keep: Bool[Array, "B T"]
) -> KV:
    """Scatters `new` [L B T K D] into `stored` [L rows K size D]."""
    layers, _, heads, size, _ = stored.k.shape
    offsets = jnp.where(keep, offsets, size)  # Out of bounds, and so dropped.
    # Indexing every leading axis lets XLA update in place, without transposing the cache.
    index = (jnp.arange(layers)[:, None, None, None], rows[..., None], jnp.arange(heads), offsets[..., None])
    return jax.tree.map(lambda old, x: old.at[index].set(x.view(old.dtype), mode="drop"), stored, new)


@flax.struct.dataclass
class Ring:
    """The latest tokens of each row; position p lies at p mod size."""

    kv: KV  # [layers rows K size D]

    @classmethod
    def empty(
        cls,
        config: AttentionConfig,
        layers: int,
        rows: int,
        limit: int,
        dtype: jnp.dtype,
        execution: Execution,
    ) -> Self:
        return cls(_allocate(config, layers, rows, min(config.window or limit, limit), dtype, execution))

    @property
    def size(self) -> int:
        return self.kv.k.shape[3]

    def attend(
        self,
        q: Float[Array, "B K G T D"],
        own: softmax.Piece,
        layer: Array,
        cursor: Cursor,
        window: int | None,
    ) -> softmax.Piece:
        """Adds the cached keys to `own`, for queries that follow them directly."""
        newest = cursor.lengths[:, None] - 1
        age = (newest - jnp.arange(self.size)) % self.size
        visible = (age <= newest)[:, None]
        if window is not None:
            visible = visible & (age[:, None] + jnp.arange(1, q.shape[3] + 1)[:, None] < window)
        k, v = from_storage(jax.tree.map(lambda x: x[layer], self.kv))
        return softmax.merge(own, softmax.attend(q, k, v, visible))

    def in_order(self, layer: Array, cursor: Cursor) -> tuple[Array, Array, Bool[Array, "B size"]]:
        """Keys and values [B size K D] from oldest to newest, and which of them exist."""
        positions = cursor.lengths[:, None] + jnp.arange(-self.size, 0)
        index = (positions % self.size)[:, None, :, None]
        k, v = (jnp.take_along_axis(x[layer], index, axis=2).swapaxes(1, 2) for x in self.kv)
        return from_storage(k), from_storage(v), positions >= 0

    def commit(self, new: KV, cursor: Cursor, counts: Int[Array, "B"]) -> Self:
        """Appends the first `counts` of each row's new tokens [L B T K D]."""
        steps, counts = jnp.arange(new.k.shape[2]), counts[:, None]
        keep = (steps < counts) & (steps >= counts - self.size)
        offsets = (cursor.lengths[:, None] + steps) % self.size
        return type(self)(_write(self.kv, new, jnp.arange(len(counts))[:, None], offsets, keep))

    def fork(self, source: Self, rows: Int[Array, "B"]) -> Self:
        """Each row takes over the row of `source` that `rows` names; -1 leaves it as it is."""
        chosen = (rows >= 0)[:, None, None, None]
        return jax.tree.map(lambda old, new: jnp.where(chosen, new[:, rows], old), self, source)


@flax.struct.dataclass
class Pages:
    """A pool of pages, which rows reach through their page tables and may share."""

    kv: KV  # [layers pages K PAGE_SIZE D]

    @classmethod
    def empty(
        cls, config: AttentionConfig, layers: int, pages: int, dtype: jnp.dtype, execution: Execution
    ) -> Self:
        return cls(_allocate(config, layers, pages, PAGE_SIZE, dtype, execution))

    def attend(
        self,
        q: Float[Array, "B K G T D"],
        own: softmax.Piece,
        layer: Array,
        cursor: Cursor,
        window: int | None,
    ) -> softmax.Piece:
        """Adds the cached keys to `own`. The work follows the longest row, not the table's width.

        Neighbouring rows are often one group. Pages that a whole tile of them shares are read once.
        """
        if len(q) % _TILE:
            return self._read(q, own, layer, cursor, jnp.zeros_like(cursor.lengths), _TILE_READ)
        shared = _shared_prefix(cursor)

        def tiled(x: Array) -> Array:  # [B K G ...] → [B/tile K tile·G ...]
            x = x.reshape(-1, _TILE, *x.shape[1:]).swapaxes(1, 2)
            return x.reshape(*x.shape[:2], -1, *x.shape[4:])

        def untiled(x: Array) -> Array:
            x = x.reshape(*x.shape[:2], _TILE, -1, *x.shape[3:]).swapaxes(1, 2)
            return x.reshape(-1, *x.shape[2:])

        piece = self._read(
            tiled(q), jax.tree.map(tiled, own), layer, shared, jnp.zeros_like(shared.lengths), _TILE_READ
        )
        return self._read(
            q, jax.tree.map(untiled, piece), layer, cursor, jnp.repeat(shared.lengths, _TILE), _ROW_READ
        )

    def _read(
        self, q: Array, piece: softmax.Piece, layer: Array, cursor: Cursor, starts: Int[Array, "B"], span: int
    ) -> softmax.Piece:
        """Merges in each row's keys from `starts`, where a page begins, up to its length."""
        batch, heads = q.shape[:2]
        span = min(span, cursor.pages.shape[1] * PAGE_SIZE)

        def read(step: Array, piece: softmax.Piece) -> softmax.Piece:
            positions = starts[:, None] + step * span + jnp.arange(span)
            pages = jnp.take_along_axis(
                cursor.pages, positions[:, ::PAGE_SIZE] // PAGE_SIZE, axis=1, mode="clip"
            )
            index = (layer, pages[:, None], jnp.arange(heads)[:, None])
            k, v = (
                x.at[index].get(mode="promise_in_bounds").reshape(batch, heads, span, -1) for x in self.kv
            )
            visible = (positions < cursor.lengths[:, None])[:, None]
            return softmax.merge(piece, softmax.attend(q, from_storage(k), from_storage(v), visible))

        return jax.lax.fori_loop(0, -(-jnp.max(cursor.lengths - starts) // span), read, piece)

    def commit(self, new: KV, cursor: Cursor, counts: Int[Array, "B"]) -> Self:
        """Appends the first `counts` of each row's new tokens [L B T K D]."""
        steps = jnp.arange(new.k.shape[2])
        positions = cursor.lengths[:, None] + steps
        pages = jnp.take_along_axis(cursor.pages, positions // PAGE_SIZE, axis=1, mode="clip")
        return type(self)(_write(self.kv, new, pages, positions % PAGE_SIZE, steps < counts[:, None]))

    def fork(self, sources: Int[Array, "N"], targets: Int[Array, "N"]) -> Self:
        """Copies pages: a row that shares a prompt needs its own copy of the last, partly filled one."""
        layers = jnp.arange(self.kv.k.shape[0])[:, None]
        return jax.tree.map(lambda x: x.at[layers, targets].set(x[layers, sources], mode="drop"), self)


Caches = dict[str, Ring | Pages]  # By kind of layer.
