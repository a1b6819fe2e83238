"""Loads a stored model, whose weights do not change."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mimo_jax.checkpoint.sources import ModelSource, abstract_params
from mimo_jax.chips import GIB
from mimo_jax.data.packing import Batch
from mimo_jax.device_memory import REMEDIES, device_capacity
from mimo_jax.errors import UserError
from mimo_jax.loaded.devices import DeviceModel, MakeWeights
from mimo_jax.loaded.model import LoadedModel
from mimo_jax.losses.forward import at_targets
from mimo_jax.losses.targets import target_logprobs
from mimo_jax.mesh import MeshConfig, make_mesh
from mimo_jax.model.backbone import Backbone, Params, init_params
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.matmul import matmul
from mimo_jax.model.parameters import Precision, check_fits, publish
from mimo_jax.native.products import Strips
from mimo_jax.sampling.capacity import Capacity
from mimo_jax.sampling.replica import Replica
from mimo_jax.sampling.state import Spec, Weights
from mimo_jax.shapes import bytes_of

Draft = int | bool | Literal["auto"]
DRAFT_BLOCK = 6
DTYPE = "auto"
_HEAD_ROWS = 64  # The tokens whose logits are held at once.


def stored_weights(
    model: ModelSource, execution: Execution, precision: Precision, of_drafter: Precision | None = None
) -> MakeWeights:
    """The drafter is loaded only if it is given a precision."""

    def make(part: str) -> Any:
        assert execution.mesh is not None
        if part == "backbone":
            return model.weights(precision, execution)
        if of_drafter is None or model.drafter is None:
            return None
        return publish(model.drafter_masters(execution.mesh), of_drafter, execution)

    return make


def spec_for(
    model: ModelSource, dtype: str, draft: Draft, draft_fp8: bool, mesh: MeshConfig | None = None
) -> Spec:
    """How to run the model, on this process's devices. It checks the options, and reads no weights."""
    card, precision = model.card, model.precision(dtype)
    execution = Execution(devices := make_mesh(mesh, jax.local_devices()))
    if devices.size > 1:
        check_fits(card.config, precision, devices)
    spec = Spec(card.config, execution, card.stop_tokens, precision=precision)
    if draft_fp8 and not draft:
        raise UserError("--draft_fp8 is a way of drafting; add --draft, or leave it out")
    if not draft:
        return spec
    return dataclasses.replace(spec, drafter=model.drafter, block=_block(model.drafter, draft))


def load_for_scoring(model: ModelSource, spec: Spec) -> LoadedModel:
    weights = stored_weights(model, spec.execution, spec.precision)
    return LoadedModel(model.card, DeviceModel(Backbone(spec.model, spec.execution), weights))


def load_for_sampling(
    model: ModelSource,
    dtype: str,
    draft: Draft,
    slots: int,
    max_prompt_tokens: int,
    max_new_tokens: int,
    draft_fp8: bool = False,
    remedy: str = REMEDIES["sample"],
    **capacity: Any,
) -> LoadedModel:
    """`remedy` ends the error if the model does not fit the device. `capacity` goes to `Capacity.of`."""
    spec = spec_for(model, dtype, draft, draft_fp8)
    sizes = Capacity.of(spec, slots, max_prompt_tokens, max_new_tokens, **capacity)
    check_memory(spec, sizes, remedy)
    return load_with_sampler(model, spec, sizes, draft_fp8, tune=draft == "auto")


def load_with_sampler(
    model: ModelSource, spec: Spec, capacity: Capacity, draft_fp8: bool, tune: bool
) -> LoadedModel:
    """The sampler holds the only copy of the weights, which it may repack, and scoring reads that one."""
    of_drafter = dataclasses.replace(spec.precision, fp8=draft_fp8) if spec.drafter else None
    read, replica = stored_weights(model, spec.execution, spec.precision, of_drafter), Replica(spec, capacity)
    replica.load(Weights(*map(read, Weights._fields)))
    backbone = Backbone(spec.model, spec.execution, reads_in_place=replica.converts(replica.weights))
    score = functools.partial(_repacked_logprobs, backbone)
    devices = DeviceModel(backbone, lambda part: getattr(replica.weights, part), replica, score)
    return LoadedModel(model.card, devices, tune=tune)


def _repacked_logprobs(backbone: Backbone, weights: Params, batch: Batch) -> Float[Array, "B N"]:
    """`target_logprobs` reads the head a part at a time, which a repacked one does not allow."""
    if not isinstance(weights.get("head"), Strips):
        return target_logprobs(backbone, weights, batch)

    def read(hidden: Array, head: Array, batch: Batch) -> Array:
        def of_rows(rows: tuple[Array, Array]) -> Array:
            logits = matmul(rows[0], head, True, backbone.execution)
            return jnp.take_along_axis(logits, rows[1][:, None], 1)[:, 0] - jax.nn.logsumexp(logits, 1)

        targets = batch.values["targets"]
        size = math.gcd(targets.size, _HEAD_ROWS)
        blocks = hidden.reshape(-1, size, hidden.shape[-1]), targets.reshape(-1, size)
        return jax.lax.map(of_rows, blocks).reshape(targets.shape)

    return at_targets(backbone, weights, batch, read)


def check_memory(spec: Spec, capacity: Capacity, remedy: str) -> None:
    """Before anything is loaded. Linux would grant too much memory, and kill the process once it used it."""
    assert spec.execution.mesh is not None
    if (memory := device_capacity(spec.execution.mesh)) is None:
        return

    def on_a_device(tree: Any) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(tree)]

    masters = abstract_params(functools.partial(init_params, spec.model), spec.execution.mesh)
    parameters = sum(x.size for x in on_a_device(masters))
    # With experts in MXFP4, all weights are counted at four bits: too few, but nothing that fits is refused.
    weights = (
        parameters // 2 if spec.precision.mxfp4 else parameters * jnp.dtype(spec.precision.dtype).itemsize
    )
    cache = bytes_of(on_a_device(Replica(spec, capacity).abstract_state))
    if weights + cache > memory:
        raise UserError(
            f"the weights ({weights / GIB:.2f} GiB) and the KV cache ({cache / GIB:.2f} GiB) do not fit the"
            f" {memory / GIB:.2f} GiB of memory; {remedy}"
        )


def _block(drafter: DrafterConfig | None, draft: Draft) -> int:
    if drafter is None:
        raise UserError("this model has no drafter; train one with draft.steps, or leave out --draft")
    if draft is True:
        return min(DRAFT_BLOCK, drafter.block)
    if draft == "auto":  # The largest that may be tried.
        return drafter.block
    if not (isinstance(draft, int) and 2 <= draft <= drafter.block):
        raise UserError(f"draft is {draft}; this drafter takes blocks of 2 to {drafter.block}, or auto")
    return draft
