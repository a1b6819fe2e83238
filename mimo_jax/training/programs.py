"""What a stage runs on the devices, built from its config alone: no data, no weights, nothing allocated.

The leader, its followers and `plan` all build from this, so they compile the same programs.
"""

import dataclasses
import functools
import sys
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from mimo_jax import mesh as mesh_lib
from mimo_jax import optim
from mimo_jax.checkpoint.sources import ModelSource, abstract_params
from mimo_jax.config.root import Config
from mimo_jax.data.packing import Batch, BatchShape, abstract_batch
from mimo_jax.loaded.devices import DeviceModel, MakeWeights
from mimo_jax.losses.forward import batch_shardings
from mimo_jax.losses.targets import AdaptedLoss
from mimo_jax.model import lora
from mimo_jax.model.backbone import Backbone, Params, init_params
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.drafter import DrafterConfig, init_drafter
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import (
    Path,
    Precision,
    map_parameters,
    parameter_shardings,
    part,
    publish,
    with_part,
)
from mimo_jax.plugins import load_plugin
from mimo_jax.sampling.capacity import Capacity
from mimo_jax.sampling.replica import Replica
from mimo_jax.sampling.state import Spec, Weights
from mimo_jax.shapes import laid_out
from mimo_jax.stages.base import Stage
from mimo_jax.stages.draft import Draft
from mimo_jax.stages.feed import Lengths
from mimo_jax.stages.goals import Goal
from mimo_jax.stages.rl import STARTING_POLICY
from mimo_jax.training.batch_shapes import batch_shape
from mimo_jax.training.step import Trainer


@dataclasses.dataclass(frozen=True)
class Programs:
    """One stage's programs and their shapes. The mesh may be of devices that can only be compiled for.

    Attributes:
      drafter: The one that the weights come with.
      stage_name: A key of `STAGES`.
      lengths: By default, the config's limits.
      teachers: The teachers that score its rollouts, by name.
      narrow: The backbone's leaves that bfloat16 holds exactly. By default all, if the model has a source.
    """

    config: Config
    model: ModelConfig
    stop_tokens: tuple[int, ...]
    drafter: DrafterConfig | None
    mesh: Mesh
    stage_name: str
    lengths: Lengths | None = None
    teachers: Mapping[str, ModelSource] = dataclasses.field(default_factory=dict)
    narrow: frozenset[Path] | None = None

    def __post_init__(self) -> None:
        if self.config.model.dtype == "auto":  # The mesh decides, since it may not be this machine's.
            config = self.config.changed("model", dtype=self.config.model.dtype_on(self.mesh))
            object.__setattr__(self, "config", config)

    @functools.cached_property
    def stage(self) -> Stage[Any]:
        return self.config.stage(self.stage_name)

    @property
    def trained_drafter(self) -> DrafterConfig | None:
        return self.stage.trained_drafter(self.model, self.drafter)

    @functools.cached_property
    def goal(self) -> Goal:
        return self.stage.goal(self.backbone, self.trained_drafter)

    @property
    def adapts(self) -> bool:
        """Whether it trains the backbone through its LoRA adapter."""
        return self.config.model.lora.rank > 0 and self.stage.trains_backbone

    def trained(self, weights: Weights, adapter: Params | None = None) -> Params:
        """The weights that the optimizer updates. If a LoRA run gives no `adapter`, returns its shapes."""
        if self.adapts:
            return adapter or self.adapter
        return self.goal.trained.select(weights)

    def fixed(self, weights: Weights, clip_shift: float = 0.0) -> Any:
        """What the objective needs beside the weights that it trains. `weights` are the published ones."""
        fixed = self.goal.fixed(weights, clip_shift)
        return (weights.backbone, fixed) if self.adapts else fixed

    @functools.cached_property
    def online(self) -> Self | None:
        """The draft stage's programs, where RL runs them beside its own."""
        if not (self.drafter and self.stage.trains_drafter_online):
            return None
        keys = vars(self.config.online_draft) | {"steps": self.stage.steps, "model": self.drafter}
        config = self.config.changed(Draft.name, text="rollouts", minibatches=1, **keys)
        return dataclasses.replace(self, config=config, stage_name=Draft.name)

    def of_update(self, online: bool) -> Self:
        return (self.online if online else None) or self

    @functools.cached_property
    def references(self) -> dict[str, "Programs"]:
        """For each frozen model, programs of which only `shape`, `published` and `scoring_model` serve.

        They lie on the sampler's devices, so that the thread which drives it can launch them.
        """
        dtype = self.config.model.precision.dtype  # Each teacher's experts stay rounded as in its training.
        named = {name: (each.card.config, each.precision(dtype)) for name, each in self.teachers.items()}
        if STARTING_POLICY in self.stage.references().values():
            named[STARTING_POLICY] = self.model, self.precision("backbone")

        def programs(model: ModelConfig, precision: Precision) -> Programs:
            mesh = (self.spec.execution.mesh if self.config.rollout.devices else None) or self.mesh
            config = dataclasses.replace(self.config, model=self.config.model.rounded_as(precision))
            return dataclasses.replace(self, config=config, model=model, drafter=None, mesh=mesh)

        return {name: programs(*reference) for name, reference in named.items()}

    def scoring_model(self, make_weights: MakeWeights) -> DeviceModel:
        return DeviceModel(self.backbone, make_weights, score=self.stage.score(self.backbone))

    def sampling_model(self, make_weights: MakeWeights) -> DeviceModel:
        replica, score = Replica(self.spec, self.capacity), self.stage.score(self.backbone)
        return DeviceModel(self.backbone, make_weights, replica, score, self.config.rollout.devices > 0)

    def precision(self, name: str) -> Precision:
        """That of the "backbone" or of the "drafter"."""
        precision = self.config.model.precision
        fp8 = name == "drafter" and self.stage.on_policy and self.config.rollout.draft_fp8
        return dataclasses.replace(precision, fp8=fp8, mxfp4=precision.mxfp4 and self.stage.rounds_experts)

    @functools.cached_property
    def publish_adapted(self) -> Any:
        """(the backbone's `unshared` masters, the adapter) → their compute weights."""
        scale, precision = self.config.model.lora.scale, self.precision("backbone")
        layouts = parameter_shardings(self.unshared(self.published.backbone), self.mesh)
        made = functools.partial(lora.published, scale=scale, precision=precision, execution=self.execution)
        return jax.jit(made, out_shardings=layouts)

    @property
    def execution(self) -> Execution:
        return self.config.model.execution(self.mesh)

    @property
    def backbone(self) -> Backbone:
        return Backbone(self.model, self.execution)

    @functools.cached_property
    def masters(self) -> Weights:
        """Shapes and layouts. They are float32, but for the `narrowable` leaves that are `narrow`."""
        paths = self.narrowable if self.narrow is not None or self.config.model.source else frozenset()
        narrowed = part(self.published.backbone, paths if self.narrow is None else paths & self.narrow)
        return self._float32._replace(backbone=with_part(self._float32.backbone, narrowed))

    @functools.cached_property
    def _frozen(self) -> frozenset[Path]:
        """The backbone's leaves that no update of this stage changes, apart from the small routers."""
        selected = () if self.adapts else jax.tree.leaves(self.goal.trained.select(self._float32))
        trained, encoders = set(map(id, selected)), self.stage.frozen_encoders
        leaves = flatten_dict(self._float32.backbone)
        return frozenset(path for path, x in leaves.items() if id(x) not in trained or path[0] in encoders)

    @property
    def narrowable(self) -> frozenset[Path]:
        """The frozen leaves that are published in bfloat16, and so need no float32 master."""
        published = flatten_dict(self.published.backbone)
        return frozenset(path for path in self._frozen if published[path].dtype != jnp.float32)

    @functools.cached_property
    def shared(self) -> frozenset[Path]:
        """The frozen leaves that publishing would only copy. Their masters serve as the compute weights."""
        masters, published = flatten_dict(self.masters.backbone), flatten_dict(self.published.backbone)
        rounds = self.precision("backbone").mxfp4
        rounded = flatten_dict(
            map_parameters(lambda p, _: rounds and p.role == "expert", self.masters.backbone)
        )
        adapted = lora.factors_by_matrix(self.adapter) if self.config.model.lora.rank else {}
        unchanged = (path for path in self._frozen if path not in adapted and not rounded[path])
        return frozenset(path for path in unchanged if masters[path].dtype == published[path].dtype)

    def unshared(self, masters: Params) -> Params:
        """The part of the backbone's masters that must be published."""
        return part(masters, flatten_dict(masters).keys() - self.shared)

    @functools.cached_property
    def _float32(self) -> Weights:
        drafter = self.trained_drafter or self.drafter
        return Weights(
            abstract_params(functools.partial(init_params, self.model), self.mesh),
            drafter and abstract_params(functools.partial(init_drafter, drafter, self.model), self.mesh),
        )

    @functools.cached_property
    def adapter(self) -> Params:
        """Shapes and layouts."""
        return abstract_params(
            functools.partial(lora.init_adapter, self.config.model.lora, self.model), self.mesh
        )

    @functools.cached_property
    def published(self) -> Weights:
        """The shapes and layouts of the compute weights."""

        def shapes(name: str, masters: Any) -> Any:
            weights = publish.eval_shape(masters, self.precision(name), self.execution)
            return laid_out(weights, parameter_shardings(weights, self.mesh))

        return Weights(*(tree and shapes(name, tree) for name, tree in self._float32._asdict().items()))

    @property
    def largest_batch(self) -> Batch:
        """Shapes and layouts."""
        batch = abstract_batch(self.shape, self.goal.example)
        return laid_out(batch, batch_shardings(self.mesh, batch))

    @functools.cached_property
    def trainer(self) -> Trainer:
        config, stage, loss = self.config, self.stage, self.goal.loss
        return Trainer(
            AdaptedLoss(loss, config.model.lora.scale) if self.adapts else loss,
            self.trained(self.masters),
            load_plugin(stage.optimizer.name, optim.OPTIMIZERS, "optimizer.name"),
            stage.optimizer,
            stage.updates,
            self.mesh,
            freeze_router=self.stage.on_policy and config.freeze_router,
            offload=config.memory.offload_optimizer,
            bias_step=self.goal.bias_step,
            model=self.backbone,
            frozen_encoders=stage.frozen_encoders,
        )

    @functools.cached_property
    def spec(self) -> Spec:
        """The sampler, on its own mesh. Only the stages that learn from its rollouts speculate."""
        rollout, drafter, block = self.config.rollout, None, 1
        if self.drafter and self.stage.on_policy and rollout.draft_block > 1:
            drafter, block = self.drafter, min(rollout.draft_block, self.drafter.block)
        execution = self.config.model.execution(
            mesh_lib.sampler_mesh(rollout.mesh, self.mesh, rollout.devices)
        )
        return Spec(self.model, execution, self.stop_tokens, drafter, block, self.precision("backbone"))

    @functools.cached_property
    def capacity(self) -> Capacity:
        rollout, steps = self.stage.rollout, self.config.steps_under_way
        slots = min(rollout.slots, steps * rollout.prompts * rollout.group_size)
        return Capacity.of(
            self.spec,
            slots,
            self._lengths.prompt,
            rollout.max_new_tokens,
            group_size=rollout.group_size if self.stage.on_policy and not self.config.has_agents else 1,
            cache_tokens=rollout.cache_tokens,
            host_bytes=int(min(rollout.host_cache_gib * 2**30, sys.maxsize)),
            min_slots=rollout.min_slots,
        )

    @functools.cached_property
    def shape(self) -> BatchShape:
        return batch_shape(self.stage, self.backbone, self.trained_drafter, self._lengths)

    @property
    def _lengths(self) -> Lengths:
        return self.lengths or self.stage.lengths_at_limits()
