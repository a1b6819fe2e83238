"""Context parallelism: the exchanges between devices that each hold one contiguous shard of every row.

Report, section 6.4. The backward pass runs the same exchanges in reverse.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model.execution import Execution


def halo(tokens: Any, size: int, execution: Execution) -> Any:
    """Fetches up to `size` tokens that precede this shard, for arrays [B T ...]. Before the row they are 0.

    They come from the neighbour, and from shards further back only if one is shorter than `size`.
    """
    length = jax.tree.leaves(tokens)[0].shape[1]
    parts = [jax.tree.map(lambda x: x[:, :0], tokens)]
    with jax.named_scope("halo"):
        for hops, done in zip(range(1, execution.shards("sequence")), range(0, size, length), strict=False):
            tail = jax.tree.map(lambda x, count=size - done: x[:, -count:], tokens)
            parts.insert(0, execution.send(tail, "sequence", functools.partial(operator.add, hops)))
    return joined(*parts)


def joined(*parts: Any) -> Any:
    return jax.tree.map(lambda *xs: jnp.concatenate(xs, axis=1), *parts)


def row_indices(length: int, execution: Execution) -> Int[Array, "T"]:
    """The indices of this shard's tokens in the whole row."""
    return execution.index("sequence") * length + jnp.arange(length)


def balanced(
    attend: Callable[[Any], Float[Array, "B T H V"]], queries: Any, execution: Execution
) -> Float[Array, "B T H V"]:
    """`attend(queries)`, with the work of causal attention spread evenly.

    Later queries see more keys. Shard s trades its second half with shard n−1−s, so that each has one
    early and one late half, and then trades the results back.
    """
    last = execution.shards("sequence") - 1

    def traded(x: Array) -> Array:
        kept, sent = jnp.split(x, [x.shape[1] // 2], axis=1)
        with jax.named_scope("balance"):
            return joined(kept, execution.send(sent, "sequence", lambda shard: last - shard))

    return traded(attend(jax.tree.map(traded, queries)))
