"""The devices that a topology names. They are not there, and can only be compiled for."""

import contextlib
import importlib.util
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

from mimo_jax import mesh as mesh_lib
from mimo_jax.errors import UserError
from mimo_jax.training.planning.gpus import GPUS, gpu_devices

_DIMENSIONS = {"v5e": 2, "v5p": 3, "v6e": 2, "tpu7x": 3}
_MAX_CHIPS = 9216  # The largest pod.
_EXAMPLES = "such as v5e:2x2, v5p:4x8x8, v6e:4x4 or tpu7x:4x4x4"
# Without the first three, libtpu asks a cloud metadata server where it is. Compiling takes no chip's lock.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}


@contextlib.contextmanager
def offline_libtpu() -> Iterator[None]:
    """Keeps libtpu off the network. A TPU host, where JAX has chosen that platform, is left as it is."""
    on_tpu = "tpu" in (jax.config.values["jax_platforms"] or "")
    added = {} if on_tpu else {name: value for name, value in _OFFLINE.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def slice_devices(topology: str) -> list[Any]:
    """The devices of "GPU:N", or of the TPU slice "GENERATION:AxB" or "GENERATION:AxBxC" in chips."""
    named = re.fullmatch(r"(\w+):([1-9]\d{0,4}(?:x[1-9]\d{0,3})*)", topology, re.ASCII)
    sides = [int(side) for side in named[2].split("x")] if named else []
    if named and named[1] in GPUS and len(sides) == 1:
        return gpu_devices(named[1], sides[0])
    if not named or len(sides) != _DIMENSIONS.get(named[1]) or math.prod(sides) > _MAX_CHIPS:
        raise UserError(
            f"unknown topology {topology!r}; give a generation and a shape in chips, {_EXAMPLES};"
            f" or one of {', '.join(GPUS)} and a count, such as h100:8"
        )
    if importlib.util.find_spec("libtpu") is None:
        raise UserError("plan needs the TPU compiler, which runs on Linux: pip install 'mimo-jax[tpu]'")
    # A host has 2 × 2 chips, unless the slice is smaller than that.
    host = tuple(min(side, most) for side, most in zip([*sides, 1], (2, 2, 1), strict=False))
    try:
        return list(topologies.get_topology_desc(topology, "tpu", chips_per_host_bounds=host).devices)
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"libtpu has no topology {topology} ({reason}); give one {_EXAMPLES}") from error


def whole_slice(config: mesh_lib.MeshConfig, devices: list[Any], topology: str, key: str) -> Mesh:
    """Builds the mesh, and refuses one that leaves a device unused."""
    sizes = {axis: getattr(config, axis) for axis in mesh_lib.AXES}
    fixed = math.prod(size for size in sizes.values() if size > 0)
    if len(devices) % fixed if -1 in sizes.values() else len(devices) != fixed:
        shape = " × ".join(f"{key}.{axis}={size}" for axis, size in sizes.items() if size != 1) or key
        raise UserError(
            f"{shape} does not match the {len(devices)} device(s) of {topology}: the sizes must multiply to"
            f" that, and one may be -1 for the rest, as in --config.{key}.fsdp=-1"
        )
    return mesh_lib.make_mesh(config, devices, key)
