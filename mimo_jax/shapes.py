"""Pieces of arrays, arrays as shapes alone, and a type for arrays on either side of a jitted call."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

AnyArray: TypeAlias = Any  # NumPy on the host, JAX inside a program.


def padded(x: jax.Array, axis: int, unit: int, fill: int = 0) -> jax.Array:
    """With `fill` after the end of `axis`, up to a multiple of `unit`."""
    widths = [(0, -size % unit if at == axis else 0) for at, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=fill)


def in_pieces(x: jax.Array, axis: int, size: int, fill: int = 0) -> jax.Array:
    """[... length ...] → [pieces ... size ...], with the last piece padded."""
    x = padded(x, axis, size, fill)
    return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), axis, 0)


def rejoined(x: jax.Array, axis: int, length: int) -> jax.Array:
    """Undoes `in_pieces`."""
    x = jax.lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)
    return jax.lax.slice_in_dim(x, 0, length, axis=axis)


def bytes_of(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def laid_out(tree: Any, layouts: Any) -> Any:
    """The shapes and types of `tree`'s arrays, with these shardings. `layouts` may be a prefix of it."""
    return jax.tree.map(
        lambda x, layout: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout),
        tree,
        jax.tree.broadcast(layouts, tree),
    )
