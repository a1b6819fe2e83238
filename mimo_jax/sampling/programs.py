"""The sampler's device programs, apart from decoding: prefill, and the moves of cached rows.

Each is the code of one device, and sees one lane: its slots, its prompt rows and its pool of pages.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from mimo_jax.mesh import partition_spec
from mimo_jax.model.cache import Cursor
from mimo_jax.model.encoders.embedding import Embedded
from mimo_jax.sampling.feeding import commit, feed, with_whole_drafter
from mimo_jax.sampling.state import STATE_SPECS, Spec, State, Weights, weight_specs

_BY_ROW: Any = partition_spec("batch")
_MEDIA = Embedded(partition_spec("batch", None, "width"), _BY_ROW)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(
    spec: Spec,
    weights: Weights,
    state: State,
    tokens: Int[Array, "B T"],
    cursor: Cursor,
    counts: Int[Array, "B"],
    replay: Int[Array, "B T moe_layers k"] | None,
    media: Embedded | None = None,
) -> tuple[State, Int[Array, "B T moe_layers k"] | None]:
    """Appends one chunk of each row's prompt; returns its routes, which are `replay` where given."""

    def run(weights: Weights, state: State, tokens: Array, cursor: Cursor, counts: Array, *given: Any) -> Any:
        out = feed(spec, with_whole_drafter(spec, weights), state, tokens, cursor, counts, *given)
        return commit(spec, state, out, cursor, counts), out.routes

    specs = (weight_specs(weights), STATE_SPECS, *[_BY_ROW] * 4, media and _MEDIA)
    return spec.execution.per_device(run, specs, (STATE_SPECS, _BY_ROW))(
        weights, state, tokens, cursor, counts, replay, media
    )


def _taken_over(rings: Any, source: Any, rows: Int[Array, "S"]) -> Any:
    """Each row takes over the row of `source` that `rows` names; -1 leaves it as it is."""

    def leaf(old: Array, new: Array) -> Array:
        return jnp.where((rows >= 0).reshape(-1, *[1] * (old.ndim - 2)), new[:, rows], old)

    return jax.tree.map(leaf, rings, source)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def fork(
    spec: Spec,
    state: State,
    prompts: Any,
    rows: Int[Array, "S"],
    source_pages: Int[Array, "S"],
    target_pages: Int[Array, "S"],
) -> State:
    """Starts slots from the prefilled prompts in `rows`, whose rings are `prompts`."""

    def run(state: State, prompts: Any, rows: Array, sources: Array, targets: Array) -> State:
        pages = {kind: cache.fork(sources, targets) for kind, cache in state.pages.items()}
        return State(pages, _taken_over(state.rings, prompts, rows))

    specs = (STATE_SPECS, STATE_SPECS.rings, _BY_ROW, _BY_ROW, _BY_ROW)
    return spec.execution.per_device(run, specs, STATE_SPECS)(
        state, prompts, rows, source_pages, target_pages
    )


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def move(spec: Spec, rings: Any, rows: Int[Array, "S"]) -> Any:
    """Gives each slot the rings of the slot in `rows`."""
    layout = STATE_SPECS.rings
    return spec.execution.per_device(lambda x, rows: _taken_over(x, x, rows), (layout, _BY_ROW), layout)(
        rings, rows
    )


def _every_layer(x: Array, rows: Array) -> tuple[Array, Array]:
    """Indexing both leading axes lets XLA work in place, without transposing the cache."""
    return jnp.arange(len(x))[:, None], rows


@functools.partial(jax.jit, static_argnums=(0, 1))
def read(spec: Spec, layout: PartitionSpec, cache: Any, rows: Int[Array, "N"]) -> Any:
    """Copies out the given pages, or the given rows of the rings."""

    def run(cache: Any, rows: Array) -> Any:
        return jax.tree.map(lambda x: x.at[_every_layer(x, rows)].get(mode="clip"), cache)

    return spec.execution.per_device(run, (layout, _BY_ROW), layout)(cache, rows)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def write(spec: Spec, layout: PartitionSpec, cache: Any, rows: Int[Array, "N"], values: Any) -> Any:
    """Puts back what `read` gave. Rows out of bounds are dropped."""

    def run(cache: Any, rows: Array, values: Any) -> Any:
        return jax.tree.map(lambda x, new: x.at[_every_layer(x, rows)].set(new, mode="drop"), cache, values)

    return spec.execution.per_device(run, (layout, _BY_ROW, layout), layout)(cache, rows, values)
