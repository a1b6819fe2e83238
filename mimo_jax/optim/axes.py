"""Which leaves of a parameter tree are matrices, and how each is laid out."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float, PyTree

from mimo_jax.errors import UserError

Orthogonalizer = Callable[[Float[Array, "*stack input output"]], Float[Array, "*stack input output"]]


@dataclasses.dataclass(frozen=True)
class MatrixAxes:
    """A leaf's axes. The default is a Flax kernel; [layers, experts, in, out] has `stack=(0, 1)`.

    Every index along the `stack` axes is a separate matrix. Nothing is inferred from a leaf's rank.
    For a leaf that is split over devices, `spread(orthogonalize, matrices)` stands in for
    `orthogonalize(matrices)`, and decides which device works on which.
    """

    input: int = -2
    output: int = -1
    stack: tuple[int, ...] = ()
    spread: Callable[[Orthogonalizer, Array], Array] | None = dataclasses.field(default=None, repr=False)


def matrix_mask(axes: PyTree) -> PyTree:
    """True where `axes` holds a `MatrixAxes`, False where it holds None."""
    return jax.tree.map(lambda leaf: leaf is not None, axes, is_leaf=lambda leaf: leaf is None)


def check_axes(axes: PyTree, params: PyTree) -> None:
    """Requires one declaration a parameter: None, or axes that name each of its axes exactly once."""
    declared = _by_name(axes)
    for name, leaf in _by_name(params).items():
        if name not in declared:
            raise UserError(f"axes: nothing is declared for {name}; give a MatrixAxes, or None for AdamW")
        _check_leaf(name, declared.pop(name), leaf)
    if declared:
        raise UserError(f"axes: {next(iter(declared))} is declared but is not a parameter; remove it")


def _by_name(tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda leaf: leaf is None)
    return {f"params{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}


def _check_leaf(name: str, axes: object, leaf: jax.Array) -> None:
    if axes is None:
        return
    if not isinstance(axes, MatrixAxes):
        raise UserError(f"axes: {name} is declared as {axes!r}; give a MatrixAxes, or None for AdamW")
    named = [axis + leaf.ndim if axis < 0 else axis for axis in (*axes.stack, axes.input, axes.output)]
    if sorted(named) != list(range(leaf.ndim)):
        raise UserError(
            f"axes: {axes} does not fit {name} of shape {leaf.shape}; "
            f"name each of its {leaf.ndim} axes exactly once, as input, output or stack"
        )
