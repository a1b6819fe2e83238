"""The one train step, as three jitted functions: publish, accumulate and apply."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from mimo_jax import hosts, optim
from mimo_jax import mesh as mesh_lib
from mimo_jax.data.packing import Batch
from mimo_jax.losses.forward import batch_shardings, embedded
from mimo_jax.losses.targets import Objective, Stats
from mimo_jax.model.backbone import Backbone, Params
from mimo_jax.model.encoders.embedding import (
    EMBEDDED_SPECS,
    Round,
    encoders_of,
    round_gradient,
    trained_encoder,
)
from mimo_jax.model.execution import Execution, from_storage
from mimo_jax.model.fp8 import widened
from mimo_jax.model.parameters import map_parameters, part, with_part
from mimo_jax.training.update import Update

# At XLA's level O1 a float32 product compiles six times sooner for a TPU, and is estimated 7% slower.
# JAX 0.10 takes the level by its number.
_QUICK_COMPILE = {"optimization_level": getattr(getattr(jax, "CompilerEffortLevel", None), "O1", 19)}
_AHEAD_BYTES = 512 << 20  # No micro-batch is queued behind one that takes more of a device's memory.


class Trainer:
    """The step for one objective, on parameters shaped like `params`.

    `publish(masters)`, of `model.parameters`, makes the compute weights. `accumulate(weights, grads,
    fixed, batch)` adds one micro-batch's gradient, and runs any number of times. `apply(state, grads)`
    updates the masters. With `offload`, the optimizer's state lives in the host's memory. `bias_step` is
    for an objective that counts the experts' loads, as `model.balance` describes. RL sets `freeze_router`
    (report, section 5.4). Frozen weights are not differentiated, and `abstract_grads` leaves them out.

    A batch's media go through the encoders of `model` before `accumulate`, which returns their embeddings'
    gradient too. `accumulate_round` takes that back through the encoders that are not frozen.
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
        offload: bool = False,
        bias_step: float | None = None,
        model: Backbone | None = None,
        frozen_encoders: Collection[str] = (),
    ) -> None:
        self._objective, self._mesh, self._model = objective, mesh, model
        self._encoders = encoders_of(params).keys() - frozen_encoders
        frozen_roles = ("ids", "router_bias", *(["router"] if freeze_router else []))
        frozen = map_parameters(lambda p, _: p.role in frozen_roles or p.encoder in frozen_encoders, params)
        update = Update(params, builder, config, steps, mesh, frozen, offload, bias_step)
        self.abstract_state = shapes = update.abstract_state
        self.abstract_grads = grads = update.abstract_grads
        layouts, of_grads = jax.tree.map(lambda x: x.sharding, (shapes, grads))
        whole = mesh_lib.sharding(mesh)
        self.init_optimizer = jax.jit(update.init, out_shardings=layouts.optimizer)
        self.zero_grads = jax.jit(lambda: jax.tree.map(jnp.zeros_like, grads), out_shardings=of_grads)
        results = (of_grads, whole, NamedSharding(mesh, EMBEDDED_SPECS.values))
        self.accumulate = jax.jit(self._accumulate, donate_argnums=1, out_shardings=results)
        self.accumulate_round = jax.jit(self._accumulate_round, donate_argnums=1, out_shardings=of_grads)
        options = _QUICK_COMPILE if Execution(mesh).tuning.slow_update_compile else None
        self.apply = jax.jit(
            update.apply, donate_argnums=0, out_shardings=(layouts, whole), compiler_options=options
        )

    def _accumulate(
        self, weights: Params, grads: Params, fixed: Any, batch: Batch
    ) -> tuple[Params, Stats, Any]:
        weights, paths = widened(from_storage(weights)), flatten_dict(self.abstract_grads)

        def objective(trained: Params, values: Any) -> tuple[Array, Stats]:
            media = batch.embedded and batch.embedded._replace(values=values)
            return self._objective(with_part(weights, trained), fixed, batch._replace(embedded=media))

        (loss, stats), (new, of_media) = jax.value_and_grad(objective, (0, 1), has_aux=True)(
            part(weights, paths), batch.embedded and batch.embedded.values
        )
        return (
            jax.tree.map(jnp.add, part(grads, paths), new),
            {**stats, "loss": loss},
            of_media if self._encoders else None,
        )

    def _accumulate_round(self, encoders: Params, grads: Params, round: Round, of_media: Array) -> Params:
        assert self._model is not None
        name = trained_encoder(round.inputs)
        new = round_gradient(self._model.config, self._model.execution, encoders, round, of_media)
        return grads | {name: jax.tree.map(jnp.add, grads[name], new)}

    def _add(
        self, weights: Params, grads: Params, fixed: Any, batch: Batch, backbone: Params
    ) -> tuple[Params, Stats]:
        ready = batch if self._model is None else embedded(self._model, backbone, batch)
        grads, stats, of_media = self.accumulate(weights, grads, fixed, ready)
        for round in batch.media:
            if trained_encoder(round.inputs) in self._encoders:
                grads = self.accumulate_round(encoders_of(backbone), grads, round, of_media)
        return grads, stats

    def place(self, batch: Batch) -> Batch:
        return hosts.place(batch, batch_shardings(self._mesh, batch))

    def gradient(
        self,
        weights: Params,
        fixed: Any,
        batches: Iterable[Batch],
        backbone: Params | None = None,
        earlier: Params | None = None,
    ) -> tuple[Params, dict[str, float]]:
        """The gradient and the statistics of a whole batch. The `backbone`'s weights encode its media.

        It is added to an `earlier` gradient, whose arrays are used up.
        """
        grads, parts, ahead = earlier or self.zero_grads(), [], Execution(self._mesh).tuning.launches_ahead
        for batch in batches:
            batch = self.place(batch)
            small = sum(x.nbytes for x in jax.tree.leaves(batch)) <= _AHEAD_BYTES * self._mesh.size
            grads, stats = self._add(weights, grads, fixed, batch, backbone or weights)
            parts.append(stats)
            # One micro-batch ahead keeps an accelerator busy, and more would only wait in its memory.
            jax.block_until_ready(parts[-2:-1] if ahead and small else grads)
        return grads, {**combined_stats(jax.device_get(parts)), "micro_batches": len(parts)}


def combined_stats(parts: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    return {name: (max if name.endswith("_max") else sum)(float(p[name]) for p in parts) for name in parts[0]}
