import numpy as np
import pytest
from scipy import optimize, stats

from experiments import coverage
from mimo_jax.report.paired import paired_interval


def table(won, lost, tied):
    return np.repeat([1.0, -1.0, 0.0], [won, lost, tied])


def test_the_published_interval():
    # The data of Cavo et al. (2012), in the R package contingencytables of Fagerland, Lydersen and Laake.
    assert paired_interval(table(6, 16, 139)) == pytest.approx((-0.1240, -0.0054), abs=5e-5)


def test_one_rollout_a_task_gives_tangos_closed_form():
    for won, lost, tied in np.random.default_rng(0).integers(0, 9, (60, 3)) + np.array([0, 0, 1]):
        count = won + lost + tied
        for limit, sign in zip(paired_interval(table(won, lost, tied)), (1, -1), strict=True):
            b = -won - lost + (2 * count - won + lost) * limit
            q = (np.sqrt(b**2 + 8 * count * lost * limit * (1 - limit)) - b) / (4 * count)
            z = (won - lost - count * limit) / np.sqrt(count * (2 * q + limit * (1 - limit)))
            assert z == pytest.approx(sign * stats.norm.ppf(0.975), abs=1e-5)


@pytest.mark.parametrize("scale", [0.1, 1])
def test_several_rollouts_give_the_score_interval_of_a_numerical_fit(scale):
    differences = scale * np.array([0.75, -0.5, 0.25, 0.25, 0, 0, 0.5, -0.25, 0.75])
    points = np.append(differences, [-1, 1])
    for limit in paired_interval(differences):
        fit = optimize.minimize(
            lambda weights: -np.log(weights[:-2]).sum(),
            np.full(11, 1 / 11),
            method="SLSQP",
            bounds=[(1e-9, 1)] * 11,
            constraints=optimize.LinearConstraint([np.ones(11), points], [1, limit], [1, limit]),
            tol=1e-12,
        )
        variance = fit.x @ (points - limit) ** 2
        assert abs(differences.mean() - limit) / np.sqrt(variance / 9) == pytest.approx(1.96, abs=1e-3)


def test_it_is_wilsons_if_all_are_tied_and_students_with_many_tasks():
    wilson = stats.binomtest(0, 20).proportion_ci(method="wilson").high
    assert paired_interval(np.zeros(20)) == pytest.approx((-wilson, wilson))
    a, b = np.random.default_rng(0).normal(size=(2, 5000))
    student = stats.ttest_rel(b, a).confidence_interval()
    assert paired_interval(b - a, reach=8) == pytest.approx(tuple(student), abs=2e-4)


def test_it_always_has_a_width_and_holds_the_mean():
    rng = np.random.default_rng(0)
    for _ in range(300):
        levels = rng.integers(-4, 5, rng.integers(1, 4)) / 4
        differences = rng.choice(levels, rng.integers(1, 30))
        low, high = paired_interval(differences)
        assert -1 <= low <= differences.mean() <= high <= 1 and high - low > 0.1
        assert paired_interval(-3 * differences, reach=3) == pytest.approx((-3 * high, -3 * low))


@pytest.mark.parametrize("world", coverage.WORLDS)
def test_it_covers_a_known_difference(world):
    truth = coverage.true_difference(world, tasks=300_000)
    cells = [(10, (1, 1)), (30, (8, 8)), (200, (1, 1)), (200, (4, 4)), (200, (2, 8))]
    shares = [coverage.coverage(world, truth, *cell, trials=300)["ours"] for cell in cells]
    assert min(shares) > 0.91  # Three standard errors below 95%.
    assert 0.93 < np.mean(shares[2:]) < (0.995 if world == "skewed rewards" else 0.975)
