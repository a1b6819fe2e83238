"""The optimizer on a mesh: where its state lies, and an update that goes one parameter at a time."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from mimo_jax import mesh as mesh_lib
from mimo_jax import optim
from mimo_jax.errors import UserError
from mimo_jax.model.backbone import Params
from mimo_jax.model.balance import rebalanced
from mimo_jax.model.parameters import Parameter, map_parameters, parameter_shardings, part
from mimo_jax.shapes import laid_out
from mimo_jax.training.whole_matrices import map_whole_matrices

HOST = "pinned_host"
Path = tuple[Any, ...]


class TrainState(NamedTuple):
    masters: Params  # float32
    optimizer: optax.OptState


class Update:
    """An optimizer for parameters shaped like `params`. Its functions are meant for `jax.jit`.

    Attributes:
      init: The optimizer's state for given masters.
      abstract_state: The shapes and layouts of the `TrainState`.
      abstract_grads: Those of the gradients that `apply` reads. Frozen weights have none.
    """

    def __init__(
        self,
        params: Params,
        builder: optim.OptimizerBuilder,
        config: optim.OptimizerConfig,
        steps: int,
        mesh: Mesh,
        frozen: Any,
        offload: bool,
        bias_step: float | None = None,
    ) -> None:
        if offload and HOST not in {memory.kind for memory in mesh.devices.flat[0].addressable_memories()}:
            raise UserError("these devices have no pinned host memory; set memory.offload_optimizer to false")
        self._clip, self._bias_step = config.clip, bias_step
        roles = flatten_dict(map_parameters(lambda parameter, _: parameter.role, params))
        self._biases = [name for name, role in roles.items() if role == "router_bias"]
        axes = map_parameters(lambda parameter, _: _matrix_axes(parameter, mesh), params)
        unclipped = dataclasses.replace(config, clip=None)  # Clipping needs the gradients of all pieces.
        build = functools.partial(optim.build_optimizer, builder, unclipped, steps)
        self.init = build(axes, frozen).init

        self._trained = trained = [name for name, still in flatten_dict(frozen).items() if not still]
        self._routers = [name for name in trained if roles[name] == "router"]
        # A plug-in may tie its parameters together, and so is given them all at once.
        pieces = [[name] for name in trained] if builder in optim.OPTIMIZERS.values() else [trained]
        # A piece keeps its leaves' paths, so that their optimizer state has its paths in the whole.
        self._pieces = [(names, build(part(axes, names), part(frozen, names))) for names in pieces]

        masters = laid_out(params, parameter_shardings(params, mesh))
        place = functools.partial(_place_state, _by_path(masters), mesh, offload)
        self.abstract_state = TrainState(
            masters, jax.tree.map_with_path(place, jax.eval_shape(self.init, params))
        )
        # A router's bias takes no step, but its gradient counts the experts' loads.
        self.abstract_grads = part(masters, [*trained, *self._biases])
        homes = _by_path(self.abstract_state.optimizer)
        self._on_host = {path for path, x in homes.items() if x.sharding.memory_kind == HOST}

    @jax.named_scope("optimizer")
    def apply(self, state: TrainState, grads: Params) -> tuple[TrainState, dict[str, Array]]:
        """A gradient that is not finite leaves the state as it was."""
        norm = optax.tree.norm(part(grads, self._trained))
        finite = jnp.isfinite(norm)
        scale = jnp.minimum(1, self._clip / norm) if self._clip else jnp.ones(())
        masters, before = flatten_dict(state.masters), _by_path(state.optimizer)
        after: dict[Path, Array] = {}
        gain_changes: list[Array] = []
        done = None
        for names, optimizer in self._pieces:
            own = part(state.masters, names)
            stored = jax.tree.map_with_path(lambda path, _: before[path], jax.eval_shape(optimizer.init, own))
            # Each piece waits for the last, or XLA would hold the temporaries of many at once.
            scale, stored, _ = jax.lax.optimization_barrier((scale, stored, done))
            piece = TrainState(own, self._moved(stored, jax.memory.Space.Device))
            gains = _gains(piece.optimizer)
            step = functools.partial(_step, optimizer, part(grads, names), scale)
            piece = jax.lax.cond(finite, step, lambda piece: piece, piece)
            gain_changes += map(jnp.subtract, _gains(piece.optimizer), gains)
            done = TrainState(piece.masters, self._moved(piece.optimizer, jax.memory.Space.Host))
            masters |= flatten_dict(done.masters)
            after |= _by_path(done.optimizer)
        optimizer_state = jax.tree.map_with_path(lambda path, _: after[path], state.optimizer)
        outcome = {"grad_norm": norm, "skipped": ~finite}
        if self._routers:
            old = flatten_dict(state.masters)
            outcome["router_update"] = optax.tree.norm([masters[name] - old[name] for name in self._routers])
        if gain_changes:
            outcome["gain_update"] = optax.tree.norm(gain_changes)
        if self._bias_step is not None:
            loads = flatten_dict(part(grads, self._biases))
            for name, own in loads.items():
                masters[name] = jnp.where(
                    finite, rebalanced(masters[name], own, self._bias_step), masters[name]
                )
            outcome["loads"] = jnp.concatenate(list(loads.values()))
        return TrainState(unflatten_dict(masters), optimizer_state), outcome

    def _moved(self, stored: optax.OptState, space: Any) -> optax.OptState:
        """Moves the leaves that live in the host's memory."""
        return jax.tree.map_with_path(
            lambda path, x: jax.device_put(x, space) if path in self._on_host else x, stored
        )


def _step(
    optimizer: optax.GradientTransformation, grads: Params, scale: Array, state: TrainState
) -> TrainState:
    updates, stored = optimizer.update(optax.tree.scale(scale, grads), state.optimizer, state.masters)
    return TrainState(jax.tree.map(jnp.add, state.masters, updates), stored)


def _gains(state: optax.OptState) -> list[Array]:
    """The gains of Muown's rows. Other optimizers have none."""
    return jax.tree.leaves(optim.row_state(state).get("g"))


def _matrix_axes(parameter: Parameter, mesh: Mesh) -> optim.MatrixAxes | None:
    """Hidden matrices take Muown, and all else AdamW (report, section 3)."""
    if parameter.role not in ("matrix", "expert"):
        return None
    stack = tuple(axis for axis, name in enumerate(parameter.axes) if name in ("layers", "experts"))
    spread = functools.partial(map_whole_matrices, layout=mesh_lib.sharding(mesh, *parameter.axes))
    return optim.MatrixAxes(input=-2, output=-1, stack=stack, spread=spread)


def _place_state(
    masters: dict[Path, Any], mesh: Mesh, offload: bool, path: Path, leaf: Any
) -> jax.ShapeDtypeStruct:
    """State with the shape of a parameter, or of its rows, is sharded like it. The rest is replicated."""
    master = next((masters[path[start:]] for start in range(len(path)) if path[start:] in masters), None)
    if master is None or master.ndim != leaf.ndim:
        return laid_out(leaf, mesh_lib.sharding(mesh))
    if master.shape == leaf.shape:
        large = offload and leaf.ndim > 1
        return laid_out(leaf, master.sharding.with_memory_kind(HOST) if large else master.sharding)
    sizes = zip(master.sharding.spec, master.shape, leaf.shape, strict=False)
    spec = PartitionSpec(*(axes if theirs == ours else None for axes, theirs, ours in sizes))
    return laid_out(leaf, NamedSharding(mesh, spec))


def _by_path(tree: Any) -> dict[Path, Any]:
    return dict(jax.tree.leaves_with_path(tree))
