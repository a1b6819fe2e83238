"""TPUs on a machine that has none: stand-ins to lower for, and libtpu's devices to compile for."""

import dataclasses
import functools
import itertools
import os

import jax
import pytest
from jax.experimental import topologies

# The smallest slice of each generation that we support.
CHIPS = {"v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2", "tpu7x": "tpu7x:2x2x1"}
# As the devices name themselves.
_KINDS = {"v5e": "TPU v5 lite", "v5p": "TPU v5", "v6e": "TPU v6 lite", "tpu7x": "TPU7x"}


class _Client:
    platform, platform_version, runtime_type = "tpu", "", "pjrt_ifrt"

    def process_index(self):
        return 0


class _Memory(str):
    """JAX compares a Python device's memories with strings, and also reads their `kind`."""

    kind = property(str)


@dataclasses.dataclass(frozen=True)
class _StandIn:
    """What JAX reads of a `jax.Device` to arrange a mesh and to lower a program."""

    id: int
    device_kind: str
    num_cores: int
    coords: tuple[int, ...]
    core_on_chip: int
    platform, process_index, client = "tpu", 0, _Client()

    def default_memory(self):
        return _Memory("device")

    def addressable_memories(self):
        return [_Memory("device"), _Memory("pinned_host")]


def stand_in_devices(topology):
    """The devices of a slice such as "v5p:4x8x8". Programs can be lowered for them, but not compiled.

    An `AbstractMesh` would do for one kernel, but the model asks its mesh's devices for their platform.
    With these it takes a TPU's paths at any size of mesh, and no test patches it.
    """
    generation, shape = topology.split(":")
    sides = [*map(int, shape.split("x")), 1][:3]
    # The two cores of a v5p chip are one device, and those of a tpu7x chip are two.
    cores, devices = {"v5p": (2, 1), "tpu7x": (1, 2)}.get(generation, (1, 1))
    places = itertools.product(*map(range, sides[::-1]), range(devices))
    return tuple(
        _StandIn(i, _KINDS[generation], cores, (x, y, z), core) for i, (z, y, x, core) in enumerate(places)
    )


@functools.cache
def tpu_devices(topology="v5e:2x2"):
    """Devices that can be compiled for but not run on. Skips the test without libtpu.

    Give their shardings to `jax.ShapeDtypeStruct`s, then call `jax.jit(f).lower(...).compile()`.
    """
    # libtpu's lock file gives the chips to one process. Compiling uses none, so workers may overlap.
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    pytest.importorskip("libtpu", reason="the TPU compiler needs libtpu: `make tpu` installs it")
    return tuple(topologies.get_topology_desc(topology, "tpu").devices)


def trace_on(devices, function, *arguments):
    """Traces `function` with a copy of `arguments` on each device. Only their shapes and dtypes matter."""
    whole = jax.sharding.NamedSharding(jax.sharding.Mesh(devices, ("chip",)), jax.sharding.PartitionSpec())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), arguments)
    return jax.jit(function).trace(*shapes)


def lower_for(device, function, *arguments):
    """Lowers `function` for one device, which is either a stand-in or libtpu's."""
    # Outside `shard_map`, Pallas would take the chip's generation from the default device, a CPU.
    with jax.sharding.use_abstract_mesh(jax.sharding.Mesh([device], ("chip",)).abstract_mesh):
        return trace_on([device], function, *arguments).lower()


def compile_for_tpu(function, *arguments, topology="v5e:2x2"):
    """Compiles `function` for one chip. Only the shapes and dtypes of `arguments` matter."""
    return trace_on(tpu_devices(topology)[:1], function, *arguments).lower().compile()
