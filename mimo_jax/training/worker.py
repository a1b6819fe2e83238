"""The worker holds a run's state on the devices. Its methods take and return only host data.

Each process has one. Only the leader decides what is called; `cluster.roles` repeats its calls on the rest.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from mimo_jax import hosts, optim, runtime
from mimo_jax.checkpoint import sources, store
from mimo_jax.cluster.roles import Parts
from mimo_jax.config.root import Config
from mimo_jax.data.packing import Batch
from mimo_jax.loaded.devices import DeviceModel
from mimo_jax.loaded.stored import stored_weights
from mimo_jax.model import lora
from mimo_jax.model.backbone import head_matrix
from mimo_jax.model.drafter import init_drafter
from mimo_jax.model.execution import from_storage
from mimo_jax.model.parameters import in_float32, publish, rounding_error, with_part
from mimo_jax.rollout.statistics import load_statistics
from mimo_jax.sampling.state import Weights
from mimo_jax.shapes import laid_out
from mimo_jax.stages.feed import Lengths
from mimo_jax.stages.rl import STARTING_POLICY
from mimo_jax.training import frozen_weights, profiling
from mimo_jax.training.planning import memory
from mimo_jax.training.programs import Programs
from mimo_jax.training.update import TrainState

_DRAFTER_OPTIMIZER = "drafter_optimizer"  # The checkpoint's item, where RL trains the drafter too.
_annotated = jax.profiler.annotate_function


def _one_if_equal(copy: jax.Array, original: jax.Array) -> jax.Array:
    return original if copy.dtype == original.dtype and jnp.array_equal(copy, original) else copy


class Worker:
    """Holds the master weights, the optimizers' state, and the models that are made from them.

    The masters are float32, except as `frozen_weights` describes.

    Attributes:
      programs: Those of the stage under way.
      models: That stage's policy, under None, and its references, under their names.
    """

    programs: Programs

    def __init__(
        self,
        config: Config,
        model: sources.ModelSource,
        draft_tokens: np.ndarray | None = None,
        resumes: bool = False,
    ) -> None:
        """`draft_tokens` are the vocabulary of a new drafter that has its own.

        If it `resumes`, the model's adapter goes on being trained. Otherwise it is merged.
        """
        model, mesh = model.on_this_host(), config.trainer_mesh()
        self._config, self._card, self._mesh = config, model.card, mesh
        self.drafter, self._draft_tokens = model.drafter, draft_tokens
        self._adapter: Any = None
        self.masters = Weights(model.masters(mesh, merged=not resumes), model.drafter_masters(mesh))
        self._rows = model.rows(mesh)  # Muown's row state for the backbone, while no optimizer has it.
        if config.model.lora.rank:
            init = functools.partial(lora.init_adapter, config.model.lora, model.card.config)
            if resumes and model.checkpoint:
                self._adapter = model.checkpoint.restore("adapter", sources.abstract_params(init, mesh))
            else:
                self._adapter = sources.random_params(init, mesh, config.seed)
        self.models = Parts[DeviceModel]()
        self._frozen: dict[str, Any] = {}  # By part, the compute weights of the KL term's reference.
        self._optimizers: dict[bool, Any] = {}  # By `online`, as are the gradients.
        self._grads: dict[bool, Any] = {}
        self._trace = contextlib.ExitStack()

    def release(self) -> None:
        """Frees the devices for another worker."""
        self._release_models()
        vars(self).clear()

    def _release_models(self) -> None:
        """The last stage's loop may still refer to them, so their arrays are freed here."""
        while self.models:
            self.models.popitem()[1].release()

    def start_stage(
        self, stage: str, lengths: Lengths, teachers: Mapping[str, sources.ModelSource] = {}
    ) -> None:
        """Frees the last stage's optimizer. `start_state` comes next."""
        config, card = self._config, self._card
        self._rows, self._optimizers, self._frozen = self._row_state(), {}, {}
        self._release_models()
        model = config.backbone_in(stage, card.config)
        if (drafter := config.stage(stage).trained_drafter(model, self.drafter)) not in (None, self.drafter):
            self._start_drafter(drafter)
        programs = Programs(
            config, model, card.stop_tokens, self.drafter, self._mesh, stage, lengths, teachers
        )
        narrow = frozen_weights.exact_in_bfloat16(self.masters.backbone, programs.narrowable)
        self.programs = dataclasses.replace(programs, narrow=narrow)
        frozen_weights.convert(self.masters.backbone, self.programs.masters.backbone)
        # A strong reference would make a cycle, which would keep the masters on the devices after an error.
        make_weights = functools.partial(Worker._compute_weights, weakref.proxy(self))
        self.models[None] = self.programs.sampling_model(make_weights)
        for name, teacher in teachers.items():
            own = self.programs.references[name]
            weights = stored_weights(teacher.on_this_host(), own.execution, own.precision("backbone"))
            self.models[name] = own.scoring_model(weights)
            self.models[name].publish(to_sampler=False)
        if starting := self.programs.references.get(STARTING_POLICY):
            self.models[STARTING_POLICY] = starting.scoring_model(self._frozen.get)

    def _compute_weights(self, part: str) -> Any:
        """Casts and rounds the present masters of the "backbone" or the "drafter"."""
        masters, programs = getattr(self.masters, part), self.programs
        if part == "drafter":
            return masters and publish(masters, programs.precision(part), programs.execution)
        own = programs.unshared(masters)
        if self._adapter:
            return with_part(masters, programs.publish_adapted(own, self._adapter))
        return with_part(masters, publish(own, programs.precision(part), programs.execution))

    def _start_drafter(self, config: Any) -> None:
        """Further depths of MTP start as copies of the last, as in MiMo-V2-Flash's post-training."""
        init = functools.partial(init_drafter, config, self._card.config)
        params: Any = sources.random_params(init, self._mesh, self._config.seed)
        if config.vocabulary and self._draft_tokens is not None:
            params["tokens"] = hosts.place(np.float32(self._draft_tokens), params["tokens"].sharding)
        if config.kind == "pointer":  # It learns from too little text to find a head of its own.
            rows = head_matrix(self.masters.backbone)[params["tokens"].astype(jnp.int32)]
            params["head"] = jax.device_put(rows.astype(jnp.float32), params["head"].sharding)
        if self.drafter and self.drafter.kind == config.kind == "mtp":
            old: Any = self.masters.drafter
            for depth in range(config.block - 1):
                source = old[f"depths_{min(depth, self.drafter.block - 2)}"]
                params[f"depths_{depth}"] = jax.tree.map(jnp.copy, source)
        self.drafter, self.masters = config, self.masters._replace(drafter=params)
        self._rows = {
            name: {k: x for k, x in rows.items() if k != "drafter"} for name, rows in self._rows.items()
        }

    def check_memory(self, samples: bool) -> None:
        memory.check_memory(self.programs, samples)

    def start_state(self, checkpoint: store.Checkpoint | None = None, new_optimizer: bool = False) -> None:
        """Restores the optimizers and the KL term's reference. Those that are not stored start afresh."""
        programs, trainer = self.programs, self.programs.trainer
        if checkpoint and not new_optimizer:
            self._optimizers[False] = checkpoint.restore("optimizer", trainer.abstract_state.optimizer)
        else:
            self._optimizers[False] = trainer.init_optimizer(programs.trained(self.masters, self._adapter))
            if programs.stage.trains_backbone:  # Muown's rows go on from the last stage (section 5.1).
                self._optimizers[False] = optim.with_row_state(self._optimizers[False], self._rows)
        if programs.stage.trains_backbone:
            self._rows = {}
        if online := programs.online:
            like = online.trainer.abstract_state.optimizer
            if checkpoint and checkpoint.holds(_DRAFTER_OPTIMIZER, like):
                self._optimizers[True] = checkpoint.restore(_DRAFTER_OPTIMIZER, like)
            else:
                self._optimizers[True] = online.trainer.init_optimizer(self.masters.drafter)
        if starting := programs.references.get(STARTING_POLICY):
            self._frozen["backbone"] = self._starting_weights(starting, checkpoint)

    def _starting_weights(self, programs: Programs, checkpoint: store.Checkpoint | None) -> Any:
        layouts = jax.tree.map(lambda x: x.sharding, programs.published.backbone)
        like = laid_out(jax.eval_shape(from_storage, programs.published.backbone), layouts)
        if checkpoint and checkpoint.state["items"].get("reference"):
            # A fork may have another `model.dtype`. Either type can be read as float32.
            wide = laid_out(jax.eval_shape(in_float32, like), layouts)
            weights = checkpoint.restore("reference", like if checkpoint.holds("reference", like) else wide)
            weights = jax.tree.map(lambda x, wanted: x.astype(wanted.dtype), weights, like)
            weights["layers"] = programs.execution.to_storage(weights["layers"])
        else:
            weights = jax.tree.map(jnp.copy, self.models[None].weights.backbone)
        if self.programs.adapts and programs.mesh == self._mesh:  # A new adapter starts at the base itself.
            weights = jax.tree.map(_one_if_equal, weights, self.masters.backbone)
        return jax.device_put(weights, layouts)

    def save(self, checkpoint: store.Checkpoint) -> Mapping[str, Any]:
        """Each process writes its own shards. Returns the items' shapes, for `state.json`."""
        shapes = checkpoint.write(
            {
                "policy": from_storage(self.masters.backbone),
                "drafter": self.masters.drafter,
                "optimizer": self._optimizers[False],
                _DRAFTER_OPTIMIZER: self._optimizers.get(True),
                "rows": self._row_state(),
                "adapter": self._adapter,
                "reference": from_storage(self._frozen.get("backbone")),
            }
        )
        runtime.release_freed_memory()  # Writing holds copies of the arrays.
        return shapes

    def _row_state(self) -> dict[str, Any]:
        in_optimizer = self._optimizers and self.programs.stage.trains_backbone
        return optim.row_state(self._optimizers[False]) if in_optimizer else self._rows

    @_annotated
    def gradient(self, batches: Iterable[Batch], clip_shift: float, online: bool = False) -> dict[str, float]:
        """Adds to the gradient for `apply`, and returns the statistics. It frees a sampler on these devices.

        With `online`, here and in `apply`, the update is the drafter's beside RL's.
        """
        self.models[None].unload_sampler()
        weights, programs = self.models[None].weights, self.programs.of_update(online)
        self._grads[online], stats = programs.trainer.gradient(
            programs.trained(weights, self._adapter),
            programs.fixed(weights, clip_shift),
            batches,
            weights.backbone,
            self._grads.pop(online, None),
        )
        return stats

    @_annotated
    def apply(self, online: bool = False) -> dict[str, Any]:
        programs = self.programs.of_update(online)
        self.models[None].unload_sampler()  # A user's loop may have sampled since the gradient.
        self.models[None].drop(programs.goal.trained.parts)  # Before the update needs their memory.
        state = TrainState(programs.trained(self.masters, self._adapter), self._optimizers[online])
        state, outcome = programs.trainer.apply(state, self._grads.pop(online))
        if programs.adapts:
            self._adapter = state.masters
        else:
            self.masters = programs.goal.trained.merge(self.masters, state.masters)
        self._optimizers[online] = state.optimizer
        outcome = jax.device_get(outcome)
        loads = load_statistics(outcome.pop("loads")) if "loads" in outcome else {}
        metrics = {key: value.item() for key, value in outcome.items()}
        metrics |= {f"experts/{name}": x for name, x in loads.items()}
        return metrics if online else metrics | self._rounding_errors()

    def _rounding_errors(self) -> dict[str, float]:
        """Measures the error of MXFP4 if asked to, and that of FP8 always, since a drafter is small."""
        backbone, drafter = map(self.programs.precision, Weights._fields)
        errors, execution = {}, self.programs.execution
        if backbone.mxfp4 and self._config.log.expert_statistics:
            errors["experts/rounding_error"] = rounding_error(self.masters.backbone, backbone, execution)
        if drafter.fp8 and self.masters.drafter:
            errors["draft/rounding_error"] = rounding_error(self.masters.drafter, drafter, execution)
        return {name: float(error) for name, error in errors.items()}

    def start_trace(self, workdir: epath.Path, step: int) -> None:
        self._trace.enter_context(profiling.trace(workdir, self.programs.stage_name, step))

    def stop_trace(self) -> None:
        self._trace.close()
