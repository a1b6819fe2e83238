"""The cache of gated DeltaNet layers. Its size does not depend on the length."""

from typing import NamedTuple, Self

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model import delta_rule
from mimo_jax.model.cache.stored import Cursor
from mimo_jax.model.config import DeltaConfig


class Carried(NamedTuple):
    """The recurrent state of one layer, which sums up all earlier tokens."""

    state: Float[Array, "B H K V"]
    history: Float[Array, "B taps-1 channels"]  # The convolution's latest inputs, oldest first.

    @classmethod
    def empty(cls, config: DeltaConfig, rows: int) -> Self:
        state = jnp.zeros((rows, config.value_heads, config.key_dim, config.value_dim))
        return cls(state, jnp.zeros((rows, config.conv_taps - 1, config.channels)))


class Writes(NamedTuple):
    """The updates that new tokens make to `Carried`. In a decode step they are far smaller than it."""

    k: Float[Array, "*L B H T K"]
    u: Float[Array, "*L B H T V"]
    g: Float[Array, "*L B H T"]
    inputs: Float[Array, "*L B T channels"]


@flax.struct.dataclass
class Memory:
    """A batch of B uses the first B rows. No row is ever reset, since position 0 ignores the state."""

    state: Float[Array, "layers rows H K V"]
    history: Float[Array, "layers rows 1 taps-1 channels"]  # The third axis is the one that devices split.

    @classmethod
    def empty(cls, config: DeltaConfig, layers: int, rows: int) -> Self:
        state, history = (jnp.zeros((layers, *x.shape)) for x in Carried.empty(config, rows))
        return cls(state, history[:, :, None])

    def read(self, layer: Array, rows: int) -> Carried:
        return Carried(self.state[layer, :rows], self.history[layer, :rows, 0])

    def commit(self, new: Writes, cursor: Cursor, counts: Int[Array, "B"]) -> Self:
        """Advances the states by the first `counts` of each row's new tokens."""
        rows, kept = len(counts), (jnp.arange(new.g.shape[-1]) < counts[:, None])[:, None]
        u, g = jnp.where(kept[..., None], new.u, 0), jnp.where(kept, new.g, 0)
        state = delta_rule.advanced(self.state[:, :rows], new.k, u, g)
        inputs = jnp.concatenate([self.history[:, :rows, 0], new.inputs.astype(jnp.float32)], axis=2)
        latest = counts[:, None] + jnp.arange(self.history.shape[3])
        history = jnp.take_along_axis(inputs, latest[None, :, :, None], axis=2, mode="clip")
        return jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, 0, axis=1),
            self,
            type(self)(state, history[:, :, None]),
        )
