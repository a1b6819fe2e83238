"""The cache of window attention."""

from typing import Self

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.model import softmax, visibility
from mimo_jax.model.cache import stored
from mimo_jax.model.cache.stored import KV, Cursor
from mimo_jax.model.config import AttentionConfig
from mimo_jax.model.execution import Execution, from_storage


@flax.struct.dataclass
class Ring:
    """A ring buffer for each row, with position p at index p mod size. A batch of B uses the first B rows."""

    kv: KV  # [layers rows heads size width]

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
        size = min(config.window or limit, limit)
        if ring_size := execution.backend(dtype).ring_size:
            # A query's own key is never cached, so a ring of 128 serves a window of 129.
            size = ring_size(size - 1 if size == config.window else size)
        return cls(stored.allocate(config, layers, rows, size, dtype, execution))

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
        execution: Execution,
        attend: softmax.Attend = softmax.attend,
    ) -> softmax.Piece:
        """Merges attention over the cached keys into `own`. The queries come right after those keys."""
        window = window or self.size + q.shape[3]
        if kernel := execution.backend(q.dtype).ring_attention:
            return softmax.merge(own, kernel(q, self.kv, layer, cursor, own.values.shape[-1], window))
        visible = visibility.in_ring(cursor.lengths, self.size, q.shape[3], window)
        k, v = from_storage(jax.tree.map(lambda x: x[layer, : len(q)], self.kv))
        return softmax.merge(own, attend(q, k, v, visible))

    def in_order(self, layer: Array, cursor: Cursor, like: KV) -> tuple[Array, Array, Bool[Array, "B size"]]:
        """Keys and values [B size K D] from oldest to newest, shaped as `like`, and a mask of real ones."""
        positions = cursor.lengths[:, None] + jnp.arange(-self.size, 0)
        index = (positions % self.size)[:, None, :, None]
        k, v = (
            stored.by_head(jnp.take_along_axis(x[layer, : len(index)], index, axis=2), *new.shape[2:])
            for x, new in zip(self.kv, like, strict=True)
        )
        return k, v, positions >= 0

    def commit(self, new: KV, cursor: Cursor, counts: Int[Array, "B"]) -> Self:
        """Appends the first `counts` of each row's new tokens [L B T K D]."""
        steps, counts = jnp.arange(new.k.shape[2]), counts[:, None]
        keep = (steps < counts) & (steps >= counts - self.size)
        offsets = (cursor.lengths[:, None] + steps) % self.size
        return type(self)(stored.write(self.kv, new, jnp.arange(len(counts))[:, None], offsets, keep))
