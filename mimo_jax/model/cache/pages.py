"""The cache of global attention.

Along the context axis, C devices share each page: position p lies on device p mod C, as its token p // C.
"""

import functools
from typing import Self

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model import softmax, visibility
from mimo_jax.model.backends import Platform
from mimo_jax.model.cache import stored
from mimo_jax.model.cache.stored import KV, Cursor
from mimo_jax.model.config import AttentionConfig
from mimo_jax.model.execution import Execution, from_storage
from mimo_jax.sizes import ceil_div

_TILE = 8  # XLA's path looks for shared pages among this many neighbouring rows.


def page_size(execution: Execution) -> int:
    """The tokens of one page, over all the devices that share it."""
    return execution.tuning.page_size * execution.shards("cached_tokens")


def _own_tokens(before: Array, execution: Execution) -> Array:
    """How many of the positions below `before` this device holds."""
    devices = execution.shards("cached_tokens")
    return before if devices == 1 else (before + devices - 1 - execution.index("cached_tokens")) // devices


def _shared_prefix(cursor: Cursor, size: int) -> Cursor:
    """For each tile of rows, the longest prefix of full pages that all its non-empty rows share."""
    lengths, tables = (x.reshape(-1, _TILE, *x.shape[1:]) for x in cursor)
    longest = jnp.take_along_axis(tables, lengths.argmax(axis=1)[:, None, None], axis=1)
    full = jnp.arange(tables.shape[2]) < lengths[..., None] // size
    common = jnp.all((tables == longest) & full | (lengths == 0)[..., None], axis=1) & full.any(axis=1)
    first_other = jnp.where(common, tables.shape[2], jnp.arange(tables.shape[2])).min(axis=1)
    return Cursor(first_other * size, longest[:, 0])


@flax.struct.dataclass
class Pages:
    """A pool of pages, which rows reach through their page tables and may share."""

    kv: KV  # [layers pages heads tokens width]

    @classmethod
    def empty(
        cls, config: AttentionConfig, layers: int, pages: int, dtype: jnp.dtype, execution: Execution
    ) -> Self:
        return cls(stored.allocate(config, layers, pages, execution.tuning.page_size, dtype, execution))

    @property
    def size(self) -> int:
        """The tokens that this device holds of each page."""
        return self.kv.k.shape[3]

    def attend(
        self,
        q: Float[Array, "B K G T D"],
        own: softmax.Piece,
        layer: Array,
        cursor: Cursor,
        window: int | None,
        execution: Execution,
        attend: softmax.Attend = softmax.attend,
    ) -> softmax.Piece:
        """Merges attention over the cached keys into `own`, which is replicated over the context axis."""
        assert window is None
        cursor = cursor._replace(lengths=_own_tokens(cursor.lengths, execution))
        if execution.shards("cached_tokens") > 1:
            first = execution.index("cached_tokens") == 0  # The others' copies must add nothing.
            own = own._replace(mass=own.mass * first, values=own.values * first)
        if kernel := execution.backend(q.dtype).paged_attention:
            piece = softmax.merge(own, kernel(q, self.kv, layer, cursor, own.values.shape[-1]))
        else:
            piece = self._read_in_tiles(q, own, layer, cursor, execution.tuning, attend)
        return softmax.merge_devices(piece, execution, "cached_tokens")

    def _read_in_tiles(
        self,
        q: Array,
        own: softmax.Piece,
        layer: Array,
        cursor: Cursor,
        tuning: Platform,
        attend: softmax.Attend,
    ) -> softmax.Piece:
        """XLA's path. Its work grows with the longest row, not with the page table's width.

        Neighbouring rows often have the same prompt. Pages that a whole tile of rows shares are read once.
        """
        tile_read, row_read, read = tuning.tile_read, tuning.row_read, functools.partial(self._read, attend)
        if len(q) % _TILE or (tuning.costly_launches and cursor.pages.shape[1] * self.size <= row_read):
            return read(q, own, layer, cursor, jnp.zeros_like(cursor.lengths), tile_read)
        shared = _shared_prefix(cursor, self.size)

        def tiled(x: Array) -> Array:  # [B K G ...] → [B/tile K tile·G ...]
            x = x.reshape(-1, _TILE, *x.shape[1:]).swapaxes(1, 2)
            return x.reshape(*x.shape[:2], -1, *x.shape[4:])

        def untiled(x: Array) -> Array:
            x = x.reshape(*x.shape[:2], _TILE, -1, *x.shape[3:]).swapaxes(1, 2)
            return x.reshape(-1, *x.shape[2:])

        piece = read(
            tiled(q), jax.tree.map(tiled, own), layer, shared, jnp.zeros_like(shared.lengths), tile_read
        )
        return read(
            q, jax.tree.map(untiled, piece), layer, cursor, jnp.repeat(shared.lengths, _TILE), row_read
        )

    def _read(
        self,
        attend: softmax.Attend,
        q: Array,
        piece: softmax.Piece,
        layer: Array,
        cursor: Cursor,
        starts: Int[Array, "B"],
        span: int,
    ) -> softmax.Piece:
        """Merges in each row's keys from `starts`, where a page begins, up to its length."""
        batch, heads = q.shape[:2]
        span = min(span, cursor.pages.shape[1] * self.size)

        def read(step: Array, piece: softmax.Piece) -> softmax.Piece:
            positions = starts[:, None] + step * span + jnp.arange(span)
            pages = jnp.take_along_axis(
                cursor.pages, positions[:, :: self.size] // self.size, axis=1, mode="clip"
            )
            index = (layer, pages[:, None], jnp.arange(heads)[:, None])
            k, v = (
                x.at[index].get(mode="promise_in_bounds").reshape(batch, heads, span, -1) for x in self.kv
            )
            visible = visibility.in_pages(cursor.lengths, positions)
            return softmax.merge(piece, attend(q, from_storage(k), from_storage(v), visible))

        return jax.lax.fori_loop(0, ceil_div(jnp.max(cursor.lengths - starts), span), read, piece)

    def commit(self, new: KV, cursor: Cursor, counts: Int[Array, "B"], execution: Execution) -> Self:
        """Appends the first `counts` of each row's new tokens [L B T K D]."""
        size, devices = self.size, execution.shards("cached_tokens")
        steps = jnp.arange(new.k.shape[2])
        positions = cursor.lengths[:, None] + steps
        keep = (steps < counts[:, None]) & (positions % devices == execution.index("cached_tokens"))
        pages = jnp.take_along_axis(cursor.pages, positions // (devices * size), axis=1, mode="clip")
        return type(self)(stored.write(self.kv, new, pages, positions // devices % size, keep))

    def fork(self, sources: Int[Array, "N"], targets: Int[Array, "N"]) -> Self:
        """Copies pages: a row that shares a prompt needs its own copy of the last, partly filled one."""
        layers = jnp.arange(self.kv.k.shape[0])[:, None]
        return jax.tree.map(lambda x: x.at[layers, targets].set(x[layers, sources], mode="drop"), self)
