"""Runs layers in any pattern from a program that holds one body for each kind of layer.

`lax.scan` wants all layers alike, and with `lax.switch` inside it every layer would add a gradient
the size of a whole stack. Here the pattern becomes rounds. In each, every kind runs a loop over as
many of its layers as come next, possibly none. JAX cannot differentiate loops of varying length, so
the backward pass is written out: the same loops in reverse, over each layer's stored pullback.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mimo_jax.model.execution import Execution, from_storage
from mimo_jax.model.frozen import Wanted, overlaid, sparing_vjp
from mimo_jax.model.layers import PROJECTION
from mimo_jax.model.tracing import traced_once
from mimo_jax.native.attending import ATTENDED

# (kind, the layer's parameters, carry, its index in its stack, shared inputs) → (carry, outputs)
Layer = Callable[[str, Any, Any, Array, Any], tuple[Any, Any]]
Stacks = dict[str, Any]  # By kind; each leaf has a leading axis over the layers of that kind.


def run_layers(
    layer: Layer,
    pattern: tuple[str, ...],
    stacks: Stacks,
    carry: Any,
    shared: Any,
    execution: Execution,
    narrow: tuple[str, ...] = (),
) -> tuple[Any, Stacks]:
    """Passes `carry` through the layers; returns it and their stacked outputs.

    Gradients flow from the carry to `stacks` and the first carry. The outputs and `shared` have none.
    `layer` must get every traced value through its arguments. Programs that run equal layers on the same
    shapes share one trace of them, which is most of the time that a program takes to trace.

    For the kinds in `narrow`, the backward pass keeps a layer's float32 carry in bfloat16, unless unrolled.
    """
    if execution.unroll:
        return _unrolled(layer, pattern, from_storage(stacks), carry, shared)
    return _rolled(narrow, layer, pattern, execution, stacks, carry, shared)


def init_stacks(
    init: Callable[[str, Array], Any], counts: dict[str, int], make_key: Callable[[], Array]
) -> Stacks:
    """Random parameters for `counts[kind]` layers of each kind. `init(kind, key)` makes one layer's."""
    keys = {kind: jax.random.split(make_key(), count) for kind, count in counts.items()}
    return {kind: jax.vmap(functools.partial(init, kind))(keys[kind]) for kind in counts}


def rematerialized(layer: Callable[..., Any], execution: Execution) -> Callable[..., Any]:
    """`layer`, keeping for the backward pass only what `execution.remat` allows."""
    checkpoint = functools.partial(jax.checkpoint, layer, prevent_cse=execution.unroll)
    if execution.remat != "none":
        kept = (PROJECTION, ATTENDED) if execution.remat == "matmuls" else ()
        return checkpoint(policy=jax.checkpoint_policies.save_only_these_names(*kept))
    if execution.shards("embed") > 1:  # To keep every layer's gathered weights would undo the sharding.
        return checkpoint(policy=lambda primitive, *_, **__: primitive is not jax.lax.all_gather_p)
    return layer


def _unrolled(
    layer: Layer, pattern: tuple[str, ...], stacks: Stacks, carry: Any, shared: Any
) -> tuple[Any, Stacks]:
    """Does what `_rolled` does, with a Python loop and ordinary autodiff."""
    outputs: dict[str, list[Any]] = {kind: [] for kind in stacks}
    unstacked = jax.tree.map(jnp.unstack, stacks)
    for kind in pattern:
        index = len(outputs[kind])
        params = jax.tree.map(lambda _, layers, index=index: layers[index], stacks[kind], unstacked[kind])
        carry, output = layer(kind, params, carry, jnp.int32(index), shared)
        outputs[kind].append(jax.lax.stop_gradient(output))
    return carry, {kind: jax.tree.map(lambda *xs: jnp.stack(xs), *outputs[kind]) for kind in stacks}


def _rounds(pattern: tuple[str, ...]) -> tuple[list[str], Int[np.ndarray, "rounds+1 kinds"]]:
    """The kinds in order, and how many layers of each are done before each round and after the last."""
    kinds = list(dict.fromkeys(pattern))
    done = np.zeros(len(kinds), np.int32)
    marks = [done.copy()]
    for previous, kind in zip((pattern[0], *pattern), pattern, strict=False):
        if kinds.index(kind) < kinds.index(previous):
            marks.append(done.copy())
        done[kinds.index(kind)] += 1
    return kinds, np.stack([*marks, done])


@traced_once("layer", "pattern", "execution", "reverse")
def _loop(
    layer: Layer,
    pattern: tuple[str, ...],
    execution: Execution,
    stacks: Stacks,
    carry: Any,
    shared: Any,
    *,
    reverse: bool,
) -> tuple[Any, Stacks]:
    kinds, marks = _rounds(pattern)
    stored = execution.to_storage(stacks)
    # The loop carries flat leaves, because two traces of a layer give pullbacks with unequal tree structures.
    structures: dict[str, Any] = {}

    @functools.partial(jax.jit, static_argnums=0)  # So that eval_shape and the loop share one trace.
    def visit(kind: str, stack: Any, carry: Any, index: Array, shared: Any) -> tuple[Any, Any]:
        inputs = jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), stack)
        carry, output = layer(kind, from_storage(inputs), carry, index, shared)
        leaves, structures[kind] = jax.tree.flatten(execution.to_storage(output))
        return carry, leaves

    def buffers(kind: str) -> Any:
        _, output = visit.eval_shape(kind, stored[kind], carry, jnp.int32(0), shared)
        return jax.tree.map(lambda x: jax.lax.empty((pattern.count(kind), *x.shape), x.dtype), output)

    def run_kind(kind: str, start: Array, stop: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        def step(count: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            index = start + stop - 1 - count if reverse else count
            carry, output = visit(kind, stored[kind], state[0], index, shared)
            write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
            return carry, jax.tree.map(write, state[1], output)

        return jax.lax.fori_loop(start, stop, step, state)

    def run_round(state: tuple[Any, Stacks], bounds: Any) -> tuple[tuple[Any, Stacks], None]:
        carry, outputs = state[0], dict(state[1])
        for column, kind in list(enumerate(kinds))[:: -1 if reverse else 1]:
            carry, outputs[kind] = run_kind(
                kind, bounds[0][column], bounds[1][column], (carry, outputs[kind])
            )
        return (carry, outputs), None

    state = (carry, {kind: buffers(kind) for kind in kinds})
    (carry, outputs), _ = jax.lax.scan(run_round, state, (marks[:-1], marks[1:]), reverse=reverse)
    return carry, from_storage({kind: structures[kind].unflatten(leaves) for kind, leaves in outputs.items()})


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Given:
    """In a stored pullback, a placeholder for a parameter or shared input, which need not be stored again."""

    index: int


class _Narrowed(NamedTuple):
    """In a stored pullback, a float32 input that is kept in half the memory."""

    values: Array


@dataclasses.dataclass(frozen=True)
class _Recording:
    """A layer whose outputs include its pullback, to the carry and the parameters that are not frozen."""

    layer: Layer
    wanted: tuple[tuple[str, Wanted], ...]  # By kind.
    narrow: tuple[str, ...]

    def __call__(self, kind: str, params: Any, carry: Any, index: Array, shared: Any) -> tuple[Any, Any]:
        def run(trained: Any, carry: Any) -> tuple[Any, Any]:
            return self.layer(kind, overlaid(params, trained), carry, index, shared)

        after, pullback, output = jax.vjp(run, dict(self.wanted)[kind].select(params), carry, has_aux=True)
        inputs = enumerate(jax.tree.leaves((params, shared)))
        kept: dict[int, Any] = {id(leaf): _Given(place) for place, leaf in inputs}
        if kind in self.narrow:
            kept |= {id(leaf): _Narrowed(leaf.astype(jnp.bfloat16)) for leaf in jax.tree.leaves(carry)}
        return after, (output, jax.tree.map(lambda leaf: kept.get(id(leaf), leaf), pullback))


def _pull_back(kind: str, saved: Any, cotangent: Any, index: Array, shared: Any) -> tuple[Any, Any]:
    params, pullback = saved
    given = jax.tree.leaves((params, shared))

    def restored(leaf: Any) -> Any:
        if isinstance(leaf, _Narrowed):
            return leaf.values.astype(jnp.float32)
        return given[leaf.index] if isinstance(leaf, _Given) else leaf

    pullback = jax.tree.map(restored, pullback, is_leaf=lambda leaf: isinstance(leaf, _Given | _Narrowed))
    grad_params, grad_carry = pullback(cotangent)
    return grad_carry, grad_params


def _forward(
    wanted: tuple[Wanted, ...],
    narrow: tuple[str, ...],
    layer: Layer,
    pattern: tuple[str, ...],
    execution: Execution,
    stacks: Stacks,
    carry: Any,
    shared: Any,
) -> tuple[tuple[Any, Stacks], Any]:
    recording = _Recording(layer, tuple(wanted[0].by_key(stacks).items()), narrow)
    carry, recorded = _loop(recording, pattern, execution, stacks, carry, shared, reverse=False)
    outputs = {kind: output for kind, (output, _) in recorded.items()}
    return (carry, outputs), ({kind: (stacks[kind], recorded[kind][1]) for kind in stacks}, shared)


def _backward(
    _: Any,
    narrow: Any,
    layer: Layer,
    pattern: tuple[str, ...],
    execution: Execution,
    residuals: Any,
    cotangents: Any,
) -> tuple[Stacks, Any, None]:
    (saved, shared), (grad_carry, _) = residuals, cotangents
    grad_carry, grad_stacks = _loop(_pull_back, pattern, execution, saved, grad_carry, shared, reverse=True)
    return grad_stacks, grad_carry, None


_rolled = sparing_vjp(lambda narrow, *inputs: _loop(*inputs, reverse=False), _forward, _backward, static=4)
