"""Moves an array between two meshes over the same devices; none holds much more than a shard of it.

Left to itself, XLA moves between unrelated layouts by gathering the array whole. Here the array is cut
into the blocks that both layouts respect, and each block into one slice for every device. Device n first
collects the n-th slice of every block, which looks the same from either mesh, and then deals them out.
"""

import math

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from mimo_jax import mesh as mesh_lib
from mimo_jax.sizes import ceil_div


def reshard(x: jax.Array, logical: tuple[str | None, ...], source: Mesh, target: Mesh) -> jax.Array:
    """`x`, whose axes have these logical names, from its layout on `source` to that on `target`."""
    names = [name or "" for name in logical]
    counts = [math.lcm(mesh_lib.shards(source, name), mesh_lib.shards(target, name)) for name in names]
    block = [size // count for size, count in zip(x.shape, counts, strict=True)]
    rank, rows = x.ndim, math.prod(block[:-1])
    slice_rows = ceil_div(rows, source.size)

    def collect(x: jax.Array) -> jax.Array:
        """A shard → [blocks along each axis ..., slice_rows, columns]"""
        own = [size // side for size, side in zip(x.shape, block, strict=True)]
        x = x.reshape([n for pair in zip(own, block, strict=True) for n in pair])
        x = x.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)).reshape(*own, rows, block[-1])
        x = jnp.pad(x, [(0, 0)] * rank + [(0, source.size * slice_rows - rows), (0, 0)])
        x = x.reshape(*own, *source.shape.values(), slice_rows, block[-1])
        exchanges, copies = _roles(source, names)
        for axis in copies:
            x = jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(axis), 1, _place(rank, axis))
        for dim, axis in reversed(exchanges):
            x = jax.lax.all_to_all(x, axis, _place(rank, axis), dim, tiled=True)
        return x.reshape(*counts, slice_rows, block[-1])

    def deal(x: jax.Array) -> jax.Array:
        x = x.reshape(*counts, *[1] * len(mesh_lib.AXES), slice_rows, block[-1])
        exchanges, copies = _roles(target, names)
        for dim, axis in exchanges:
            x = jax.lax.all_to_all(x, axis, dim, _place(rank, axis), tiled=True)
        for axis in copies:
            x = jax.lax.all_gather(x, axis, axis=_place(rank, axis), tiled=True)
        own = x.shape[:rank]
        x = x.reshape(*own, -1, block[-1])[..., :rows, :].reshape(*own, *block)
        x = x.transpose([dim + half * rank for dim in range(rank) for half in (0, 1)])
        return x.reshape([count * side for count, side in zip(own, block, strict=True)])

    whole, sliced = mesh_lib.partition_spec(*logical), PartitionSpec(*[None] * rank, mesh_lib.AXES)
    x = jax.shard_map(collect, mesh=source, in_specs=whole, out_specs=sliced, check_vma=False)(x)
    return jax.shard_map(deal, mesh=target, in_specs=sliced, out_specs=whole, check_vma=False)(x)


def _place(rank: int, axis: str) -> int:
    """The slices of a block are numbered as the devices are, with one array axis for each mesh axis."""
    return rank + mesh_lib.AXES.index(axis)


def _roles(mesh: Mesh, names: list[str]) -> tuple[list[tuple[int, str]], list[str]]:
    """The mesh axes that split the array, each with the array axis that it splits, and those that copy it."""
    exchanges = [
        (dim, axis) for dim, name in enumerate(names) for axis in mesh_lib.splitting_axes(mesh, name)
    ]
    splitting = {axis for _, axis in exchanges}
    return exchanges, [axis for axis in mesh_lib.splitting_axes(mesh, "devices") if axis not in splitting]
