"""Gated DeltaNet, which replaces attention in three of every four of Qwen3.5's layers."""

import dataclasses
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model import delta_rule
from mimo_jax.model.cache import Carried, Writes
from mimo_jax.model.config import DeltaConfig
from mimo_jax.model.convolution import convolve
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import Linear, rms_norm
from mimo_jax.shapes import in_pieces, rejoined
from mimo_jax.sizes import ceil_div, round_up

SPAN = 1024  # The backward pass stores the state once in this many tokens, and recomputes the rest.
_UNIT_EPS = 1e-6


class Recurrence(NamedTuple):
    """The tokens' positions and the initial state. Each context must be contiguous, with padding after it."""

    positions: Int[Array, "B T"]
    carried: Carried | None = None  # From the cache.


class _Projected(NamedTuple):
    qkv: Float[Array, "B T channels"]
    gate: Float[Array, "B T values"]
    g: Float[Array, "B T H"]
    beta: Float[Array, "B T H"]


def local_delta(config: DeltaConfig, execution: Execution) -> DeltaConfig:
    """The heads that one device computes."""
    shards = execution.shards("heads")
    return dataclasses.replace(
        config, key_heads=config.key_heads // shards, value_heads=config.value_heads // shards
    )


class DeltaNet(nn.Module):
    """o(RMSNorm(delta rule(q, k, v, g, β)) · silu(z x)), for this device's heads.

    q, k and v pass through a short causal convolution and SiLU, and q and k are scaled to unit length.
    g = −exp(log_rate) · softplus(a x + a_bias), and β = sigmoid(b x).
    """

    config: DeltaConfig
    norm_eps: float
    init_std: float
    execution: Execution

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"], recurrence: Recurrence) -> tuple[Array, Writes | None]:
        """Returns this device's term of the output, and with a cache, the writes to commit to it."""
        config = local_delta(self.config, self.execution)
        linear = functools.partial(Linear, init_std=self.init_std, execution=self.execution)
        widths, heads = config.widths, config.value_heads
        qkv = jnp.concatenate([linear(width, name=name)(x) for name, width in widths.items()], axis=-1)
        a, b = (linear(heads, name=name)(x).astype(jnp.float32) for name in "ab")
        rate = jnp.exp(self.param("log_rate", _initial_log_rate, (heads,)).astype(jnp.float32))
        g = -rate * jax.nn.softplus(a + self.param("a_bias", _initial_a_bias, (heads,)))
        projected = _Projected(qkv, linear(widths["v"], name="z")(x), g, jax.nn.sigmoid(b))

        init = nn.initializers.normal(config.conv_taps**-0.5)
        taps = [self.param(f"{name}_taps", init, (config.conv_taps, 1, n)) for name, n in widths.items()]
        scale = self.param("scale", nn.initializers.ones, (config.value_dim,))
        chunk = self.execution.tuning.delta_chunk
        mix = functools.partial(
            _mix, config, chunk, jnp.concatenate(taps, axis=-1)[:, 0], scale, self.norm_eps
        )
        positions, carried = recurrence
        if carried is None:
            mixed, writes = _in_spans(mix, Carried.empty(config, len(x)), projected, positions), None
        else:
            _, mixed, writes = mix(carried, projected, positions)
        return linear(x.shape[-1], name="o")(mixed), writes


def _initial_log_rate(key: Array, shape: tuple[int, ...]) -> Array:
    return jnp.log(jax.random.uniform(key, shape, minval=1, maxval=16))


def _initial_a_bias(key: Array, shape: tuple[int, ...]) -> Array:
    """As in Mamba-2. With the initial rates, heads remember between one token and a thousand."""
    return jax.random.uniform(key, shape, minval=jnp.log(1e-3), maxval=jnp.log(0.1))


def _in_spans(mix: Any, carried: Carried, projected: _Projected, positions: Int[Array, "B T"]) -> Array:
    """Runs `mix` one span at a time, so that only its inputs and result take memory linear in the row."""
    length = positions.shape[1]
    if length <= SPAN:
        return mix(carried, projected, positions)[1]
    size = round_up(ceil_div(length, ceil_div(length, SPAN)), delta_rule.CHUNK)
    spans = jax.tree.map(lambda x: in_pieces(x, 1, size), projected)
    step = jax.checkpoint(lambda carried, span: mix(carried, *span)[:2], prevent_cse=False)
    _, mixed = jax.lax.scan(step, carried, (spans, in_pieces(positions, 1, size, fill=-1)))
    return rejoined(mixed, 1, length)


def _mix(
    config: DeltaConfig,
    chunk: int,
    taps: Float[Array, "taps channels"],
    scale: Float[Array, "V"],
    eps: float,
    carried: Carried,
    projected: _Projected,
    positions: Int[Array, "B T"],
) -> tuple[Carried, Float[Array, "B T values"], Writes]:
    """Everything between the input and output projections: convolution, delta rule, norm and gate."""
    batch, length = positions.shape
    inputs = jnp.concatenate([carried.history, projected.qkv.astype(jnp.float32)], axis=1)
    keys = config.widths["k"]
    q, k, v = jnp.split(jax.nn.silu(convolve(inputs, taps, positions)), [keys, 2 * keys], axis=-1)

    def unit(x: Array) -> Float[Array, "B H T K"]:
        x = x.reshape(batch, length, config.key_heads, -1).swapaxes(1, 2)
        x *= jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + _UNIT_EPS)
        return jnp.repeat(x, config.value_heads // config.key_heads, axis=1)

    first, real = positions[:, None] == 0, positions[:, None] >= 0
    tokens = delta_rule.Tokens(
        q=unit(q) * config.key_dim**-0.5,
        k=unit(k),
        v=v.reshape(batch, length, config.value_heads, -1).swapaxes(1, 2),
        g=jnp.where(first, delta_rule.FORGET, jnp.where(real, projected.g.mT, 0)),
        beta=jnp.where(real, projected.beta.mT, 0),
    )
    rule = delta_rule.recurrent if length == 1 else functools.partial(delta_rule.chunked, chunk=chunk)
    state, (o, u) = rule(carried.state, tokens)
    normed = rms_norm(o.swapaxes(1, 2), scale.astype(jnp.float32), eps).reshape(batch, length, -1)
    mixed = (normed * jax.nn.silu(projected.gate.astype(jnp.float32))).astype(projected.gate.dtype)
    return Carried(state, inputs[:, length:]), mixed, Writes(tokens.k, u, tokens.g, projected.qkv)
