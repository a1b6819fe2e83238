import numpy as np
import pytest

from mimo_jax.errors import UserError
from mimo_jax.rl import types
from mimo_jax.rl.advantages import group_centered, informative
from mimo_jax.rollout import dynamic, statistics


def group(*rewards, finish="stop"):
    turn = types.Segment(np.arange(2), True, entropy=np.array([0.25, 0.75]), finish=finish)
    sequences = tuple(types.Sequence((types.Context((turn,)),), "", reward) for reward in rewards)
    return types.Sample(0, types.Task("", None, {}, "a.jsonl line 3"), "", sequences)


def judged(*rewards, **options):
    return dynamic.judge(group(*rewards, **options), informative, group_centered)


def test_a_rollout_without_a_reward_stays_out_of_the_baseline():
    for advantage in (group_centered, lambda rewards: rewards - np.nanmean(rewards)):
        sample = dynamic.judge(group(1, 0, None, 1), informative, advantage)
        assert [s.advantage for s in sample.sequences] == pytest.approx([1 / 3, -2 / 3, 0, 1 / 3])


def test_equal_rewards_are_rejected_despite_rounding():
    assert judged(*[float(np.float32(0.35))] * 7).rejection == "all rewards equal"


@pytest.mark.parametrize(
    ("group_filter", "advantage", "message"),
    [
        (lambda rewards: True, group_centered, "return None to accept"),
        (lambda rewards: rewards[9], group_centered, "rollout.filter raised IndexError.*line 3"),
        (informative, lambda rewards: rewards[:1], "line 3; return a finite number for each"),
        (informative, lambda rewards: rewards * np.nan, "line 3; return a finite number for each"),
        (informative, lambda rewards: "high", "advantage raised ValueError"),
    ],
)
def test_a_broken_plugin_is_named_with_the_row(group_filter, advantage, message):
    with pytest.raises(UserError, match=message):
        dynamic.judge(group(0, 1), group_filter, advantage)


@pytest.mark.parametrize(
    ("signal", "rounds"), [("1111", [4]), ("1000101111", [4, 3, 1]), ("0" * 99, [4] * 5)]
)
def test_each_round_asks_only_for_the_missing_groups(signal, rounds):
    groups, asked = (judged(0, int(digit)) for digit in signal), []

    def sample_groups(count):
        asked.append(count)
        return [next(groups) for _ in range(count)]

    assert len(dynamic.collect(sample_groups, wanted=4, max_rounds=5)) == sum(rounds)
    assert asked == rounds


@pytest.mark.parametrize(
    ("samples", "advice"),
    [
        ([judged(None, None)], "returned None for every rollout"),
        ([judged(0, 0)], "earned 0; check the reward"),
        ([judged(0, None)], "earned 0; check the reward"),
        ([judged(0, 0, finish="length")], "raise rollout.max_new_tokens (100% were cut off)"),
        ([judged(1, 1)], "at a mean reward of 1; use harder tasks"),
        ([judged(0, 0), judged(1, 1)], "all rewards equal (2 groups)"),
    ],
)
def test_the_advice_fits_the_cause(samples, advice):
    assert advice in dynamic.explain_no_signal(samples)


def test_metrics_count_the_rejected_groups_too():
    metrics = statistics.rollout_metrics([judged(1, 0, None), judged(1, 1, 1, finish="length")])
    assert metrics == pytest.approx(
        {
            "reward": 0.8,
            "reward_std": 0.2**0.5,
            "frac_reward_zero_std": 0.5,
            "entropy": 0.5,
            "completions/mean_length": 2,
            "completions/clipped_ratio": 0.5,
            "groups/sampled": 2,
            "groups/accepted": 1,
        }
    )


def test_a_rollout_passes_from_the_threshold_up():
    metrics = statistics.pass_metrics([group(0.5, 0.4), group(None, 0)], pass_reward=0.5)
    assert (metrics["pass_rate"], metrics["pass@2"], metrics["reward"]) == pytest.approx((0.25, 0.5, 0.3))
