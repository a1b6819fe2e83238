"""The softmax of the output head and its gradient, a chunk of the head's rows at a time.

With candidate sets, both passes read only the rows that some set names, for the targets that name them, in
loops as long as the sets need. Each step is the fused kernel on a TPU, and a few XLA operations elsewhere.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.data.candidates import Candidates, vocabulary_chunk
from mimo_jax.model.execution import Execution, from_storage
from mimo_jax.model.frozen import Wanted, sparing_vjp
from mimo_jax.model.matmul import matmul, matmul_gradients
from mimo_jax.model.tracing import traced_once
from mimo_jax.sizes import ceil_div
from pallas_kernels.fused_loss import EXCLUDED, WORD, Softmax, unpack_members

_RISING: dict[str, Any] = {"unique_indices": True, "indices_are_sorted": True}


class Piece(NamedTuple):
    """Targets whose candidate sets were packed together. The sets lack their two leading axes."""

    hidden: Float[Array, "N D"]
    ids: Int[Array, "N K"]
    sets: Candidates | None


class _Block(NamedTuple):
    """Some targets against one chunk of the head: the arguments of `fused_loss`."""

    hidden: Float[Array, "n D"]
    rows: Float[Array, "C D"]
    ids: Int[Array, "n K"]  # Counted from the chunk's first row.
    members: Array  # [n words], or [1 words] for all alike.


@dataclasses.dataclass(frozen=True)
class Walk:
    """The forward and the backward pass over one block, by the back end's kernel or in plain JAX."""

    temperature: float
    execution: Execution
    entropy_gradient: bool = False

    def _logits(self, block: _Block) -> Float[Array, "n C"]:
        logits = matmul(block.hidden, block.rows, True, self.execution) / self.temperature
        return jnp.where(unpack_members(block.members, len(block.rows)), logits, EXCLUDED)

    def softmax(self, block: _Block) -> Softmax:
        if kernel := self.execution.backend(block.rows.dtype).fused_loss:
            return kernel(*block, temperature=self.temperature)
        logits = self._logits(block)
        chosen = jnp.take_along_axis(logits, block.ids, axis=1, mode="clip")
        normalizer = jax.nn.logsumexp(logits, axis=1)
        logprobs = logits - normalizer[:, None]
        entropy = -(jnp.exp(logprobs) * logprobs).sum(axis=1)
        here = (block.ids >= 0) & (block.ids < len(block.rows))
        return Softmax(jnp.where(here, chosen, EXCLUDED), normalizer, entropy)

    def gradients(self, block: _Block, normalizer: Array, *cotangents: Array, of_head: bool = True) -> Any:
        """The formula of `Softmax.cotangents` on the set, and 0 off it."""
        if kernel := self.execution.backend(block.rows.dtype).fused_loss_gradients:
            return kernel(*block, normalizer, cotangents, temperature=self.temperature, of_head=of_head)
        logits, (d_logits, d_normalizer, *d_moment) = self._logits(block), cotangents
        chosen = block.ids[..., None] == jnp.arange(len(block.rows))
        slopes = jnp.where(chosen, d_logits[..., None], 0).sum(axis=1)
        logprobs = logits - normalizer[:, None]
        factor = d_normalizer[:, None]
        if d_moment:  # The entropy passes a gradient.
            factor += d_moment[0][:, None] * logprobs
        slopes += factor * jnp.exp(logprobs)
        slopes = jnp.where(logits == EXCLUDED, 0, slopes / self.temperature)
        return matmul_gradients(block.hidden, block.rows, slopes, True, self.execution)


def _take(x: Array, index: Any) -> Array:
    return from_storage(jnp.asarray(x).at[index].get(mode="clip"))


class _Chunks:
    """The chunks of the head that a piece reads, and the blocks of each. Inputs are from `to_storage`."""

    def __init__(self, head: Array, piece: Piece) -> None:
        self._head, self._piece, self.size = head, piece, vocabulary_chunk(len(head))
        self.count: Any = ceil_div(len(head), self.size)
        self._slots = piece.ids  # Their places in the list of all chunks' ids.
        if piece.sets is not None:
            self.count, listed = jnp.count_nonzero(jnp.diff(piece.sets.starts)), piece.sets.ids.ravel()
            slots = jnp.full(len(head), -1).at[listed].set(jnp.arange(len(listed)), mode="drop")
            self._slots = slots.at[piece.ids].get(mode="fill", fill_value=-1, wrap_negative_indices=False)

    def ids(self, chunk: Array) -> Int[Array, "C"]:
        sets = self._piece.sets
        return chunk * self.size + jnp.arange(self.size) if sets is None else sets.ids[chunk]

    def fold(self, chunk: Array, visit: Callable[[Any, _Block, Any], Any], carry: Any) -> Any:
        """`carry = visit(the block's targets, block, carry)` for each block of the chunk."""
        (hidden, _, sets), rows = self._piece, _take(self._head, self.ids(chunk))

        def step(targets: Any, members: Array, carry: Any) -> Any:
            ids = _take(self._slots, targets) - chunk * self.size
            return visit(targets, _Block(_take(hidden, targets), rows, ids, members), carry)

        if sets is None:
            real = (self.ids(chunk) < len(self._head)).reshape(1, -1, WORD)
            return step(slice(None), (real << jnp.arange(WORD, dtype=jnp.uint32)).sum(axis=-1), carry)
        first, end = sets.starts[chunk], sets.starts[chunk + 1]
        return jax.lax.fori_loop(first, end, lambda i, c: step(sets.visitors[i], sets.members[i], c), carry)


def _merge(a: Softmax, b: Softmax) -> Softmax:
    """Over the union of disjoint sets with probabilities w, the entropy is Σ w·(entropy − log w)."""
    normalizer = jnp.logaddexp(a.normalizer, b.normalizer)
    shares = [(part.normalizer - normalizer, part.entropy) for part in (a, b)]
    entropy: Any = sum(jnp.exp(log_share) * (entropy - log_share) for log_share, entropy in shares)
    return Softmax(jnp.maximum(a.logits, b.logits), normalizer, entropy)


@traced_once("walk")
def _piece_softmax(walk: Walk, head: Array, piece: Piece) -> Softmax:
    chunks, length = _Chunks(head, piece), len(piece.ids)

    def visit(targets: Any, block: _Block, sums: Softmax) -> Softmax:
        merged = _merge(Softmax(*(_take(x, targets) for x in sums)), walk.softmax(block))
        return jax.tree.map(lambda x, new: x.at[targets].set(new, mode="drop", **_RISING), sums, merged)

    empty = Softmax(jnp.full(piece.ids.shape, EXCLUDED), jnp.full(length, EXCLUDED), jnp.zeros(length))
    return jax.lax.fori_loop(0, chunks.count, lambda chunk, sums: chunks.fold(chunk, visit, sums), empty)


@traced_once("walk")
def _piece_gradients(walk: Walk, head: Array, d_head: Any, inputs: Any) -> tuple[Any, Array]:
    """Adds to `d_head`, which is None for a frozen head.

    A chunk's gradient is summed in float32 first, so the whole head's need not be.
    """
    piece, per_target = inputs
    chunks, of_head = _Chunks(head, piece), d_head is not None

    def visit(targets: Any, block: _Block, grads: tuple[Array, Any]) -> tuple[Array, Any]:
        d_hidden, d_rows = walk.gradients(block, *(_take(x, targets) for x in per_target), of_head=of_head)
        d_hidden = grads[0].at[targets].add(d_hidden, mode="drop", **_RISING)
        return d_hidden, grads[1] + d_rows if of_head else None

    def add_chunk(chunk: Array, grads: tuple[Array, Any]) -> tuple[Array, Any]:
        if not of_head:
            return chunks.fold(chunk, visit, grads)
        ids = chunks.ids(chunk)
        before = _take(grads[1], ids)
        d_hidden, d_rows = chunks.fold(chunk, visit, (grads[0], before.astype(jnp.float32)))
        d_rows = walk.execution.to_storage(d_rows.astype(before.dtype))
        return d_hidden, grads[1].at[ids].set(d_rows, mode="drop", **_RISING)

    d_hidden, d_head = jax.lax.fori_loop(0, chunks.count, add_chunk, (jnp.zeros(piece.hidden.shape), d_head))
    return d_head, d_hidden


def _walked_softmax(walk: Walk, head: Float[Array, "V D"], pieces: Piece) -> Softmax:
    """`pieces` and the result have a leading axis over pieces."""
    head, pieces = walk.execution.to_storage((head, pieces))
    return jax.lax.map(functools.partial(_piece_softmax, walk, head), pieces)


def _forward(_: Any, walk: Walk, head: Array, pieces: Piece) -> tuple[Softmax, Any]:
    softmax = walked_softmax(walk, head, pieces)
    return softmax, (head, pieces, softmax.normalizer, softmax.entropy if walk.entropy_gradient else None)


def _backward(wanted: tuple[Wanted, ...], walk: Walk, saved: Any, cotangent: Softmax) -> tuple[Any, Piece]:
    head, pieces, normalizer, entropy = walk.execution.to_storage(saved)
    inputs = pieces, (normalizer, *cotangent.cotangents(entropy))
    d_head, d_hidden = jax.lax.scan(
        functools.partial(_piece_gradients, walk, head), wanted[0].select(jnp.zeros_like(head)), inputs
    )
    none: Any = None
    return from_storage(d_head), Piece(d_hidden.astype(saved[1].hidden.dtype), none, none)


walked_softmax = sparing_vjp(_walked_softmax, _forward, _backward, static=1)
