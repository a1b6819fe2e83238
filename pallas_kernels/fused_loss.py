"""The output head and its softmax in one pass, which never holds tokens × vocabulary (report, section 6.4).

With z = hidden · headᵀ / temperature, and S a token's candidate set or else the whole vocabulary:

    normalizer = log Σ_{v∈S} exp(z_v)    log π(v) = z_v − normalizer    entropy = −Σ_{v∈S} π(v) log π(v)

Policy gradient and distillation are functions of log π at a few ids for each token, left to the caller.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from pallas_kernels import _loss_kernels
from pallas_kernels._loss_kernels import EXCLUDED, WORD, fused_loss_gradients, product

_SLAB = 4096  # The backward pass holds the logits' gradient for this many rows of the head at a time.


class Softmax(NamedTuple):
    """The result, in float32. An empty set, as at padding, gives log-probabilities and an entropy of 0."""

    logits: jax.Array  # [N, K]: z at the given ids; EXCLUDED for one outside the set or the head.
    normalizer: jax.Array  # [N]
    entropy: jax.Array  # [N]. It passes a gradient only with `entropy_gradient`.

    @property
    def logprobs(self) -> jax.Array:
        return self.logits - self.normalizer[..., None]

    def cotangents(self, entropy: jax.Array | None) -> tuple[jax.Array, ...]:
        """Turns this cotangent into (a, b[, c]), where dL/dz_v = Σ_k a_k·1[v = id_k] + π(v)·(b + c·log π(v)).

        Pass the forward `entropy` H to include its gradient, which is ∂H/∂z_v = −π(v)·(log π(v) + H).
        """
        if entropy is None:
            return self.logits, self.normalizer
        return self.logits, self.normalizer - self.entropy * entropy, -self.entropy


def fused_loss(
    hidden: jax.Array,
    head: jax.Array,
    ids: jax.Array,
    members: jax.Array | None = None,
    *,
    temperature: float = 1.0,
    entropy_gradient: bool = False,
    interpret: bool = False,
) -> Softmax:
    """The softmax of `hidden @ head.T` on a TPU. Differentiable, in reverse mode, in `hidden` and `head`.

    Args:
        hidden: [N, D]. Cast to the dtype of `head`.
        head: [V, D], float32 or bfloat16.
        ids: [N, K] integers: for each token its label, or a teacher's top K.
        members: [N, ceil(V / 32)] uint32: each token's set, as a bitmap with the lowest bit first.
        temperature: Divides the logits.
        entropy_gradient: Whether the entropy is differentiable too.
        interpret: Runs in Pallas's interpreter, on any device. For tests.

    Returns:
        The logits and log-probabilities at `ids` [N, K], and each token's normalizer and entropy [N].

    Raises:
        ValueError: A shape or dtype is not as described, or the temperature is not above 0.
    """
    _check(hidden, head, ids, members, temperature)
    operands = (hidden.astype(head.dtype), head, ids.astype(jnp.int32), members)
    return _fused(temperature, entropy_gradient, interpret, *operands)


def fused_loss_reference(
    hidden: jax.Array,
    head: jax.Array,
    ids: jax.Array,
    members: jax.Array | None = None,
    *,
    temperature: float = 1.0,
    entropy_gradient: bool = False,
) -> Softmax:
    """The reference for `fused_loss`, on any device. It holds all N × V logits."""
    _check(hidden, head, ids, members, temperature)
    logits = product("nd,vd->nv", hidden.astype(head.dtype), head) / temperature
    if members is not None:
        logits = jnp.where(unpack_members(members, len(head)), logits, EXCLUDED)
    chosen = jnp.take_along_axis(logits, ids, axis=1, mode="clip")
    normalizer = jax.nn.logsumexp(logits, axis=1)
    logprobs = logits - normalizer[:, None]
    entropy = -(jnp.exp(logprobs) * jnp.where(logits == EXCLUDED, 0, logprobs)).sum(axis=1)
    entropy = entropy if entropy_gradient else lax.stop_gradient(entropy)
    return Softmax(jnp.where((ids >= 0) & (ids < len(head)), chosen, EXCLUDED), normalizer, entropy)


def unpack_members(members: jax.Array, size: int) -> jax.Array:
    """[N, words] bitmaps as [N, size] booleans."""
    bits = members[..., None] >> jnp.arange(WORD, dtype=jnp.uint32) & 1
    return bits.reshape(len(members), -1)[:, :size] == 1


def _forward(temperature: float, of_entropy: bool, interpret: bool, *operands: Any) -> tuple[Softmax, Any]:
    softmax = _fused(temperature, of_entropy, interpret, *(values := custom_vjp_primal_tree_values(operands)))
    of_head = () if operands[1].perturbed else None  # What is saved holds only arrays, or none.
    return softmax, (*values, softmax.normalizer, softmax.entropy if of_entropy else None, of_head)


def _backward(
    temperature: float, of_entropy: bool, interpret: bool, saved: Any, cotangent: Softmax
) -> tuple[Any, ...]:
    """A slab's gradient is complete when it is written, so the head's needs no float32 copy."""
    hidden, head, ids, members, normalizer, entropy, of_head = saved
    dense = (jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in cotangent)
    cotangents, of_head = Softmax(*dense).cotangents(entropy), of_head is not None
    gradients = functools.partial(
        fused_loss_gradients, temperature=temperature, of_head=of_head, interpret=interpret
    )

    def add_slab(number: Any, grads: tuple[Any, Any], size: int = _SLAB) -> tuple[Any, Any]:
        start, words = number * _SLAB, None
        if members is not None:
            words = lax.dynamic_slice_in_dim(members, start // WORD, -(-size // WORD), axis=1)
        # For a slice, XLA would copy the whole head into another tiling on tpu7x.
        rows = jnp.asarray(head).at[start + jnp.arange(size)].get(mode="promise_in_bounds")
        d_hidden, d_rows = gradients(hidden, rows, ids - start, words, normalizer, cotangents)
        if not of_head:
            return grads[0] + d_hidden, None
        return grads[0] + d_hidden, lax.dynamic_update_slice(grads[1], d_rows.astype(head.dtype), (start, 0))

    slabs, rest = divmod(len(head), _SLAB)
    grads = jnp.zeros(hidden.shape, jnp.float32), jnp.zeros_like(head) if of_head else None
    if slabs:
        grads = lax.fori_loop(0, slabs, add_slab, grads)
    if rest:
        grads = add_slab(slabs, grads, rest)
    return grads[0].astype(hidden.dtype), grads[1], None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _fused(temperature: float, of_entropy: bool, interpret: bool, *operands: Any) -> Softmax:
    hidden, head, ids, members = operands
    return Softmax(*_loss_kernels.forward(hidden, head, ids, members, temperature, interpret))


_fused.defvjp(_forward, _backward, symbolic_zeros=True)


def _check(
    hidden: jax.Array, head: jax.Array, ids: jax.Array, members: jax.Array | None, temperature: float
) -> None:
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, got {temperature}.")
    if head.dtype not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"head must be float32 or bfloat16, got {head.dtype}.")
    matrices = all(x.ndim == 2 and x.size for x in (hidden, head, ids))
    if not matrices or hidden.shape != (len(ids), head.shape[1]):
        shapes = f"{hidden.shape}, {head.shape}, {ids.shape}"
        raise ValueError(f"hidden, head and ids must be non-empty [N, D], [V, D], [N, K], got {shapes}.")
    expected = (len(hidden), -(-len(head) // WORD))
    if members is not None and (members.shape != expected or members.dtype != jnp.uint32):
        raise ValueError(f"members must be uint32 of shape {expected}, got {members.dtype} {members.shape}.")
