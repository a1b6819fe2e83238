"""Mesh axes and logical-axis rules: the only place that names a layout."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from mimo_jax.errors import UserError

AXES = ("data", "fsdp", "expert", "context", "tensor")

# Logical axis → the mesh axes that split it. Every other logical axis is replicated.
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "whole_matrices": ("data", "fsdp"),  # Stacked matrices, for work that needs each in one piece.
}


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """Devices along each axis. One axis may be -1, to take the devices that the others leave."""

    data: int = 1
    fsdp: int = 1
    expert: int = 1
    context: int = 1
    tensor: int = 1

    def __post_init__(self) -> None:
        sizes = dataclasses.asdict(self)
        for axis, size in sizes.items():
            if size < 1 and size != -1:
                raise UserError(f"{axis} must be at least 1, or -1 for the remaining devices; got {size}")
            if size != 1 and axis not in RULES["batch"]:
                raise UserError(f"{axis} must be 1: only the data and fsdp axes can be split")
        if self.data == self.fsdp == -1:
            raise UserError("data and fsdp cannot both be -1")


def make_mesh(config: MeshConfig | None = None, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh over `devices`, by default the attached ones. A smaller mesh takes the first of them."""
    devices = list(jax.devices() if devices is None else devices)
    sizes = list(dataclasses.astuple(config or MeshConfig()))
    fixed = math.prod(size for size in sizes if size > 0)
    if len(devices) % fixed:
        shape = " × ".join(f"mesh.{axis}={size}" for axis, size in zip(AXES, sizes, strict=True) if size > 1)
        raise UserError(
            f"{shape} does not divide the {len(devices)} attached device(s); choose sizes whose product does"
            " (on a CPU, JAX_NUM_CPU_DEVICES=N gives N virtual devices)"
        )
    sizes = [len(devices) // fixed if size == -1 else size for size in sizes]
    types = (AxisType.Auto,) * len(AXES)
    if math.prod(sizes) == len(devices):
        return jax.make_mesh(sizes, AXES, types, devices=devices)  # Follows the interconnect.
    return Mesh(np.array(devices[: math.prod(sizes)]).reshape(sizes), AXES, axis_types=types)


def partition_spec(*logical: str | None) -> PartitionSpec:
    return PartitionSpec(*(RULES.get(name or "") for name in logical))


def sharding(mesh: Mesh, *logical: str | None) -> NamedSharding:
    """The layout of an array whose leading axes have these logical names."""
    return NamedSharding(mesh, partition_spec(*logical))


def shards(mesh: Mesh, logical: str) -> int:
    """Into how many pieces a logical axis is split."""
    return math.prod(mesh.shape[axis] for axis in RULES.get(logical, ()))


def describe_devices() -> str:
    devices = jax.devices()
    return f"{len(devices)} × {devices[0].device_kind} ({devices[0].platform}), JAX {jax.__version__}"
