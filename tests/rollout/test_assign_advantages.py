import dataclasses

import numpy as np
import pytest

from mimo_jax.errors import UserError
from mimo_jax.rl import types
from mimo_jax.rl.advantages import accept_all, group_centered, informative
from mimo_jax.rl.length_penalty import LengthPenalty
from mimo_jax.rollout import statistics
from mimo_jax.rollout.advantages import assign_advantages, explain_no_signal
from mimo_jax.rollout.grading.config import GradingConfig


def group(*rewards, finish="stop"):
    turn = types.Segment(np.arange(2), True, entropy=np.array([0.25, 0.75]), finish=finish)
    sequences = tuple(types.Sequence((types.Context((turn,)),), "", reward) for reward in rewards)
    return types.Sample(0, types.Task("", None, {}, "a.jsonl line 3"), "", sequences)


def judged(*rewards, **options):
    return assign_advantages(group(*rewards, **options), informative, group_centered, GradingConfig())


def test_a_rollout_without_a_reward_stays_out_of_the_baseline():
    for advantage in (group_centered, lambda rewards: rewards - np.nanmean(rewards)):
        sample = assign_advantages(group(1, 0, None, 1), informative, advantage, GradingConfig())
        assert [s.advantage for s in sample.sequences] == pytest.approx([1 / 3, -2 / 3, 0, 1 / 3])


def test_equal_rewards_are_rejected_despite_rounding():
    assert judged(*[float(np.float32(0.35))] * 7).rejection == "all rewards equal"


@pytest.mark.parametrize(
    ("group_filter", "advantage", "message"),
    [
        (lambda rewards: True, group_centered, "return None to accept"),
        (lambda rewards: rewards[9], group_centered, "line 3: rollout.filter raised IndexError"),
        (informative, lambda rewards: rewards[:1], "line 3; return a finite number for each"),
        (informative, lambda rewards: rewards * np.nan, "line 3; return a finite number for each"),
        (informative, lambda rewards: "high", "advantage raised ValueError"),
    ],
)
def test_a_broken_plugin_is_named_with_the_row(group_filter, advantage, message):
    with pytest.raises(UserError, match=message):
        assign_advantages(group(0, 1), group_filter, advantage, GradingConfig())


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
    assert advice in explain_no_signal(samples)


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
            "groups/expired": 0,
            "failure_ratio": 0,
        }
    )


def test_a_rollout_without_a_reward_has_not_passed():
    metrics = statistics.pass_metrics([graded([0.5, 0.4]), graded([None, 0])])
    assert (metrics["pass_rate"], metrics["pass@2"], metrics["reward"]) == pytest.approx((0.25, 0.5, 0.3))


GAR, SHORT = GradingConfig("gar"), GradingConfig(length_penalty=LengthPenalty(enabled=True))
BOTH = dataclasses.replace(SHORT, method="gar")


def graded(rewards, lengths=None, quality=()):
    """As the driver has it: without its payload."""
    quality = [*quality, *[None] * len(rewards)]
    sequences = tuple(
        types.Sequence((), "", r, passed=(r or 0) >= 0.5, quality=f, turns=(types.Turn(0, length),))
        for r, length, f in zip(rewards, lengths or [9] * len(rewards), quality, strict=False)
    )
    return dataclasses.replace(group(), sequences=sequences)


def advantages(sample):
    return pytest.approx([sequence.advantage for sequence in sample.sequences], abs=1e-6)


def test_gar_leaves_failures_of_the_infrastructure_out():
    sample = assign_advantages(graded([1, 1, None, 0, 0], quality=[1, 0.2]), informative, group_centered, GAR)
    assert advantages(sample) == [0.775, 0.175, 0, -0.475, -0.475] and sample.sequences[2].advantage == 0
    assert sample.scores == {"grading/lambda": 1.5, "grading/capped": 1, "grading/reranked": 1}


def test_without_rescaling_gar_only_takes_advantage_away():
    unscaled = dataclasses.replace(GAR, rescale=False)
    sample = assign_advantages(graded([1, 1, 0, 0], quality=[1, 0.2]), informative, group_centered, unscaled)
    assert advantages(sample) == [0.5, 0.1, -0.5, -0.5]


def test_a_group_is_reranked_only_if_a_tie_of_the_tests_is_broken():
    def reranked(sample, config):
        return assign_advantages(sample, informative, group_centered, config).scores["grading/reranked"]

    assert reranked(graded([1, 1, 0], quality=[0.85, 0.85]), GAR) == 0
    assert reranked(graded([1, 1, 0], [10, 99, 5]), SHORT) == 1
    scored = graded([1, 0.4, 0])
    tested = (dataclasses.replace(s, scores={"grading/test": float(s.reward > 0)}) for s in scored.sequences)
    assert reranked(dataclasses.replace(scored, sequences=tuple(tested)), GradingConfig("grs")) == 1


def test_the_share_of_groups_outside_the_commonest_harness():
    samples = [dataclasses.replace(group(1), harness=name) for name in "abacb" + "aaa"]
    assert statistics.agent_metrics(samples)["agent/other_harnesses"] == 3 / 8


def test_an_unranked_group_keeps_its_advantages():
    sample = assign_advantages(graded([1, 0.5, 0.9, 0]), informative, group_centered, GAR)
    assert advantages(sample) == [0.4, -0.1, 0.3, -0.6] and sample.scores == {"grading/reranked": 0}


def test_the_length_penalty_counts_only_valid_rollouts_and_leaves_the_reward():
    given = graded([1, 1, 1, 1, 0, 0, None, None], [100, 200, 300, 500, 900, 50, 1, 1])
    sample = assign_advantages(given, informative, group_centered, SHORT)
    assert advantages(sample) == [0.381753, 0.379338, 0.293650, 0.181753, -0.618247, -0.618247, 0, 0]
    assert (sample.sequences[3].reward, sample.sequences[3].scores) == (1, {"grading/length_penalty": 0.2})
    plain = assign_advantages(sample, informative, group_centered, GradingConfig())
    assert advantages(plain) == [1 / 3] * 4 + [-2 / 3] * 2 + [0, 0] and not plain.sequences[3].scores


def test_the_filter_comes_before_the_length_penalty_and_gar_after_it():
    all_pass = graded([1, 1, 1], [10, 10, 99])
    assert assign_advantages(all_pass, informative, group_centered, SHORT).rejection == "all rewards equal"
    assert advantages(assign_advantages(all_pass, accept_all, group_centered, SHORT)) == [
        0.2 / 3,
        0.2 / 3,
        -0.4 / 3,
    ]
    # The rewards become [1, 1, 0.8, 0], so a = [0.3, 0.3, 0.1, -0.7] and λ = 0.7 / 0.55.
    given = graded([1, 1, 1, 0], [10, 10, 99, 5], [1, 0.5, 1])
    sample = assign_advantages(given, informative, group_centered, BOTH)
    assert advantages(sample) == [0.381818, 0.190909, 0.127273, -0.7]


def test_a_group_whose_advantages_cancel_is_dropped():
    sample = assign_advantages(
        graded([0.8, 0.8, 1], [10, 10, 99], [1, 1, 1]), informative, group_centered, BOTH
    )
    assert sample.rejection == "all advantages zero"


def test_a_step_of_nothing_but_hacks_says_so():
    sample = graded([0, 0])
    hacked = tuple(dataclasses.replace(sequence, hacked=True) for sequence in sample.sequences)
    assert "all 2 passes were" in explain_no_signal([dataclasses.replace(sample, sequences=hacked)])


def test_judging_again_changes_nothing():
    rng, accepted = np.random.default_rng(0), 0
    for _ in range(200):
        rewards = rng.choice([None, 0, 0.6, 1, 1], rng.integers(0, 9)).tolist()
        given = graded(rewards, rng.integers(1, 99, 9).tolist(), rng.uniform(0.2, 1, 9).tolist())
        for group_filter in (informative, accept_all):
            once = assign_advantages(given, group_filter, group_centered, BOTH)
            assert assign_advantages(once, group_filter, group_centered, BOTH) == once
            assert [s.reward for s in once.sequences] == rewards
            assert sum(s.advantage for s in once.sequences) == pytest.approx(0, abs=1e-12)
            assert all(s.advantage == 0 for s in once.sequences if s.reward is None)
            accepted += "grading/lambda" in once.scores
    assert accepted > 100


def test_gar_does_not_undo_an_early_stop_of_a_right_answer():
    sample = graded([1, 1, 1], quality=[1, 1, 1])
    stopped = dataclasses.replace(sample.sequences[2], reward=0.0)
    sample = dataclasses.replace(sample, sequences=(*sample.sequences[:2], stopped))
    judged = assign_advantages(sample, informative, group_centered, GAR)
    assert [sequence.advantage for sequence in judged.sequences] == pytest.approx([1 / 3, 1 / 3, -2 / 3])
