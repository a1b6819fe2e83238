"""The sampler's three device programs: prefill, fork and decode. Their shapes are fixed."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8, UInt32

from mimo_jax.model import softmax
from mimo_jax.model.backbone import Backbone, Output, Params, head_matrix
from mimo_jax.model.cache import Cursor, Pages, Ring
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.drafter import Drafter, DrafterConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout
from mimo_jax.model.matmul import matmul
from mimo_jax.sampling import speculation
from mimo_jax.sampling.filters import Filters, draw, filtered, tempered, to_bitmap
from mimo_jax.shapes import AnyArray

DRAFT = "draft"  # The drafter's ring stands beside those of the backbone's kinds of layer.
TICK_STEPS = 16


@dataclasses.dataclass(frozen=True)
class Spec:
    """What is fixed when the programs are compiled."""

    model: ModelConfig
    execution: Execution
    stop_tokens: tuple[int, ...] = ()
    drafter: DrafterConfig | None = None
    block: int = 1  # Tokens verified a step: the anchor and the drafts. 1 without a drafter.


class Weights(NamedTuple):
    backbone: Params
    drafter: Any = None  # Params, or None.


class State(NamedTuple):
    """The caches of a batch of rows. Prompts and slots have rings of their own and share the pages."""

    pages: dict[str, Pages]
    rings: dict[str, Ring]


class Slots(NamedTuple):
    anchors: Int[AnyArray, "S"]  # The newest token of each sequence, not yet fed to the model.
    cursor: Cursor
    budgets: Int[AnyArray, "S"]  # Tokens that may still be emitted; 0 marks an idle slot.
    keys: UInt32[AnyArray, "S 2"]
    filters: Filters


class Emitted(NamedTuple):
    """One step's records. Only the first `counts` of each slot's block are real."""

    counts: Int[AnyArray, "S"]
    tokens: Int[AnyArray, "S block"]
    logprobs: Float[AnyArray, "S block"]
    entropy: Float[AnyArray, "S block"]
    candidates: UInt8[AnyArray, "S block bytes"]
    routes: Int[AnyArray, "S block moe_layers k"] | None  # Of the tokens fed: the anchor, then the drafts.


def empty_rings(spec: Spec, rows: int, max_tokens: int, dtype: Any) -> dict[str, Ring]:
    model = spec.model
    kinds = {kind: (model.attention(kind), len(model.depths(kind))) for kind in model.kinds}
    if spec.drafter is not None:
        kinds[DRAFT] = (spec.drafter.attention(model), spec.drafter.layers)
    return {
        kind: Ring.empty(attention, layers, rows, max_tokens, dtype, spec.execution)
        for kind, (attention, layers) in kinds.items()
        if attention.window is not None
    }


def empty_pages(spec: Spec, pages: int, dtype: Any) -> dict[str, Pages]:
    return {
        kind: Pages.empty(
            spec.model.attention(kind), len(spec.model.depths(kind)), pages, dtype, spec.execution
        )
        for kind in spec.model.kinds
        if spec.model.attention(kind).window is None
    }


def _laid_out(spec: Spec, state: State) -> State:
    """Rings are split by row; every device holds the whole pool."""
    constrain = spec.execution.constrain
    return State(
        jax.tree.map(constrain, state.pages), jax.tree.map(lambda x: constrain(x, None, "batch"), state.rings)
    )


def _feed(
    spec: Spec,
    weights: Weights,
    state: State,
    tokens: Int[Array, "B T"],
    cursor: Cursor,
    counts: Int[Array, "B"],
) -> Output:
    """Runs the first `counts` tokens of each row after its cached ones. The cache is left as it is."""
    steps = jnp.arange(tokens.shape[1])
    positions = jnp.where(steps < counts[:, None], cursor.lengths[:, None] + steps, -1)
    layout = Layout(positions, jnp.full(tokens.shape, tokens.shape[1]))
    taps = () if spec.drafter is None else spec.drafter.tapped(spec.model)
    past = ({**state.pages, **state.rings}, cursor)
    out: Any = Backbone(spec.model, spec.execution).apply(
        {"params": weights.backbone}, tokens, layout, past=past, taps=taps
    )
    if spec.drafter is not None:
        drafter = Drafter(spec.drafter, spec.model, spec.execution)
        out.kv[DRAFT] = drafter.apply(
            {"params": weights.drafter}, out.taps, positions, method=Drafter.context
        )
    return out


def _commit(spec: Spec, state: State, out: Output, cursor: Cursor, counts: Int[Array, "B"]) -> State:
    assert out.kv is not None
    pages = {kind: cache.commit(out.kv[kind], cursor, counts) for kind, cache in state.pages.items()}
    rings = {kind: cache.commit(out.kv[kind], cursor, counts) for kind, cache in state.rings.items()}
    return _laid_out(spec, State(pages, rings))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(
    spec: Spec,
    weights: Weights,
    state: State,
    tokens: Int[Array, "B T"],
    cursor: Cursor,
    counts: Int[Array, "B"],
) -> tuple[State, Int[Array, "B T moe_layers k"] | None]:
    """Appends one chunk of each row's prompt; returns the routes that it took."""
    out = _feed(spec, weights, state, tokens, cursor, counts)
    return _commit(spec, state, out, cursor, counts), out.routes


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def fork(
    spec: Spec,
    state: State,
    prompts: dict[str, Ring],
    rows: Int[Array, "S"],
    source_pages: Int[Array, "S"],
    target_pages: Int[Array, "S"],
) -> State:
    """Starts slots from the prefilled prompts in `rows` (-1: leave the slot alone)."""
    pages = {kind: cache.fork(source_pages, target_pages) for kind, cache in state.pages.items()}
    return _laid_out(
        spec, State(pages, {kind: ring.fork(prompts[kind], rows) for kind, ring in state.rings.items()})
    )


def _logits(weights: Weights, hidden: Float[Array, "S T D"]) -> Float[Array, "S T V"]:
    flat = matmul(hidden.reshape(-1, hidden.shape[-1]), head_matrix(weights.backbone), transpose=True)
    return flat.reshape(*hidden.shape[:2], -1)


def _draft_logits(spec: Spec, weights: Weights, state: State, slots: Slots) -> Float[Array, "S block-1 V"]:
    assert spec.drafter is not None
    window = spec.drafter.window

    def attend_context(q: Array, own: softmax.Piece, layer: int) -> softmax.Piece:
        return state.rings[DRAFT].attend(q, own, jnp.int32(layer), slots.cursor, window)

    embedded = weights.backbone["embedding"][slots.anchors[:, None]]
    hidden: Any = Drafter(spec.drafter, spec.model, spec.execution).apply(
        {"params": weights.drafter}, embedded, slots.cursor.lengths[:, None], spec.block, attend_context
    )
    return _logits(weights, hidden[:, 0])


def _uniforms(slots: Slots, block: int) -> Float[Array, "S block 5"]:
    """Randomness for each position: two numbers to draw a token, two to draft it, one to accept that.

    It depends on the sequence and the position alone. A position past a rejection comes up again with
    the same numbers, which is sound because they had no part in what was emitted.
    """

    def at(key: Array, position: Array) -> Array:
        return jax.random.uniform(
            jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position), (5,)
        )

    positions = slots.cursor.lengths[:, None] + jnp.arange(block)
    return jax.vmap(jax.vmap(at, in_axes=(None, 0)))(slots.keys, positions)


def _step(spec: Spec, weights: Weights, state: State, slots: Slots) -> tuple[State, Slots, Emitted]:
    """Drafts, verifies and commits one block in every live slot."""
    filters = Filters(*(setting[:, None] for setting in slots.filters))
    uniforms = _uniforms(slots, spec.block)
    q, drafts = jnp.zeros((len(uniforms), 0, spec.model.vocab_size)), jnp.zeros((len(uniforms), 0), jnp.int32)
    if spec.drafter is not None:
        with jax.named_scope("draft"):
            q = tempered(_draft_logits(spec, weights, state, slots), filters.temperature)
            drafts = draw(q, uniforms[:, :-1, 2:4])

    fed = jnp.concatenate([slots.anchors[:, None], drafts], axis=1)
    out = _feed(spec, weights, state, fed, slots.cursor, jnp.minimum(slots.budgets, spec.block))
    with jax.named_scope("sample"):
        target = filtered(_logits(weights, out.hidden), filters)
        tokens, counts = speculation.verify(target.probs, q, drafts, uniforms[:, :-1, 4], uniforms[..., :2])
        counts, stopped = speculation.truncate(tokens, counts, slots.budgets, spec.stop_tokens)
        logprobs = jnp.take_along_axis(target.logprobs, tokens[..., None], axis=-1)[..., 0]
        emitted = Emitted(counts, tokens, logprobs, target.entropy, to_bitmap(target.probs > 0), out.routes)

    state = _commit(spec, state, out, slots.cursor, counts)
    budgets = jnp.where(stopped, 0, slots.budgets - counts)
    lengths = jnp.where(budgets > 0, slots.cursor.lengths + counts, 0)  # Idle slots read no pages.
    anchors = jnp.take_along_axis(tokens, jnp.maximum(counts - 1, 0)[:, None], axis=1)[:, 0]
    return (
        state,
        slots._replace(anchors=anchors, cursor=slots.cursor._replace(lengths=lengths), budgets=budgets),
        emitted,
    )


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def decode(
    spec: Spec, weights: Weights, state: State, slots: Slots, min_live: Int[Array, ""]
) -> tuple[State, Slots, Emitted]:
    """One tick: up to TICK_STEPS steps, ending early once fewer than `min_live` slots are live.

    The records gain a leading axis over steps.
    """
    step = jax.jit(functools.partial(_step, spec))  # So that eval_shape and the loop share one trace.
    shapes = step.eval_shape(weights, state, slots)[2]
    records = jax.tree.map(lambda x: jnp.zeros((TICK_STEPS, *x.shape), x.dtype), shapes)

    def unfinished(carry: tuple[Array, State, Slots, Emitted]) -> Array:
        return (carry[0] < TICK_STEPS) & (jnp.sum(carry[2].budgets > 0) >= min_live)

    def advance(carry: tuple[Array, State, Slots, Emitted]) -> tuple[Array, State, Slots, Emitted]:
        index, state, slots, records = carry
        state, slots, emitted = step(weights, state, slots)
        return (
            index + 1,
            state,
            slots,
            jax.tree.map(lambda all_, one: all_.at[index].set(one), records, emitted),
        )

    return jax.lax.while_loop(unfinished, advance, (jnp.int32(0), state, slots, records))[1:]
