"""Loads a stored model, whose weights do not change."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp

from mimo_jax.checkpoint.sources import ModelSource, abstract_params
from mimo_jax.chips import GIB
from mimo_jax.device_memory import REMEDIES, device_capacity
from mimo_jax.errors import UserError
from mimo_jax.loaded.devices import DeviceModel, MakeWeights
from mimo_jax.loaded.model import LoadedModel
from mimo_jax.mesh import make_mesh
from mimo_jax.model.backbone import Backbone, init_params
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import Precision, publish
from mimo_jax.sampling.capacity import Capacity
from mimo_jax.sampling.replica import Replica
from mimo_jax.sampling.state import Spec
from mimo_jax.shapes import bytes_of

Draft = int | bool | Literal["auto"]
DRAFT_BLOCK = 6
DTYPE = "auto"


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


def load_for_scoring(model: ModelSource, dtype: str) -> LoadedModel:
    execution = Execution(make_mesh())
    weights = stored_weights(model, execution, model.precision(dtype))
    return LoadedModel(model.card, DeviceModel(Backbone(model.card.config, execution), weights))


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
    card, execution, precision = model.card, Execution(make_mesh()), model.precision(dtype)
    spec = Spec(card.config, execution, card.stop_tokens, precision=precision)
    if draft_fp8 and not draft:
        raise UserError("--draft_fp8 is a way of drafting; add --draft, or leave it out")
    if draft:
        spec = dataclasses.replace(spec, drafter=model.drafter, block=_block(model.drafter, draft))
    replica = Replica(spec, Capacity.of(spec, slots, max_prompt_tokens, max_new_tokens, **capacity))
    _check_fit(replica, remedy)
    of_drafter = dataclasses.replace(precision, fp8=draft_fp8) if draft else None
    weights = stored_weights(model, execution, precision, of_drafter)
    devices = DeviceModel(Backbone(card.config, execution), weights, replica)
    devices.publish(to_sampler=True)
    devices.drop()  # The sampler may have repacked them, and would otherwise double the memory.
    return LoadedModel(card, devices, tune=draft == "auto")


def _check_fit(replica: Replica, remedy: str) -> None:
    """Before anything is loaded. Linux would grant too much memory, and kill the process once it used it."""
    spec = replica.spec
    assert spec.execution.mesh is not None
    if (capacity := device_capacity(spec.execution.mesh)) is None:
        return
    masters = abstract_params(functools.partial(init_params, spec.model), spec.execution.mesh)
    parameters = sum(x.size for x in jax.tree.leaves(masters))
    # With experts in MXFP4, all weights are counted at four bits: too few, but nothing that fits is refused.
    weights = (
        parameters // 2 if spec.precision.mxfp4 else parameters * jnp.dtype(spec.precision.dtype).itemsize
    )
    cache = bytes_of(replica.abstract_state)
    if weights + cache > capacity:
        raise UserError(
            f"the weights ({weights / GIB:.2f} GiB) and the KV cache ({cache / GIB:.2f} GiB) do not fit the"
            f" {capacity / GIB:.2f} GiB of memory; {remedy}"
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
