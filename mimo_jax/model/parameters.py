"""Each parameter's role and logical axes, and how float32 master weights become compute weights."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mimo_jax import mesh as mesh_lib
from mimo_jax.errors import UserError
from mimo_jax.model import fp8
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.execution import Execution, from_storage
from mimo_jax.native.products import Strips
from mimo_jax.reshard import reshard
from pallas_kernels.mxfp4 import BLOCK_SIZE, PackedMxfp4, mxfp4_pack, mxfp4_qdq_reference

Params = dict[str, Any]
Path = tuple[str, ...]  # Of a leaf in `Params`.
Role = Literal["table", "matrix", "expert", "router", "router_bias", "vector", "ids"]
_MATRICES = ("table", "matrix", "expert")
LORA_FACTORS = ("lora_a", "lora_b")  # [input, rank] and [rank, output], in a matrix's place.

ENCODERS = ("vision", "audio", "audio_tokenizer")  # Top-level keys in the backbone's parameters.

# Keyed by the end of a parameter's path. Matrices are [input, output].
_DECLARED: dict[str, tuple[Role, tuple[str | None, ...]]] = {
    "embedding": ("table", ("vocab", "table_width")),
    "head": ("table", ("vocab", "table_width")),
    "q/kernel": ("matrix", ("embed", "heads")),
    "k/kernel": ("matrix", ("embed", "kv_heads")),
    "v/kernel": ("matrix", ("embed", "kv_heads")),
    "o/kernel": ("matrix", ("heads", "embed")),
    "z/kernel": ("matrix", ("embed", "heads")),
    "a/kernel": ("matrix", ("embed", "heads")),
    "b/kernel": ("matrix", ("embed", "heads")),
    "gate/kernel": ("matrix", ("embed", "mlp")),
    "up/kernel": ("matrix", ("embed", "mlp")),
    "down/kernel": ("matrix", ("mlp", "embed")),
    "fuse/kernel": ("matrix", (None, "embed")),
    "experts/gate": ("expert", ("experts", "embed", "mlp")),
    "experts/up": ("expert", ("experts", "embed", "mlp")),
    "experts/down": ("expert", ("experts", "mlp", "embed")),
    "router/kernel": ("router", (None, None)),
    "router/bias": ("router_bias", (None,)),
    "q/bias": ("vector", ("heads",)),
    "k/bias": ("vector", ("kv_heads",)),
    "v/bias": ("vector", ("kv_heads",)),
    "z/bias": ("vector", ("heads",)),
    "o/bias": ("vector", ("summand",)),  # Every device adds it to its part of a sum over "heads".
    "sinks": ("vector", ("heads",)),
    "log_rate": ("vector", ("heads",)),
    "a_bias": ("vector", ("heads",)),
    **{f"{name}_taps": ("vector", (None, None, "heads")) for name in "qkv"},  # A few numbers a channel.
    "mask": ("vector", ("width",)),
    "scale": ("vector", (None,)),
    **dict.fromkeys(("copy_scale", "repeat_bias", "repeat_gate"), ("vector", ())),  # A pointer's.
    fp8.SCALE: ("vector", ()),
    "tokens": ("ids", (None,)),  # Whole numbers, held as float32 so that the tree can be differentiated.
}


# An encoder computes on whole weights, which are sharded only for storage. Those not listed are vectors.
_OF_ENCODERS: dict[str, tuple[Role, tuple[str | None, ...]]] = {
    "kernel": ("matrix", ("embed", None)),
    "tables": ("table", (None, None, "embed")),
}


@dataclasses.dataclass(frozen=True)
class Parameter:
    role: Role
    axes: tuple[str | None, ...]
    encoder: str | None = None  # The one of `ENCODERS` that it belongs to.


def map_parameters(function: Callable[..., Any], params: Params) -> Any:
    """Maps `function(parameter, leaf)` over a backbone's or a drafter's tree. Packed weights are a leaf."""

    def visit(path: tuple[Any, ...], leaf: Any) -> Any:
        names = [key.name if isinstance(key, jax.tree_util.GetAttrKey) else key.key for key in path]
        if names[0] in ENCODERS:
            role, axes = _OF_ENCODERS.get(names[-1], ("vector", ()))
            return function(Parameter(role, ("layers", *axes) if "layers" in names else axes, names[0]), leaf)
        factor = names.pop() if names[-1] in (*LORA_FACTORS, "merged") else None  # The fields of `Adapted`.
        role, axes = _DECLARED.get("/".join(names[-2:])) or _DECLARED[names[-1]]
        if factor in LORA_FACTORS:  # The rank's axis is never split.
            axes = (*axes[:-1], None) if factor == LORA_FACTORS[0] else (*axes[:-2], None, axes[-1])
        return function(Parameter(role, ("layers", *axes) if names[0] == "layers" else axes), leaf)

    return jax.tree.map_with_path(visit, params, is_leaf=lambda node: isinstance(node, PackedMxfp4 | Strips))


def part(params: Params, paths: Iterable[Path]) -> Params:
    """Some of the leaves, under the same paths."""
    leaves = flatten_dict(params)
    return unflatten_dict({path: leaves[path] for path in paths})


def with_part(params: Params, new: Params) -> Params:
    return unflatten_dict(flatten_dict(params) | flatten_dict(new))


def in_float32(masters: Any) -> Any:
    """Widens the frozen weights that a run holds in the compute type."""
    return jax.tree.map(lambda x: x.astype(jnp.float32), from_storage(masters))


def parameter_specs(params: Params) -> Any:
    def layout(parameter: Parameter, leaf: Any) -> Any:
        return jax.tree.map(lambda _: mesh_lib.partition_spec(*parameter.axes), leaf)

    return map_parameters(layout, params)


def parameter_shardings(params: Params, mesh: Mesh) -> Any:
    return jax.tree.map(functools.partial(NamedSharding, mesh), parameter_specs(params))


def gathered(params: Params, execution: Execution) -> Params:
    """Gathers a device's shards of one layer, or of a drafter, into the weights that it computes with."""

    def gather(parameter: Parameter, leaf: Any) -> Any:
        if "embed" in parameter.axes:
            return execution.gather(leaf, "embed", parameter.axes.index("embed"))
        return leaf / execution.shards("heads") if "summand" in parameter.axes else leaf

    return map_parameters(gather, params)


@dataclasses.dataclass(frozen=True)
class Precision:
    """The compute weights' type, and whether experts are rounded to MXFP4 (report, section 6.4)."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    mxfp4: bool = False
    mxfp4_exponent_span: int | None = None
    fp8: bool = False  # For a drafter's weights only: whether its matrices are held in FP8.


def check_fits(config: ModelConfig, precision: Precision, mesh: Mesh, key: str = "mesh") -> None:
    """Refuses a mesh or a precision that the model's shapes rule out."""
    moe = config.moe if config.moe_layers else None
    sizes = [("table_width", "width", config.width), ("mlp", "ffn_width", config.ffn_width)]
    for heads in map(config.attention, config.attention_kinds):
        sizes.append(("heads", "number of heads", heads.heads))
        if mesh_lib.shards(mesh, "kv_heads") % heads.kv_heads:
            sizes.append(("kv_heads", "number of KV heads", heads.kv_heads))
        sizes.append(("kv_heads", "keys' width", heads.kv_heads * heads.qk_dim))
        sizes.append(("kv_heads", "values' width", heads.kv_heads * heads.v_dim))
    if config.delta and config.recurrent:
        if mesh_lib.shards(mesh, "sequence") > 1:
            raise UserError(
                f"{mesh_lib.splitting_keys(mesh, 'sequence', key)} would split rows, and this model's"
                f" DeltaNet layers pass a state along each; set it to 1, and raise {key}.tensor for long rows"
            )
        sizes.append(("heads", "number of DeltaNet key heads", config.delta.key_heads))
    if moe is not None:
        sizes += [("experts", "number of experts", moe.experts), ("mlp", "experts' width", moe.width)]
    for name, encoder in (("vision", config.vision), ("audio", config.audio)):
        sizes += [("embed", f"{name} encoder's width", size) for size in (encoder.inputs if encoder else ())]
    for logical, name, size in sizes:
        if size % mesh_lib.shards(mesh, logical):
            keys = mesh_lib.splitting_keys(mesh, logical, key)
            raise UserError(f"{keys} does not divide the model's {name} of {size}; choose a divisor")
    if precision.mxfp4:
        if moe is None:
            raise UserError("model.mxfp4 rounds experts, and this model has none; set it to false")
        if config.width % BLOCK_SIZE or moe.width % BLOCK_SIZE:
            raise UserError(
                f"model.mxfp4 needs the model's width ({config.width}) and the experts' ({moe.width})"
                f" to be multiples of {BLOCK_SIZE}"
            )


def _in_whole_blocks(parameter: Parameter, stack: jax.Array, execution: Execution) -> bool:
    """Whether each device's shard of the experts holds whole MXFP4 blocks, which run along the input."""
    return stack.shape[-2] % (BLOCK_SIZE * execution.shards(parameter.axes[-2] or "")) == 0


@functools.partial(jax.jit, static_argnames=("precision", "execution"))
def publish(masters: Params, precision: Precision, execution: Execution) -> Params:
    """The compute weights, made once for each update and read by sampler and trainer alike.

    Their gradient is applied to the float32 masters unchanged: the straight-through estimator.
    The router and the audio tokenizer stay in float32, since rounding changes the experts and codes chosen.
    """

    def convert(parameter: Parameter, master: jax.Array) -> jax.Array:
        if parameter.role == "expert" and precision.mxfp4:
            master = _round_experts(parameter, master, precision.mxfp4_exponent_span, execution)
        if (parameter.role == "matrix" and precision.fp8) or parameter.encoder == "audio_tokenizer":
            return master
        return master.astype(precision.dtype) if parameter.role in _MATRICES else master

    masters = in_float32(masters)
    if precision.fp8:
        masters = fp8.quantized(masters, precision.dtype)
    weights = map_parameters(convert, masters)
    if execution.mesh is not None and execution.mesh.size > 1:
        weights = jax.lax.with_sharding_constraint(weights, parameter_shardings(weights, execution.mesh))
    if "layers" in weights:  # As the loop over layers reads them, so that no call has to copy them.
        weights["layers"] = execution.to_storage(weights["layers"])
    return weights


def _round_experts(
    parameter: Parameter, stack: jax.Array, span: int | None, execution: Execution
) -> jax.Array:
    qdq = execution.backend(stack.dtype).mxfp4_qdq
    if not (qdq and _in_whole_blocks(parameter, stack, execution)):
        return mxfp4_qdq_reference(stack, max_exponent_span=span)

    def over_shards(x: jax.Array) -> jax.Array:
        return execution.max(execution.max(x, "embed"), "mlp")

    kernel = functools.partial(qdq, max_exponent_span=span, reduce_max=over_shards)
    spec: PartitionSpec = mesh_lib.partition_spec(*parameter.axes)
    return execution.per_device(kernel, (spec,), spec)(stack)


@functools.partial(jax.jit, static_argnames=("precision", "execution"))
def rounding_error(masters: Params, precision: Precision, execution: Execution) -> jax.Array:
    """‖Q(W) − W‖ / ‖W‖, over all the matrices that MXFP4 or FP8 rounds."""
    roles = {"expert": precision.mxfp4, "matrix": precision.fp8}
    published = publish(masters, dataclasses.replace(precision, dtype="float32"), execution)

    def rounded(params: Params) -> list[jax.Array]:
        return jax.tree.leaves(map_parameters(lambda p, x: x if roles.get(p.role) else None, params))

    pairs = list(
        zip(rounded(fp8.widened(from_storage(published))), rounded(in_float32(masters)), strict=True)
    )
    return jnp.sqrt(sum(jnp.sum((q - w) ** 2) for q, w in pairs) / sum(jnp.sum(w**2) for _, w in pairs))


def matrix_reordering(precision: Precision, sampler: Execution) -> Callable[..., Any] | None:
    """The kernel that puts the sampler's matrices in the order that its back end reads fastest, if any."""
    if sampler.shards("devices") > 1 or sampler.unroll:
        return None
    return sampler.backend(jnp.dtype(precision.dtype)).reorder_matrices


def _reordered(weights: Params, reorder: Callable[..., Any]) -> Params:
    """A tied embedding stays as it is for lookups, and a reordered copy is added as the head."""

    def convert(parameter: Parameter, weight: Any) -> Any:
        plain = isinstance(weight, jax.Array) and weight.dtype in (jnp.bfloat16, jnp.uint16)  # Not quantised.
        decodes = parameter.role in ("matrix", "expert") and not parameter.encoder
        return reorder(weight, False) if plain and decodes else weight

    head = weights.get("head", weights.get("embedding"))
    return map_parameters(convert, weights) | ({} if head is None else {"head": reorder(head, True)})


def for_sampler(weights: Params, precision: Precision, trainer: Execution, sampler: Execution) -> Params:
    """Published weights, moved to the sampler's layout, with MXFP4 experts packed.

    They are already rounded, so packing loses nothing. Experts that the sampler's layout cuts within a
    block of 32 stay in the compute type.
    """

    def moved(parameter: Parameter, x: Any) -> Any:
        source, target = trainer.mesh, sampler.mesh
        if source is None or target is None or source == target or parameter.role not in _MATRICES:
            return x
        return jax.tree.map(lambda x: reshard(x, parameter.axes, source, target), x)

    def packed(parameter: Parameter, stack: jax.Array, execution: Execution) -> PackedMxfp4:
        pack = functools.partial(jax.lax.map, lambda layer: mxfp4_pack(from_storage(layer)))
        spec = mesh_lib.partition_spec(*parameter.axes)
        return execution.per_device(pack, (spec,), spec)(stack)

    def convert(parameter: Parameter, weight: jax.Array) -> Any:
        if not (
            parameter.role == "expert" and precision.mxfp4 and _in_whole_blocks(parameter, weight, sampler)
        ):
            return moved(parameter, weight)
        if _in_whole_blocks(parameter, weight, trainer):  # Packing first moves a quarter of the bytes.
            return moved(parameter, packed(parameter, weight, trainer))
        return packed(parameter, moved(parameter, weight), sampler)

    converted, reorder = map_parameters(convert, weights), matrix_reordering(precision, sampler)
    return _reordered(converted, reorder) if reorder else converted
