"""DeltaNet's short causal convolution. It is depthwise, and never reads across the start of a context."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def convolve_plainly(
    inputs: Float[Array, "B taps-1+T C"], taps: Float[Array, "taps C"], positions: Int[Array, "B T"]
) -> Float[Array, "B T C"]:
    """`inputs` begin with the tokens before the row. The last tap multiplies the current token."""
    length, last = positions.shape[1], len(taps) - 1
    total = jnp.zeros((*positions.shape, taps.shape[1]))
    for i, tap in enumerate(taps):
        total += jnp.where(positions[..., None] >= last - i, inputs[:, i : i + length], 0) * tap
    return total


def _backward(saved: tuple[Array, Array, Array], cotangent: Array) -> tuple[Array, Array, None]:
    """On a CPU, autodiff is several times slower: it pads once for each tap, and sums without a product."""
    inputs, taps, positions = saved
    length, last = positions.shape[1], len(taps) - 1
    padded = jax.lax.optimization_barrier(jnp.pad(cotangent, [(0, 0), (last, last), (0, 0)]))
    readers = jnp.pad(positions, [(0, 0), (last, last)])[..., None]
    to_inputs, to_taps = jnp.zeros_like(inputs), []
    for i, tap in enumerate(taps):
        later = slice(last - i, length + 2 * last - i)
        to_inputs += jnp.where(readers[:, later] >= last - i, padded[:, later], 0) * tap
        products = padded[:, last : last + length] * inputs[:, i : i + length]
        reaching = (positions >= last - i).astype(jnp.float32)
        to_taps.append(jnp.tensordot(reaching, products, 2, precision=jax.lax.Precision.HIGHEST))
    return to_inputs, jnp.stack(to_taps).astype(taps.dtype), None


convolve = jax.custom_vjp(convolve_plainly)
convolve.defvjp(lambda *inputs: (convolve_plainly(*inputs), inputs), _backward)
