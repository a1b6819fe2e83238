import dataclasses
import random

import pytest
from support.endpoints import fenced_texts, ruling, scripted_endpoint
from support.pictures import visual_task

from mimo_jax.data.rows import Row
from mimo_jax.envs.base import Verdict
from mimo_jax.envs.visual import design
from mimo_jax.envs.visual.briefs import read_brief
from mimo_jax.envs.visual.environment import VisualEnvironment
from mimo_jax.envs.visual.looks import Design
from mimo_jax.judges.load import JudgeConfig, load_judge
from mimo_jax.judges.rules import RuleJudge

DESIGN = {"kind": "html", "texts": ["Hi"]}
NOTHING = Verdict(0.0)


def verdict(quality, reward=1.0):
    measures = dict.fromkeys(("fit", "separation", "legibility", "hierarchy", "balance"), quality)
    return Verdict(reward, work=Design(str(quality * 10), measures=measures))


def compared(verdicts, judge=None, row=DESIGN, **options):
    environment = VisualEnvironment(None, judge or RuleJudge(), **options)
    return environment.compare(visual_task(environment, row), verdicts)


def rewards(verdicts):
    return [each.reward for each in verdicts]


@pytest.mark.parametrize(
    ("qualities", "expected"),
    [
        ([0.9, 0.72, 0.7, 0.68, 0.5], [1, 0.75, 0.75, 0.75, 0.5]),
        ([0.72, 0.7, 0.68], [1, 1, 1]),
        ([0.7, 0.7, 0.6], [1, 1, 0.75]),
        ([0.1], [1]),
    ],
)
def test_only_clear_differences_change_rewards(qualities, expected):
    assert rewards(compared([*map(verdict, qualities), NOTHING, verdict(1, reward=0)])) == [*expected, 0, 0]


@pytest.mark.parametrize(("missing", "passed"), [((), True), (("no text",), False)])
def test_a_design_passes_by_meeting_its_brief_however_it_looks_and_ranks(missing, passed):
    ugly = dataclasses.replace(verdict(0).work, missing=missing, errors=("an exception",))
    graded = design.grade("t", read_brief(Row(DESIGN, "row 1"), False), ugly, RuleJudge())
    assert graded.reward <= 0.25 and graded.passed is passed
    assert compared([graded, verdict(1)])[0].passed is passed


def test_rewards_keep_the_order_of_quality_whatever_the_groups():
    rng = random.Random(0)
    for _ in range(50):
        qualities = sorted(rng.random() for _ in range(rng.randint(2, 9)))
        expected = rewards(compared([verdict(quality, 0.8) for quality in qualities]))
        assert expected == sorted(expected) and expected[0] >= 0.4 and expected[-1] == 0.8
        order = rng.sample(range(len(qualities)), len(qualities))
        assert rewards(compared([verdict(qualities[i], 0.8) for i in order])) == [expected[i] for i in order]


def test_replication_and_the_option_leave_a_group_alone():
    group = [verdict(1), verdict(0)]
    assert compared(group, groupwise=False) == compared(group, row={"kind": "html", "target": "<p>"}) == group


def test_a_model_compares_and_if_it_cannot_the_pointwise_rewards_stand():
    group = [verdict(0.1, 0.8), NOTHING, verdict(0.9, 0.6)]
    for script, expected, failed in [
        (lambda body: ruling(body, [float(text) for text in fenced_texts(body)[1:]]), [0.4, 0, 0.6], 0),
        (lambda _: "They are all lovely.", [0.8, 0, 0.6], 1),
    ]:
        with scripted_endpoint(script) as endpoint:
            result = compared(group, load_judge(JudgeConfig("endpoint", "m", endpoint.url), None))
        assert rewards(result) == expected
        assert [each.scores["comparison_failed"] for each in result] == [failed] * 3
