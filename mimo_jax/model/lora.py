"""Low-rank adaptation: W + (alpha / rank) · A B, of which only A and B are trained.

The sum is published like any other weight, so sampler and trainer run the same model on equal matrices.
The backward pass never forms the gradient of the sum: see `matmul.Adapted`.
"""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from mimo_jax.errors import UserError, at_least, require
from mimo_jax.model.backbone import init_params
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.matmul import Adapted
from mimo_jax.model.parameters import (
    LORA_FACTORS,
    Params,
    Path,
    Precision,
    Role,
    in_float32,
    map_parameters,
    publish,
)

Target = Literal["attention", "ffn", "experts"]
_A, _B = LORA_FACTORS


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    rank: int = 0  # 0 trains the whole model.
    alpha: float = 32.0
    targets: tuple[Target, ...] = ("attention", "ffn", "experts")

    def __post_init__(self) -> None:
        object.__setattr__(self, "targets", tuple(self.targets))  # JSON gives lists.
        at_least(self, 0, "rank")
        require(self, "alpha", 0 < self.alpha < math.inf, "above 0")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def init_adapter(config: LoraConfig, model: ModelConfig, key: Array) -> Params:
    """A is uniform within ±1/√inputs, and B is zero, so the model starts as it was."""
    shapes = jax.eval_shape(functools.partial(init_params, model.text_only), key)
    roles, adapter = flatten_dict(map_parameters(lambda parameter, _: parameter.role, shapes)), {}
    for number, (path, matrix) in enumerate(flatten_dict(shapes).items()):
        if _target(path, roles[path]) in config.targets:
            *stack, inputs, outputs = matrix.shape
            shape, bound = (*stack, inputs, config.rank), inputs**-0.5
            adapter[*path, _A] = bound * jax.random.uniform(jax.random.fold_in(key, number), shape, minval=-1)
            adapter[*path, _B] = jnp.zeros((*stack, config.rank, outputs))
    if not adapter:
        raise UserError(f"model.lora.targets is {config.targets}, and the model has none; name others")
    return unflatten_dict(adapter)


def _target(path: Path, role: Role) -> Target | None:
    if role == "matrix":
        return "ffn" if "ffn" in path else "attention"
    return "experts" if role == "expert" else None


def factors_by_matrix(adapter: Params) -> dict[Path, Any]:
    return flatten_dict(adapter, is_leaf=lambda _, node: _A in node)


@functools.partial(jax.jit, static_argnums=2)
def merged(masters: Params, adapter: Params, scale: float) -> Params:
    weights = flatten_dict(in_float32(masters))
    for path, factors in factors_by_matrix(adapter).items():
        weights[path] += scale * jnp.matmul(factors[_A], factors[_B], precision="highest")
    return unflatten_dict(weights)


def published(
    masters: Params, adapter: Params, scale: float, precision: Precision, execution: Execution
) -> Params:
    """`publish(merged(...))`, a layer at a time, so that no more than a layer's sum is held in float32."""

    def of_layer(inputs: tuple[Params, Params]) -> Params:
        own, factors = jax.tree.map(lambda x: x[None], inputs)
        return jax.tree.map(lambda x: x[0], publish(merged(own, factors, scale), precision, execution))

    stacks: Params = {}
    for kind, stack in masters["layers"].items():
        inputs = {"layers": {kind: stack}}, {"layers": {kind: adapter["layers"].get(kind, {})}}
        stacks |= jax.lax.map(of_layer, inputs)["layers"]
    return publish(masters | {"layers": {}}, precision, execution) | {"layers": stacks}


def attached(weights: Params, adapter: Params, scale: float) -> Params:
    """Compute `weights` that already include the adapter, as a function that has the adapter's gradient."""
    by_path = flatten_dict(weights)
    for path, factors in factors_by_matrix(adapter).items():
        matrix = by_path[path]
        by_path[path] = Adapted(matrix, *(x.astype(matrix.dtype) for x in (factors[_A], scale * factors[_B])))
    return unflatten_dict(by_path)
