import numpy as np
import pytest
import scipy.stats

from mimo_jax.rollout.statistics import pass_interval


@pytest.mark.parametrize(("passed", "tasks"), [(0, 10), (10, 10), (1, 1), (81, 263)])
def test_one_rollout_a_task_gives_wilsons_interval(passed, tasks):
    expected = scipy.stats.binomtest(passed, tasks).proportion_ci(method="wilson")
    outcomes = (np.arange(tasks) < passed)[:, None]
    assert pass_interval(outcomes) == pytest.approx(tuple(expected), abs=1e-6)
    assert pass_interval(outcomes.repeat(8, axis=1)) == pytest.approx(tuple(expected), abs=1e-6)


@pytest.mark.parametrize("tasks", [20, 200])
@pytest.mark.parametrize("rate", [0.05, 0.5])
@pytest.mark.parametrize("likeness", [0.3, 3, 300])  # Low: a task is nearly always passed, or always failed.
def test_the_interval_covers_the_true_rate(tasks, rate, likeness):
    rng = np.random.default_rng(0)
    chances = rng.beta(rate * likeness, (1 - rate) * likeness, (1500, tasks, 1))
    low, high = np.transpose([pass_interval(trial) for trial in rng.random((1500, tasks, 8)) < chances])
    least = 0.93 if tasks * rate > 1 else 0.89  # With one expected success, Wilson's own covers 92%.
    assert least <= np.mean((low <= rate) & (rate <= high)) <= 0.99
