"""The decode program: a tick of steps, each of which drafts, verifies and commits.

It is the code of one device, and sees one lane: its slots and its pool of pages.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.mesh import partition_spec
from mimo_jax.sampling import speculation
from mimo_jax.sampling.drafting import propose
from mimo_jax.sampling.feeding import commit, feed, head_logits, with_whole_drafter
from mimo_jax.sampling.filters import Distribution, Filters, filtered, to_bitmap
from mimo_jax.sampling.slots import MAX_ALTERNATIVES, TICK_STEPS, Alternatives, Emitted, Slots
from mimo_jax.sampling.state import STATE_SPECS, Spec, State, Weights, weight_specs

_BY_ROW = partition_spec("batch")


def _uniforms(slots: Slots, block: int) -> Float[Array, "S block 5"]:
    """Randomness for each position: two numbers to draw a token, two to draft it, one to accept that.

    It depends on the sequence and the position alone. A position past a rejection comes up again with
    the same numbers, which is sound because they did not affect any emitted token.
    """

    def at(key: Array, position: Array) -> Array:
        return jax.random.uniform(
            jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position), (5,)
        )

    positions = slots.cursor.lengths[:, None] + jnp.arange(block)
    return jax.vmap(jax.vmap(at, in_axes=(None, 0)))(slots.keys, positions)


def _if_wanted(wanted: Bool[Array, "S"], compute: Callable[[], Any]) -> Any:
    def zeros() -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))

    return jax.lax.cond(wanted.any(), compute, zeros)


def _alternatives(target: Distribution, filters: Filters) -> Alternatives:
    possible = (target.probs > 0) | (filters.temperature == 0)[..., None]
    logprobs = jnp.where(possible, target.logprobs, -jnp.inf)
    best, ids = jax.lax.top_k(logprobs, min(MAX_ALTERNATIVES, logprobs.shape[-1]))
    return Alternatives(ids, best)


def _step(spec: Spec, weights: Weights, state: State, slots: Slots) -> tuple[State, Slots, Emitted]:
    """Drafts, verifies and commits one block in every live slot."""
    filters = Filters(*(setting[:, None] for setting in slots.filters))
    uniforms = _uniforms(slots, spec.block)
    q, drafts = jnp.zeros((len(uniforms), 0, spec.model.vocab_size)), jnp.zeros((len(uniforms), 0), jnp.int32)
    if spec.block > 1:
        with jax.named_scope("draft"):
            q, drafts = propose(spec, weights, state, slots, uniforms[:, :-1, 2:4])

    fed = jnp.concatenate([slots.anchors[:, None], drafts], axis=1)
    out = feed(spec, weights, state, fed, slots.cursor, jnp.minimum(slots.budgets, spec.block))
    with jax.named_scope("sample"):
        backend = spec.execution.backend(weights.backbone["embedding"].dtype)
        logits = head_logits(spec, weights, out.hidden)
        distribution = functools.partial(filtered, logits, filters, backend)
        target = distribution()
        tokens, counts = speculation.verify(target.probs, q, drafts, uniforms[:, :-1, 4], uniforms[..., :2])
        counts, stopped = speculation.truncate(tokens, counts, slots.budgets, spec.stop_tokens)
        logprobs = jnp.take_along_axis(target.logprobs, tokens[..., None], axis=-1)[..., 0]
        bitmap = backend.bitmap or (lambda probs: to_bitmap(probs > 0))
        candidates = _if_wanted(slots.wants_candidates, lambda: bitmap(target.probs))
        # The branch filters again. Otherwise every step would store all log-probabilities for it to read.
        alternatives = _if_wanted(slots.wants_alternatives, lambda: _alternatives(distribution(), filters))
        emitted = Emitted(counts, tokens, logprobs, target.entropy, candidates, out.routes, alternatives)

    state = commit(spec, state, out, slots.cursor, counts)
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
    spec: Spec, weights: Weights, state: State, slots: Slots, steps: Int[Array, ""], min_live: Int[Array, ""]
) -> tuple[State, Emitted]:
    """One tick: up to `steps` steps, ending early once fewer than `min_live` slots are live.

    `slots` may be the first few of each lane. The records gain a leading axis of TICK_STEPS.
    """
    specs = (weight_specs(weights), STATE_SPECS, _BY_ROW, partition_spec(), partition_spec())
    results = (STATE_SPECS, partition_spec(None, "batch"))
    tick = spec.execution.per_device(functools.partial(_tick, spec), specs, results)
    return tick(weights, state, slots, steps, min_live)


def _tick(spec: Spec, weights: Weights, state: State, slots: Slots, steps: Array, min_live: Array) -> Any:
    weights = with_whole_drafter(spec, weights)
    step = jax.jit(functools.partial(_step, spec))  # So that eval_shape and the loop share one trace.
    shapes = step.eval_shape(weights, state, slots)[2]
    records = jax.tree.map(lambda x: jnp.zeros((TICK_STEPS, *x.shape), x.dtype), shapes)

    def goes_on(slots: Slots) -> Array:  # All lanes step together, since they may share experts.
        return spec.execution.sum(jnp.sum(slots.budgets > 0), "batch") >= min_live

    def advance(carry: tuple[Array, Array, State, Slots, Emitted]) -> Any:
        index, _, state, slots, records = carry
        state, slots, emitted = step(weights, state, slots)
        records = jax.tree.map(lambda all_, one: all_.at[index].set(one), records, emitted)
        return index + 1, goes_on(slots), state, slots, records

    start = (jnp.int32(0), goes_on(slots), state, slots, records)
    _, _, state, _, records = jax.lax.while_loop(lambda carry: (carry[0] < steps) & carry[1], advance, start)
    return state, records
