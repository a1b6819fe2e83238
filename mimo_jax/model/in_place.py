"""Lets the sampler read a layer's matrices straight from the stack of all layers, without slicing them out.

A decode step uses few of a layer's experts, so copying them all would be a waste. On a CPU it reads each
dense matrix only once, so a copy of that would double its time too.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from mimo_jax.model.execution import Execution
from mimo_jax.model.grouped import Stack
from mimo_jax.model.parameters import Params, gathered

Matrices = dict[tuple[str, ...], Stack]  # Of all layers of one kind, by their path in a layer.


def split(stacks: Params, dtype: Any, execution: Execution) -> tuple[Params, dict[str, Matrices]]:
    """Splits each kind's parameters into those that are sliced by layer and those that are read in place."""
    dense = execution.backend(dtype).dense_as_grouped and execution.shards("embed") == 1
    rest: Params = {}
    apart: dict[str, Matrices] = {}
    for kind, stack in stacks.items():
        leaves, apart[kind] = flatten_dict(stack), {}
        for path in list(leaves):
            if "experts" in path:
                count = jax.tree.leaves(leaves[path])[0].shape[1]
                merged = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), leaves.pop(path))
                apart[kind][path] = Stack(merged, jnp.int32(0), count, dtype)
            elif dense and path[-1] == "kernel" and "router" not in path:
                apart[kind][path] = Stack(leaves.pop(path), jnp.int32(0), 1, dtype)
        rest[kind] = unflatten_dict(leaves)
    return rest, apart


def joined(params: Params, apart: Matrices, index: Array, execution: Execution) -> Params:
    """Undoes `split` for layer `index`: adds views of its matrices to its other parameters."""

    def of_layer(name: str, stack: Stack) -> Stack:
        first = index * stack.count
        if execution.shards("embed") == 1:
            return dataclasses.replace(stack, first=first)
        shards = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, stack.count), stack.matrices)
        whole = gathered({"experts": {name: shards}}, execution)["experts"][name]
        return dataclasses.replace(stack, matrices=whole)

    return unflatten_dict(flatten_dict(params) | {path: of_layer(path[-1], x) for path, x in apart.items()})
