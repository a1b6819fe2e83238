"""Which tokens of a packed row belong together."""

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mimo_jax.shapes import AnyArray


@flax.struct.dataclass
class Layout:
    """Contexts packed end to end. Query i sees key j if j ≤ i < reach[j] (see `visibility`).

    Ordinarily `reach` is the end of a token's own context, and so doubles as a segment id. When
    contexts share a prefix, the row holds that prefix once, followed by each of the continuations
    (a trie, depth first), and the prefix reaches to the end of the last one.
    """

    positions: Int[AnyArray, "B T"]  # Within the token's context; -1 marks padding.
    reach: Int[AnyArray, "B T"]
    shared: bool = flax.struct.field(pytree_node=False, default=False)  # Whether prefixes may be shared.

    @classmethod
    def causal(cls, shape: tuple[int, ...]) -> "Layout":
        """The layout in which each row holds one context."""
        return cls(jnp.broadcast_to(jnp.arange(shape[1]), shape), jnp.full(shape, shape[1]))

    @property
    def real(self) -> Bool[Array, "B T"]:
        return self.positions >= 0
