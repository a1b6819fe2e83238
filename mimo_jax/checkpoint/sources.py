"""Where a model comes from: a hub id, a Hugging Face folder, a workdir, `DIR@STEP`, or random weights."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh

from mimo_jax import mesh as mesh_lib
from mimo_jax import storage
from mimo_jax.checkpoint import huggingface, store
from mimo_jax.checkpoint.huggingface import ModelCard
from mimo_jax.model.backbone import Params, init_params
from mimo_jax.model.drafter import DrafterConfig, init_drafter
from mimo_jax.model.parameters import parameter_shardings


def abstract_params(init: Callable[[Any], Params], mesh: Mesh) -> Params:
    """The shapes and layouts of what `init(key)` makes, with nothing allocated."""
    shapes = jax.eval_shape(init, jax.random.key(0))
    layouts = parameter_shardings(shapes, mesh)
    return jax.tree.map(
        lambda x, layout: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout), shapes, layouts
    )


def random_params(init: Callable[[Any], Params], mesh: Mesh, seed: int) -> Params:
    """Each device makes only its own shard. The values do not depend on the mesh."""
    layouts = parameter_shardings(jax.eval_shape(init, jax.random.key(0)), mesh)
    # It runs once. Optimising a generator for each parameter would take a CPU half a minute.
    options = {"xla_backend_optimization_level": 0} if mesh.devices.flat[0].platform == "cpu" else None
    return jax.jit(init, out_shardings=layouts, compiler_options=options)(jax.random.key(seed))


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model that has been found and checked, but whose weights are not yet read."""

    card: ModelCard
    folder: epath.Path | None = None
    checkpoint: store.Checkpoint | None = None
    seed: int = 0  # For random weights, when there is neither a folder nor a checkpoint.

    @property
    def run_config(self) -> dict[str, Any]:
        """The config of the run that made it, if any."""
        return {} if self.checkpoint is None else storage.read_run(self.checkpoint.workdir)["config"]

    @property
    def drafter(self) -> DrafterConfig | None:
        stored = self.checkpoint and self.checkpoint.state["progress"]["drafter"]
        return DrafterConfig(**stored) if stored else None

    def masters(self, mesh: Mesh) -> Params:
        """The backbone's float32 weights, laid out on the mesh."""
        init = functools.partial(init_params, self.card.config)
        if self.checkpoint is not None:
            return self.checkpoint.restore("policy", abstract_params(init, mesh))
        if self.folder is None:
            return random_params(init, mesh, self.seed)
        params = huggingface.read_params(self.folder, self.card.config)
        return jax.device_put(params, parameter_shardings(params, mesh))

    def drafter_masters(self, mesh: Mesh) -> Params | None:
        if self.checkpoint is None or self.drafter is None:
            return None
        init = functools.partial(init_drafter, self.drafter, self.card.config)
        return self.checkpoint.restore("drafter", abstract_params(init, mesh))

    def rows(self, mesh: Mesh) -> dict[str, Any]:
        """Muown's row state; empty unless Muown trained these weights."""
        if self.checkpoint is None:
            return {}
        return self.checkpoint.restore("rows", self.checkpoint.shapes("rows", mesh_lib.sharding(mesh)))


def from_checkpoint(checkpoint: store.Checkpoint) -> ModelSource:
    return ModelSource(huggingface.read_card(checkpoint.workdir / "model"), checkpoint=checkpoint)


def open_model(source: str | os.PathLike[str]) -> ModelSource:
    source = os.path.expanduser(source)
    if store.is_workdir(source):
        return from_checkpoint(store.find_checkpoint(source))
    folder = huggingface.locate(source)
    return ModelSource(huggingface.read_card(folder), folder)
