"""The end of each sequence: the hidden states that drafts start from, or the tokens that a pointer copies."""

from typing import Self

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model.cache import Cursor


@flax.struct.dataclass
class Tail:
    """The sampler stores and moves it together with the rings. Each device holds a shard of the width."""

    states: Float[Array, "depths rows D"]  # Oldest first. Those from before a sequence's start are stale.

    def read(self, rows: int) -> Float[Array, "B depths D"]:
        return self.states[:, :rows].swapaxes(0, 1)

    def commit(self, new: Float[Array, "B T D"], cursor: Cursor, counts: Int[Array, "B"]) -> Self:
        """Appends the first `counts` of each row's new states."""
        states = jnp.concatenate([self.read(len(new)), new], axis=1)
        newest = counts[:, None] + jnp.arange(len(self.states))
        kept = jnp.take_along_axis(states, newest[..., None], axis=1)
        return type(self)(self.states.at[:, : len(new)].set(kept.swapaxes(0, 1)))
