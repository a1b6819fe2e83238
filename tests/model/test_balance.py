import dataclasses

import jax
import numpy as np
from support.models import MIMO, random_params

from mimo_jax.data.packing import BatchShape, pack
from mimo_jax.losses.supervised import SupervisedLoss, supervised_examples
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.balance import layer_balance, rebalanced
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout
from mimo_jax.rl.types import Context, Segment


def test_the_loss_is_each_contexts_own():
    """Σ f·P, with f = E/(kT) × an expert's count, and P its mean normalised score."""
    rng = np.random.default_rng(0)
    scores = rng.random((1, 8, 4))
    experts = np.argsort(-scores)[..., :2]
    experts[0, 7] = -1
    layout = Layout(np.array([[0, 1, 2, 0, 1, 2, 3, -1]]), np.array([[3, 3, 3, 7, 7, 7, 7, 8]]))
    balance = jax.jit(layer_balance, static_argnums=4)(scores, experts, np.zeros(4), layout, Execution())
    crowding = np.asarray(balance.crowding)[0]
    for own in (slice(0, 3), slice(3, 7)):
        loads = np.bincount(experts[0, own].ravel(), minlength=4) * 4 / experts[0, own].size
        shares = (scores[0, own] / scores[0, own].sum(axis=1, keepdims=True)).mean(axis=0)
        np.testing.assert_allclose(crowding[own].mean(), loads @ shares, rtol=1e-6)
    assert crowding[7] == 0


def test_the_bias_steps_towards_the_mean_load():
    moved = jax.jit(rebalanced)(np.ones((2, 4)), np.array([[10, 4, 2, 0], [1, 1, 1, 1]]), 0.5)
    np.testing.assert_array_equal(moved, [[0.5, 1, 1.5, 1.5], [1, 1, 1, 1]])


def test_the_biases_gradient_counts_the_routes_and_the_loss_trains_the_router():
    model = dataclasses.replace(MIMO, layers=("window_moe", "global_dense", "window_moe"))
    params, tokens = random_params(model), np.random.default_rng(0).integers(model.vocab_size, size=20)
    contexts = [Context((Segment(x[:1]), Segment(x[1:], True))) for x in np.split(tokens, [7])]
    (batch,) = pack(supervised_examples(contexts), BatchShape(1, 24, 24, model.vocab_size, False))

    @jax.jit
    def router_gradient(weight, params, batch):
        grads, _ = jax.grad(SupervisedLoss(Backbone(model), weight), has_aux=True)(params, None, batch)
        routes = Backbone(model).apply({"params": params}, batch.tokens, batch.layout).routes
        return grads["layers"]["window_moe"]["ffn"]["router"], routes[0, :18]

    (plain, routes), (balanced, _) = jax.device_get([router_gradient(x, params, batch) for x in (0.0, 1.0)])
    counts = [np.bincount(np.ravel(routes[:, layer]), minlength=model.moe.experts) for layer in range(2)]
    np.testing.assert_array_equal(balanced["bias"], counts)
    assert np.abs(balanced["kernel"] - plain["kernel"]).max() > 1e-3
