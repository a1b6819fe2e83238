import numpy as np
import pytest
from scipy import stats

from mimo_jax import Ablation, Claim
from mimo_jax.ablation import verdicts
from mimo_jax.ablation.results import figure_of, summarize
from mimo_jax.report.ablation import curves_of

ARMS = {"a": {}, "b": {"loss": "ppo"}}


def test_intervals_are_those_of_a_paired_t_test():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 5))
    _, *found = verdicts.interval(ours - theirs)
    assert found == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())


def rows(x):
    own = [("sft", 9, 7), ("rl", 1, 2 * x), ("rl", 2, x - 1), ("rl", 3, None), ("rl", 4, x + 1)]
    return [dict(stage=s, step=step, x=x, idle=0, one=1 + 1e-7, swings=(-1) ** step) for s, step, x in own]


@pytest.mark.parametrize(
    ("leads", "seeds", "options", "verdict"),
    [
        ([1, 1.1, 1.2], 3, {}, "reproduced"),
        ([1, 1.1, 1.2], 3, {"lower_is_better": True}, "not reproduced"),
        ([1, 1.1, 1.2], 3, {"lower_is_better": True, "margin": 1}, "inconclusive"),
        ([1, 1.1, 1.2], 3, {"lower_is_better": True, "margin": 2}, "reproduced"),
        ([-1, -1.1, -1.2], 3, {"margin": 2}, "reproduced"),
        ([-1, -1.1, -1.2], 3, {"margin": 0.5}, "not reproduced"),
        ([0.1, 1, 2], 3, {}, "inconclusive"),
        ([0, 0, 0], 3, {}, "inconclusive"),
        ([1, 1], 2, {}, "inconclusive"),
        ([1, 1, 1], 4, {}, "unfinished"),
        ([1, 1, 1], 3, {"mechanism": "swings"}, "reproduced"),
        ([1, 1, 1], 3, {"mechanism": ["swings", "idle"]}, "faulty"),
        ([1, 1, 1], 3, {"mechanism": "absent"}, "faulty"),
        ([1, 1, 1], 3, {"mechanism": {"idle": 1}}, "reproduced"),
        ([1, 1, 1], 3, {"mechanism": {"one": 1}}, "faulty"),
    ],
)
def test_the_verdict_pairs_seeds_and_reads_the_last_stage(leads, seeds, options, verdict):
    claims = [Claim("a", "b", "x", last=3, **options), Claim("a", "b", "x", first=1)]
    runs = {
        "a": {seed: rows(100 * seed + lead) for seed, lead in enumerate(leads)},
        "b": {seed: rows(100 * seed) for seed in reversed(range(len(leads)))},
    }
    last, first = summarize(Ablation("nano", ARMS, claims=claims, seeds=range(seeds)), runs)["claims"]
    assert last["verdict"].startswith(verdict)
    assert 2 * last["difference"]["mean"] == pytest.approx(2 * np.mean(leads)) == first["difference"]["mean"]


@pytest.mark.parametrize(("window", "figure"), [({}, 6), ({"last": 3}, 5), ({"first": 2}, 7)])
def test_a_figure_is_the_mean_of_its_window(window, figure):
    assert figure_of(Claim("a", "b", "x", **window), rows(5)) == figure


def test_a_mechanism_need_act_in_one_arm_only():
    off = [row | {"swings": 0} for row in rows(0)]
    runs = {"a": dict.fromkeys(range(3), rows(1)), "b": dict.fromkeys(range(3), off)}
    claims = [Claim("a", "b", "x", mechanism="swings")]
    (claim,) = summarize(Ablation("nano", ARMS, claims=claims, seeds=range(3)), runs)["claims"]
    assert (claim["mechanism"], claim["verdict"]) == ({"swings": {"a": 1, "b": 0}}, "reproduced")


def test_a_curve_ends_where_its_shortest_seed_does():
    runs = {arm: {0: rows(5), 1: rows(7)[:3]} for arm in ARMS}
    results = summarize(Ablation("nano", ARMS, claims=[Claim("a", "b", "x")], seeds=[0, 1]), runs)
    assert [point[:2] for point in results["curves"]["x"]["a"]] == [[1, 12], [2, 5]]


def test_no_earlier_value_stands_in_for_that_of_a_run_that_diverged():
    runs = {"a": {0: rows(5), 1: rows(5)[:-1], 2: rows(7)}, "b": dict.fromkeys(range(3), rows(1))}
    claims = [Claim("a", "b", "x"), Claim("a", "b", "x", first=1)]
    last, first = summarize(Ablation("nano", ARMS, claims=claims), runs)["claims"]
    assert last["arms"]["a"]["figures"] == {"0": 6, "1": None, "2": 8} and last["arms"]["a"]["mean"] == 7
    assert (last["verdict"], first["verdict"]) == (verdicts.NO_FIGURE, verdicts.REPRODUCED)


def test_an_arm_that_ends_in_an_earlier_stage_has_a_figure_but_no_curve():
    runs = {"a": {0: rows(5)}, "b": {0: rows(5)[:1]}}
    results = summarize(Ablation("nano", ARMS, claims=[Claim("a", "b", "x")], seeds=[0]), runs)
    assert results["claims"][0]["difference"]["mean"] == 6 - 7
    assert results["curves"]["x"] == {
        "a": [[1, 10, None, None], [2, 4, None, None], [4, 6, None, None]],
        "b": [],
    }


@pytest.mark.parametrize(
    ("metric", "band"),
    [
        *((metric, (0, 1)) for metric in ("eval/pass_rate", "experts/cold_share", "clip_ratio/region_mean")),
        *((metric, (0, 1.4)) for metric in ("time/rollout", "time/reward", "mixer/imbalance", "reward_std")),
        *((metric, (-0.4, 1.4)) for metric in ("loss", "reward", "rewards/mine/mean", "eval/reverse_kl")),
    ],
)
def test_a_band_is_drawn_only_over_values_that_the_metric_can_have(metric, band):
    (curve,) = curves_of({"curves": {metric: {"a": [[1, 0.5, -0.4, 1.4]]}}}, metric, ["a"])
    assert (curve.low[0], curve.high[0]) == band


def test_a_band_is_not_cut_at_a_bound_that_any_arm_has_passed():
    arms = {"a": [[1, 0.5, -0.4, 1.4]], "b": [[1, -1, None, None], [2, 2, None, None]]}
    (curve,) = curves_of({"curves": {"my_share": arms}}, "my_share", ["a"])
    assert (curve.low[0], curve.high[0]) == (-0.4, 1.4)
