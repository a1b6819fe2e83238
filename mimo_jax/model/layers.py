"""Small building blocks. Each computes in the type of its weights and keeps statistics in float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from mimo_jax.model.config import AttentionConfig
from mimo_jax.model.matmul import matmul

PROJECTION = "projection"  # The name under which remat="matmuls" keeps an activation.


class Linear(nn.Module):
    features: int
    init_std: float
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*B I"]) -> Float[Array, "*B O"]:
        kernel = self.param("kernel", nn.initializers.normal(self.init_std), (x.shape[-1], self.features))
        y = matmul(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], self.features)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return checkpoint_name(y.astype(kernel.dtype), PROJECTION)


class RMSNorm(nn.Module):
    """w · x / sqrt(mean(x²) + ε), in float32."""

    eps: float

    @nn.compact
    def __call__(self, x: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
        scale = self.param("scale", nn.initializers.ones, (x.shape[-1],))
        x = x.astype(jnp.float32)
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * scale


def swiglu(gate: Float[Array, "*B F"], up: Float[Array, "*B F"]) -> Float[Array, "*B F"]:
    return jax.nn.silu(gate.astype(jnp.float32)) * up.astype(jnp.float32)


class FeedForward(nn.Module):
    """down(silu(gate x) · up x)."""

    width: int
    init_std: float

    @nn.compact
    def __call__(self, x: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
        gate = Linear(self.width, self.init_std, name="gate")(x)
        up = Linear(self.width, self.init_std, name="up")(x)
        return Linear(x.shape[-1], self.init_std, name="down")(swiglu(gate, up))


def rotary_frequencies(config: AttentionConfig) -> Float[np.ndarray, "half"]:
    """θ^(-2i/d) over the rotating dimensions, with Llama 3's stretch of the slow ones if configured."""
    frequencies = config.rope_theta ** -(np.arange(0, config.rope_dim, 2) / config.rope_dim)
    if (scaling := config.rope_scaling) is not None:
        turns = scaling.original_max_positions * frequencies / (2 * np.pi)
        band = scaling.high_freq_factor - scaling.low_freq_factor
        kept = np.clip((turns - scaling.low_freq_factor) / band, 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    return frequencies.astype(np.float32)


Rotation = tuple[Float[Array, "B T 1 half"], Float[Array, "B T 1 half"]]


def rotation(config: AttentionConfig, positions: Int[Array, "B T"]) -> Rotation:
    """The cosines and sines of RoPE, computed once for all layers of a kind."""
    angles = positions[..., None, None].astype(jnp.float32) * rotary_frequencies(config)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Float[Array, "B T H D"], by: Rotation) -> Float[Array, "B T H D"]:
    """Partial, half-split RoPE: dimension i pairs with i + half, and the rest pass through."""
    cos, sin = by
    half, x = cos.shape[-1], x.astype(jnp.float32)
    # Flipping an axis of two vectorises on a CPU, where joining the halves does not.
    pairs = x[..., : 2 * half].reshape(*x.shape[:-1], 2, half)
    turned = pairs * cos[..., None, :] + pairs[..., ::-1, :] * (
        sin[..., None, :] * jnp.array([[-1.0], [1.0]])
    )
    return jnp.concatenate([turned.reshape(*x.shape[:-1], 2 * half), x[..., 2 * half :]], axis=-1)
