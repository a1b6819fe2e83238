"""How rings and pages hold keys and values.

For XLA a cache is [layers rows K tokens D]. For the Pallas kernels it is [layers rows 1 tokens K·D], with
the last axis padded to whole lanes: a TPU would pad each 192-wide key to 256, or transpose the whole cache.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.model.config import AttentionConfig
from mimo_jax.model.execution import Execution, from_storage
from mimo_jax.shapes import AnyArray
from mimo_jax.sizes import round_up
from pallas_kernels.decode_attention import LANES


class KV(NamedTuple):
    k: Float[Array, "..."]
    v: Float[Array, "..."]


class Cursor(NamedTuple):
    """How much of each row is cached, and in which pages."""

    lengths: Int[AnyArray, "B"]  # Tokens already committed.
    pages: Int[AnyArray, "B pages"]  # The page table.


def allocate(
    config: AttentionConfig, layers: int, rows: int, size: int, dtype: jnp.dtype, execution: Execution
) -> KV:
    def zeros(dim: int) -> Array:
        if execution.backend(dtype).flat_caches:
            return jnp.zeros((layers, rows, 1, size, round_up(config.kv_heads * dim, LANES)), dtype)
        return jnp.zeros((layers, rows, config.kv_heads, size, dim), dtype)

    return execution.to_storage(KV(zeros(config.qk_dim), zeros(config.v_dim)))


def write(
    stored: KV, new: KV, rows: Int[Array, "#B #T"], offsets: Int[Array, "B T"], keep: Bool[Array, "B T"]
) -> KV:
    """Scatters `new` [L B T K D] into `stored`."""
    layers, _, heads, size, _ = stored.k.shape
    offsets = jnp.where(keep, offsets, size)  # Out of bounds, and so dropped.
    # Indexing every leading axis lets XLA update in place, without transposing the cache.
    index = (jnp.arange(layers)[:, None, None, None], rows[..., None], jnp.arange(heads), offsets[..., None])

    def scatter(old: Array, x: Array) -> Array:
        x = x.view(old.dtype).reshape(*x.shape[:3], heads, -1)
        return old.at[index].set(jnp.pad(x, [(0, 0)] * 4 + [(0, old.shape[4] - x.shape[4])]), mode="drop")

    return jax.tree.map(scatter, stored, new)


def by_head(x: Array, heads: int, dim: int) -> Float[Array, "B S K D"]:
    """Converts one layer's rows from either stored layout to the model's."""
    x = from_storage(x).swapaxes(1, 2)
    return x[..., : heads * dim // x.shape[2]].reshape(*x.shape[:2], heads, dim)
