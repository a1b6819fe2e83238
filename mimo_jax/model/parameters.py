"""What each parameter is: its logical axes and role, and how a master becomes a compute weight."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
from jax.sharding import Mesh, NamedSharding

from mimo_jax import mesh as mesh_lib
from mimo_jax.errors import UserError
from mimo_jax.model.backbone import Params
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.execution import Execution
from pallas_kernels.mxfp4 import mxfp4_qdq, mxfp4_qdq_reference

Role = Literal["table", "matrix", "expert", "router", "router_bias", "vector"]
MXFP4_BLOCK = 32

# By the end of a parameter's path. Matrices are [input, output].
_DECLARED: dict[str, tuple[Role, tuple[str | None, ...]]] = {
    "embedding": ("table", ("vocab", "embed")),
    "head": ("table", ("vocab", "embed")),
    "q/kernel": ("matrix", ("embed", "heads")),
    "k/kernel": ("matrix", ("embed", "kv_heads")),
    "v/kernel": ("matrix", ("embed", "kv_heads")),
    "o/kernel": ("matrix", ("heads", "embed")),
    "gate/kernel": ("matrix", ("embed", "mlp")),
    "up/kernel": ("matrix", ("embed", "mlp")),
    "down/kernel": ("matrix", ("mlp", "embed")),
    "fuse/kernel": ("matrix", (None, "embed")),
    "experts/gate": ("expert", ("experts", "embed", "mlp")),
    "experts/up": ("expert", ("experts", "embed", "mlp")),
    "experts/down": ("expert", ("experts", "mlp", "embed")),
    "router/kernel": ("router", (None, None)),
    "router/bias": ("router_bias", (None,)),
    **dict.fromkeys(("scale", "bias", "sinks", "mask"), ("vector", (None,))),
}


@dataclasses.dataclass(frozen=True)
class Parameter:
    role: Role
    axes: tuple[str | None, ...]


def map_parameters(function: Callable[..., Any], params: Params) -> Any:
    """Maps `function(parameter, leaf)` over a backbone's or a drafter's tree."""

    def visit(path: tuple[Any, ...], leaf: Any) -> Any:
        names = [key.key for key in path]
        role, axes = _DECLARED.get("/".join(names[-2:])) or _DECLARED[names[-1]]
        return function(Parameter(role, ("layers", *axes) if names[0] == "layers" else axes), leaf)

    return jax.tree.map_with_path(visit, params)


def parameter_shardings(params: Params, mesh: Mesh) -> Any:
    def layout(parameter: Parameter, _: Any) -> NamedSharding:
        return mesh_lib.sharding(mesh, *parameter.axes)

    return map_parameters(layout, params)


@dataclasses.dataclass(frozen=True)
class Precision:
    """The compute weights' type, and whether experts are rounded to MXFP4 (report, section 6.4)."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    mxfp4: bool = False
    mxfp4_exponent_span: int | None = None


def check_fits(config: ModelConfig, precision: Precision, mesh: Mesh) -> None:
    """Refuses a mesh or a precision that the model's shapes rule out."""
    if config.width % (pieces := mesh_lib.shards(mesh, "embed")):
        raise UserError(
            f"mesh.fsdp={pieces} does not divide the model's width of {config.width}; choose a divisor"
        )
    if precision.mxfp4:
        if config.moe is None or not config.moe_layers:
            raise UserError("model.mxfp4 rounds experts, and this model has none; set it to false")
        if config.width % MXFP4_BLOCK or config.moe.width % MXFP4_BLOCK:
            raise UserError(
                f"model.mxfp4 needs the model's width ({config.width}) and the experts' ({config.moe.width})"
                f" to be multiples of {MXFP4_BLOCK}"
            )


@functools.partial(jax.jit, static_argnames=("precision", "execution"))
def publish(masters: Params, precision: Precision, execution: Execution) -> Params:
    """The compute weights, made once an update and read by sampler and trainer alike.

    Their gradient is applied to the float32 masters unchanged: the straight-through estimator.
    The router stays in float32, since rounding it changes which experts are chosen.
    """

    def convert(parameter: Parameter, master: jax.Array) -> jax.Array:
        if parameter.role == "expert" and precision.mxfp4:
            master = _round_experts(master, precision.mxfp4_exponent_span, execution)
        if parameter.role in ("table", "matrix", "expert"):
            master = master.astype(precision.dtype)
        return execution.constrain(master, *parameter.axes)

    weights = map_parameters(convert, masters)
    if "layers" in weights:  # As the loop over layers reads them, so that no call has to copy them.
        weights["layers"] = execution.to_storage(weights["layers"])
    return weights


def _round_experts(stack: jax.Array, span: int | None, execution: Execution) -> jax.Array:
    if not execution.pallas:
        return mxfp4_qdq_reference(stack, max_exponent_span=span)
    kernel = functools.partial(mxfp4_qdq, max_exponent_span=span, interpret=execution.kernels == "interpret")
    split = "whole_matrices" if stack.shape[1] % execution.shards("whole_matrices") == 0 else None
    return execution.per_shard(lambda experts, _: kernel(experts), None, split)(stack, None)
