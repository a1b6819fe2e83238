import functools

import chex
import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from mimo_jax import load_config, optim
from mimo_jax.errors import UserError
from mimo_jax.optim import OPTIMIZERS, MatrixAxes, OptimizerConfig

SHAPES = {"experts": (2, 8, 4), "query": (8, 4), "router": (2, 8, 3), "norm": (2, 8)}
AXES = {"layer": {"experts": MatrixAxes(stack=(0,)), "query": MatrixAxes(), "router": None, "norm": None}}


def random_tree(seed):
    rng = np.random.default_rng(seed)
    return {"layer": {name: rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}}


def freeze(*names):
    return {"layer": {name: name in names for name in SHAPES}}


def build(*frozen, **options):
    config = OptimizerConfig(**options)
    return optim.build_optimizer(OPTIMIZERS[config.name], config, 10, AXES, freeze(*frozen))


def first_update(optimizer, grads):
    return jax.device_get(jax.jit(lambda g, p: optimizer.update(g, optimizer.init(p), p)[0])(grads, PARAMS))


PARAMS = random_tree(0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_frozen_leaves_stay_and_only_matrices_decay(name):
    grads = jax.tree.map(np.zeros_like, PARAMS)
    grads["layer"]["router"][:] = grads["layer"]["query"][:] = np.nan
    optimizer = build("router", "query", name=name, learning_rate=0.1, weight_decay=0.5)
    updates = first_update(optimizer, grads)["layer"]
    assert_allclose(updates.pop("experts"), -0.05 * PARAMS["layer"]["experts"], rtol=1e-6)
    assert not any(update.any() for update in updates.values())
    state = jax.tree.leaves_with_path(jax.eval_shape(optimizer.init, PARAMS))
    suffixes = {jax.tree_util.keystr(path[-2:]) for path, leaf in state if leaf.ndim}
    assert suffixes == {"['layer']['experts']", "['layer']['norm']"}


@pytest.mark.parametrize("key", ["schedule", "newton_schulz_dtype"])
def test_a_config_that_is_built_directly_checks_its_choices(key):
    with pytest.raises(UserError, match=f"{key} must be .* or .*; got 'other'"):
        OptimizerConfig(**{key: "other"})


@pytest.mark.parametrize(("clip", "clipped"), [(2.0, True), (1e3, False), (0, False), (None, False)])
def test_a_plug_in_gets_gradients_clipped_by_the_trainable_norm(clip, clipped):
    def sgd(config, learning_rate, axes):
        return optax.sgd(learning_rate)

    grads, frozen = random_tree(1), freeze("router")
    grads["layer"]["router"] *= 1e6
    norm = np.sqrt(sum((grads["layer"][name] ** 2).sum() for name in ("experts", "query", "norm")))
    config = OptimizerConfig(name="mine.py:sgd", learning_rate=1, clip=clip)
    updates = first_update(optim.build_optimizer(sgd, config, 10, AXES, frozen), grads)
    scale = clip / norm if clipped else 1
    assert_allclose(updates["layer"]["norm"], -scale * grads["layer"]["norm"], rtol=1e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_key_reaches_the_optimizer(name):
    adam = {"b1": 0.5, "b2": 0.7, "eps": 0.1}
    matrix = {"momentum": 0.6, "update_scale": 0.2}
    config = OptimizerConfig(newton_schulz_steps=3, newton_schulz_dtype="bfloat16", **adam, **matrix)
    rough = functools.partial(optim.newton_schulz, steps=3, dtype="bfloat16")
    schedule, weight = optax.constant_schedule(0.1), PARAMS["layer"]["query"]
    if name == "adamw":
        direct = optax.adamw(schedule, weight_decay=0.0, mask=True, **adam)
    else:
        direct = getattr(optim, name)(schedule, axes=MatrixAxes(), orthogonalize=rough, **adam, **matrix)

    def program(optimizer):
        return jax.jit(lambda w: optimizer.update(w, optimizer.init(w), w)[0]).lower(weight).as_text()

    assert program(OPTIMIZERS[name](config, schedule, MatrixAxes())) == program(direct)


@pytest.mark.parametrize(
    ("schedule", "warmup", "expected"),
    [
        ("constant", 0, [1, 1, 1, 1, 1, 1]),
        ("constant", 10, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]),
        ("linear", 0, [1, 0.8, 0.6, 0.4, 0.2, 0]),
        ("linear", 2, [0.5, 1, 1, 2 / 3, 1 / 3, 0]),
        ("cosine", 2, [0.5, 1, 1, 0.75, 0.25, 0]),
        ("cosine", 5, [0.2, 0.4, 0.6, 0.8, 1, 1]),
    ],
)
def test_schedules_over_five_steps(schedule, warmup, expected):
    config = OptimizerConfig(learning_rate=2.0, schedule=schedule, warmup=warmup)
    rates = optim.learning_rate_schedule(config, 5)(np.arange(6))
    assert_allclose(np.asarray(rates) / 2, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("name", ""),
        ("learning_rate", -1),
        ("learning_rate", "fast"),
        ("learning_rate", float("inf")),
        ("schedule", "cosin"),
        ("warmup", 0.1),
        ("warmup", True),
        ("weight_decay", float("nan")),
        ("clip", -1),
        ("b1", 1),
        ("b2", -0.1),
        ("eps", 0),
        ("momentum", None),
        ("update_scale", 0),
        ("newton_schulz_steps", 0),
        ("newton_schulz_dtype", "float16"),
    ],
)
def test_a_bad_value_names_its_field(field, value):
    with pytest.raises(UserError, match=rf"^optimizer\.{field} (is|must be) "):
        load_config("nano", {f"optimizer.{field}": value})


def fresh_state(optimizer, params=PARAMS):
    return jax.jit(optimizer.init)(params)


@pytest.fixture(scope="module")
def sft_state():
    optimizer = build("query", learning_rate=0.1, schedule="cosine")
    state, update = fresh_state(optimizer), jax.jit(optimizer.update)
    for seed in (1, 2, 3):
        _, state = update(random_tree(seed), state, PARAMS)
    return state


def test_rows_carry_over_while_all_else_starts_again(sft_state):
    optimizer = build("router", learning_rate=0.1, warmup=100, clip=None)
    fresh = fresh_state(optimizer)
    carried = optim.carry_row_state(fresh, sft_state)
    chex.assert_trees_all_equal(jax.jit(optim.carry_row_state)(fresh, sft_state), carried)
    old = optim.row_state(sft_state)
    changed = {
        jax.tree_util.keystr(path[-3:])
        for (path, before), after in zip(
            jax.tree.leaves_with_path(fresh), jax.tree.leaves(carried), strict=True
        )
        if not np.array_equal(before, after)
    }
    assert changed == {f".{field}['layer']['experts']" for field in "gnmvt"}

    grads = random_tree(4)
    updates, state = jax.device_get(jax.jit(optimizer.update)(grads, carried, PARAMS))
    steps = optim.row_state(state)["t"]["layer"]
    assert_array_equal(steps["experts"], 4)
    assert_array_equal(steps["query"], 1)
    # The gain's step: the first rate of the new warm-up, and the fourth bias correction.
    weight, grad, update = (tree["layer"]["experts"].astype(np.float64) for tree in (PARAMS, grads, updates))
    norm = np.linalg.norm(weight, axis=1, keepdims=True)
    grad_g = (grad * weight / norm).sum(1, keepdims=True)
    m = (0.95 * np.asarray(old["m"]["layer"]["experts"]) + 0.05 * grad_g) / (1 - 0.95**4)
    v = (0.95 * np.asarray(old["v"]["layer"]["experts"]) + 0.05 * grad_g**2) / (1 - 0.95**4)
    assert_allclose(
        np.linalg.norm(weight + update, axis=1, keepdims=True) - norm, -1e-3 * m / v**0.5, atol=1e-8
    )


@pytest.mark.parametrize("other", ["muon", "adamw"])
def test_nothing_is_carried_unless_both_sides_use_muown(sft_state, other):
    state = fresh_state(build(name=other))
    assert optim.row_state(state) == {}
    chex.assert_trees_all_equal(optim.carry_row_state(state, sft_state), state)
    chex.assert_trees_all_equal(optim.carry_row_state(sft_state, state), sft_state)


def test_rows_from_the_host_take_the_new_sharding(sft_state):
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("x",)), PartitionSpec("x"))
    optimizer = optim.muown(axes={"layer": {"experts": AXES["layer"]["experts"]}})
    fresh = fresh_state(
        optimizer, {"layer": {"experts": jax.device_put(PARAMS["layer"]["experts"], sharding)}}
    )
    rows = jax.device_get(optim.row_state(sft_state))
    placed = optim.row_state(optim.with_row_state(fresh, rows))
    chex.assert_trees_all_equal(jax.device_get(placed), rows)
    assert placed["n"]["layer"]["experts"].sharding.is_equivalent_to(sharding, 3)


@pytest.mark.parametrize(
    ("name", "message"), [("experts", "g/layer/experts has shape"), ("other", "names none")]
)
def test_rows_of_another_model_are_refused(sft_state, name, message):
    optimizer = optim.muown(axes={"layer": {name: MatrixAxes()}})
    with pytest.raises(UserError, match=message):
        optim.carry_row_state(fresh_state(optimizer, {"layer": {name: np.ones((3, 3))}}), sft_state)
