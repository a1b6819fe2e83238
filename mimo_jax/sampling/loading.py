"""An engine that holds a stored model, outside training."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp

from mimo_jax.checkpoint.sources import ModelSource, abstract_params
from mimo_jax.checkpoint.store import PRETRAINING
from mimo_jax.chips import GIB
from mimo_jax.device_memory import REMEDIES, device_capacity
from mimo_jax.errors import UserError, suggest
from mimo_jax.mesh import make_mesh
from mimo_jax.model.backbone import init_params
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import Precision, publish
from mimo_jax.sampling.capacity import Capacity
from mimo_jax.sampling.engine import Engine
from mimo_jax.sampling.replica import Replica
from mimo_jax.sampling.state import Spec, Weights

Draft = int | bool | Literal["auto"]
DRAFT_BLOCK = 6
_DTYPES = ("float32", "bfloat16")


def precision_of(model: ModelSource, dtype: Any) -> Precision:
    """A run's experts stay rounded as they were in training, and those of a folder in MXFP4 stay so."""
    if dtype not in _DTYPES:
        raise UserError(f"dtype is {dtype!r}; {suggest(str(dtype), _DTYPES)}")
    if model.checkpoint is None:
        return Precision(dtype, model.released_in_mxfp4)
    if model.checkpoint.stage in PRETRAINING:
        return Precision(dtype)
    trained = model.run_config.get("model", {})
    return Precision(dtype, trained.get("mxfp4", False), trained.get("mxfp4_exponent_span"))


def load_engine(
    model: ModelSource,
    dtype: str,
    draft: Draft,
    slots: int,
    max_prompt_tokens: int,
    max_new_tokens: int,
    draft_fp8: bool = False,
    remedy: str = REMEDIES["sample"],
    **capacity: Any,
) -> Engine:
    """`remedy` is for an engine that does not fit the device. `capacity` goes to `Capacity.of`."""
    card, execution, precision = model.card, Execution(make_mesh()), precision_of(model, dtype)
    assert execution.mesh is not None
    spec = Spec(card.config, execution, card.stop_tokens, precision=precision)
    if draft_fp8 and not draft:
        raise UserError("--draft_fp8 is a way of drafting; add --draft, or leave it out")
    if draft:
        spec = dataclasses.replace(spec, drafter=model.drafter, block=_block(model.drafter, draft))
    replica = Replica(spec, Capacity.of(spec, slots, max_prompt_tokens, max_new_tokens, **capacity))
    _check_fit(replica, remedy)
    backbone = model.weights(precision, execution)
    precision = dataclasses.replace(precision, fp8=draft_fp8)
    drafter = publish(model.drafter_masters(execution.mesh), precision, execution) if draft else None
    replica.load(Weights(backbone, drafter))
    return Engine(replica, tune=draft == "auto")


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
    cache = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(replica.abstract_state))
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
