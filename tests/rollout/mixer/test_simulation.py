"""The simulation of docs/mixer.md, at an eighth of its batch."""

import dataclasses
import random

import pytest

from experiments import mixer
from experiments.mixer_simulation import Scenario, make_sources, run

SMALL = Scenario(groups=196, ranks=4, steps=10)


def test_the_workload_is_as_stated():
    rng = random.Random(0)
    sources = make_sources(Scenario(shares="slow"), rng)
    assert sources[-1].seconds / sources[0].seconds == pytest.approx(66)
    assert max(s.tokens for s in sources) / min(s.tokens for s in sources) == pytest.approx(90)
    assert sum(s.target for s in sources[-5:]) == pytest.approx(0.68 * 1568)

    draws = [sources[3].draw(rng, 0.75) for _ in range(10_000)]
    assert sum(seconds for seconds, _ in draws) / 10_000 == pytest.approx(sources[3].seconds, rel=0.03)
    assert sum(outcome.accepted for _, outcome in draws) / 10_000 == pytest.approx(
        sources[3].acceptance, abs=0.02
    )


def test_every_quota_is_met_near_the_bound_and_few_groups_expire():
    figures = run(SMALL, seed=0)
    assert figures["missed_quotas"] == 0
    assert 0.9 < figures["time"] < 1.25
    assert 0 < figures["expired"] < 0.05
    assert f"{figures['time']:.2f}" in mixer.table({"arms": {"small": {"runs": [figures]}}})


def test_replay_shortens_the_first_step():
    cold, replayed = (run(dataclasses.replace(SMALL, steps=2, replay=flag), 0) for flag in (False, True))
    assert replayed["first_time"] < 0.5 * cold["first_time"]


def test_a_dead_source_is_reported_and_slows_no_later_step():
    figures = run(dataclasses.replace(SMALL, dead=24), seed=0)
    assert (figures["reports_of_the_dead"], figures["missed_quotas"]) == (SMALL.steps, 0)
    assert figures["later_time"] < 1.25
