"""Streams stored tensors into a parameter tree, on a mesh or in NumPy."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from numpy.typing import DTypeLike

from mimo_jax.checkpoint.huggingface.bundles import slabs
from mimo_jax.checkpoint.huggingface.reading import Weights
from mimo_jax.checkpoint.huggingface.tensor_files import copy_into
from mimo_jax.checkpoint.huggingface.tensor_names import Tensor
from mimo_jax.model.execution import Execution

Bounds = tuple[tuple[int, int], ...]  # The start and the stop of one shard, on each axis of its leaf.
_ALIGNMENT = 64
_READERS = min(os.cpu_count() or 1, 4)  # Threads. Each holds a slab.
_HOST_BYTES = 1 << 27  # A leaf's pieces are put together on the host only if they take less.


def _leaves(weights: Weights) -> dict[str, list[Tensor]]:
    leaves: dict[str, list[Tensor]] = {}
    for tensor in weights.tensors:
        leaves.setdefault(tensor.path, []).append(tensor)
    return leaves


def on_host(weights: Weights, dtype: DTypeLike = np.float32) -> dict[str, Any]:
    """Reads the whole parameter tree as NumPy arrays. The router stays in float32."""
    params = {}
    for path, tensors in _leaves(weights).items():
        whole = tuple((0, size) for size in tensors[0].leaf_shape)
        own = np.dtype(np.float32 if tensors[0].always_float32 else dtype)
        params[path] = _assembled(weights, tensors, [whole], own)[whole]
    return traverse_util.unflatten_dict(params, sep="/")


def on_mesh(weights: Weights, like: Mapping[str, Any]) -> dict[str, Any]:
    """Reads the tree onto devices, with the types and shardings of `like`. uint16 means bfloat16's bits.

    Each host reads only the rows that its own devices need, and holds a few slabs of them at a time.
    """
    layouts, params = traverse_util.flatten_dict(dict(like), sep="/"), {}
    for path, tensors in _leaves(weights).items():
        shape, dtype, sharding = layouts[path].shape, layouts[path].dtype, layouts[path].sharding
        holders: dict[Bounds, list[Any]] = {}
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            bounds = tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))
            holders.setdefault(bounds, []).append(device)
        small = sum(math.prod(_shape(bounds)) for bounds in holders) * dtype.itemsize < _HOST_BYTES
        # XLA's CPU back end rewrites a whole bfloat16 array to change a part; but it adopts a host's array.
        if small or (dtype == jnp.bfloat16 and Execution(sharding.mesh).tuning.bfloat16_as_bits):
            pieces = _assembled(weights, tensors, list(holders), dtype, np.empty if small else _aligned)
            shards = [jax.device_put(pieces[at], device) for at in holders for device in holders[at]]
        else:
            shards = _streamed(weights, tensors, holders, dtype)
        params[path] = jax.make_array_from_single_device_arrays(shape, sharding, shards).block_until_ready()
    return traverse_util.unflatten_dict(params, sep="/")


def _shape(bounds: Bounds) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in bounds)


def _patches(
    weights: Weights, tensors: Sequence[Tensor], pieces: Sequence[Bounds], dtype: np.dtype
) -> Iterator[tuple[Bounds, tuple[int, ...], np.ndarray]]:
    """Yields (piece, offset in it, values) until every piece of a leaf is full. No row is read twice."""
    for tensor in tensors:
        by_rows: dict[tuple[int, int], list[Bounds]] = {}
        depth = len(tensor.index)
        axis = len(tensor.leaf_shape) - 1 if tensor.transposed else depth  # That of the stored rows.
        for piece in pieces:
            if all(start <= at < stop for at, (start, stop) in zip(tensor.index, piece, strict=False)):
                by_rows.setdefault(piece[axis], []).append(piece)
        for (first, last), holding in by_rows.items():
            for rows in slabs(tensor, slice(first, last)):
                slab = weights(tensor, rows).astype(jnp.bfloat16 if dtype == np.uint16 else dtype, copy=False)
                slab = (slab.T if tensor.transposed else slab).view(dtype)[(None,) * depth]
                for piece in holding:
                    corner = [at - start for at, (start, _) in zip(tensor.index, piece, strict=False)]
                    corner += [0] * len(tensor.shape)
                    corner[axis] = rows.start - first
                    cut = [slice(None) if i < depth or i == axis else slice(*x) for i, x in enumerate(piece)]
                    yield piece, tuple(corner), slab[tuple(cut)]


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an empty array that is aligned so that a CPU device can use it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _assembled(
    weights: Weights,
    tensors: Sequence[Tensor],
    pieces: Sequence[Bounds],
    dtype: np.dtype,
    empty: Callable[..., np.ndarray] = np.empty,
) -> dict[Bounds, np.ndarray]:
    arrays = {piece: empty(_shape(piece), dtype) for piece in pieces}

    def fill(tensor: Tensor) -> None:
        for piece, corner, patch in _patches(weights, [tensor], pieces, dtype):
            place = tuple(slice(at, at + size) for at, size in zip(corner, patch.shape, strict=True))
            copy_into(arrays[piece][place], patch)

    with futures.ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(fill, tensors))
    return arrays


def _streamed(
    weights: Weights, tensors: Sequence[Tensor], holders: Mapping[Bounds, list[Any]], dtype: np.dtype
) -> list[jax.Array]:
    shards = {to: jnp.zeros(_shape(piece), dtype, device=to) for piece in holders for to in holders[piece]}
    for piece, corner, patch in _patches(weights, tensors, list(holders), dtype):
        for device in holders[piece]:
            shards[device] = _patched(shards[device], jax.device_put(patch, device), corner)
            shards[device].block_until_ready()  # Or patches would queue up in memory.
    return list(shards.values())


@functools.partial(jax.jit, donate_argnums=0)
def _patched(shard: jax.Array, patch: jax.Array, corner: tuple[int, ...]) -> jax.Array:
    return jax.lax.dynamic_update_slice(shard, patch, corner)
