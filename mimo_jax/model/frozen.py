"""Lets a hand-written backward pass skip the gradients of frozen weights.

The compiler drops a gradient that nothing reads, but not one that nested loops carry. So the backward passes
that are loops ask which gradients are wanted. A weight is frozen if the caller does not differentiate by it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.interpreters import ad


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Wanted:
    """For each leaf of a tree, whether its gradient is wanted."""

    flags: tuple[bool, ...]

    def select(self, tree: Any) -> Any:
        """`tree`, with None in place of the frozen leaves."""
        leaves, structure = jax.tree.flatten(tree)
        kept = [x if flag else None for x, flag in zip(leaves, self.flags, strict=True)]
        return jax.tree.unflatten(structure, kept)

    def by_key(self, tree: dict[str, Any]) -> dict[str, "Wanted"]:
        flags = jax.tree.unflatten(jax.tree.structure(tree), self.flags)
        return {key: Wanted(tuple(jax.tree.leaves(own))) for key, own in flags.items()}


def overlaid(tree: Any, part: Any) -> Any:
    """`tree`, with the leaves of `part` where those are not None."""
    return jax.tree.map(lambda old, new: old if new is None else new, tree, part)


def sparing_vjp(
    function: Callable[..., Any], forward: Callable[..., Any], backward: Callable[..., Any], static: int
) -> Callable[..., Any]:
    """A `jax.custom_vjp` whose first `static` arguments are no arrays.

    Both rules first get a tuple with a `Wanted` for each further argument. `backward` may return None for
    a frozen leaf.
    """

    def on_forward(*arguments: Any) -> tuple[Any, Any]:
        inputs = arguments[static:]
        wanted = tuple(Wanted(tuple(x.perturbed for x in jax.tree.leaves(each))) for each in inputs)
        result, saved = forward(wanted, *arguments[:static], *custom_vjp_primal_tree_values(inputs))
        return result, (wanted, saved)

    def on_backward(*arguments: Any) -> Any:
        (wanted, saved), cotangents = arguments[static:]
        return backward(wanted, *arguments[:static], saved, jax.tree.map(_as_array, cotangents))

    differentiable = jax.custom_vjp(function, nondiff_argnums=tuple(range(static)))
    differentiable.defvjp(on_forward, on_backward, symbolic_zeros=True)
    return differentiable


def _as_array(cotangent: Any) -> Any:
    return ad.zeros_like_aval(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent
