"""The Sample Mixer's formulas, against examples worked out beforehand."""

import math
import random

import pytest

from mimo_jax.rl import mixing

TARGETS, RATES, DURATIONS = [8, 4, 4], [0.8, 0.5, 0.25], [10, 40, 200]
DEMANDS = [10, 8, 16]


def picks(weights, turns):
    counters, chosen = [0.0] * len(weights), []
    for _ in range(turns):
        pick, counters = mixing.round_robin(counters, weights)
        chosen.append(pick)
    return chosen


def test_the_worked_budgets():
    assert list(map(mixing.demand, TARGETS, RATES)) == DEMANDS
    p = mixing.oversampling(DEMANDS, DURATIONS, 1.25, 0.1, 2)
    assert p == pytest.approx([0.1, 1.1875, 2])
    assert (1 + p[1]) / DURATIONS[1] == pytest.approx(0.0546875)
    budgets = [mixing.due_within([b] * 3, 1 + x) / r for b, x, r in zip(TARGETS, p, RATES, strict=True)]
    assert budgets == pytest.approx([11, 17.5, 48])
    assert mixing.startup_shares(DEMANDS, DURATIONS) == pytest.approx(
        [0.027624, 0.088398, 0.883978], abs=1e-6
    )


def test_the_worked_schedule():
    weights = [mixing.weight(b, b - a, r, 0.5) for b, a, r in zip(TARGETS, [8, 1, 0], RATES, strict=True)]
    assert weights == [5, 7, 16]
    chosen = picks(weights, 28)
    assert chosen[:10] == [2, 1, 2, 0, 2, 1, 2, 2, 0, 2]
    assert [chosen.count(i) for i in range(3)] == [5, 7, 16]


def test_deficits_alone_dispatch_nothing_once_the_quotas_are_met():
    weights = [mixing.weight(b, b - a, r, 0) for b, a, r in zip(TARGETS, [8, 9, 4], RATES, strict=True)]
    assert weights == [0, 0, 0]
    assert picks(weights, 1) == [None]


def test_the_worked_placement():
    kv, load, ranks = [1000, 600], [7, 2], []
    for _ in range(8):
        rank = mixing.roomiest([mixing.capacity(8 - load[k], kv[k], 100, 0.5, 1.5) for k in range(2)], 1)
        ranks.append(rank)
        if rank is not None:
            load[rank] += 0.5
            kv[rank] -= 100
    assert ranks == [1, 1, 1, 0, 1, 1, 0, None]


@pytest.mark.parametrize("seed", range(20))
def test_budgets_keep_their_mean_and_bounds_in_any_unit_of_time(seed):
    rng = random.Random(seed)
    demands, durations = ([rng.lognormvariate(0, 3) for _ in range(1 + seed)] for _ in range(2))
    low, mean, high = sorted(rng.choice([0, 0.3, 1, 2.5, 4]) for _ in range(3))
    p = mixing.oversampling(demands, durations, mean, low, high)

    assert sum((1 + x) * m for x, m in zip(p, demands, strict=True)) == pytest.approx(
        (1 + mean) * sum(demands)
    )
    assert low <= min(p) and max(p) <= high
    assert [x for _, x in sorted(zip(durations, p, strict=True))] == sorted(p)
    assert mixing.oversampling(demands, [3600 * t for t in durations], mean, low, high) == pytest.approx(
        p, abs=1e-6
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_cycle_of_the_round_robin_gives_each_its_weight(seed):
    rng = random.Random(seed)
    weights = [rng.randint(0, 9) for _ in range(6)]
    chosen = picks(weights, sum(weights))
    assert [chosen.count(i) for i in range(6)] == weights


def test_whole_targets_are_the_quotas():
    production = [1061, 206, 190, 64, 47]
    assert mixing.apportion(production, [0] * 5, 1568) == (production, [0] * 5)


@pytest.mark.parametrize("seed", range(20))
def test_quotas_fill_each_batch_and_never_drift_from_the_shares(seed):
    rng = random.Random(seed)
    groups, shares = rng.choice([1, 2, 16, 1568]), [0, *(rng.lognormvariate(0, 2) for _ in range(1 + seed))]
    targets = [groups * share / math.fsum(shares) for share in shares]
    remainders, totals = [0.0] * len(shares), [0] * len(shares)
    for step in range(1, 100):
        quotas, remainders = mixing.apportion(targets, remainders, groups)
        totals = [total + quota for total, quota in zip(totals, quotas, strict=True)]
        assert sum(quotas) == groups and min(quotas) == quotas[0] == 0
        assert all(-1 < step * target - total < 2 for target, total in zip(targets, totals, strict=True))
