"""The worker holds a run's state on the devices. Its methods take and return only host data.

Each process has one. Only the leader decides what is called; `cluster.roles` repeats its calls on the rest.
"""

import contextlib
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
from mimo_jax.config.root import Config
from mimo_jax.data.packing import Batch
from mimo_jax.loaded.devices import DeviceModel
from mimo_jax.loaded.stored import stored_weights
from mimo_jax.model import lora
from mimo_jax.model.drafter import init_drafter
from mimo_jax.model.execution import from_storage
from mimo_jax.model.parameters import publish, rounding_error
from mimo_jax.rollout.statistics import load_statistics
from mimo_jax.sampling.state import Weights
from mimo_jax.shapes import laid_out
from mimo_jax.stages.feed import Lengths
from mimo_jax.stages.rl import STARTING_POLICY
from mimo_jax.training import profiling
from mimo_jax.training.planning import memory
from mimo_jax.training.programs import Programs, Reference
from mimo_jax.training.update import TrainState

_DRAFTER_OPTIMIZER = "drafter_optimizer"  # The checkpoint's item, where RL trains the drafter too.
_annotated = jax.profiler.annotate_function


def references_of(teachers: Mapping[str, sources.ModelSource], dtype: str) -> dict[str, Reference]:
    """Each teacher's experts stay rounded as they were in its own training."""
    return {name: Reference(each.card.config, each.precision(dtype)) for name, each in teachers.items()}


class Worker:
    """Holds the float32 master weights, the optimizers' state, and the models that are made from them.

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
        self._config, self._card, self._mesh = config, model.card, config.trainer_mesh()
        model = model.on_this_host()
        self.drafter, self._draft_tokens = model.drafter, draft_tokens
        self._adapter: Any = None
        mesh = self._mesh
        self.masters = Weights(model.masters(mesh, merged=not resumes), model.drafter_masters(mesh))
        self._rows = model.rows(mesh)  # Muown's row state for the backbone, while no optimizer has it.
        if config.model.lora.rank:
            init = functools.partial(lora.init_adapter, config.model.lora, model.card.config)
            if resumes and model.checkpoint:
                self._adapter = model.checkpoint.restore("adapter", sources.abstract_params(init, mesh))
            else:
                self._adapter = sources.random_params(init, mesh, config.seed)
        self._optimizer: Any = None
        self._online_optimizer: Any = None  # The drafter's, in RL.
        self.models: dict[str | None, DeviceModel] = {}
        self._grads: dict[bool, Any] = {}  # By `online`.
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
        """Frees the last stage's optimizer. `new_optimizer` or `restore_optimizer` comes next."""
        config, card = self._config, self._card
        self._rows, self._optimizer, self._online_optimizer = self._row_state(), None, None
        self._release_models()
        model = config.backbone_in(stage, card.config)
        if (drafter := config.stage(stage).trained_drafter(model, self.drafter)) not in (None, self.drafter):
            self._start_drafter(drafter)
        named = references_of(teachers, config.model.dtype)
        self.programs = Programs(
            config, model, card.stop_tokens, self.drafter, self._mesh, stage, lengths, named
        )
        # A strong reference would make a cycle, which would keep the masters on the devices after an error.
        make_weights = functools.partial(Worker._compute_weights, weakref.proxy(self))
        self.models[None] = self.programs.sampling_model(make_weights)
        for name, teacher in teachers.items():
            own = self.programs.references[name]
            weights = stored_weights(teacher.on_this_host(), own.execution, own.precision("backbone"))
            self.models[name] = own.scoring_model(weights)
            self.models[name].publish(to_sampler=False)

    def _compute_weights(self, part: str) -> Any:
        """Casts and rounds the present masters of the "backbone" or the "drafter"."""
        masters, programs = getattr(self.masters, part), self.programs
        if part == "backbone" and self._adapter:
            return programs.publish_adapted(masters, self._adapter)
        return masters and publish(masters, programs.precision(part), programs.execution)

    def call_model(self, name: str | None, method: str, *arguments: Any) -> Any:
        """Calls a method of one of the `models`. Only the worker's own methods reach the other processes."""
        return getattr(self.models[name], method)(*arguments)

    def _start_drafter(self, config: Any) -> None:
        """Further depths of MTP start as copies of the last, as in MiMo-V2-Flash's post-training."""
        init = functools.partial(init_drafter, config, self._card.config)
        params: Any = sources.random_params(init, self._mesh, self._config.seed)
        if config.vocabulary and self._draft_tokens is not None:
            params["tokens"] = hosts.place(np.float32(self._draft_tokens), params["tokens"].sharding)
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

    def new_optimizer(self) -> None:
        """Starts the optimizer, with Muown's row state from an earlier stage (report, section 5.1)."""
        self._optimizer = self.programs.trainer.init_optimizer(
            self.programs.trained(self.masters, self._adapter)
        )
        if self.programs.stage.trains_backbone:
            self._optimizer, self._rows = optim.with_row_state(self._optimizer, self._rows), {}

    def restore_optimizer(self, checkpoint: store.Checkpoint) -> None:
        if self.programs.stage.trains_backbone:
            self._rows = {}
        self._optimizer = checkpoint.restore("optimizer", self.programs.trainer.abstract_state.optimizer)

    def start_online_optimizer(self, checkpoint: store.Checkpoint | None) -> None:
        """If RL trains the drafter, restores its optimizer from the checkpoint, or else starts a new one."""
        if (online := self.programs.online) is None:
            return
        shapes = online.trainer.abstract_state.optimizer
        if checkpoint is not None and checkpoint.holds(_DRAFTER_OPTIMIZER, shapes):
            self._online_optimizer = checkpoint.restore(_DRAFTER_OPTIMIZER, shapes)
        else:
            self._online_optimizer = online.trainer.init_optimizer(self.masters.drafter)

    def start_reference(self, checkpoint: store.Checkpoint | None) -> None:
        """If the loss has a KL term, restores its reference, or else freezes a copy of the policy."""
        if (programs := self.programs.references.get(STARTING_POLICY)) is None:
            return
        stored = programs.published.backbone
        layouts = jax.tree.map(lambda x: x.sharding, stored)
        like = laid_out(jax.eval_shape(from_storage, stored), layouts)
        if checkpoint is not None and checkpoint.holds("reference", like):
            weights = checkpoint.restore("reference", like)
            weights["layers"] = programs.execution.to_storage(weights["layers"])
        else:
            weights = jax.tree.map(jnp.copy, self.models[None].weights.backbone)
        frozen = {"backbone": jax.device_put(weights, layouts)}
        self.models[STARTING_POLICY] = programs.scoring_model(frozen.get)

    def save(self, checkpoint: store.Checkpoint) -> Mapping[str, Any]:
        """Each process writes its own shards. Returns the items' shapes, for `state.json`."""
        masters, rows, reference = self.masters, self._row_state(), self.models.get(STARTING_POLICY)
        shapes = checkpoint.write(
            {
                "policy": masters.backbone,
                "drafter": masters.drafter,
                "optimizer": self._optimizer,
                _DRAFTER_OPTIMIZER: self._online_optimizer,
                "rows": rows,
                "adapter": self._adapter,
                "reference": from_storage(reference and reference.weights.backbone),
            }
        )
        runtime.release_freed_memory()  # Writing holds copies of the arrays.
        return shapes

    def _row_state(self) -> dict[str, Any]:
        in_optimizer = self._optimizer is not None and self.programs.stage.trains_backbone
        return optim.row_state(self._optimizer) if in_optimizer else self._rows

    def _programs(self, online: bool) -> Programs:
        return (self.programs.online if online else None) or self.programs

    @_annotated
    def gradient(self, batches: Iterable[Batch], clip_shift: float, online: bool = False) -> dict[str, float]:
        """Keeps the gradient for `apply`, and returns the statistics. It frees a sampler on these devices.

        With `online`, here and in `apply`, the update is the drafter's beside RL's.
        """
        self.models[None].unload_sampler()
        weights, programs = self.models[None].weights, self._programs(online)
        self._grads[online], stats = programs.trainer.gradient(
            programs.trained(weights, self._adapter),
            programs.fixed(weights, clip_shift),
            batches,
            weights.backbone,
        )
        return stats

    @_annotated
    def apply(self, online: bool = False) -> dict[str, Any]:
        programs = self._programs(online)
        self.models[None].drop(programs.goal.trained.parts)  # Before the update needs their memory.
        optimizer = self._online_optimizer if online else self._optimizer
        state = TrainState(programs.trained(self.masters, self._adapter), optimizer)
        state, outcome = programs.trainer.apply(state, self._grads.pop(online))
        if programs.adapts:
            self._adapter = state.masters
        else:
            self.masters = programs.goal.trained.merge(self.masters, state.masters)
        if online:
            self._online_optimizer = state.optimizer
        else:
            self._optimizer = state.optimizer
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


class WorkersModel:
    """The leader's stand-in for one of the worker's `models`. Its methods run on every process."""

    def __init__(self, worker: Worker, name: str | None) -> None:
        self._worker, self._name = worker, name

    def __getattr__(self, attribute: str) -> Any:
        if callable(getattr(DeviceModel, attribute, None)):
            return functools.partial(self._worker.call_model, self._name, attribute)
        return getattr(self._worker.models[self._name], attribute)
