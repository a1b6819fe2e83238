"""The one train step, as three jitted functions: publish, accumulate and apply."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from mimo_jax import mesh as mesh_lib
from mimo_jax import optim
from mimo_jax.data.packing import Batch
from mimo_jax.model.backbone import Params
from mimo_jax.model.execution import from_storage
from mimo_jax.model.parameters import Parameter, map_parameters, parameter_shardings
from mimo_jax.training.losses import Stats

# (compute weights, inputs that take no gradient, micro-batch) → (loss, statistics)
Objective = Callable[[Params, Any, Batch], tuple[Array, Stats]]


class TrainState(NamedTuple):
    masters: Params  # float32
    optimizer: optax.OptState


def _matrix_axes(parameter: Parameter, leaf: Array) -> optim.MatrixAxes | None:
    """Hidden matrices take Muown, and all else AdamW (report, section 3)."""
    if parameter.role not in ("matrix", "expert"):
        return None
    stack = tuple(axis for axis, name in enumerate(parameter.axes) if name in ("layers", "experts"))
    return optim.MatrixAxes(input=-2, output=-1, stack=stack)


class Trainer:
    """The step for one objective, on parameters shaped like `params`.

    `publish(masters)`, of `model.parameters`, makes the compute weights. `accumulate(weights, grads,
    fixed, batch)` adds one micro-batch's gradient, and runs any number of times. `apply(state, grads)`
    updates the masters.
    """

    def __init__(
        self,
        objective: Objective,
        params: Params,
        builder: optim.OptimizerBuilder,
        config: optim.OptimizerConfig,
        steps: int,
        mesh: Mesh,
        freeze_router: bool = False,
    ) -> None:
        self._objective, self._mesh = objective, mesh
        frozen_roles = ("router_bias", "router") if freeze_router else ("router_bias",)
        self._frozen = map_parameters(lambda parameter, _: parameter.role in frozen_roles, params)
        self._optimizer = optim.build_optimizer(
            builder, config, steps, map_parameters(_matrix_axes, params), self._frozen
        )

        shapes = jax.eval_shape(lambda params: TrainState(params, self._optimizer.init(params)), params)
        layout, whole = parameter_shardings(params, self._mesh), mesh_lib.sharding(self._mesh)
        layouts = TrainState(layout, _optimizer_shardings(shapes, layout, whole))
        self.abstract_state = jax.tree.map(
            lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, layouts
        )
        self.init_optimizer = jax.jit(self._optimizer.init, out_shardings=layouts.optimizer)
        self.zero_grads = jax.jit(lambda: jax.tree.map(jnp.zeros_like, shapes.masters), out_shardings=layout)
        self.accumulate = jax.jit(self._accumulate, donate_argnums=1, out_shardings=(layout, whole))
        self.apply = jax.jit(self._apply, donate_argnums=0, out_shardings=(layouts, whole))

    def _accumulate(self, weights: Params, grads: Params, fixed: Any, batch: Batch) -> tuple[Params, Stats]:
        (loss, stats), new = jax.value_and_grad(self._objective, has_aux=True)(
            from_storage(weights), fixed, batch
        )
        return jax.tree.map(jnp.add, grads, new), {**stats, "loss": loss}

    def _apply(self, state: TrainState, grads: Params) -> tuple[TrainState, Stats]:
        """A gradient that is not finite leaves the state as it was."""

        def update() -> TrainState:
            updates, optimizer = self._optimizer.update(grads, state.optimizer, state.masters)
            return TrainState(jax.tree.map(jnp.add, state.masters, updates), optimizer)

        norm = optim.trainable_norm(grads, self._frozen)
        finite = jnp.isfinite(norm)
        # A branch, since selecting between the old and the new state would hold both.
        return jax.lax.cond(finite, update, lambda: state), {"grad_norm": norm, "skipped": ~finite}

    def place(self, batch: Batch) -> Batch:
        return jax.device_put(batch, mesh_lib.sharding(self._mesh, "batch"))

    def gradient(
        self, weights: Params, fixed: Any, batches: Iterable[Batch]
    ) -> tuple[Params, dict[str, float]]:
        """The gradient and the statistics of a whole batch."""
        grads, parts = self.zero_grads(), []
        for batch in batches:
            grads, stats = self.accumulate(weights, grads, fixed, self.place(batch))
            parts.append(stats)
            if self._mesh.devices.flat[0].platform == "cpu":
                jax.block_until_ready(grads)  # There a launch takes its scratch memory at once, not in turn.
        parts = jax.device_get(parts)
        combined = {
            name: (max if name.endswith("_max") else sum)(float(p[name]) for p in parts) for name in parts[0]
        }
        return grads, {**combined, "micro_batches": len(parts)}


def _optimizer_shardings(shapes: TrainState, layout: Params, whole: jax.sharding.Sharding) -> Any:
    """State that mirrors a parameter lies as that parameter does; the rest is small, and replicated."""
    masters = dict(jax.tree.leaves_with_path(shapes.masters))
    layouts = dict(jax.tree.leaves_with_path(layout))

    def mirror(path: tuple[Any, ...], leaf: Any) -> jax.sharding.Sharding:
        suffixes = (path[start:] for start in range(len(path)))
        return next((layouts[s] for s in suffixes if s in masters and masters[s].shape == leaf.shape), whole)

    return jax.tree.map_with_path(mirror, shapes.optimizer)
