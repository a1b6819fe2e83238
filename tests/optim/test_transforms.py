import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from mimo_jax.errors import UserError
from mimo_jax.optim import MatrixAxes, muon, muown, newton_schulz, row_state

OUT_IN = MatrixAxes(input=1, output=0)
WEIGHT = np.array([[3, 4, 0], [0, 1, 0]], np.float32)
GRADS = np.array([[[1, 0, 2], [-1, 1, 0.5]], [[0, -1, 1], [2, 0.5, -1]]], np.float32)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def run(optimizer, params, grads):
    """The parameters, updates and states after each gradient, stacked along a first axis."""

    def step(carry, grad):
        params, state = carry
        updates, state = optimizer.update(grad, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), (params, updates, state)

    # A scan also requires that the state keeps its structure, shapes and dtypes.
    history = jax.jit(lambda params, grads: jax.lax.scan(step, (params, optimizer.init(params)), grads)[1])
    return jax.device_get(history(params, grads))


def explicit_muown(weight, grads, rate, nesterov=True):
    """The definition in float64: g and V are parameters, and autodiff goes through W = g·V/‖V‖."""

    def compose(g, v):
        return g * v / jnp.linalg.norm(v, axis=0, keepdims=True)

    adam, trace = optax.adam(rate, 0.95, 0.95, 1e-8), optax.trace(0.95, nesterov)

    def step(carry, grad):
        g, v, adam_state, trace_state = carry
        grad_g, grad_v = jax.grad(lambda g, v: jnp.vdot(compose(g, v), grad), (0, 1))(g, v)
        delta_g, adam_state = adam.update(grad_g, adam_state)
        direction, trace_state = trace.update(grad_v, trace_state)
        left, _, right = jnp.linalg.svd(direction, full_matrices=False)
        g, v = g + delta_g, v - rate * 0.5 * max(v.shape) ** 0.5 * left @ right
        return (g, v, adam_state, trace_state), compose(g, v)

    def history(v, grads):
        g = jnp.linalg.norm(v, axis=0, keepdims=True)
        return jax.lax.scan(step, (g, v, adam.init(g), trace.init(v)), grads)[1]

    with jax.enable_x64():
        return np.asarray(jax.jit(history)(weight.astype(np.float64), grads.astype(np.float64)))


def test_worked_example():
    weights, _, states = run(muown(0.1, axes=OUT_IN), WEIGHT, GRADS)
    expected = [
        [[2.911656, 3.940340, -0.077367], [0.072592, 0.896633, -0.027935]],
        [[2.889261, 3.976583, -0.153084], [0.002459, 0.801633, 0.004447]],
    ]
    assert_allclose(weights, expected, atol=1e-5)
    rows = {name: value[..., 0] for name, value in row_state(states).items()}
    assert_allclose(rows["g"], [[4.9, 0.9], [4.917772, 0.801649]], atol=1e-5)
    assert_allclose(rows["n"], [[4.998343, 1.001823], [4.999097, 1.008812]], atol=1e-5)
    grad_g = [rows["m"][0] / 0.05, (rows["m"][1] - 0.95 * rows["m"][0]) / 0.05]
    assert_allclose(grad_g, [[0.6, 1], [-0.819940, 0.690483]], atol=1e-5)


def test_worked_example_with_another_orthogonalizer():
    simple = functools.partial(newton_schulz, coefficients=[(3.4445, -4.7750, 2.0315)])
    weights, _, _ = run(muown(0.1, axes=OUT_IN, orthogonalize=simple), WEIGHT, GRADS)
    assert_allclose(weights[1], [[2.894864, 3.972999, -0.144157], [-0.027402, 0.801897, 0.011133]], atol=1e-5)


@pytest.mark.parametrize(("shape", "nesterov"), [((12, 5), True), ((5, 12), False)])
def test_muown_matches_its_definition_while_gains_cross_zero(shape, nesterov):
    weight = 0.1 * normal(0, *shape)
    grads = normal(1, 20, *shape) + 10 * weight
    weights, _, states = run(muown(0.05, axes=MatrixAxes(), nesterov=nesterov), weight, grads)
    assert_allclose(weights, explicit_muown(weight, grads, 0.05, nesterov), atol=2e-5)
    gains = row_state(states)["g"]
    assert (gains[0] > 0).all() and (gains[-1] < 0).any()
    assert_allclose(np.linalg.norm(weights, axis=1, keepdims=True), np.abs(gains), atol=1e-6)


def test_updates_keep_their_digits_at_the_default_rate():
    weight, grads = normal(0, 32, 8), 1e-4 * normal(1, 1, 32, 8)
    _, updates, _ = run(muown(axes=MatrixAxes()), weight, grads)
    # Subtracting two float32 weights of this size would be off by about 1e-7.
    assert_allclose(updates, explicit_muown(weight, grads, 3e-6) - weight, atol=1e-10)


def test_first_step_moves_the_gain_by_the_rate_and_stores_a_tangent_momentum():
    weight, grads = normal(2, 12, 5), normal(3, 1, 12, 5)
    weights, _, states = run(muown(0.01, axes=MatrixAxes()), weight, grads)
    moved = np.linalg.norm(weights[0], axis=0) - np.linalg.norm(weight, axis=0)
    assert_allclose(moved, -0.01 * np.sign((grads[0] * weight).sum(0)), atol=1e-6)
    assert_allclose((optax.tree.get(states, "momentum")[0] * weight).sum(0), 0, atol=1e-5)


@pytest.mark.parametrize("optimizer", [muown, muon])
def test_zero_gradient_gives_exactly_zero_updates(optimizer):
    params = {"matrix": normal(0, 6, 4) * np.float32([1, 0, 1e-20, 1e3]), "bias": normal(1, 4)}
    grads = jax.tree.map(lambda leaf: np.zeros((2, *leaf.shape), np.float32), params)
    _, updates, states = run(optimizer(0.1, axes={"matrix": MatrixAxes(), "bias": None}), params, grads)
    chex.assert_trees_all_equal(updates, grads)
    chex.assert_tree_all_finite(states)


def test_zero_rows_start_to_grow_against_the_gradient():
    grad = normal(0, 12, 4)
    weights, _, states = run(muown(0.1, axes=MatrixAxes()), np.zeros_like(grad), np.stack([grad] * 5))
    chex.assert_tree_all_finite(states)
    norms = np.linalg.norm(weights[-1], axis=0)
    assert ((norms > 0.2) & (norms < 0.5)).all()
    assert ((weights[-1] * grad).sum(0) < 0).all()


def test_a_gain_that_lands_on_zero_keeps_its_direction():
    weight = np.eye(12, 4, dtype=np.float32) / 8  # Each norm equals the first step.
    grads = normal(0, 3, 12, 4) + 40 * weight
    weights, _, _ = run(muown(1 / 8, axes=MatrixAxes()), weight, grads)
    assert_allclose(weights, explicit_muown(weight, grads, 1 / 8), atol=1e-3)


@pytest.mark.parametrize("optimizer", [muown, muon])
def test_stacks_and_layouts_give_the_updates_of_separate_matrices(optimizer):
    def views(stack):
        return {
            "stack": stack,
            "shuffled": np.einsum("...leio->...olie", stack),
            "alone": [stack[..., 0, 0, :, :], stack[..., 1, 2, :, :]],
        }

    axes = {
        "stack": MatrixAxes(stack=(0, 1)),
        "shuffled": MatrixAxes(input=2, output=0, stack=(1, -1)),
        "alone": [MatrixAxes()] * 2,
    }
    _, updates, _ = run(
        optimizer(0.1, axes=axes), views(normal(0, 2, 3, 8, 4)), views(normal(1, 2, 2, 3, 8, 4))
    )
    chex.assert_trees_all_close(updates, views(updates["stack"]), atol=1e-6)


@pytest.mark.cpu
def test_sharding_does_not_change_the_update():
    optimizer = muown(0.1, axes=MatrixAxes(stack=(0,)))
    weight, grads = normal(0, 2, 16, 8), normal(1, 2, 2, 16, 8)
    mesh = Mesh(np.array(jax.devices()[:8]).reshape(2, 2, 2), ("a", "b", "c"))
    sharded_weight = jax.device_put(weight, NamedSharding(mesh, PartitionSpec("a", "b", "c")))
    sharded_grads = jax.device_put(grads, NamedSharding(mesh, PartitionSpec(None, "a", "b", "c")))
    assert_allclose(
        run(optimizer, sharded_weight, sharded_grads)[1], run(optimizer, weight, grads)[1], atol=1e-6
    )


def test_muon_orthogonalizes_the_whole_matrix():
    grads = np.float32([[[1, 0], [1, 1]]])
    _, updates, _ = run(muon(1.0, axes=MatrixAxes(), update_scale=0.5**0.5), grads[0], grads)
    assert_allclose(-updates[0], np.array([[2, -1], [1, 2]]) / 5**0.5, atol=1e-6)


def test_muon_matches_optax():
    # Optax corrects the bias of its Nesterov term, so the two agree only without Nesterov.
    params = {"wide": normal(0, 4, 16), "tall": normal(1, 16, 4), "bias": normal(2, 4)}
    grads = jax.tree.map(lambda leaf: normal(3, 4, *leaf.shape), params)
    schedule, abc = optax.linear_schedule(0.1, 0.01, 3), (3.4445, -4.7750, 2.0315)
    ours = muon(
        schedule,
        axes={"wide": MatrixAxes(), "tall": MatrixAxes(), "bias": None},
        nesterov=False,
        weight_decay=0.1,
        orthogonalize=functools.partial(newton_schulz, steps=5, coefficients=[abc]),
    )
    theirs = optax.contrib.muon(
        schedule, abc, nesterov=False, weight_decay=0.1, adam_b1=0.95, adam_b2=0.95, consistent_rms=0.5
    )
    chex.assert_trees_all_close(run(ours, params, grads)[0], run(theirs, params, grads)[0], atol=1e-5)


def test_decay_follows_its_mask_and_the_gain_follows_the_weights():
    params = {"on": normal(0, 8, 4), "off": normal(0, 8, 4), "head": normal(1, 4), "bias": normal(1, 4)}
    optimizer = muown(
        0.1,
        axes={"on": MatrixAxes(), "off": MatrixAxes(), "head": None, "bias": None},
        weight_decay=0.5,
        decay_mask={"on": True, "off": False, "head": True, "bias": False},
    )
    weights, updates, states = run(optimizer, params, jax.tree.map(lambda x: normal(2, 1, *x.shape), params))
    assert_allclose((updates["on"] - updates["off"])[0], -0.05 * params["on"], atol=1e-6)
    assert_allclose((updates["head"] - updates["bias"])[0], -0.05 * params["head"], atol=1e-6)
    assert_allclose(row_state(states)["g"]["on"][0, 0], np.linalg.norm(weights["on"][0], axis=0), atol=1e-6)


@pytest.mark.parametrize("optimizer", [muown, muon])
def test_bfloat16_matrices_keep_float32_state(optimizer):
    weight = jax.ShapeDtypeStruct((4, 3), jnp.bfloat16)
    transform = optimizer(axes=MatrixAxes())
    state = jax.eval_shape(transform.init, weight)
    update, new_state = jax.eval_shape(transform.update, weight, state, weight)
    assert new_state == state and update.dtype == jnp.bfloat16
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32", "int32"}


def test_trains_an_unrelated_flax_model_with_a_donated_state():
    model = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(2)])
    inputs = normal(0, 64, 3)
    targets = np.sin(inputs @ normal(1, 3, 2))
    optimizer = muown(
        0.03,
        axes=lambda params: jax.tree.map_with_path(
            lambda path, _: MatrixAxes() if path[-1].key == "kernel" else None, params
        ),
    )

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state):
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((model.apply(p, inputs) - targets) ** 2))(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = jax.jit(model.init)(jax.random.key(0), inputs)
    state, losses = jax.jit(optimizer.init)(params), []
    for _ in range(150):
        params, state, loss = step(params, state)
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 20
    assert_array_equal(row_state(state)["t"]["params"]["layers_0"]["kernel"], 150)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"w": MatrixAxes()}, r"does not fit params\['w'\] of shape \(2, 3, 4\)"),
        ({"w": MatrixAxes(stack=(1,))}, "exactly once"),
        ({"w": MatrixAxes(stack=(3,))}, "exactly once"),
        ({"w": MatrixAxes(stack=(0, 0))}, "exactly once"),
        ({"w": True}, "give a MatrixAxes"),
        ({}, r"nothing is declared for params\['w'\]"),
        ({"w": None, "x": None}, r"params\['x'\] is declared but"),
    ],
)
def test_wrong_axes_are_named(axes, message):
    with pytest.raises(UserError, match=message):
        muown(axes=axes).init({"w": np.ones((2, 3, 4), np.float32)})


def test_update_asks_for_the_parameters():
    with pytest.raises(ValueError, match="need the parameters"):
        muown(axes=OUT_IN).update(GRADS[0], None)
