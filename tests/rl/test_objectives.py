import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mimo_jax.rl.objectives import AGGREGATIONS, LOSSES, ClipBounds, LossInputs, moved_weight

BOUNDS = ClipBounds(0.2, 5.0, 0.2, 5.0)
SIZE = 64


@jax.jit
def _evaluate(logprobs, sampler_logprobs, advantages, weights, mask, bounds):
    def total(logprobs):
        ids = jnp.zeros(logprobs.shape, int)
        loss, stats = LOSSES["grpo"](
            LossInputs(logprobs, sampler_logprobs, advantages, mask, ids, ids, bounds)
        )
        return jnp.sum(loss * weights), stats

    return jax.value_and_grad(total, has_aux=True)(logprobs)


def evaluate(logprobs, sampler_logprobs, advantages, weights=1.0, bounds=BOUNDS, padding=0.0):
    """Pads the tokens to one shape, and returns the weighted loss, its gradient and the indicators."""
    count = len(logprobs)

    def pad(values, fill):
        return np.append(np.broadcast_to(values, count), np.full(SIZE - count, fill)).reshape(4, -1)

    columns = [pad(values, padding) for values in (logprobs, sampler_logprobs, advantages)]
    mask = pad(1, 0) > 0
    (loss, stats), grad = jax.device_get(_evaluate(*columns, pad(weights, 1.0), mask, bounds))
    assert not any(array[~mask].any() for array in (grad, *stats.values()))
    return loss, grad[mask], {name: np.flatnonzero(value).tolist() for name, value in stats.items()}


@pytest.mark.parametrize("padding", [0.0, 1e30, np.nan, np.inf, -np.inf])
def test_worked_example_whatever_the_padding_holds(padding):
    loss, grad, clipped = evaluate(
        np.log([0.5, 0.6, 0.2, 0.05, 0.9, 0.8, 0.25]),
        np.log([0.5, 0.1, 0.4, 0.5, 0.3, 0.4, 0.25]),
        [0.5, 0.5, -0.5, -0.5, -0.5, 0.5, -0.5],
        np.repeat(AGGREGATIONS["prompt_mean"]([[2, 3], [1, 1]]), [5, 2]),
        padding=padding,
    )
    assert_allclose(loss, -0.138884, atol=1e-6)
    assert_allclose(grad, [-0.05, 0, 0.025, 0, 0.15, -0.25, 0.125], atol=1e-6)
    assert clipped == {
        "clip_ratio/positive_low": [],
        "clip_ratio/positive_high": [1],
        "clip_ratio/negative_low": [3],
        "clip_ratio/negative_high": [],
    }


def test_each_of_the_four_bounds_acts_alone():
    ratios = np.tile([0.3, 0.6, 1.0, 3.0, 5.0], 3)
    advantages = np.repeat([1, -1, 0], 5)
    _, grad, clipped = evaluate(np.log(ratios) - 3, -3, advantages, bounds=ClipBounds(0.4, 4.0, 0.8, 2.0))
    assert_allclose(grad, [0, -0.6, -1, -3, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0], atol=1e-5)
    assert clipped == {
        "clip_ratio/positive_low": [0, 10],
        "clip_ratio/positive_high": [4, 14],
        "clip_ratio/negative_low": [5, 6],
        "clip_ratio/negative_high": [8, 9],
    }


def test_bounds_are_inclusive():
    _, grad, _ = evaluate([-1, -1], -1, [1, -1], bounds=ClipBounds(1.0, 1.0, 1.0, 1.0))
    assert_array_equal(grad, [-1, 1])


@pytest.mark.parametrize("low", [0.0, 0.2])
def test_an_impossible_token_or_an_overflowing_ratio_adds_nothing(low):
    loss, grad, _ = evaluate([-np.inf, -1, -1], [-1, -200, -1], 1, bounds=ClipBounds(low, 5.0, low, 5.0))
    assert loss == 1
    assert_array_equal(grad, [0, 0, -1])


@pytest.mark.parametrize("column", range(3))
def test_a_nan_in_a_generated_token_reaches_the_gradient(column):
    columns = [[-1.0], [-1.0], [1.0]]
    columns[column] = [np.nan]
    loss, grad, _ = evaluate(*columns)
    assert np.isnan(loss) and np.isnan(grad).all()


def test_token_mean_is_over_the_batch_and_not_the_micro_batch():
    first, second = AGGREGATIONS["token_mean"]([[1], [3]])
    assert evaluate([-4], -4, 1, first)[0] + evaluate([-1] * 3, -1, 1, second)[0] == 1.75


def test_groups_without_tokens_do_not_count():
    tokens = [[2, 3], [0, 0], [2, 0]]
    assert_allclose(AGGREGATIONS["prompt_mean"](tokens), [[1 / 10], [0], [1 / 4]])
    assert_allclose(AGGREGATIONS["sequence_mean"](tokens), [[1 / 6, 1 / 9], [0, 0], [1 / 6, 0]])
    assert_allclose(AGGREGATIONS["token_mean"](tokens), [[1 / 7, 1 / 7], [0, 0], [1 / 7, 0]])
    for aggregate in AGGREGATIONS.values():
        assert_array_equal(aggregate([[0], [0]]), [[0], [0]])


@pytest.mark.parametrize("seed", range(10))
def test_gradient_ignores_order_splits_and_a_duplicated_group(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(4, size=30)
    logprobs, sampler_logprobs = -rng.exponential(1.5, size=(2, 30))
    advantages = rng.normal(size=30)

    def gradient(tokens, splits):
        weights = AGGREGATIONS["prompt_mean"](np.bincount(groups[tokens])[:, None])[groups, 0]
        total = np.zeros(30)
        for part in np.array_split(tokens, splits):
            grad = evaluate(logprobs[part], sampler_logprobs[part], advantages[part], weights[part])[1]
            np.add.at(total, part, grad)
        return total

    ratios, sizes = np.exp(logprobs - sampler_logprobs), np.bincount(groups)
    expected = -ratios * advantages * ((ratios >= 0.2) & (ratios <= 5)) / (len(set(groups)) * sizes[groups])
    tokens = np.arange(30)
    assert_allclose(gradient(tokens, 1), expected, atol=1e-6)
    duplicated = np.append(tokens, tokens[groups == groups[0]])
    assert_allclose(gradient(rng.permutation(duplicated), rng.integers(2, 6)), expected, atol=1e-6)


def test_the_weight_that_an_aggregation_moves():
    tokens = np.array([[1, 1], [2, 4]])
    prompt_mean, token_mean = AGGREGATIONS["prompt_mean"], AGGREGATIONS["token_mean"]
    assert moved_weight(tokens, prompt_mean(tokens)) == pytest.approx(1 / 2 - 2 / 8)
    assert moved_weight(tokens, token_mean(tokens)) == 0
    assert moved_weight(tokens[:0], token_mean(tokens[:0])) == 0
