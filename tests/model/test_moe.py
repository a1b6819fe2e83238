import functools

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from mimo_jax.mesh import MeshConfig, make_mesh, partition_spec
from mimo_jax.model import grouped
from mimo_jax.model.config import MoEConfig
from mimo_jax.model.dispatch import NO_ROUTE, mix_experts
from mimo_jax.model.execution import MAX_EXPERT_CAPACITY, Execution
from mimo_jax.model.moe import route

TOKENS, WIDTH, HIDDEN = 40, 96, 24
TOP_TWO = MoEConfig(experts=4, top_k=2, width=HIDDEN)
jit_route = jax.jit(route, static_argnums=2)


def logit(scores):
    return np.float32(np.log(scores) - np.log1p(-np.array(scores)))


def test_the_bias_chooses_experts_and_stays_out_of_the_gates():
    experts, gates = jit_route(logit([0.8, 0.6, 0.2]), np.float32([0, 0, 0.5]), MoEConfig(3, 2, 1), None)
    assert experts.tolist() == [0, 2]
    np.testing.assert_allclose(gates, [0.8, 0.2], rtol=1e-6)


def test_a_bias_finer_than_bfloat16_still_decides():
    experts, _ = jit_route(logit([0.505, 0.5]), np.float32([7.0, 7.01]), MoEConfig(2, 1, 1), None)
    assert experts.tolist() == [1]


def test_replay_keeps_the_samplers_experts_and_takes_gates_from_the_trainers_logits():
    logits, bias, replay = np.float32([1, 0.9, 0.95, -1]), np.zeros(4, np.float32), np.int16([0, 1])
    experts, gates = jit_route(logits, bias, TOP_TWO, replay)
    assert experts.tolist() == [0, 1]
    np.testing.assert_allclose(gates, [0.506973, 0.493027], atol=1e-6)
    slopes = jax.jit(jax.grad(lambda logits: route(logits, bias, TOP_TWO, replay)[1][0]))(logits)
    np.testing.assert_allclose(slopes, [0.067222, -0.072249, 0, 0], atol=1e-6)
    assert jit_route(logits, bias, TOP_TWO, np.int16([NO_ROUTE] * 2))[0].tolist() == [0, 2]


@pytest.mark.parametrize(("normalize", "expected"), [(False, [0.1, 0.3]), (True, [0.25, 0.75])])
def test_a_softmax_router_replays_with_shares_of_all_experts_or_of_the_chosen(normalize, expected):
    config = MoEConfig(3, 2, 1, normalize, scoring="softmax")
    logits = np.float32(np.log([0.1, 0.6, 0.3]) + 100)  # exp(100) overflows float32.
    assert jit_route(logits, None, config, None)[0].tolist() == [1, 2]
    np.testing.assert_allclose(jit_route(logits, None, config, np.int16([0, 2]))[1], expected, rtol=1e-4)


def dense_loop(x, experts, gates, weights):
    y = 0
    for e in range(len(weights["gate"])):
        out = (jax.nn.silu(x @ weights["gate"][e]) * (x @ weights["up"][e])) @ weights["down"][e]
        y += out * jnp.sum(gates * (experts == e), axis=1, keepdims=True)
    return y


PATHS = {
    "tiled": Execution,
    "a_few_tiles_at_a_time": Execution,
    "megablox": lambda: Execution(kernels="interpret"),
    "rounds": lambda: on_four_ranks(0.7),
}


def on_four_ranks(capacity):
    return Execution(make_mesh(MeshConfig(expert=4)), expert_capacity=capacity)


def mix_on(execution, *inputs):
    tokens, experts = partition_spec("batch"), partition_spec("experts")
    mix = functools.partial(mix_experts, execution=execution)
    return execution.per_device(mix, (tokens, tokens, tokens, experts), tokens)(*inputs)


@functools.partial(jax.jit, static_argnums=0)
def output_and_gradients(path, x, experts, gates, weights, cotangent):
    mix = dense_loop if path == "dense" else functools.partial(mix_on, PATHS[path]())
    y, pullback = jax.vjp(lambda x, gates, weights: mix(x, experts, gates, weights), x, gates, weights)
    return y, pullback(cotangent)


def weight_shapes(experts):
    wide = (experts, WIDTH, HIDDEN)
    return {"gate": wide, "up": wide, "down": (experts, HIDDEN, WIDTH)}


LOADS = {
    "random": np.random.default_rng(0).permuted(np.tile(np.arange(4), (TOKENS, 1)), axis=1)[:, :2],
    "two_idle_experts": np.tile([0, 2], (TOKENS, 1)),
    "all_to_the_last_expert": np.full((TOKENS, 2), 3),
    "one_past_whole_tiles": np.repeat(np.arange(4), [17, 17, 17, 29]).reshape(2, TOKENS).T,
    "mostly_padding": np.where(np.arange(TOKENS)[:, None] % 16 == 5, [3, 1], NO_ROUTE),
    "only_padding": np.full((TOKENS, 2), NO_ROUTE),
}


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("path", PATHS)
def test_experts_equal_a_dense_loop_under_any_load(path, load, monkeypatch):
    if path == "a_few_tiles_at_a_time":
        monkeypatch.setattr(grouped, "_COPIED_WEIGHTS", 3 * WIDTH * HIDDEN)
        for name in ("_tiled", "_tiled_gradients"):  # Their shared traces have the usual limit.
            monkeypatch.setattr(grouped, name, getattr(grouped, name).__wrapped__)
    rng, experts = np.random.default_rng(0), LOADS[load]
    x, cotangent = rng.standard_normal((2, TOKENS, WIDTH), np.float32)
    weights = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in weight_shapes(4).items()}
    inputs = (x, experts, rng.random((TOKENS, 2), np.float32), weights, cotangent)
    ours, expected = (jax.device_get(output_and_gradients(name, *inputs)) for name in (path, "dense"))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-5), ours, expected)
    if "tile" in path:
        program = equations(output_and_gradients.trace(path, *inputs).jaxpr.jaxpr)
        assert any(e.primitive.name == "while" for e in program) == (path != "tiled")
    idle = np.setdiff1d(np.arange(4), experts)
    assert not any(grad[idle].any() for grad in ours[1][2].values())


@pytest.mark.cpu
@pytest.mark.parametrize("count", [8, 64, 256])
def test_work_follows_the_active_experts(count):
    tokens = 4096
    weights = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in weight_shapes(count).items()}
    inputs = (np.zeros((tokens, WIDTH)), np.zeros((tokens, 2), int), np.zeros((tokens, 2)), weights)
    flops = jax.jit(mix_experts, static_argnums=4).lower(*inputs, Execution()).cost_analysis()["flops"]
    useful = 2 * (tokens * 2) * 3 * WIDTH * HIDDEN
    assert useful <= flops < 2 * useful


def test_the_xla_path_stops_after_the_last_tile_that_holds_a_token(monkeypatch):
    """The buffers are for the worst load. A row of them that no product reached stays zero."""
    monkeypatch.setattr(
        grouped, "_COPIED_WEIGHTS", 2 * 3 * 7
    )  # Two tiles at a time, in no other test's shape.
    x, w, execution = np.ones((80, 3), np.float32), np.ones((5, 3, 7), np.float32), Execution(kernels="xla")

    @jax.jit
    def rows_reached(sizes):
        y, pullback = jax.vjp(lambda x: grouped.grouped_matmul(x, w, sizes, 8, execution), x)
        return [each.any(axis=1).sum() for each in (y, *pullback(jnp.ones_like(y)))]

    for sizes, rows in (([0] * 5, 0), ([0, 8, 0, 16, 0], 32), ([16] * 5, 80)):
        assert rows_reached(np.array(sizes)) == [rows, rows]


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize("capacity", [1.25, MAX_EXPERT_CAPACITY])
def test_only_tokens_move_and_buffers_hold_at_most_twice_the_mean_load(capacity):
    weights = {name: np.zeros(shape, np.float32) for name, shape in weight_shapes(4).items()}
    mix = functools.partial(mix_on, on_four_ranks(capacity))
    gradient = jax.grad(lambda x, w: mix(x, LOADS["random"], np.ones((TOKENS, 2)), w).sum(), (0, 1))
    program = list(equations(jax.make_jaxpr(gradient)(np.zeros((TOKENS, WIDTH)), weights).jaxpr))
    sent = [e.invars[0].aval.shape for e in program if e.primitive.name == "all_to_all"]
    mean_load = TOKENS * 2 // 4
    assert {shape[1:] for shape in sent} == {(), (WIDTH,)}
    assert all(mean_load < shape[0] <= capacity * mean_load <= 2 * mean_load for shape in sent)
    assert not any(e.primitive.name == "all_gather" for e in program)


def test_the_xla_path_never_copies_a_matrix_for_every_tile():
    """Here that would take eight times the memory of the rows."""
    rows, tile = 65_536, 256
    x, w = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((rows, 4096), (8, 4096, 2048)))

    def total(x, w):
        return grouped.grouped_matmul(x, w, jnp.full(8, rows // 8), tile, Execution()).sum()

    compiled = jax.jit(jax.grad(total, (0, 1))).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * x.size


@pytest.mark.parametrize(
    "config", [MoEConfig(16, 4, 32), *(MoEConfig(n, 8, 32, False, scoring="softmax") for n in (13, 128))]
)
def test_a_tokens_gates_do_not_depend_on_its_batch(config):
    logits = np.random.default_rng(0).normal(size=(64, config.experts)).astype(np.float32)
    bias = np.zeros(config.experts, np.float32) if config.biased else None
    gates = jax.jit(lambda logits: route(logits, bias, config, None)[1])
    np.testing.assert_array_equal(np.concatenate([gates(row[None]) for row in logits]), gates(logits))


def test_only_a_gpu_computes_the_seats_and_each_products_experts_apart():
    weights = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in weight_shapes(4).items()}
    inputs = (np.zeros((TOKENS, WIDTH)), LOADS["random"], np.zeros((TOKENS, 2)), weights)
    traced = jax.jit(mix_experts, static_argnums=4).trace(*inputs, Execution())
    texts = [traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cuda", "cpu")]
    assert [text.count("optimization_barrier") for text in texts] == [1 + 3, 0]
