"""Drafts for one step, with the distributions that they were drawn from."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model import softmax
from mimo_jax.model.backbone import embed
from mimo_jax.model.drafter.pointer import MATCHED, Places
from mimo_jax.sampling.feeding import head_logits, recent_states, run_drafter
from mimo_jax.sampling.filters import draw, tempered
from mimo_jax.sampling.slots import Slots
from mimo_jax.sampling.state import DRAFT, SEEN, Spec, State, Weights

Drafts = tuple[Float[Array, "S K V"], Int[Array, "S K"]]


def propose(
    spec: Spec, weights: Weights, state: State, slots: Slots, uniforms: Float[Array, "S block-1 2"]
) -> Drafts:
    assert spec.drafter is not None
    draft = {"dflash": _at_once, "mtp": _by_depth, "pointer": _pointing}[spec.drafter.kind]
    return draft(spec, weights, state, slots, uniforms)


def _at_once(spec: Spec, weights: Weights, state: State, slots: Slots, uniforms: Array) -> Drafts:
    assert spec.drafter is not None
    window = spec.drafter.window

    def attend_context(q: Array, own: softmax.Piece, layer: int) -> softmax.Piece:
        return state.rings[DRAFT].attend(q, own, jnp.int32(layer), slots.cursor, window, spec.execution)

    embedded = embed(weights.backbone["embedding"], slots.anchors[:, None], spec.execution)
    hidden = run_drafter(spec, weights, embedded, slots.cursor.lengths[:, None], spec.block, attend_context)
    return _drawn(spec, weights, hidden[:, 0], slots, uniforms)


def _by_depth(spec: Spec, weights: Weights, state: State, slots: Slots, uniforms: Array) -> Drafts:
    """MTP drafts one token at a time, each conditioned on the drafts before it."""
    tokens, states = slots.anchors[:, None], recent_states(spec, state, len(uniforms))
    qs: list[Array] = []
    for depth in range(spec.block - 1):
        embedded = embed(weights.backbone["embedding"], tokens, spec.execution)
        past = (state.rings[DRAFT], jnp.int32(depth), slots.cursor)
        hidden = run_drafter(spec, weights, embedded, states, past)
        q, draft = _drawn(spec, weights, hidden[:, None], slots, uniforms[:, depth, None])
        tokens, qs = jnp.concatenate([tokens, draft], axis=1), [*qs, q]
    return jnp.concatenate(qs, axis=1), tokens[:, 1:]


def _pointing(spec: Spec, weights: Weights, state: State, slots: Slots, uniforms: Array) -> Drafts:
    """Draws one entry at a time. An entry is a row of the pointer's head, or a token of the context."""
    assert spec.drafter is not None
    execution, lengths, count = spec.execution, slots.cursor.lengths[:, None], len(uniforms)

    def embedded(tokens: Array) -> Array:
        own = embed(weights.backbone["embedding"], tokens, execution)
        return execution.gather(own, "width", -1).astype(jnp.float32)

    seen = state.rings[SEEN].read(count)[..., 0]
    back = jnp.arange(seen.shape[1], 0, -1)
    places = Places(seen, lengths - back, embedded(seen))
    visible = (back <= jnp.minimum(lengths, spec.drafter.window))[:, None]
    # The newest come first. What the slot held before then comes last, where it cannot change a draw.
    vocabulary = jnp.tile(weights.drafter["tokens"].astype(jnp.int32), (count, 1))
    entries = jnp.concatenate([vocabulary, seen[:, ::-1]], axis=1)
    rows, numbers = jnp.arange(count)[:, None], jnp.arange(entries.shape[1])
    by_token = jnp.full((count, spec.model.vocab_size), len(numbers)).at[rows, entries].min(numbers)
    first = by_token[rows, entries]  # For each entry, the first that holds the same token.
    temperature = spec.drafter.temperature * slots.filters.temperature

    def draft(carry: tuple[Array, Array], uniforms: Array) -> Any:
        hidden, latest = carry
        hidden = run_drafter(spec, weights, hidden, embedded(latest[:, -1:]))
        copies = run_drafter(spec, weights, hidden, latest[:, None], places, visible, method="point")
        of_head = head_logits(spec, Weights(weights.drafter), hidden)
        logits = jnp.concatenate([of_head, copies[..., ::-1]], axis=-1)[:, 0]
        # A token's first entry takes the mass of all its entries, so that the temperature acts on tokens.
        merged = jnp.zeros_like(logits).at[rows, first].add(jax.nn.softmax(logits))
        q = tempered(jnp.log(merged), temperature)
        token = entries[rows, draw(q, uniforms)[:, None]]
        return (hidden, jnp.concatenate([latest[:, 1:], token], axis=1)), (q, token[:, 0])

    hidden = jnp.where(lengths[..., None] > 0, recent_states(spec, state, count), 0)
    latest = jnp.concatenate([seen[:, 1 - MATCHED :], slots.anchors[:, None]], axis=1)
    _, (q, drafts) = jax.lax.scan(draft, (hidden, latest), uniforms.swapaxes(0, 1))
    whole = jnp.zeros((*q.shape[:2], spec.model.vocab_size)).at[:, rows, entries].add(q)
    return whole.swapaxes(0, 1), drafts.T


def _drawn(
    spec: Spec, weights: Weights, hidden: Float[Array, "S K D"], slots: Slots, uniforms: Array
) -> Drafts:
    assert spec.drafter is not None
    temperature = spec.drafter.temperature * slots.filters.temperature[:, None]
    owner = Weights(weights.drafter) if spec.drafter.vocabulary else weights  # Whose head to use.
    q = tempered(head_logits(spec, owner, hidden), temperature)
    drafts = draw(q, uniforms)
    if spec.drafter.vocabulary is None:
        return q, drafts
    tokens = weights.drafter["tokens"].astype(jnp.int32)
    whole = jnp.zeros((*q.shape[:2], spec.model.vocab_size))
    return whole.at[..., tokens].set(q, unique_indices=True, indices_are_sorted=True), tokens[drafts]
