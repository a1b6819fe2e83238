"""Arrays between the hosts' memory and devices that may belong to several processes."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def place(tree: Any, shardings: Any) -> Any:
    """Makes global arrays of NumPy arrays that every process has. `shardings` may be a prefix of `tree`.

    A process looks only at the pieces that its devices hold, so a leaf may be a `cluster.pieces.Pieces`.
    """
    if jax.process_count() == 1:
        return jax.device_put(tree, shardings)

    def put(x: Any, sharding: jax.sharding.Sharding) -> jax.Array:
        return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])

    return jax.tree.map(put, tree, jax.tree.broadcast(shardings, tree))


def fetch(tree: Any) -> Any:
    """Copies global arrays whole to every process's NumPy. All processes must call it together."""
    leaves = jax.tree.leaves(tree)
    if not all(leaf.is_fully_addressable or leaf.is_fully_replicated for leaf in leaves):
        tree = jax.jit(_same, out_shardings=NamedSharding(leaves[0].sharding.mesh, PartitionSpec()))(tree)
    return jax.device_get(tree)


def _same(tree: Any) -> Any:
    return tree
