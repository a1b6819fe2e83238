"""MiMo-ViT (report, section 2): native resolution, and sliding windows along the rows and the columns."""

import dataclasses
import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.model.attention import Mix, two_sided_attention
from mimo_jax.model.block import Block
from mimo_jax.model.cache import KV
from mimo_jax.model.config import VisionConfig
from mimo_jax.model.encoders.stack import GLOBAL, LOCAL, Projector, run_stack
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import Linear, rotation_by
from mimo_jax.model.visibility import Spans
from mimo_jax.shapes import AnyArray

_ROPE_THETA = 10_000.0
_SUBLANES = 8


class Patches(NamedTuple):
    """Images and video slices, end to end, in row-major order of units. A unit is one token's patches."""

    values: Float[AnyArray, "B P C"]  # Normalised pixels, by channel, frame, y and x.
    coordinates: Int[AnyArray, "B P 2"]  # Row and column.
    first: Int[AnyArray, "B P"]  # The index at which a patch's item starts. Padding counts as an item.
    last: Int[AnyArray, "B P"]
    by_column: Int[AnyArray, "B P"]  # The permutation that puts each item's units in column-major order.


class Vision(nn.Module):
    config: VisionConfig
    width: int  # The backbone's.
    execution: Execution

    @nn.compact
    def __call__(self, patches: Patches) -> Float[Array, "B tokens width"]:
        config, execution, unit = self.config, self.execution, self.config.merge**2
        x = Linear(config.width, config.init_std, execution, name="patches")(jnp.asarray(patches.values))
        # A C++ kernel's result has no mesh in its type, and the loop over layers needs a carry that has.
        x = jnp.where(patches.first[..., None] >= 0, x, 0)
        # Half of a head's angles come from the row, and half from the column.
        frequencies = _ROPE_THETA ** -np.arange(0, 1, 4 / config.head_dim, dtype=np.float32)
        angles = (patches.coordinates[..., None] * frequencies).reshape(*x.shape[:2], -1)
        local = dataclasses.replace(config.attention, sinks=config.sinks != "none")
        blocks = {
            kind: Block(config, heads, config.ffn_width, execution, ffn_bias=True, parent=None)
            for kind, heads in ((GLOBAL, config.attention), (LOCAL, local))
        }
        pattern = tuple(GLOBAL if kind == "global" else LOCAL for kind in config.layers)
        layout = (Spans(patches.first, patches.last), patches.by_column, jnp.argsort(patches.by_column))
        mixer, rotation = functools.partial(_mix, config, execution), rotation_by(angles, config.head_dim)
        x = run_stack(self, blocks, pattern, mixer, x.astype(jnp.float32), rotation, layout, execution)
        x = nn.LayerNorm(config.norm_eps, use_bias=False, use_fast_variance=False, name="norm")(x)
        return Projector(unit, unit * config.width, self.width, config.init_std, execution, name="merger")(x)


def _mix(
    config: VisionConfig, execution: Execution, kind: str, depth: Array, layout: tuple[Spans, Array, Array]
) -> Mix:
    items, *orders = layout
    attend = functools.partial(two_sided_attention, contexts=items, execution=execution)
    if kind == GLOBAL:
        return functools.partial(attend, radius=None)
    own = jnp.arange(items.first.shape[1])
    by_columns = jnp.asarray(np.array(config.layers) == "columns")[depth]
    there, back = (jnp.where(by_columns, order, own) for order in orders)

    def mix(q: Array, kv: KV, sinks: Array | None) -> Array:
        q, k, v = (_permuted(x, there, back) for x in (q, *kv))  # RoPE is applied, so order is free.
        if sinks is not None and config.sinks == "first_patch":
            (q, k), sinks = _with_bias(q, k, sinks, items.first == own), None
        return _permuted(attend(q, KV(k, v), sinks, radius=config.window), back, there)

    return mix


@jax.custom_vjp
def _permuted(x: Float[Array, "B P H D"], order: Int[Array, "B P"], inverse: Int[Array, "B P"]) -> Array:
    """Permutes each row. The gradient is the inverse gather, where autodiff would use a slow scatter."""
    return jax.vmap(lambda row, own: row[own])(x, order)


_permuted.defvjp(
    lambda x, order, inverse: (_permuted(x, order, inverse), (order, inverse)),
    lambda orders, cotangent: (_permuted(cotangent, *orders[::-1]), None, None),
)


def _with_bias(q: Array, k: Array, bias: Float[Array, "H"], keys: Bool[Array, "B P"]) -> tuple[Array, Array]:
    """Widens q and k so that their logits gain `bias` at the chosen `keys`, without a kernel's help."""
    dim, wider = q.shape[-1], q.shape[-1] + _SUBLANES

    def widened(x: Array, last: Array) -> Array:
        return jnp.pad(x, [(0, 0)] * 3 + [(0, _SUBLANES)]).at[..., -1].set(last.astype(x.dtype))

    return widened(q * (wider / dim) ** 0.5, bias * wider**0.5), widened(k, keys[..., None])
