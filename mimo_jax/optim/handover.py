"""Carries Muown's row state from one stage to the next, as the report does from SFT to RL (section 5.1)."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from mimo_jax.errors import UserError
from mimo_jax.optim.rules import Rows


def row_state(state: optax.OptState) -> dict[str, Any]:
    """Extracts Muown's row state from any Optax `state`.

    Returns:
        Nested dicts, keyed by `g`, `n`, `m`, `v` or `t` and then by a matrix's path. Each array has its
        matrix's shape, with size 1 along the input axis. The result is empty if `state` has no Muown.
    """
    tree: dict[str, Any] = {}
    for rows in filter(_is_rows, jax.tree.leaves(state, is_leaf=_is_rows)):
        for (*parents, name), leaf in _by_path(rows).items():
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = leaf
    return tree


def with_row_state(state: optax.OptState, rows: Mapping[str, Any]) -> optax.OptState:
    """Replaces Muown's row state in an Optax state.

    Args:
        state: The new stage's optimizer state.
        rows: What `row_state` returned. Each array is sharded like the one that it replaces.

    Returns:
        `state` with these rows. Its schedule, momentum, AdamW leaves and any other rows are unchanged.

    Raises:
        UserError: The rows are another model's: a shape differs, or no name matches.
    """
    carried = _by_path(rows)

    def replace_leaf(path: jax.tree_util.KeyPath, fresh: Array) -> Array:
        names = _names(path)
        if names not in carried:
            return fresh
        old = carried[names]
        if old.shape != fresh.shape:
            raise UserError(
                f"Muown's row state {'/'.join(names)} has shape {old.shape} but this model needs "
                f"{fresh.shape}; carry it only between stages of one model"
            )
        if isinstance(fresh, jax.core.Tracer):
            return jnp.asarray(old, fresh.dtype)
        return jax.device_put(old.astype(fresh.dtype), fresh.sharding)

    def replace(node: Any) -> Any:
        if not _is_rows(node):
            return node
        wanted = _by_path(node)
        if carried and wanted and carried.keys().isdisjoint(wanted):
            raise UserError(
                "Muown's row state names none of this model's matrices; "
                "carry it only between stages of one model"
            )
        return jax.tree.map_with_path(replace_leaf, node)

    return jax.tree.map(replace, state, is_leaf=_is_rows)


def carry_row_state(new_state: optax.OptState, old_state: optax.OptState) -> optax.OptState:
    """`with_row_state`, given the rows of `old_state`. It changes nothing unless both states use Muown."""
    return with_row_state(new_state, row_state(old_state))


def _is_rows(node: object) -> bool:
    return isinstance(node, Rows)


def _names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _by_path(tree: PyTree) -> dict[tuple[str, ...], Array]:
    return {_names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
