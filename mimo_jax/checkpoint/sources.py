"""Where a model comes from: a hub id, a Hugging Face folder, a workdir, `DIR@STEP`, or random weights."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from etils import epath
from jax.sharding import Mesh

from mimo_jax import mesh as mesh_lib
from mimo_jax import progress, sections, storage
from mimo_jax.checkpoint import huggingface, migrations, store
from mimo_jax.checkpoint.huggingface import ModelCard, released
from mimo_jax.errors import UserError, suggest
from mimo_jax.model import lora
from mimo_jax.model.backbone import Params, init_params
from mimo_jax.model.drafter import DrafterConfig, init_drafter
from mimo_jax.model.execution import Execution
from mimo_jax.model.options import ModelOptions
from mimo_jax.model.parameters import Precision, parameter_shardings, publish
from mimo_jax.shapes import laid_out

_DTYPES = ("auto", "float32", "bfloat16")
_TINY_WIDTH = 256  # Up to this width, building the CPU kernels takes longer than bfloat16 would save.


def abstract_params(init: Callable[[Any], Params], mesh: Mesh) -> Params:
    """The shapes and layouts of what `init(key)` makes, with nothing allocated."""
    shapes = jax.eval_shape(lambda: init(jax.random.key(0)))
    return laid_out(shapes, parameter_shardings(shapes, mesh))


def random_params(init: functools.partial[Params], mesh: Mesh, seed: int) -> Params:
    """Each device makes only its own shard. The values do not depend on the mesh."""
    return _initialiser(mesh, init.func, *init.args)(jax.random.key(seed))


@functools.cache  # An ablation starts many runs from one architecture.
def _initialiser(mesh: Mesh, function: Callable[..., Params], *configs: Any) -> Callable[[Any], Params]:
    init = functools.partial(function, *configs)
    layouts = parameter_shardings(jax.eval_shape(init, jax.random.key(0)), mesh)
    # It seldom runs. Optimising a generator for each parameter would take a CPU half a minute.
    options = {"xla_backend_optimization_level": 0} if Execution(mesh).tuning.slow_init_compile else None
    return jax.jit(init, out_shardings=layouts, compiler_options=options)


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model that has been found and checked, but whose weights are not yet read."""

    card: ModelCard
    folder: epath.Path | None = None
    checkpoint: store.Checkpoint | None = None
    seed: int = 0  # For random weights, when there is neither a folder nor a checkpoint.
    hub_id: str | None = None  # If the folder is in this host's cache of the hub.

    def for_weights(self) -> Self:
        """A copy without the tokenizer, which can be sent to another process."""
        return dataclasses.replace(self, card=ModelCard(self.card.config, None, self.card.stop_tokens))

    def on_this_host(self) -> Self:
        """Each host downloads a hub model for itself, at the same commit."""
        if self.hub_id is None or self.folder is None or jax.process_count() == 1:
            return self
        return dataclasses.replace(self, folder=huggingface.locate(self.hub_id, self.folder.name))

    def precision(self, dtype: Any) -> Precision:
        """A run's experts stay rounded as they were in training, and those of a folder in MXFP4 stay so."""
        if dtype not in _DTYPES:
            raise UserError(f"dtype is {dtype!r}; {suggest(str(dtype), _DTYPES)}")
        if dtype == "auto":
            dtype = Execution().faster_dtype if self.card.config.width > _TINY_WIDTH else "float32"
        if self.checkpoint is None:
            return Precision(dtype, self.released_in_mxfp4)
        by_name = self.checkpoint.stage not in migrations.UNROUNDED_STAGES
        if not self.checkpoint.state["progress"].get("rounds_experts", by_name):
            return Precision(dtype)
        stored = storage.read_run(self.checkpoint.workdir)["config"].get("model", {})
        return dataclasses.replace(sections.as_stored(ModelOptions, stored).precision, dtype=dtype)

    @property
    def released_in_mxfp4(self) -> bool:
        """Whether it is, or was trained from, a model whose experts came in MXFP4."""
        layout = released.layout_of(self.card.hf_config)
        return bool(layout and layout.mxfp4 and self.card.config.moe_layers)

    @functools.cached_property
    def drafter(self) -> DrafterConfig | None:
        if self.folder is not None:
            return huggingface.find_drafter(self.folder, self.card.config)
        stored = self.checkpoint and self.checkpoint.state["progress"]["drafter"]
        return DrafterConfig(**stored) if stored else None

    def masters(self, mesh: Mesh, merged: bool = True) -> Params:
        """The backbone's float32 weights on the mesh. With `merged`, a LoRA run's adapter is added in."""
        init = functools.partial(init_params, self.card.config)
        if self.checkpoint is not None:
            masters = self.checkpoint.restore("policy", abstract_params(init, mesh))
            if merged and (stored := self.checkpoint.state["progress"].get("lora")):
                options = lora.LoraConfig(**stored)
                like = abstract_params(functools.partial(lora.init_adapter, options, self.card.config), mesh)
                masters = lora.merged(masters, self.checkpoint.restore("adapter", like), options.scale)
            return masters
        if self.folder is None:
            return random_params(init, mesh, self.seed)
        stored = huggingface.open_backbone(self.folder, self.card.config)
        return huggingface.on_mesh(stored, abstract_params(init, mesh))

    def weights(self, precision: Precision, execution: Execution) -> Params:
        """The backbone's compute weights. A folder's are read straight into their type, without masters."""
        assert execution.mesh is not None
        rounds = precision.mxfp4 and (not self.released_in_mxfp4 or precision.mxfp4_exponent_span is not None)
        if self.folder is None or rounds:
            return publish(self.masters(execution.mesh), precision, execution)
        like = abstract_params(
            lambda key: publish(init_params(self.card.config, key), precision, execution), execution.mesh
        )
        return huggingface.on_mesh(huggingface.open_backbone(self.folder, self.card.config), like)

    def drafter_masters(self, mesh: Mesh) -> Params | None:
        if self.drafter is None:
            return None
        like = abstract_params(functools.partial(init_drafter, self.drafter, self.card.config), mesh)
        if self.checkpoint is not None:
            return self.checkpoint.restore("drafter", like)
        assert self.folder is not None
        stored = huggingface.open_drafter(self.folder, self.drafter, self.card.config)
        return huggingface.on_mesh(stored, like)

    def rows(self, mesh: Mesh) -> dict[str, Any]:
        """Muown's row state; empty unless Muown trained these weights."""
        if self.checkpoint is None:
            return {}

        def spread(shape: Sequence[int]) -> jax.sharding.Sharding:
            """Shards the rows along any axis. Replicated, Flash's would take 2 GB on each device."""
            even = [axis for axis, size in enumerate(shape) if size % mesh.size == 0]
            return mesh_lib.sharding(mesh, *([None] * even[0] + ["devices"] if even else []))

        return self.checkpoint.restore("rows", self.checkpoint.shapes("rows", spread))


def from_checkpoint(checkpoint: store.Checkpoint) -> ModelSource:
    card = huggingface.read_card(checkpoint.workdir / "model")
    if context := checkpoint.state["progress"].get("context"):  # Mid-training may have extended it.
        config = card.config.with_context(context["max_positions"], context["rope_theta"])
        card = dataclasses.replace(card, config=config)
    return ModelSource(card, checkpoint=checkpoint)


def open_model(source: str | os.PathLike[str], weights: bool = True) -> ModelSource:
    """Without `weights`, those of a hub model are not downloaded, and only the card serves."""
    source = os.path.expanduser(source)
    if store.is_workdir(source):
        checkpoint = store.find_checkpoint(source)
        if store.names_best(source):
            rate, loss = map(checkpoint.state["progress"].get, ("pass_rate", "held_out_loss"))
            figure = f"loss of {loss:.4g}" if rate is None else f"pass rate of {rate:.1%}"
            progress.say(f"{source} is {checkpoint.place}, chosen for its held-out {figure}.")
        return from_checkpoint(checkpoint)
    folder = huggingface.locate(source, weights=weights)
    card, hub_id = huggingface.read_card(folder), None if folder == epath.Path(source) else source
    if hub_id and card.origin:  # The cache may be cleared, or be another machine's, by the time of an export.
        origin = dataclasses.replace(card.origin, location=hub_id, revision=folder.name)
        card = dataclasses.replace(card, origin=origin)
    return ModelSource(card, folder, hub_id=hub_id)
