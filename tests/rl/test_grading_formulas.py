"""The values were worked out apart from this code; those of `PRODUCTION` occur in Xiaomi's own run."""

import numpy as np
import pytest

from mimo_jax.errors import UserError
from mimo_jax.rl.advantages import group_centered
from mimo_jax.rl.length_penalty import LengthPenalty, length_deductions
from mimo_jax.rl.redistribution import Review, quality_factors, redistribute
from mimo_jax.rl.rubric_reward import behaviour_score, solution_score, synthesized_reward

# The factors of the passes in a group of 16, and the largest advantage.
PRODUCTION = [
    ([1, 0.85, 0.4], 1.083333),
    ([1, 0.2], 1.323438),
    ([1, 0.2, 0.2], 1.264453),
    ([1, 0.85, 0.4, 0.2], 1.140234),
    ([1, 0.85, 0.4, 0.4], 1.126172),
]


def near(values):
    return pytest.approx(values, abs=1e-6)


def gar(rewards, factors, **options):
    """The passes come first."""
    passed = np.arange(len(rewards)) < len(factors)
    quality = np.pad(np.array(factors, float), (0, len(rewards) - len(factors)), constant_values=np.nan)
    return redistribute(group_centered(np.array(rewards, float)), passed, quality, **options)


def test_grs_multiplies_and_a_pass_can_fall_below_the_mean():
    rewards = list(map(synthesized_reward, [1, 1, 1, 0], [0.9, 0.6, 1, 1], [1, 0.5, 0.8, 1]))
    assert rewards == near([0.9, 0.3, 0.8, 0])
    assert group_centered(rewards) == near([0.4, -0.2, 0.3, -0.5])
    assert synthesized_reward(-1, 0.5, 0.5) == -1


def test_a_level_needs_those_below_it_and_behaviour_is_a_mean():
    holds = [[1, 1, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]]
    assert [solution_score([0.4, 0.7, 1], each) for each in holds] == [1, 0.7, 0.4, 0]
    assert (behaviour_score([True, False, True, True]), behaviour_score([])) == (0.75, 1)


@pytest.mark.parametrize(
    ("rewards", "factors", "scale", "capped", "advantages"),
    [
        ([1, 1, 1, 0], [1, 0.85, 0.4], 1.333333, False, [0.333333, 0.283333, 0.133333, -0.75]),
        ([1, 1, 0, 0], [1, 0.2], 1.5, True, [0.775, 0.175, -0.475, -0.475]),
        ([1, 0.9, 0.8, 0], [0.4, 1, 0.85], 1.463415, False, [0.190244, 0.329268, 0.155488, -0.675]),
        # The second pass is raised from -0.1 to 0, and then 0.025 is taken from all.
        ([1, 0.5, 0.9, 0], [1, 1, 1], 1, False, [0.375, -0.025, 0.275, -0.625]),
    ],
)
def test_gar_by_hand(rewards, factors, scale, capped, advantages):
    found = gar(rewards, factors)
    assert found.advantages == near(advantages) and (found.scale, found.capped) == (near(scale), capped)


@pytest.mark.parametrize(("factors", "largest"), PRODUCTION)
def test_gar_against_production(factors, largest):
    assert gar(np.arange(16) < len(factors), factors).advantages.max() == near(largest)


@pytest.mark.parametrize(("rewards", "factors"), [([0.3, 0.1], []), ([1, 1], [1, 0.2]), ([0.5, 2], [0.2])])
def test_with_no_pass_or_no_mass_gar_changes_nothing(rewards, factors):
    found = gar(rewards, factors)
    assert found.scale is None and found.advantages.tolist() == group_centered(rewards).tolist()


def test_gars_invariants():
    rng, capped = np.random.default_rng(0), 0
    for _ in range(300):
        size = rng.integers(2, 17)
        count = rng.integers(1, size)
        binary, factors = np.arange(size) < count, rng.uniform(0.2, 1, count)
        before = group_centered(binary)

        free = gar(binary, factors, cap=np.inf)
        assert free.scale == near(1 / factors.mean())
        assert free.advantages[~binary] == near(before[~binary])
        assert free.advantages[binary].sum() == near(before[binary].sum())
        assert free.advantages[binary] / factors == near([free.advantages[0] / factors[0]] * count)
        assert gar(binary, [factors[0]] * count, cap=np.inf).advantages == near(before)

        held = gar(binary, factors)
        assert (held.scale, held.capped) == (min(free.scale, 1.5), free.scale > 1.5)
        assert held.advantages[binary].min() > held.advantages[~binary].max()
        assert held.advantages.sum() == near(0)
        assert gar(np.sort(rng.random(size))[::-1], factors).advantages.sum() == near(0)
        capped += held.capped
    assert 0 < capped < 300


@pytest.mark.parametrize(
    ("review", "tier"),
    [
        (Review(4, 4, 4, 4, 4), 1),
        (Review(5, 5, 5, 5, 3), 2),
        (Review(5, 5, 5, 5, 5, bad_process=True), 2),
        (Review(5, 5, 5, 5, 5, regression=True), 2),
        (Review(2, 1, 2, 3, 1), 2),
        (Review(5, 5, 3, 1, 5), 2),
        (Review(5, 5, 2, 2, 5), 3),
        (Review(1, 5, 5, 5, 5), 3),
        (Review(5, 5, 5, 5, 5, workaround=True), 3),
    ],
)
def test_tiers(review, tier):
    assert review.tier == tier


def test_factors_go_by_tier_and_tie_group():
    assert Review(5, 4, 4, 5, 4).score == 4.45
    first = [Review(5, 4, 4, 5, 4), Review(4, 5, 5, 4, 4), Review(4, 4, 4, 4, 5), Review(4, 4, 4, 4, 4)]
    second = [Review(5, 5, 5, 5, 3), Review(3, 3, 3, 3, 3), Review(3, 3, 3, 3, 3), Review(2, 3, 3, 3, 3)]
    factors = quality_factors([*first, *second, Review(1, 5, 5, 5, 5)])
    assert factors == near([1, 1, 0.9, 0.9, 0.85, 0.625, 0.625, 0.4, 0.2])
    assert quality_factors(second[1:3]) == [0.85, 0.85] and quality_factors([]) == []


def test_factors_keep_the_ranking_in_any_order():
    rng = np.random.default_rng(0)
    for _ in range(100):
        reviews = [Review(*rng.integers(rng.integers(1, 5), 6, 5), *rng.random(3) < 0.1) for _ in range(8)]
        factors = quality_factors(reviews)
        assert quality_factors(reviews[::-1]) == factors[::-1]
        ranked = [f for _, f in sorted(zip(((r.tier, -r.score) for r in reviews), factors, strict=True))]
        assert ranked == sorted(ranked, reverse=True) and ranked[-1] >= 0.2 and ranked[0] <= 1


def test_the_length_penalty_by_hand():
    rewards, lengths = np.array([1, 1, 1, 1, 0, 0.0]), np.array([100, 200, 300, 500, 900, 50])
    adjusted = rewards - length_deductions(lengths, rewards > 0, LengthPenalty())
    assert adjusted == near([1, 0.997585, 0.911897, 0.8, 0, 0])
    assert group_centered(adjusted) == near([0.381753, 0.379338, 0.293650, 0.181753, -0.618247, -0.618247])
    # The median is 250, so the excesses of 0.2 and 1 are 0.1 and 0.9 into a ramp of 2.
    other = LengthPenalty(deduction=1, tolerance=0.1, saturation=2.1, exponent=2, percentile=50)
    assert length_deductions(lengths, rewards > 0, other) == near([0, 0, 0.0025, 0.2025, 0, 0])


@pytest.mark.parametrize(
    ("lengths", "passed"), [([1, 9, 5, 5], [1, 1, 0, 0]), ([0, 0, 9], [1, 1, 1]), ([1, 9], [0, 0]), ([], [])]
)
def test_the_length_penalty_skips_the_threshold_itself_and_an_empty_reference(lengths, passed):
    assert not length_deductions(np.array(lengths), np.array(passed, bool), LengthPenalty()).any()


def test_the_length_penaltys_invariants():
    rng, penalty, active = np.random.default_rng(0), LengthPenalty(), 0
    for _ in range(300):
        lengths, passed = rng.integers(1, 1000, 12), rng.random(12) < 0.7
        deductions = length_deductions(lengths, passed, penalty)
        rising = deductions[passed][np.argsort(lengths[passed])]
        assert not deductions[~passed].any() and rising[0] == 0
        assert (np.diff(rising) >= 0).all() and rising[-1] <= 0.2
        assert length_deductions(7 * lengths, passed, penalty) == near(deductions)
        assert deductions.any() == (passed.sum() > 6)
        active += deductions.any()
    assert 0 < active < 300


@pytest.mark.parametrize(
    "bad",
    [{"deduction": -1}, {"saturation": 0}, {"exponent": 0.5}, {"percentile": 100}, {"tolerance": np.nan}],
)
def test_parameters_outside_the_reports_ranges_are_refused(bad):
    with pytest.raises(UserError, match=f"^{next(iter(bad))} must be"):
        LengthPenalty(**bad)
