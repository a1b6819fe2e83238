"""A dropless mixture of experts behind a sigmoid router (report, sections 2 and 6.4)."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.model.config import MoEConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import PROJECTION, swiglu
from mimo_jax.model.matmul import matmul, precision_for, take_rows

NO_ROUTE = -1
_TILE_RANGE = (8, 256)


def route(
    logits: Float[Array, "*B E"],
    bias: Float[Array, "E"],
    config: MoEConfig,
    replay: Int[Array, "*B k"] | None,
) -> tuple[Int[Array, "*B k"], Float[Array, "*B k"]]:
    """The experts I and their gates s_i / Σ_{j∈I} s_j, where s = sigmoid(logits).

    I is the top k of s + bias, so the bias steers the choice and stays out of the gates. Where
    `replay` holds the sampler's choice, that is I (Rollout Routing Replay, section 6.4).
    """
    scores = jax.nn.sigmoid(logits)
    _, experts = jax.lax.top_k(jax.lax.stop_gradient(scores + bias), config.top_k)
    if replay is not None:
        experts = jnp.where(replay == NO_ROUTE, experts, replay)
    gates = jnp.take_along_axis(scores, experts, axis=-1)
    if config.normalize:
        gates /= gates.sum(axis=-1, keepdims=True) + 1e-20
    return experts, gates * config.scale


def mix_experts(
    x: Float[Array, "N D"],
    experts: Int[Array, "N k"],
    gates: Float[Array, "N k"],
    weights: dict[str, Float[Array, "E I O"]],
    ragged: bool,
) -> Float[Array, "N D"]:
    """Σ_i gate_i · expert_i(x), at the cost of the chosen experts alone. NO_ROUTE costs nothing.

    Rows are sorted by expert. A TPU multiplies them as they lie (`ragged`). Elsewhere that is slow,
    so each expert's rows are padded to whole tiles, and one batched product serves all tiles.
    """
    count, pairs = len(weights["gate"]), experts.size
    tile = 1 if ragged else min(max(1 << (pairs // (4 * count)).bit_length(), _TILE_RANGE[0]), _TILE_RANGE[1])
    tiles = min(pairs, (pairs + count * (tile - 1)) // tile)
    rows, sizes = _sorted_rows(experts.reshape(-1), count, tile)
    rows = jnp.where(experts.reshape(-1) == NO_ROUTE, tiles * tile, rows)  # Out of bounds: dropped.
    sources = jnp.full(tiles * tile, len(x)).at[rows].set(jnp.arange(pairs) // experts.shape[1], mode="drop")
    x = x.astype(weights["gate"].dtype).at[sources].get(mode="fill", fill_value=0)

    product: Callable[[Array, Array], Array] = functools.partial(
        _ragged_product if ragged else _tiled_product, sizes=sizes, tile=tile
    )

    def project(x: Array, name: str) -> Array:
        return checkpoint_name(product(x, weights[name]).astype(weights[name].dtype), PROJECTION)

    y = project(swiglu(project(x, "gate"), project(x, "up")), "down")
    y = y.at[rows.reshape(experts.shape)].get(mode="fill", fill_value=0)
    return jnp.sum(y * gates[..., None], axis=1)


def _sorted_rows(experts: Int[Array, "P"], count: int, tile: int) -> tuple[Int[Array, "P"], Int[Array, "E"]]:
    """Each pair's row once sorted by expert, and each expert's number of rows, padded to tiles."""
    experts = jnp.where(experts == NO_ROUTE, count, experts)
    loads = jnp.bincount(experts, length=count + 1)
    sizes = -(-loads // tile) * tile
    padding_before = jnp.cumsum(sizes - loads) - (sizes - loads)
    ranks = jnp.zeros_like(experts).at[jnp.argsort(experts)].set(jnp.arange(len(experts)))
    return ranks + padding_before[experts], sizes[:count]


def _ragged_product(x: Float[Array, "R I"], w: Float[Array, "E I O"], sizes: Array, tile: int) -> Array:
    # Rows past the last group are left undefined, in the result and in the gradient of x.
    used = (jnp.arange(len(x)) < sizes.sum())[:, None]
    x = jnp.where(used, x.astype(w.dtype), 0)
    return jnp.where(used, jax.lax.ragged_dot(x, w, sizes, precision=precision_for(w.dtype)), 0)


def _tiled_product(x: Float[Array, "R I"], w: Float[Array, "E I O"], sizes: Array, tile: int) -> Array:
    owners = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(0, len(x), tile), "right", method="compare_all")
    tiled = matmul(x.reshape(-1, tile, x.shape[-1]), take_rows(w, owners))
    return tiled.reshape(len(x), -1)


class Router(nn.Module):
    config: MoEConfig
    init_std: float

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"], replay: Int[Array, "B T k"] | None) -> tuple[Array, Array]:
        kernel = self.param(
            "kernel", nn.initializers.normal(self.init_std), (x.shape[-1], self.config.experts)
        )
        bias = self.param("bias", nn.initializers.zeros, (self.config.experts,))
        logits = jnp.matmul(x, kernel.astype(jnp.float32), precision=jax.lax.Precision.HIGHEST)
        return route(logits, bias, self.config, replay)


class Experts(nn.Module):
    config: MoEConfig
    init_std: float
    execution: Execution

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"], experts: Int[Array, "B T k"], gates: Array) -> Array:
        width, hidden = x.shape[-1], self.config.width
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        init = nn.initializers.normal(self.init_std)
        weights = {name: self.param(name, init, (self.config.experts, *io)) for name, io in shapes.items()}

        def run(tokens: tuple[Array, Array, Array], weights: dict[str, Array]) -> Array:
            x, experts, gates = (array.reshape(-1, array.shape[-1]) for array in tokens)
            return mix_experts(x, experts, gates, weights, self.execution.pallas).reshape(tokens[0].shape)

        return self.execution.per_shard(run, "batch")((x, experts, gates), weights)


class MixtureOfExperts(nn.Module):
    config: MoEConfig
    init_std: float
    execution: Execution

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T D"], real: Bool[Array, "B T"], replay: Int[Array, "B T k"] | None
    ) -> tuple[Float[Array, "B T D"], Int[Array, "B T k"]]:
        experts, gates = Router(self.config, self.init_std, name="router")(x, replay)
        experts = jnp.where(real[..., None], experts, NO_ROUTE)
        y = Experts(self.config, self.init_std, self.execution, name="experts")(x, experts, gates)
        return y, experts.astype(jnp.int16)
