import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mimo_jax.rl.advantages import group_normalized
from mimo_jax.rl.distillation import on_policy_distillation
from mimo_jax.rl.objectives import LOSSES, ClipBounds, LossInputs
from mimo_jax.rl.ppo import PpoConfig, kl_estimate, mean_by_id

BOUNDS = ClipBounds(0.2, 5.0, 0.2, 5.0)


def inputs_of(logprobs, sampler_logprobs, advantages=0.0, contexts=None, mask=True, **more):
    shape = jnp.shape(logprobs)
    ids = jnp.zeros(shape, int) if contexts is None else jnp.array(contexts)
    columns = (jnp.broadcast_to(jnp.array(x), shape) for x in (sampler_logprobs, advantages, mask))
    return LossInputs(logprobs, *columns, ids, ids, BOUNDS, context_ids=ids, **more)


def evaluate(loss, ratios, advantages, **more):
    """Each token's loss, and its gradient by log π, where log μ is −3."""

    def total(logprobs):
        losses, _ = LOSSES[loss](inputs_of(logprobs, -3.0, advantages, **more))
        return losses.sum(), losses

    gradient, losses = jax.jit(jax.grad(total, has_aux=True))(np.log(np.float32(ratios)) - 3)
    return np.asarray(losses), np.asarray(gradient)


def test_ppo_clips_low_high_and_dual_each_on_its_own_side():
    ratios, advantages = np.tile([0.5, 1.25, 2.0, 4.0], 2), np.repeat([1.0, -1.0], 4)
    losses, gradient = evaluate("ppo", ratios, advantages, ppo=PpoConfig(0.2, 0.28, 3.0))
    assert_allclose(losses, [-0.5, -1.25, -1.28, -1.28, 0.8, 1.25, 2, 3], rtol=1e-5)
    assert_allclose(gradient, [-0.5, -1.25, 0, 0, 0, 1.25, 2, 0], rtol=1e-5)
    assert_allclose(evaluate("ppo", ratios, advantages)[1][-1], 4, rtol=1e-5)


def test_cispo_keeps_a_gradient_for_every_token():
    _, gradient = evaluate("cispo", [0.1, 1.0, 9.0], [1.0, 2.0, -1.0], ppo=PpoConfig(0.5, 3.0))
    assert_allclose(gradient, [-0.5, -2, 4], rtol=1e-5)


def test_gspo_clips_whole_contexts_by_their_geometric_mean():
    losses, gradient = evaluate("gspo", [2.0, 4.0, 0.605, 1.0], 1.0, contexts=[7, 3, 7, 3])
    assert_allclose(losses, [-1.1, -1.2, -1.1, -1.2], rtol=1e-5)
    assert_allclose(gradient, [-1.1, 0, -1.1, 0], rtol=1e-5)


@pytest.mark.parametrize("loss", ["ppo", "gspo", "cispo"])
def test_padding_and_a_clipped_overflow_add_nothing(loss):
    more = {"contexts": [0, 0, 1], "mask": [True, False, True]}
    losses, gradient = evaluate(loss, [1.0, np.nan, 3e38], [1.0, np.nan, 1.0], **more)
    assert np.isfinite(losses).all() and losses[1] == 0
    assert_allclose(gradient, [-1, 0, -1.2 if loss == "cispo" else 0], rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_means_by_id_are_those_of_a_loop(seed):
    rng = np.random.default_rng(seed)
    ids, values, mask = (
        rng.integers(4, size=(3, 9)) * 10**8,
        rng.normal(size=(3, 9)),
        rng.random((3, 9)) < 0.7,
    )
    expected = [values[mask & (ids == id)].mean() for id in ids[mask]]
    assert_allclose(np.asarray(jax.jit(mean_by_id)(values, ids, mask))[mask], expected, atol=1e-6)


def test_normalized_advantages_use_the_sample_deviation_of_the_valid_rewards():
    assert_allclose(group_normalized(np.array([1, 1, np.nan, 1, 3])), [-0.5, -0.5, 0, -0.5, 1.5], rtol=2e-4)
    assert_array_equal(group_normalized(np.full(7, np.float32(0.35))), 0)
    assert_array_equal(group_normalized(np.array([1, np.nan])), 0)


def test_mopd_worked_example():
    def total(logprobs, limit, outcome_weight):
        teacher = jnp.log(jnp.array([0.8, 0.1, 0.1]))
        inputs = inputs_of(logprobs, np.log([0.5, 0.25, 0.01]), 1.0, reference_logprobs=teacher)
        return on_policy_distillation(inputs, limit, outcome_weight)[0].mean()

    logprobs, with_gradient = np.log([0.5, 0.2, 0.1]), jax.jit(jax.value_and_grad(total))
    loss, gradient = with_gradient(logprobs, 5.0, 0.0)
    assert_allclose(loss, -0.188893, atol=1e-6)
    assert_allclose(gradient, [-0.156668, 0.184839, 0], atol=1e-6)
    assert_allclose(with_gradient(logprobs, 0.5, 2.0)[1], [-2.470004 / 3, -0.8 * 1.5 / 3, 0], atol=1e-6)


@pytest.mark.parametrize("sampler", [[0.5, 0.3, 0.2], [0.3, 0.3, 0.4]])
def test_expected_gradients_are_the_reverse_kls_even_from_an_older_sampler(sampler):
    sampler, teacher = np.array(sampler), np.log([0.7, 0.2, 0.1])

    def distillation(logits):
        inputs = inputs_of(jax.nn.log_softmax(logits), np.log(sampler), reference_logprobs=teacher)
        return sampler @ on_policy_distillation(inputs, 5.0, 0.0)[0]

    def penalty(logits):
        return sampler @ kl_estimate(jax.nn.log_softmax(logits), np.log(sampler), teacher)

    logits = np.log([0.5, 0.3, 0.2])
    assert_allclose(jax.jit(penalty)(logits), 0.092033, atol=1e-6)
    for loss in (distillation, penalty):
        assert_allclose(jax.jit(jax.grad(loss))(logits), [-0.214253, 0.094030, 0.120223], atol=1e-6)
