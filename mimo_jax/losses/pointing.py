"""The pointer's loss: how far its drafts' distribution is from the policy's."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.data.packing import Batch
from mimo_jax.losses.forward import at_drafts
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.drafter import Drafter
from mimo_jax.model.drafter.pointer import Pointed
from mimo_jax.model.execution import Execution
from mimo_jax.model.matmul import matmul
from mimo_jax.sampling.state import Weights
from mimo_jax.shapes import in_pieces, rejoined

LIKELIEST = 32  # The policy's distribution is cut to so many tokens.
CROSS_ENTROPY = 0.1  # Its weight. The distance alone has almost no gradient where the drafter is far off.
FLOOR = 1e-7  # Added to a probability, since a token that cannot be drafted has none.
_TARGETS_AT_A_TIME = 128


def _logits(hidden: Float[Array, "*B D"], head: Float[Array, "V D"], execution: Execution) -> Array:
    rows = hidden.reshape(-1, hidden.shape[-1])
    return matmul(rows, head, True, execution).reshape(*hidden.shape[:-1], -1)


def _likeliest(hidden: Float[Array, "B N D"], head: Array, execution: Execution) -> tuple[Array, Array]:
    """The probabilities and the ids [B N LIKELIEST] of the policy's likeliest tokens."""

    def of_piece(hidden: Array) -> tuple[Array, Array]:
        logits = _logits(hidden, head, execution)
        best, ids = jax.lax.top_k(logits, min(LIKELIEST, len(head)))
        return jnp.exp(best - jax.nn.logsumexp(logits, axis=-1, keepdims=True)), ids

    count = hidden.shape[1]
    pieces = jax.lax.map(of_piece, in_pieces(hidden, 1, min(count, _TARGETS_AT_A_TIME)))
    return jax.tree.map(lambda x: rejoined(x, 1, count), pieces)


def _by_token(probs: Float[Array, "ranks E"], tokens: Int[Array, "E"], ids: Int[Array, "K"]) -> Array:
    """For each of `ids`, the sum over the entries that hold that token [ranks K]."""
    slots = jnp.where(ids[:, None] == tokens, jnp.arange(len(ids))[:, None], len(ids)).min(axis=0)
    return jax.ops.segment_sum(probs.T, slots, len(ids)).T


def pointer_loss(model: Backbone, drafter: Drafter, weights: Weights, batch: Batch) -> tuple[Array, Array]:
    """The loss, and the share of drafts that would be accepted. Both are weighted means over the ranks.

    A draft from q is accepted with probability Σ min(p, q), which is 1 less the total variation distance.
    """
    execution, vocabulary = model.execution, weights.drafter["tokens"].astype(jnp.int32)

    def read(drafts: Pointed, head: Array, batch: Batch) -> tuple[Array, Array]:
        logits = jnp.concatenate([_logits(drafts.hidden, head, execution), drafts.logits], axis=-1)
        return jax.nn.softmax(logits), drafts.tokens

    (probs, copied), (p, ids) = at_drafts(
        model, drafter, weights, batch, read, lambda hidden, head, _: _likeliest(hidden, head, execution)
    )
    tokens = jnp.concatenate([jnp.tile(vocabulary, (*copied.shape[:2], 1)), copied], axis=-1)
    p, q = p[:, :, None], jax.vmap(jax.vmap(_by_token))(probs, tokens, ids)
    shares = batch.values["draft_weights"]
    accepted, cross_entropy = jnp.minimum(p, q).sum(axis=-1), -jnp.sum(p * jnp.log(q + FLOOR), axis=-1)
    return jnp.sum(shares * (1 - accepted + CROSS_ENTROPY * cross_entropy)), jnp.sum(shares * accepted)
