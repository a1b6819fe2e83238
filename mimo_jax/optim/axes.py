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
    """Declares a parameter to be a matrix, or a stack of them. Nothing is inferred from its rank.

    Attributes:
        input: The axis of the matrix's inputs. The defaults suit a Flax kernel [in, out].
        output: The axis of its outputs.
        stack: The other axes, whose every index is a separate matrix: (0, 1) for [layers, experts, in, out].
        spread: For a sharded parameter, `spread(orthogonalize, matrices)` is called in place of
            `orthogonalize(matrices)`, and decides which device works on which matrix.
    """

    input: int = -2
    output: int = -1
    stack: tuple[int, ...] = ()
    spread: Callable[[Orthogonalizer, Array], Array] | None = dataclasses.field(default=None, repr=False)


def matrix_mask(axes: PyTree) -> PyTree:
    """True where `axes` holds a `MatrixAxes`, False where it holds None."""
    return jax.tree.map(lambda leaf: leaf is not None, axes, is_leaf=lambda leaf: leaf is None)


def check_axes(axes: PyTree, params: PyTree) -> None:
    """Checks that each parameter is declared as None, or by `MatrixAxes` that name each of its axes once."""
    declared = _by_name(axes)
    for name, leaf in _by_name(params).items():
        if name not in declared:
            raise UserError(f"axes: nothing is declared for {name}; give a MatrixAxes, or None for AdamW")
        if (layout := declared.pop(name)) is None:
            continue
        if not isinstance(layout, MatrixAxes):
            raise UserError(f"axes: {name} is declared as {layout!r}; give a MatrixAxes, or None for AdamW")
        named = (*layout.stack, layout.input, layout.output)
        if sorted(axis + leaf.ndim if axis < 0 else axis for axis in named) != list(range(leaf.ndim)):
            raise UserError(
                f"axes: {layout} does not fit {name} of shape {leaf.shape}; "
                f"name each of its {leaf.ndim} axes exactly once, as input, output or stack"
            )
    if declared:
        raise UserError(f"axes: {next(iter(declared))} is declared but is not a parameter; remove it")


def _by_name(tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda leaf: leaf is None)
    return {f"params{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}
