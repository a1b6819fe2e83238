"""The tuner on simulated machines: it gets times, and never reads a clock."""

import numpy as np
import pytest

from mimo_jax.sampling.tuning import Tuner


def run(tuner, rng, batch, acceptance, cost, ticks):
    """Tokens a second for each slot, where a plain step takes one second and each draft `cost` more."""
    tokens = seconds = 0
    for _ in range(ticks):
        block, steps = tuner.choose(batch, 16)
        counts = np.minimum(rng.geometric(1 - acceptance, (steps, batch)), block)
        spent = steps * (1 + cost * (block - 1))
        tuner.record(batch, block, spent * rng.uniform(0.85, 1.15), counts)
        tokens, seconds = tokens + counts.sum(), seconds + spent
    return tokens / batch / seconds


def best(acceptance, cost):
    return max((1 - acceptance**block) / (1 - acceptance) / (1 + cost * (block - 1)) for block in range(1, 9))


@pytest.mark.parametrize("batch", [1, 8, 32])
@pytest.mark.parametrize("acceptance", [0.02, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("cost", [0.05, 0.3, 1.0])
def test_it_never_loses_much_to_plain_decoding_and_comes_near_the_best_block(batch, acceptance, cost):
    tuner, rng = Tuner(8), np.random.default_rng(0)
    run(tuner, rng, batch, acceptance, cost, 20)
    speed = run(tuner, rng, batch, acceptance, cost, 150)
    assert speed > 0.95 and speed > 0.88 * best(acceptance, cost)


def test_it_follows_the_batch_and_the_prompts():
    tuner, rng = Tuner(8), np.random.default_rng(0)
    run(tuner, rng, 32, 0.8, 1.0, 30)
    assert run(tuner, rng, 4, 0.8, 0.05, 30) > 2.5 and run(tuner, rng, 32, 0.8, 1.0, 30) > 0.95
    run(tuner, rng, 4, 0.01, 0.2, 60)
    assert run(tuner, rng, 4, 0.01, 0.2, 60) > 0.95
    run(tuner, rng, 4, 0.9, 0.2, 200)
    assert run(tuner, rng, 4, 0.9, 0.2, 60) > 0.85 * best(0.9, 0.2)


@pytest.mark.parametrize(("gain", "chosen"), [(1.1, 1), (1.2, 2)])
def test_speculation_must_win_by_more_than_the_noise(gain, chosen):
    tuner, blocks = Tuner(2), []
    for _ in range(20):
        block, steps = tuner.choose(8, 16)
        tuner.record(8, block, steps * (1 if block == 1 else 2 / gain), np.full((steps, 8), block))
        blocks += [block] * steps
    assert np.median(blocks) == chosen


def test_a_new_batch_size_costs_little_once_the_drafts_are_known_to_be_poor():
    tuner, rng = Tuner(8), np.random.default_rng(0)
    run(tuner, rng, 32, 0.2, 1.0, 10)
    assert run(tuner, rng, 16, 0.2, 1.0, 8) > 0.95


def test_one_sequence_gives_up_on_drafts_within_a_few_hundred_steps_of_their_turning_poor():
    tuner, rng = Tuner(8), np.random.default_rng(0)
    run(tuner, rng, 1, 0.9, 0.05, 60)
    run(tuner, rng, 1, 0.05, 0.05, 16)
    assert run(tuner, rng, 1, 0.05, 0.05, 20) > 0.95


@pytest.mark.parametrize("disturbed", [1, 2, 4])
def test_a_slow_moment_in_a_small_block_does_not_put_off_the_large_ones(disturbed):
    tuner, blocks = Tuner(8), []
    for _ in range(5):
        block, steps = tuner.choose(8, 16)
        tuner.record(8, block, steps * (1.45 if block == disturbed else 1), np.full((steps, 8), block))
        blocks.append(block)
    assert blocks == [1, 2, 4, 6, 8]
