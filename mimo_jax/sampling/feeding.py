"""What prefill and decoding share: run tokens after the cached ones, then commit those that are kept."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mimo_jax.model.backbone import Backbone, Output, embed, head_matrix
from mimo_jax.model.cache import Cursor
from mimo_jax.model.drafter import make_drafter
from mimo_jax.model.encoders.embedding import Embedded
from mimo_jax.model.fp8 import widened
from mimo_jax.model.layout import Layout
from mimo_jax.model.matmul import matmul
from mimo_jax.model.parameters import gathered
from mimo_jax.sampling.state import DRAFT, SEEN, TAIL, Spec, State, Weights


def feed(
    spec: Spec,
    weights: Weights,
    state: State,
    tokens: Int[Array, "B T"],
    cursor: Cursor,
    counts: Int[Array, "B"],
    routes: Int[Array, "B T moe_layers k"] | None = None,
    media: Embedded | None = None,
) -> Output:
    """Runs the first `counts` tokens of each row after its cached ones. The cache is left as it is."""
    steps = jnp.arange(tokens.shape[1])
    positions = jnp.where(steps < counts[:, None], cursor.lengths[:, None] + steps, -1)
    layout = Layout(positions, jnp.full(tokens.shape, tokens.shape[1]))
    taps = () if spec.drafter is None else spec.drafter.tapped(spec.model)
    past = ({**state.pages, **state.rings}, cursor)
    out: Any = Backbone(spec.model, spec.execution).apply(
        {"params": weights.backbone}, tokens, layout, routes=routes, past=past, taps=taps, media=media
    )
    if spec.drafter is not None:
        out.kv.update(_drafters_context(spec, weights, state, tokens, positions, out.taps))
    return out


def _drafters_context(
    spec: Spec, weights: Weights, state: State, tokens: Array, positions: Array, taps: Array
) -> dict[str, Any]:
    """The drafter's new cache entries for these tokens, keyed by the name of the cache."""
    if SEEN in state.rings:  # A pointer.
        states = run_drafter(spec, weights, taps, method="context")
        return {TAIL: spec.execution.own(states, "width", -1), SEEN: tokens[..., None]}
    if TAIL not in state.rings:  # DFlash.
        return {DRAFT: run_drafter(spec, weights, taps, positions, method="context")}
    embedded, own = embed(weights.backbone["embedding"], tokens, spec.execution), taps[:, :, -1]
    states = jnp.concatenate([recent_states(spec, state, len(tokens)), own], axis=1)
    kv = run_drafter(spec, weights, embedded, states, positions, method="context")
    return {DRAFT: kv, TAIL: spec.execution.own(own, "width", -1)}


def run_drafter(spec: Spec, weights: Weights, *inputs: Any, method: str | None = None) -> Any:
    assert spec.drafter is not None
    drafter = make_drafter(spec.drafter, spec.model, spec.execution)
    return drafter.apply({"params": widened(weights.drafter)}, *inputs, method=method)


def recent_states(spec: Spec, state: State, rows: int) -> Float[Array, "B depths D"]:
    return spec.execution.gather(state.rings[TAIL].read(rows), "width", -1)


def commit(spec: Spec, state: State, out: Output, cursor: Cursor, counts: Int[Array, "B"]) -> State:
    assert out.kv is not None
    execution = spec.execution
    pages = {
        kind: cache.commit(out.kv[kind], cursor, counts, execution) for kind, cache in state.pages.items()
    }
    return State(
        pages, {kind: ring.commit(out.kv[kind], cursor, counts) for kind, ring in state.rings.items()}
    )


def with_whole_drafter(spec: Spec, weights: Weights) -> Weights:
    return weights._replace(drafter=weights.drafter and gathered(weights.drafter, spec.execution))


def head_logits(spec: Spec, weights: Weights, hidden: Float[Array, "S T D"]) -> Float[Array, "S T V"]:
    execution = spec.execution
    head = execution.gather(head_matrix(weights.backbone), "embed", 1)
    rows = execution.own(hidden.reshape(-1, hidden.shape[-1]), "width", 1)
    return execution.sum(matmul(rows, head, True, execution), "width").reshape(*hidden.shape[:2], -1)
