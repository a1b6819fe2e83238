"""Drafts for one step, with the distributions that they were drawn from."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model import softmax
from mimo_jax.model.backbone import embed
from mimo_jax.sampling.feeding import head_logits, recent_states, run_drafter
from mimo_jax.sampling.filters import draw, tempered
from mimo_jax.sampling.slots import Slots
from mimo_jax.sampling.state import DRAFT, Spec, State, Weights

Drafts = tuple[Float[Array, "S K V"], Int[Array, "S K"]]


def propose(
    spec: Spec, weights: Weights, state: State, slots: Slots, uniforms: Float[Array, "S block-1 2"]
) -> Drafts:
    assert spec.drafter is not None
    return (_in_turn if spec.drafter.kind == "mtp" else _at_once)(spec, weights, state, slots, uniforms)


def _at_once(spec: Spec, weights: Weights, state: State, slots: Slots, uniforms: Array) -> Drafts:
    assert spec.drafter is not None
    window = spec.drafter.window

    def attend_context(q: Array, own: softmax.Piece, layer: int) -> softmax.Piece:
        return state.rings[DRAFT].attend(q, own, jnp.int32(layer), slots.cursor, window, spec.execution)

    embedded = embed(weights.backbone["embedding"], slots.anchors[:, None], spec.execution)
    hidden = run_drafter(spec, weights, embedded, slots.cursor.lengths[:, None], spec.block, attend_context)
    return _drawn(spec, weights, hidden[:, 0], slots, uniforms)


def _in_turn(spec: Spec, weights: Weights, state: State, slots: Slots, uniforms: Array) -> Drafts:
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
