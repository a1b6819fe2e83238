"""Mesh axes and logical-axis rules: the only place that names a layout."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from mimo_jax.errors import UserError

AXES = ("data", "fsdp", "expert", "context", "tensor")

# Logical axis → the mesh axes that split it. Every other logical axis is replicated.
RULES: dict[str, tuple[str, ...]] = {
    # Activations.
    "batch": ("data", "fsdp", "expert"),
    "sequence": ("context",),
    "width": ("tensor",),  # Of the residual stream.
    "targets": ("context", "tensor"),  # The positions of a row that have a loss.
    "cached_tokens": ("context",),  # Within each page of the sampler's cache.
    # Weights. A layer gathers "embed" before it runs, and computes on its own piece of the others.
    "embed": ("fsdp", "context"),
    "heads": ("tensor",),
    "kv_heads": ("tensor",),
    "mlp": ("tensor",),
    "experts": ("expert",),
    "table_width": ("tensor", "fsdp", "context"),  # "width", and each piece of that as "embed".
    "whole_matrices": AXES,  # Stacked matrices, for work that needs each in one piece.
    "devices": AXES,
}

_AUTO = (AxisType.Auto,) * len(AXES)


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
        if len(open_axes := [axis for axis, size in sizes.items() if size == -1]) > 1:
            raise UserError(f"{open_axes[0]} and {open_axes[1]} cannot both be -1")


@dataclasses.dataclass(frozen=True)
class SamplerMeshConfig:
    """Another layout of the trainer's devices. With no axis set it is the trainer's; else the rest are 1."""

    data: int | None = None
    fsdp: int | None = None
    expert: int | None = None
    context: int | None = None
    tensor: int | None = None

    def __post_init__(self) -> None:
        _ = self.own  # Making it checks the sizes.

    @property
    def own(self) -> MeshConfig | None:
        given = {axis: size for axis, size in dataclasses.asdict(self).items() if size is not None}
        return MeshConfig(**given) if given else None


def _sizes(config: MeshConfig, devices: Sequence[Any], key: str) -> list[int]:
    sizes, count = dataclasses.asdict(config), len(devices)
    fixed = math.prod(size for size in sizes.values() if size > 0)
    if count % fixed:
        hint = "" if key == "mesh" else " (it lays out the devices of mesh)"
        if key == "mesh" and devices[0].platform == "cpu":
            hint = " (on a CPU, JAX_NUM_CPU_DEVICES=N gives N virtual devices)"
        raise UserError(
            f"{_as_keys(sizes, key)} does not divide the {count} device(s){hint};"
            " choose sizes whose product does"
        )
    return [count // fixed if size == -1 else size for size in sizes.values()]


def _as_keys(sizes: dict[str, int], key: str) -> str:
    return " × ".join(f"{key}.{axis}={size}" for axis, size in sizes.items() if size > 1)


def make_mesh(
    config: MeshConfig | None = None, devices: Sequence[Any] | None = None, key: str = "mesh"
) -> Mesh:
    """A mesh over `devices`, by default the attached ones. A smaller mesh takes the first of them."""
    devices = list(jax.devices() if devices is None else devices)
    sizes = _sizes(config or MeshConfig(), devices, key)
    if math.prod(sizes) < len(devices):
        return Mesh(np.array(devices[: math.prod(sizes)]).reshape(sizes), AXES, axis_types=_AUTO)
    # Follows the interconnect, and gives its best links to the last axes, which communicate the most.
    arranged = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    return Mesh(arranged, AXES, axis_types=_AUTO)


def split_devices(samplers: int) -> tuple[list[Any], list[Any]]:
    """Splits the devices into those that the trainer may use, and the last `samplers` for the sampler."""
    devices = jax.devices()
    if samplers and jax.process_count() > 1:
        raise UserError(
            "rollout.devices works in one process only; set it to 0, and the two share all devices"
        )
    if samplers >= len(devices):
        raise UserError(f"rollout.devices={samplers} leaves the trainer none of the {len(devices)}; lower it")
    return devices[: len(devices) - samplers], devices[len(devices) - samplers :]


def sampler_mesh(config: SamplerMeshConfig, trainer: Mesh, devices: int = 0) -> Mesh:
    """A mesh of `devices` of its own, or else the trainer's in order, so one program can move the weights."""
    if devices:
        mesh = make_mesh(config.own or MeshConfig(data=-1), split_devices(devices)[1], "rollout.mesh")
        if mesh.size != devices:
            raise UserError(
                f"rollout.mesh has {mesh.size} device(s), and must have rollout.devices={devices}"
            )
        return mesh
    if config.own is None:
        return trainer
    sizes = _sizes(config.own, list(trainer.devices.flat), "rollout.mesh")
    if math.prod(sizes) != trainer.size:
        raise UserError(
            f"rollout.mesh has {math.prod(sizes)} device(s), and must have all {trainer.size} of mesh;"
            " rollout.mesh.data=-1 takes those that the other axes leave"
        )
    return Mesh(trainer.devices.reshape(sizes), AXES, axis_types=_AUTO)


def partition_spec(*logical: str | None) -> PartitionSpec:
    return PartitionSpec(*(RULES.get(name or "") for name in logical))


def sharding(mesh: Mesh, *logical: str | None) -> NamedSharding:
    """The layout of an array whose leading axes have these logical names."""
    return NamedSharding(mesh, partition_spec(*logical))


def splitting_axes(mesh: Mesh, logical: str) -> tuple[str, ...]:
    """The mesh axes, of more than one device, that split a logical axis."""
    return tuple(axis for axis in RULES.get(logical, ()) if mesh.shape[axis] > 1)


def shards(mesh: Mesh, logical: str) -> int:
    """Into how many pieces a logical axis is split."""
    return math.prod(mesh.shape[axis] for axis in splitting_axes(mesh, logical))


def splitting_keys(mesh: Mesh, logical: str, key: str = "mesh") -> str:
    """For messages: "mesh.fsdp=4 × mesh.context=2"."""
    return _as_keys({axis: mesh.shape[axis] for axis in splitting_axes(mesh, logical)}, key)


def describe_devices() -> str:
    devices = jax.devices()
    return f"{len(devices)} × {devices[0].device_kind} ({devices[0].platform}), JAX {jax.__version__}"
