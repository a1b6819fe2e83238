"""The reader of compiled programs, on programs whose collectives are known."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import tpu

from mimo_jax.training.planning import hlo

TARGETS = [
    "cpu",
    *(pytest.param(name, marks=pytest.mark.tpu) for name in ("v5p:2x2x2", "v6e:2x4", "tpu7x:2x2x1")),
]


def mesh_of(target):
    devices = jax.devices() if target == "cpu" else tpu.tpu_devices(target)
    return Mesh(np.array(devices).reshape(4, -1), ("a", "b"))


def compiled_text(function, mesh, *shapes):
    arguments = [jax.ShapeDtypeStruct(s, jnp.float32, sharding=NamedSharding(mesh, P())) for s in shapes]
    per_device = jax.shard_map(function, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    return jax.jit(per_device).lower(*arguments).compile().as_text()


def layer(x):
    with jax.named_scope("weights"):
        x = jnp.sin(jax.lax.all_gather(x, "a", tiled=True))
    with jax.named_scope("gradients"):
        x = jax.lax.psum_scatter(jax.lax.optimization_barrier(x), "a", tiled=True)
    with jax.named_scope("halo"):
        x = jax.lax.ppermute(jnp.sin(x), "b", [(0, 1), (1, 0)])
    with jax.named_scope("dispatch"):
        x = jax.lax.fori_loop(
            0, 3, lambda _, x: jax.lax.all_to_all(jnp.sin(x), ("a", "b"), 0, 0, tiled=True), x
        )
    with jax.named_scope("total"):
        return jax.lax.psum(jnp.sin(x), "a")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.cpu
def test_each_kind_in_loops_of_fixed_and_of_traced_length(target):
    def program(x):
        def layers(_, x):
            return jax.lax.fori_loop(
                0, x[0, 0].astype(int), lambda _, x: jax.named_call(layer, name="moe")(x), x
            )

        return jax.lax.fori_loop(0, 5, layers, x)

    text, size = compiled_text(program, mesh_of(target), (256, 128)), 256 * 128 * 4
    expected = {  # The scope, the group, the rows in and out, the bytes sent, and the runs in a layer.
        "all-gather": ("weights", 4, 256, 1024, 3 * size, 1),
        "reduce-scatter": ("gradients", 4, 1024, 256, 3 * size, 1),
        "collective-permute": ("halo", 2, 256, 256, size, 1),
        "all-to-all": ("dispatch", 8, 256, 256, size * 7 / 8, 3),
        "all-reduce": ("total", 4, 256, 256, 2 * size * 3 / 4, 1),
    }
    found = hlo.collectives(text, {"moe": 39})
    assert sorted(collective.kind for collective in found) == sorted(hlo.KINDS)
    for collective, unaided in zip(found, hlo.collectives(text), strict=True):
        scope, *figures, runs = expected[collective.kind]
        rows = (sum(x.bytes for x in xs) / 512 for xs in (collective.operands, collective.results))
        assert [collective.group, *rows, collective.bytes_sent] == figures
        assert {"moe", scope} <= set(collective.scopes)
        assert (collective.count, unaided.count) == (39 * runs, 5 * runs)


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.cpu
def test_the_groups_of_collectives_that_the_partitioner_adds(target):
    mesh = mesh_of(target)
    x = jax.ShapeDtypeStruct((64, 256), jnp.float32, sharding=NamedSharding(mesh, P("a", "b")))
    for axis, group in ((0, 4), (1, 2)):
        text = jax.jit(jnp.sum, static_argnums=1).lower(x, axis).compile().as_text()
        assert [(c.kind, c.group) for c in hlo.collectives(text)] == [("all-reduce", group)]


@pytest.mark.tpu
def test_a_gather_that_a_tpu_spreads_over_several_fusions_counts_once():
    def program(x, *weights):
        for weight in weights:
            x = x @ jax.lax.all_gather(weight, "a", tiled=True)
        return x

    text = compiled_text(program, mesh_of("v5e:2x2"), (2048, 2048), *[(512, 2048)] * 3)
    assert "AsyncCollectiveStart" in text and text.count(" all-gather(") > 3
    assert collections.Counter(c.kind for c in hlo.collectives(text)) == {"all-gather": 3}
