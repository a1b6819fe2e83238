"""The parts that all encoders use: the loop over their layers, and the projector to the backbone's width."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mimo_jax.model.attention import Mix
from mimo_jax.model.depth import init_stacks, rematerialized, run_layers
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import Linear, Rotation

GLOBAL, LOCAL = "global", "local"  # The kinds of layer.

# (a layer's kind, its depth, the layout of its tokens) → its attention function
Mixer = Callable[[str, Array, Any], Mix]


def gelu(x: Array) -> Array:
    return jax.nn.gelu(x.astype(jnp.float32), approximate=False)


def run_stack(
    owner: nn.Module,
    blocks: Mapping[str, nn.Module],  # By kind. They have no parent.
    pattern: tuple[str, ...],
    mixer: Mixer,
    x: Float[Array, "B T D"],
    rotation: Rotation,
    layout: Any,
    execution: Execution,
    skip_from: int | None = None,
) -> Float[Array, "B T D"]:
    """Runs the `owner`'s "layers". The output of the layer at depth `skip_from` is added to the last's."""
    depths = {kind: np.flatnonzero(np.array(pattern) == kind) for kind in dict.fromkeys(pattern)}

    def init(kind: str, key: Array) -> Any:
        return blocks[kind].init(key, x, rotation, lambda q, kv, sinks: q)["params"]

    def layer(kind: str, params: Any, carry: Any, index: Array, shared: Any) -> tuple[Any, None]:
        depth, (x, skipped), (rotation, layout) = jnp.asarray(depths[kind])[index], carry, shared

        def apply(params: Any, x: Array) -> Any:
            return blocks[kind].apply({"params": params}, x, rotation, mixer(kind, depth, layout))[0]

        x = rematerialized(apply, execution)(params, x)
        return (x, None if skip_from is None else jnp.where(depth == skip_from, x, skipped)), None

    settings = (init, collections.Counter(pattern), lambda: owner.make_rng("params"))
    stacks = owner.variable("params", "layers", init_stacks, *settings).value
    if owner.is_initializing():
        return x
    carry = (x, None if skip_from is None else jnp.zeros_like(x))
    (x, skipped), _ = run_layers(layer, pattern, stacks, carry, (rotation, layout), execution)
    return x if skip_from is None else x + skipped


class Projector(nn.Module):
    """Joins each `group` of neighbours, and maps them to one embedding of the backbone's width."""

    group: int
    hidden: int
    width: int
    init_std: float
    execution: Execution

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"]) -> Float[Array, "B T/group width"]:
        joined = x.reshape(len(x), -1, self.group * x.shape[-1])
        hidden = gelu(Linear(self.hidden, self.init_std, self.execution, name="up")(joined))
        return Linear(self.width, self.init_std, self.execution, name="down")(hidden)
