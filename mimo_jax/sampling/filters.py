"""From logits to the distribution that is sampled: temperature, then top-k, then top-p.

Nothing here sorts the vocabulary, which costs more than a small model's whole decode step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from mimo_jax.model.backends import XLA, Backend
from mimo_jax.model.tracing import traced_once
from mimo_jax.shapes import AnyArray, padded

_BITS_OF_ONE = 0x3F800000  # Non-negative floats are ordered as their bits are.
_DRAW_BLOCK = 256


class Filters(NamedTuple):
    """Settings for each row. Temperature 0 is greedy; top_k 0 and top_p 1 are off."""

    temperature: Float[AnyArray, "*#B"]
    top_k: Int[AnyArray, "*#B"]
    top_p: Float[AnyArray, "*#B"]


class Distribution(NamedTuple):
    probs: Float[Array, "*B V"]  # Positive exactly on the candidate set.
    logprobs: Float[Array, "*B V"]  # Their logarithms, on that set. If greedy, the model's own.
    entropy: Float[Array, "*B"]  # Before top-k and top-p.


def _scaled(logits: Float[Array, "*B V"], temperature: Float[Array, "*#B"]) -> Float[Array, "*B V"]:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted / jnp.where(temperature > 0, temperature, 1)[..., None]


def _unless_greedy(weights: Array, logits: Array, temperature: Array) -> Array:
    def with_greedy_rows() -> Array:
        best = jnp.arange(logits.shape[-1]) == logits.argmax(axis=-1, keepdims=True)
        return jnp.where(temperature[..., None] > 0, weights, best)

    return jax.lax.cond(jnp.all(temperature > 0), lambda: weights, with_greedy_rows)


def _threshold(
    weights: Float[Array, "*B V"], need: Array, active: Bool[Array, "*#B"], by_mass: bool
) -> Array:
    """The largest t at which the weights ≥ t have `need` in mass or in number; 0 where not `active`."""

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) // 2
        kept = weights >= middle.view(jnp.float32)[..., None]
        enough = jnp.where(kept, weights if by_mass else 1.0, 0.0).sum(axis=-1) >= need
        return jnp.where(enough, middle, low), jnp.where(enough, high, middle)

    low = jnp.zeros(weights.shape[:-1], jnp.int32)
    rounds = jnp.where(jnp.any(active), _BITS_OF_ONE.bit_length(), 0)
    low, _ = jax.lax.fori_loop(0, rounds, halve, (low, low + _BITS_OF_ONE + 1))
    return jnp.where(active, low.view(jnp.float32), 0)[..., None]


@traced_once("backend")
def filtered(logits: Float[Array, "*B V"], filters: Filters, backend: Backend = XLA) -> Distribution:
    """Keeps the top k tokens, then the fewest of those whose share of the mass reaches p.

    Tokens that tie with the last one kept are kept too.
    """
    if backend.filter_logits:
        probs, peak, normalizer, entropy = backend.filter_logits(logits, *filters)
        temperature = jnp.where(filters.temperature > 0, filters.temperature, 1)
        logprobs = (logits - peak[..., None]) / temperature[..., None] - normalizer[..., None]
        return Distribution(probs, logprobs, entropy)
    scaled = _scaled(logits, filters.temperature)
    weights = jnp.exp(scaled)
    total = weights.sum(axis=-1)
    entropy = jnp.log(total) - jnp.where(weights > 0, weights * scaled, 0).sum(axis=-1) / total
    floor = _threshold(weights, filters.top_k, filters.top_k > 0, by_mass=False)
    weights = jnp.where(weights >= floor, weights, 0)
    floor = _threshold(weights, filters.top_p * weights.sum(axis=-1), filters.top_p < 1, by_mass=True)
    weights = _unless_greedy(jnp.where(weights >= floor, weights, 0), logits, filters.temperature)
    mass = weights.sum(axis=-1)
    normalizer = jnp.log(jnp.where(filters.temperature > 0, mass, total))
    return Distribution(weights / mass[..., None], scaled - normalizer[..., None], entropy)


def tempered(logits: Float[Array, "*B V"], temperature: Float[Array, "*#B"]) -> Float[Array, "*B V"]:
    """The probabilities with no filter."""
    weights = _unless_greedy(jnp.exp(_scaled(logits, temperature)), logits, temperature)
    return weights / weights.sum(axis=-1, keepdims=True)


def _in_blocks(x: Array, size: int) -> Array:
    return padded(x, x.ndim - 1, size).reshape(*x.shape[:-1], -1, size)


def _invert_cdf(weights: Float[Array, "*B N"], uniform: Float[Array, "*B"]) -> Int[Array, "*B"]:
    cumulative = jnp.cumsum(weights, axis=-1)
    # Only positive weights can be chosen, however the sums round.
    top = jnp.where(weights > 0, cumulative, 0).max(axis=-1, keepdims=True)
    return jnp.argmax((weights > 0) & (cumulative >= uniform[..., None] * top), axis=-1)


def draw(weights: Float[Array, "*B V"], uniforms: Float[Array, "*B 2"]) -> Int[Array, "*B"]:
    """A token in proportion to `weights`: one uniform picks a block, and the other a token in it."""
    blocks = _in_blocks(weights, min(_DRAW_BLOCK, weights.shape[-1]))
    block = _invert_cdf(blocks.sum(axis=-1), uniforms[..., 0])
    inside = jnp.take_along_axis(blocks, block[..., None, None], axis=-2)[..., 0, :]
    return block * blocks.shape[-1] + _invert_cdf(inside, uniforms[..., 1])


def to_bitmap(members: Bool[Array, "*B V"]) -> UInt8[Array, "*B bytes"]:
    """Packs candidate sets into bits: a fixed shape that holds a set of any size (report, section 6.4)."""
    return (_in_blocks(members, 8) * (1 << np.arange(8, dtype=np.uint8))).sum(axis=-1, dtype=jnp.uint8)
