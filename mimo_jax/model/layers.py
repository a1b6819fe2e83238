"""Small building blocks. Each computes in the type of its weights and keeps statistics in float32."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from mimo_jax.model.backends import XLA, Backend
from mimo_jax.model.config import AttentionConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.grouped import Stack, grouped_matmul
from mimo_jax.model.matmul import matmul
from mimo_jax.model.tracing import traced_once

PROJECTION = "projection"  # The name under which remat="matmuls" keeps an activation.


def matrix_param(module: nn.Module, name: str, shape: tuple[int, ...], init_std: float) -> Any:
    """Like `module.param`, without its check of the shape, which would refuse shards and packed weights."""
    init = nn.initializers.normal(init_std)
    return module.variable("params", name, lambda: init(module.make_rng("params"), shape)).value


class Linear(nn.Module):
    features: int
    init_std: float
    execution: Execution
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*B I"]) -> Float[Array, "*B O"]:
        rows = x.reshape(-1, x.shape[-1])
        kernel = matrix_param(self, "kernel", (x.shape[-1], self.features), self.init_std)
        if self.execution.backend(kernel.dtype).dense_as_grouped:
            one = kernel if isinstance(kernel, Stack) else jax.tree.map(lambda x: x[None], kernel)
            y = grouped_matmul(rows, one, jnp.array([len(rows)]), 1, self.execution)
        else:
            y = matmul(rows, kernel, rounded=self.execution.tuning.narrow_results and not self.use_bias)
        y = y.reshape(*x.shape[:-1], self.features)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return checkpoint_name(y.astype(kernel.dtype), PROJECTION)


class RMSNorm(nn.Module):
    """w · x / sqrt(mean(x²) + ε), in float32. If `centered`, the parameter is w − 1."""

    eps: float
    centered: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*B D"], backend: Backend = XLA) -> Float[Array, "*B D"]:
        init = nn.initializers.zeros if self.centered else nn.initializers.ones
        scale = self.param("scale", init, (x.shape[-1],)).astype(jnp.float32)
        normalize = backend.rms_norm or rms_norm
        return normalize(x.astype(jnp.float32), 1 + scale if self.centered else scale, self.eps)


def _rms_norm_forward(x: Array, scale: Array, eps: float) -> tuple[Array, tuple[Array, Array, Array]]:
    inverse = jax.lax.rsqrt(jnp.mean(x * x, axis=-1) + eps)
    return x * inverse[..., None] * scale, (x, scale, inverse)


@traced_once("eps")
def _rms_norm_backward(
    eps: float, saved: tuple[Array, Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    # Both sums are products with one matrix. On a CPU, plain sums take a tenth of the backward pass.
    x, scale, inverse = saved
    dot = functools.partial(jnp.tensordot, precision=jax.lax.Precision.HIGHEST)
    along = cotangent * x
    radial = dot(along, scale, 1) * inverse**2 / len(scale)
    return inverse[..., None] * (cotangent * scale - x * radial[..., None]), dot(inverse, along, inverse.ndim)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def rms_norm(x: Float[Array, "*B D"], scale: Float[Array, "D"], eps: float) -> Float[Array, "*B D"]:
    return _rms_norm_forward(x, scale, eps)[0]


rms_norm.defvjp(_rms_norm_forward, _rms_norm_backward)


def swiglu(
    gate: Float[Array, "*B F"], up: Float[Array, "*B F"], execution: Execution, scales: Array | None = None
) -> Float[Array, "*B F"]:
    """silu(gate) · up, multiplied by `scales` [*B 1] if they are given."""
    if kernel := execution.backend(gate.dtype).swiglu:
        return kernel(gate, up, scales)
    hidden = jax.nn.silu(gate.astype(jnp.float32)) * up.astype(jnp.float32)
    return hidden if scales is None else hidden * scales


class FeedForward(nn.Module):
    """down(silu(gate x) · up x)."""

    width: int
    init_std: float
    execution: Execution
    bias: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
        linear = functools.partial(
            Linear, init_std=self.init_std, execution=self.execution, use_bias=self.bias
        )
        gate, up = (linear(self.width, name=name)(x) for name in ("gate", "up"))
        return linear(x.shape[-1], name="down")(swiglu(gate, up, self.execution))


def rotary_frequencies(config: AttentionConfig) -> Float[np.ndarray, "half"]:
    """θ^(-2i/d) over the rotating dimensions, with Llama 3's stretch of the slow ones if configured."""
    frequencies = config.rope_theta ** -(np.arange(0, config.rope_dim, 2) / config.rope_dim)
    if (scaling := config.rope_scaling) is not None:
        turns = scaling.original_max_positions * frequencies / (2 * np.pi)
        band = scaling.high_freq_factor - scaling.low_freq_factor
        kept = np.clip((turns - scaling.low_freq_factor) / band, 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    return frequencies.astype(np.float32)


class Rotation(NamedTuple):
    """RoPE as x·cos + (x @ swap)·sin. The product moves and negates exactly, and is several times
    quicker than splitting and joining the halves of each head."""

    cos: Float[Array, "B T 1 D"]
    sin: Float[Array, "B T 1 D"]
    swap: Float[Array, "D D"]


def rotation(config: AttentionConfig, positions: Int[Array, "B T"]) -> Rotation:
    """Partial, half-split RoPE: dimension i pairs with i + rope_dim/2, and the rest pass through."""
    return rotation_by(positions[..., None].astype(jnp.float32) * rotary_frequencies(config), config.qk_dim)


def rotation_by(angles: Float[Array, "B T half"], dim: int) -> Rotation:
    half, still = angles.shape[-1], dim - 2 * angles.shape[-1]
    angles = jnp.pad(jnp.tile(angles, 2), [(0, 0), (0, 0), (0, still)])[:, :, None]
    swap = np.pad(np.kron([[0, 1], [-1, 0]], np.eye(half)), (0, still))
    return Rotation(jnp.cos(angles), jnp.sin(angles), jnp.asarray(swap, jnp.float32))


def rotate(x: Float[Array, "B T H D"], by: Rotation) -> Float[Array, "B T H D"]:
    swapped = matmul(x.reshape(-1, x.shape[-1]), by.swap.astype(x.dtype)).reshape(x.shape)
    return (x.astype(jnp.float32) * by.cos + swapped * by.sin).astype(x.dtype)
