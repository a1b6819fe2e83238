"""Log-probabilities of chosen tokens, over the vocabulary or over the sampler's candidate sets.

Both passes go through the head a chunk of rows at a time, so tokens × vocabulary is never held. With
candidate sets they read only the rows that some set names, in a loop as long as that list: one
compiled program serves sets of any size, at the cost of those that occur.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.data.packing import Candidates, vocabulary_chunk
from mimo_jax.model.matmul import matmul, matmul_gradients

_EXCLUDED = -1e30  # Finite, so that padding, whose set is empty, gives no NaN.


def token_logprobs(
    hidden: Float[Array, "B N D"],
    head: Float[Array, "V D"],
    targets: Int[Array, "B N"],
    temperature: float = 1.0,
    candidates: Candidates | None = None,
) -> Float[Array, "B N"]:
    """log π(y) = z_y/T − logsumexp_{v∈S}(z_v/T), where S is the candidate set (report, section 6.4)."""
    rows = 1 if candidates is None else len(targets)  # Without sets, all rows read the same chunks.
    grouped = hidden.astype(head.dtype).reshape(rows, -1, hidden.shape[-1])
    return _logprobs(temperature, grouped, head, targets.reshape(rows, -1), candidates).reshape(targets.shape)


class _Chunk(NamedTuple):
    ids: Int[Array, "B C"]
    rows: Float[Array, "B C D"]  # Of the head.
    logits: Float[Array, "B N C"]  # Over the temperature; _EXCLUDED outside a target's set.
    chosen: Bool[Array, "B N C"]


def _count(head: Array, candidates: Candidates | None) -> Any:
    listed = len(head) if candidates is None else jnp.sum(candidates.ids < len(head), axis=1).max()
    return -(-listed // vocabulary_chunk(len(head)))


def _chunk(
    number: Array,
    temperature: float,
    hidden: Array,
    head: Array,
    targets: Array,
    candidates: Candidates | None,
) -> _Chunk:
    size = vocabulary_chunk(len(head))
    if candidates is None:
        ids = number * size + jnp.arange(size)[None]
        allowed = ids[:, None] < len(head)
    else:
        ids = jax.lax.dynamic_slice_in_dim(candidates.ids, number * size, size, axis=1)
        bits = jax.lax.dynamic_slice_in_dim(candidates.members, number * size // 8, size // 8, axis=2)
        allowed = (bits[..., None] >> jnp.arange(8, dtype=jnp.uint8) & 1).reshape(*targets.shape, size) > 0
    rows = head.at[ids].get(mode="clip")
    logits = jnp.where(allowed, matmul(hidden, rows, transpose=True) / temperature, _EXCLUDED)
    return _Chunk(ids, rows, logits, ids[:, None] == targets[..., None])


def _forward(temperature: float, *inputs: Any) -> tuple[Array, Any]:
    _, head, targets, candidates = inputs

    def add_chunk(number: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        chunk = _chunk(number, temperature, *inputs)
        normalizer = jnp.logaddexp(sums[0], jax.nn.logsumexp(chunk.logits, axis=-1))
        return normalizer, sums[1] + jnp.where(chunk.chosen, chunk.logits, 0).sum(axis=-1)

    start = (jnp.full(targets.shape, _EXCLUDED), jnp.zeros(targets.shape))
    normalizer, chosen = jax.lax.fori_loop(0, _count(head, candidates), add_chunk, start)
    return jnp.where(normalizer == _EXCLUDED, 0, chosen - normalizer), (inputs, normalizer)


def _backward(temperature: float, residuals: Any, cotangent: Array) -> tuple[Array, Array, None, None]:
    """∂ log π(y) / ∂z_v = (1[v = y] − π(v)) / T on the set, and 0 off it."""
    inputs, normalizer = residuals
    hidden, head, _, candidates = inputs

    def add_chunk(number: Array, grads: tuple[Array, Array]) -> tuple[Array, Array]:
        chunk = _chunk(number, temperature, *inputs)
        slopes = jnp.where(
            chunk.logits == _EXCLUDED, 0, chunk.chosen - jnp.exp(chunk.logits - normalizer[..., None])
        )
        grad_hidden, grad_rows = matmul_gradients(
            hidden, chunk.rows, slopes * (cotangent / temperature)[..., None], True
        )
        return grads[0] + grad_hidden, grads[1].at[chunk.ids].add(grad_rows, mode="drop")

    start = (jnp.zeros(hidden.shape), jnp.zeros(head.shape))
    grad_hidden, grad_head = jax.lax.fori_loop(0, _count(head, candidates), add_chunk, start)
    return grad_hidden.astype(hidden.dtype), grad_head.astype(head.dtype), None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _logprobs(
    temperature: float, hidden: Array, head: Array, targets: Array, candidates: Candidates | None
) -> Array:
    return _forward(temperature, hidden, head, targets, candidates)[0]


_logprobs.defvjp(_forward, _backward)
