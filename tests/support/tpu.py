"""The real TPU compiler, on a machine that has no TPU."""

import functools
import os

import jax
import pytest
from jax.experimental import topologies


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


def compile_for_tpu(function, *arguments, topology="v5e:2x2"):
    """Compiles `function` for one chip. Only the shapes and dtypes of `arguments` matter."""
    mesh = jax.sharding.Mesh(tpu_devices(topology)[:1], ("chip",))
    chip = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=chip), arguments)
    return jax.jit(function).lower(*shapes).compile()
