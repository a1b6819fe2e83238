"""Eq. 5's worked examples are given token by token, so each turn here is one token unless it is weighted."""

import numpy as np
import pytest

from mimo_jax.rl.penalties import repeated_share, segment_penalty, shaped

FLAGS = [[0, 0, 1, 0], [0, 0], [1, 0, 0, 0, 0]]


def by_token(advantages, flags, row_weights=None):
    lengths, flagged = [len(row) for row in flags], np.concatenate(flags).astype(bool)
    weights = np.repeat(row_weights or [1.0] * len(flags), lengths)
    return segment_penalty(
        np.repeat(advantages, lengths), flagged, np.full(len(flagged), 2.0), weights, 2, 0.5
    )


def random_batch(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 40)
    advantages = rng.normal(size=count) * (rng.random(count) < 0.8)
    return (
        advantages,
        rng.random(count) < rng.random() ** 2,
        rng.uniform(1, 3, count),
        rng.integers(1, 9, count),
    )


def test_the_worked_example():
    after, alpha, beta = by_token([0.5, 0.25, -0.75], FLAGS)
    assert (alpha, beta) == (1.25, 0.75)
    np.testing.assert_allclose(after, [0.625, 0.625, 0, 0.625, 0.3125, 0.3125, -1.5, *[-0.5625] * 4])
    assert (after[:6].sum(), after[6:].sum()) == (2.5, -3.75)


def test_the_worked_example_with_row_weights():
    assert by_token([0.5, 0.25, -0.75], FLAGS, [0.1, 0.4, 0.1])[1] == pytest.approx(1.142857, abs=1e-6)


def test_the_clamped_example():
    after, alpha, beta = by_token([0.5, -0.5], [[1, 1, 1, 0]] * 2)
    assert (after.tolist(), alpha, beta) == ([0, 0, 0, 1, -1, -1, -1, -0.25], 2, 0.5)


def test_a_zero_denominator_gives_a_scale_of_one():
    after, alpha, beta = by_token([0.5, -0.5, 0.0], [[1], [1], [1, 0]])
    assert (after.tolist(), alpha, beta) == ([0, -1, 0, 0], 1, 1)


def test_properties():
    conserved = 0
    for seed in range(300):
        before, flagged, kappas, tokens = random_batch(seed)
        after, alpha, beta = segment_penalty(before, flagged, kappas, tokens, 2, 0.5)
        assert 1 <= alpha <= 2 and 0.5 <= beta <= 1
        np.testing.assert_array_equal(np.sign(after), np.where(flagged & (before > 0), 0, np.sign(before)))
        for side, free in ((before > 0, alpha < 2), (before < 0, beta > 0.5)):
            if free and (side & ~flagged).any():
                assert (tokens * after)[side].sum() == pytest.approx((tokens * before)[side].sum())
                conserved += (side & flagged).any()

        unflagged, *scales = segment_penalty(before, flagged & False, kappas, tokens, 2, 0.5)
        assert (unflagged.tolist(), scales) == (before.tolist(), [1, 1])
        order = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(before)), tokens))
        shuffled_tokens = segment_penalty(before[order], flagged[order], kappas[order], order * 0 + 1, 2, 0.5)
        np.testing.assert_allclose(shuffled_tokens[0], after[order])
    assert conserved > 100


def test_shaping_sets_then_scales_then_subtracts():
    assert shaped(0.5, [], [], []) == 0.5
    assert shaped(0.5, [], [2, 3], [0.25, 0.5]) == 2.25
    assert shaped(0.5, [1, -1], [2], [0.5]) == -2.5


def test_the_repeated_share_is_that_of_a_plain_search():
    rng = np.random.default_rng(0)
    for _ in range(100):
        tokens, window = rng.integers(0, 3, rng.integers(0, 40), dtype=np.int32), rng.integers(1, 6)
        runs = [tokens[start : start + window].tolist() for start in range(len(tokens) - window + 1)]
        repeats = sum(run in runs[:place] for place, run in enumerate(runs))
        assert repeated_share(tokens, window) == repeats / max(len(tokens), 1)
