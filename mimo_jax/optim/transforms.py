"""Muown and Muon as Optax transformations, with AdamW for the leaves that are not matrices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree

from mimo_jax.optim import rules
from mimo_jax.optim.axes import MatrixAxes, Orthogonalizer, check_axes, matrix_mask
from mimo_jax.optim.polar import newton_schulz


class MatrixState(NamedTuple):
    """The state of the matrices. Its trees have the parameters' paths, so the same sharding rules apply."""

    step: Int[Array, ""]  # The schedule's position.
    momentum: PyTree
    rows: rules.Rows | None  # None for Muon.


def muown(
    learning_rate: optax.ScalarOrSchedule = 3e-6,
    *,
    axes: PyTree | Callable[[optax.Params], PyTree],
    momentum: float = 0.95,
    nesterov: bool = True,
    update_scale: float = 0.5,
    b1: float = 0.95,
    b2: float = 0.95,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decay_mask: PyTree | None = None,
    orthogonalize: Orthogonalizer = newton_schulz,
    with_rows: bool = True,
) -> optax.GradientTransformation:
    """Muon on each row's direction and Adam on its norm, with the report's RL defaults (section 5.1).

    `update` needs `params` and returns W_new − W: add it with `optax.apply_updates`, and chain nothing
    after it that scales. Clipping goes before it.

    Args:
        learning_rate: η, a number or a schedule, for directions, norms and the AdamW leaves alike.
        axes: A tree like the parameters, or a function from them to one. It holds a `MatrixAxes` for each
            hidden matrix and None for each leaf that takes AdamW (embeddings, head, router, vectors).
        momentum: Muon's β.
        nesterov: Whether to orthogonalise G + βM instead of M.
        update_scale: The root mean square of a full-rank matrix's step, in units of η.
        b1: Adam's β₁, for the row norms and the AdamW leaves.
        b2: Adam's β₂, likewise.
        eps: Adam's ε, likewise.
        weight_decay: λ: each step also subtracts ηλW.
        decay_mask: A tree of bools like the parameters: which decay. By default, the matrices.
        orthogonalize: Maps [*stack, input, output] to the polar factor of each matrix.
        with_rows: False leaves out the rows' norms and their state, which gives `muon`.

    Returns:
        An Optax transformation, which implements Muown (arXiv 2605.10797).

    Raises:
        UserError: From `init` or `update`, if `axes` misses a parameter or does not fit its shape.
    """
    settings = rules.Settings(momentum, nesterov, update_scale, b1, b2, eps, orthogonalize)

    def partitioned(params: optax.Params) -> optax.GradientTransformation:
        declared = axes(params) if callable(axes) else axes
        check_axes(declared, params)
        is_matrix = matrix_mask(declared)
        decays = is_matrix if decay_mask is None else decay_mask
        decay_rates = select(is_matrix, jax.tree.map(lambda on: weight_decay if on else 0.0, decays))
        layouts = select(is_matrix, declared)
        matrices = _matrix_transform(learning_rate, layouts, decay_rates, settings, with_rows)
        others_decay = select(negated(is_matrix), decays)
        adamw = optax.adamw(learning_rate, b1, b2, eps, weight_decay=weight_decay, mask=others_decay)
        labels = jax.tree.map(lambda matrix: "matrices" if matrix else "adamw", is_matrix)
        return optax.partition({"matrices": matrices, "adamw": adamw}, labels)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        if params is None:
            raise ValueError("Muown and Muon need the parameters: call update(grads, state, params)")
        return partitioned(params).update(grads, state, params)

    return optax.GradientTransformation(lambda params: partitioned(params).init(params), update)


def muon(learning_rate: optax.ScalarOrSchedule = 3e-6, **options: Any) -> optax.GradientTransformation:
    """Muon on the weights themselves, with no row state. Arguments, result and errors are `muown`'s."""
    return muown(learning_rate, **options, with_rows=False)


def negated(mask: PyTree) -> PyTree:
    return jax.tree.map(lambda keep: not keep, mask)


def select(mask: PyTree, tree: PyTree) -> PyTree:
    """`tree` as a transformation under `optax.partition` or `optax.masked` would see it."""
    return jax.tree.map(lambda keep, leaf: leaf if keep else optax.MaskedNode(), mask, tree)


def _matrix_transform(
    learning_rate: optax.ScalarOrSchedule,
    axes: PyTree,
    decays: PyTree,
    settings: rules.Settings,
    with_rows: bool,
) -> optax.GradientTransformation:
    """Maps the rules over a tree in which every leaf is a matrix."""

    def field(results: PyTree, index: int) -> PyTree:
        return jax.tree.map(lambda _, result: result[index], axes, results)

    def rows_of_trees(tree_of_rows: PyTree) -> rules.Rows:
        return rules.Rows(*(field(tree_of_rows, index) for index in range(len(rules.Rows._fields))))

    def init(params: PyTree) -> MatrixState:
        weights = jax.tree.map(_widen, params)
        rows = rows_of_trees(jax.tree.map(rules.initial_rows, weights, axes)) if with_rows else None
        return MatrixState(jnp.zeros((), jnp.int32), jax.tree.map(jnp.zeros_like, weights), rows)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, MatrixState]:
        rate = learning_rate(state.step) if callable(learning_rate) else learning_rate

        def leaf(
            layout: MatrixAxes, decay: float, grad: Array, param: Array, momentum: Array, *rows: Array
        ) -> tuple[Array, Array, rules.Rows | None]:
            weight = _widen(param)
            grad, eta = grad.astype(weight.dtype), jnp.asarray(rate, weight.dtype)
            if with_rows:
                step, momentum, new_rows = rules.muown_step(
                    grad, weight, momentum, rules.Rows(*rows), layout, eta, decay, settings
                )
                return step.astype(param.dtype), momentum, new_rows
            step, momentum = rules.muon_step(grad, momentum, layout, eta, settings)
            return (step - eta * decay * weight).astype(param.dtype), momentum, None

        results = jax.tree.map(leaf, axes, decays, grads, params, state.momentum, *(state.rows or ()))
        rows = rows_of_trees(field(results, 2)) if with_rows else None
        return field(results, 0), MatrixState(optax.safe_increment(state.step), field(results, 1), rows)

    return optax.GradientTransformation(init, update)


def _widen(leaf: Array) -> Array:
    return jnp.asarray(leaf, jnp.promote_types(leaf.dtype, jnp.float32))
