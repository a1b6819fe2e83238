"""A dropless mixture of experts behind a sigmoid or a softmax router (report, sections 2 and 6.4)."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.model.backends import XLA, Backend
from mimo_jax.model.config import MoEConfig
from mimo_jax.model.dispatch import NO_ROUTE, mix_experts
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import matrix_param


def expert_scores(logits: Float[Array, "*B E"], config: MoEConfig) -> Float[Array, "*B E"]:
    if config.scoring == "sigmoid":
        return jax.nn.sigmoid(logits)
    weights = jnp.exp(logits - _in_halves(jnp.maximum, jax.lax.stop_gradient(logits), -jnp.inf))
    return weights / _in_halves(jnp.add, weights, 0)


def _in_halves(
    combine: Callable[..., Array], x: Float[Array, "*B E"], neutral: float
) -> Float[Array, "*B 1"]:
    """Reduces the last axis. XLA's own reductions, and an exp beside them, round by the batch's size."""
    while (count := x.shape[-1]) > 1:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count % 2)], constant_values=neutral)
        x = combine(*jnp.split(x, 2, axis=-1))
    return x


def route(
    logits: Float[Array, "*B E"],
    bias: Float[Array, "E"] | None,
    config: MoEConfig,
    replay: Int[Array, "*B k"] | None,
) -> tuple[Int[Array, "*B k"], Float[Array, "*B k"]]:
    """The experts I and their gates s_i / Σ_{j∈I} s_j, where s is the sigmoid or the softmax of the logits.

    I is the top k of s + bias, so the bias steers the choice and stays out of the gates. Where
    `replay` holds the sampler's choice, that is I (Rollout Routing Replay, section 6.4).
    """
    scores = expert_scores(logits, config)
    _, experts = jax.lax.top_k(jax.lax.stop_gradient(scores if bias is None else scores + bias), config.top_k)
    if replay is not None:
        experts = jnp.where(replay == NO_ROUTE, experts, replay)
    # A masked sum is used because the gradient of a gather would be a slow scatter.
    gates = jnp.where(experts[..., None] == jnp.arange(config.experts), scores[..., None, :], 0).sum(axis=-1)
    if config.normalize:  # Added one by one, since the order of XLA's sum depends on the batch size.
        gates /= sum(jnp.split(gates, config.top_k, axis=-1)) + 1e-20
    return experts, gates * config.scale


class Router(nn.Module):
    config: MoEConfig
    init_std: float

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T D"], replay: Int[Array, "B T k"] | None, backend: Backend
    ) -> tuple[Array, Array]:
        count = self.config.experts
        kernel = self.param("kernel", nn.initializers.normal(self.init_std), (x.shape[-1], count))
        bias = self.param("bias", nn.initializers.zeros, (count,)) if self.config.biased else None
        product = backend.router_logits or functools.partial(jnp.matmul, precision="highest")
        logits = product(x, kernel.astype(jnp.float32))
        self.sow("intermediates", "logits", logits)
        return route(logits, bias, self.config, replay)


class Experts(nn.Module):
    config: MoEConfig
    init_std: float
    execution: Execution

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"], experts: Int[Array, "B T k"], gates: Array) -> Array:
        count, width, hidden = self.config.experts, x.shape[-1], self.config.width
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        weights = {name: matrix_param(self, name, (count, *shapes[name]), self.init_std) for name in shapes}
        if self.is_initializing():  # The dispatch declares nothing, and is slow to trace.
            return x
        x_rows, choices, shares = (array.reshape(-1, array.shape[-1]) for array in (x, experts, gates))
        return mix_experts(x_rows, choices, shares, weights, self.execution).reshape(x.shape)


class MixtureOfExperts(nn.Module):
    config: MoEConfig
    init_std: float
    execution: Execution

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "B T D"],
        real: Bool[Array, "B T"],
        replay: Int[Array, "B T k"] | None,
        backend: Backend = XLA,
    ) -> tuple[Float[Array, "B T D"], Int[Array, "B T k"]]:
        experts, gates = Router(self.config, self.init_std, name="router")(x, replay, backend)
        experts = jnp.where(real[..., None], experts, NO_ROUTE)
        y = Experts(self.config, self.init_std, self.execution, name="experts")(x, experts, gates)
        return y, experts.astype(jnp.int16)
