"""The optimizer's update on a mesh, against plain Optax on one device."""

import functools
import itertools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import tpu

from mimo_jax import mesh as mesh_lib
from mimo_jax import optim
from mimo_jax.mesh import AXES, MeshConfig, make_mesh
from mimo_jax.model.parameters import map_parameters
from mimo_jax.training.planning import hlo
from mimo_jax.training.step import Trainer
from mimo_jax.training.update import TrainState
from mimo_jax.training.whole_matrices import map_whole_matrices

CONFIG = optim.OptimizerConfig(learning_rate=0.1, weight_decay=0.01, clip=2.0)
MUOWN = optim.OPTIMIZERS["muown"]


def tree(make, layers=3, experts=8, width=16, hidden=40):
    """A leaf of each layout. Three layers divide no number of devices."""
    layer = {
        "o": {"kernel": make((layers, hidden, width))},
        "experts": {"gate": make((layers, experts, width, hidden))},
        "router": {"kernel": make((layers, width, experts))},
    }
    return {"embedding": make((hidden, width)), "layers": {"window_moe": layer}}


def random_tree(seed):
    rng = np.random.default_rng(seed)
    return tree(lambda shape: rng.normal(size=shape).astype(np.float32))


PARAMS, GRADS = random_tree(0), [random_tree(1), random_tree(2)]


@functools.cache
def plain(builder):
    """Two updates by one call each of the whole optimizer, which knows of no mesh."""
    stacks = {"matrix": optim.MatrixAxes(stack=(0,)), "expert": optim.MatrixAxes(stack=(0, 1))}
    axes = map_parameters(lambda parameter, _: stacks.get(parameter.role), PARAMS)
    frozen = map_parameters(lambda parameter, _: parameter.role == "router", PARAMS)
    optimizer = optim.build_optimizer(builder, CONFIG, 5, axes, frozen)
    params, state, update = PARAMS, jax.jit(optimizer.init)(PARAMS), jax.jit(optimizer.update)
    for grads in GRADS:
        updates, state = update(grads, state, params)
        params = jax.tree.map(np.add, params, updates)
    return jax.device_get(TrainState(params, state))


def updated(mesh, builder=MUOWN, offload=False, gradients=GRADS, freeze_router=True):
    trainer = Trainer(None, PARAMS, builder, CONFIG, 5, make_mesh(mesh), freeze_router, offload)
    layouts = jax.tree.map(lambda x: x.sharding, trainer.abstract_state.masters)
    masters = jax.device_put(PARAMS, layouts)
    state, outcomes = TrainState(masters, trainer.init_optimizer(masters)), []
    for grads in gradients:
        state, outcome = trainer.apply(state, jax.device_put(grads, layouts))
        outcomes.append(outcome)
    return state, outcomes


def assert_same(state, expected):
    chex.assert_trees_all_close(jax.device_get(state), expected, rtol=0, atol=1e-5)


MESHES = [{axis: 8} for axis in AXES] + [
    {"data": 2, "fsdp": 2, "tensor": 2},
    {"expert": 2, "context": 2, "tensor": 2},
    {"fsdp": 2, "expert": 2, "context": 2},
]


@pytest.mark.parametrize("sizes", MESHES, ids=lambda sizes: "-".join(sizes))
def test_every_mesh_gives_the_muown_update_of_one_device(sizes):
    state, _ = updated(MeshConfig(**sizes))
    assert np.abs(state.masters["embedding"] - PARAMS["embedding"]).max() > 0.1
    assert_same(state, plain(MUOWN))
    gains = optim.row_state(state.optimizer)["g"]["layers"]["window_moe"]["experts"]["gate"]
    pieces = sizes.get("expert", 1) * sizes.get("tensor", 1)
    assert gains.addressable_shards[0].data.size == gains.size // pieces


def test_the_change_of_a_router_that_learns_is_reported():
    state, [outcome] = updated(MeshConfig(), gradients=GRADS[:1], freeze_router=False)
    after, before = (each["layers"]["window_moe"]["router"]["kernel"] for each in (state.masters, PARAMS))
    assert 0 < outcome["router_update"] == pytest.approx(np.linalg.norm(after - before), rel=1e-5)


@pytest.mark.parametrize("name", optim.OPTIMIZERS)
def test_the_change_of_the_rows_norms_is_reported_by_muown_alone(name):
    state, [outcome] = updated(MeshConfig(fsdp=2), optim.OPTIMIZERS[name], gradients=GRADS[:1])

    def row_norms(params):
        layer = params["layers"]["window_moe"]
        matrices = layer["o"]["kernel"], layer["experts"]["gate"]
        return np.concatenate([np.linalg.norm(x, axis=-2).ravel() for x in matrices])

    change = np.linalg.norm(row_norms(state.masters) - row_norms(PARAMS))
    assert outcome.get("gain_update") == (pytest.approx(change, rel=1e-4) if name == "muown" else None)


def coupled(config, learning_rate, axes):
    return optax.chain(optax.trace(0.9), optax.clip_by_global_norm(0.5), optax.sgd(learning_rate))


@pytest.mark.parametrize(
    "builder", [MUOWN, optim.OPTIMIZERS["adamw"], coupled], ids=["muown", "adamw", "own"]
)
def test_state_in_host_memory_gives_the_same_update_and_survives_a_bad_gradient(builder):
    bad = jax.tree.map(lambda x: x * np.inf, GRADS[0])
    state, outcomes = updated(MeshConfig(fsdp=2), builder, offload=True, gradients=[GRADS[0], bad, GRADS[1]])
    assert [bool(outcome["skipped"]) for outcome in outcomes] == [False, True, False]
    assert_same(state, plain(builder))
    large = [x for x in jax.tree.leaves(state.optimizer) if x.ndim and min(x.shape) > 1]
    assert {x.sharding.memory_kind for x in large} == {"pinned_host"}


def test_an_offloaded_update_lowers_for_cuda():
    trainer = Trainer(None, PARAMS, MUOWN, CONFIG, 5, make_mesh(MeshConfig(fsdp=2)), offload=True)
    traced = trainer.apply.trace(trainer.abstract_state, trainer.abstract_state.masters)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "pinned_host" in text and "all_to_all" in text


@pytest.mark.parametrize(("count", "at_once"), [(1, 1), (5, 4), (19, 1), (19, 2), (32, 2)])
def test_each_matrix_is_seen_whole_and_the_devices_share_them(count, at_once):
    mesh, seen = make_mesh(MeshConfig(data=2, fsdp=2, tensor=2)), []
    stack = np.arange(1, 1 + count * 24, dtype=np.float32).reshape(count, 4, 6)

    def mirrored(matrices):
        jax.debug.callback(lambda *call: seen.append(call), jax.lax.axis_index(AXES), matrices[:, 0, 0])
        return matrices[:, ::-1, ::-1] + 1

    layout = mesh_lib.sharding(mesh, None, "embed", "mlp")
    result = jax.jit(lambda x: map_whole_matrices(mirrored, x, layout, at_once * 24 * 4))(stack)
    np.testing.assert_array_equal(result, stack[:, ::-1, ::-1] + 1)
    jax.effects_barrier()
    assert max(len(corners) for _, corners in seen) <= at_once
    for device in range(8):
        work = sum(len(corners) for index, corners in seen if index == device)
        assert work < math.ceil(count / 8) + at_once
    real = [corner for corner in itertools.chain(*(corners for _, corners in seen)) if corner]
    assert len(real) == count or count % 8  # An uneven last round is filled up with repeats.


def compiled_apply(mesh, offload=False, config=CONFIG, **sizes):
    params = tree(lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32), **sizes)
    if "hidden" in sizes:  # More leaves, so that one is a small part of the whole.
        params["layers"] = dict.fromkeys("abcdef", params["layers"]["window_moe"])
    trainer = Trainer(None, params, MUOWN, config, 5, mesh, True, offload)
    return trainer.apply.lower(trainer.abstract_state, trainer.abstract_state.masters).compile()


def test_the_compiled_work_of_a_device_falls_with_the_devices():
    def flops(**sizes):
        return compiled_apply(make_mesh(MeshConfig(**sizes)), layers=8, width=64).cost_analysis()["flops"]

    assert flops(data=2, fsdp=2, expert=2) < flops() / 6  # Only the elementwise part is repeated.


@pytest.mark.tpu
def test_on_a_tpu_the_update_holds_little_beside_the_state_and_less_when_offloaded():
    mesh = make_mesh(MeshConfig(fsdp=2, expert=2), tpu.tpu_devices("v5e:2x2"))
    config = optim.OptimizerConfig(newton_schulz_dtype="bfloat16")  # Quicker to compile.
    sizes = {"layers": 16, "experts": 128, "width": 256, "hidden": 512}
    masters = 6 * 16 * 129 * 256 * 512 * 4 / 4

    resident, offloaded = (compiled_apply(mesh, offload, config, **sizes) for offload in (False, True))
    kept, moved = resident.memory_analysis(), offloaded.memory_analysis()
    assert kept.argument_size_in_bytes == pytest.approx(3 * masters, rel=0.05)
    assert kept.temp_size_in_bytes < 0.3 * 2 * masters
    assert moved.host_argument_size_in_bytes == pytest.approx(masters, rel=0.05)
    before, after = (x.argument_size_in_bytes + x.temp_size_in_bytes for x in (kept, moved))
    assert before - after > 0.6 * masters

    found = hlo.collectives(resident.as_text())
    assert "all-gather" not in {collective.kind for collective in found}
    sent = sum(c.count * c.bytes_sent for c in found if c.kind == "all-to-all" and "optimizer" in c.scopes)
    assert sent == pytest.approx(masters, rel=0.02)  # Half of each shard goes out, and comes back.
