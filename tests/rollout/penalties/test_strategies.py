"""From hits to the masks and advantages that the trainer gets, on metadata alone."""

import dataclasses

import numpy as np
import pytest
from support.workdirs import sample_of

import mimo_jax
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Sequence, Turn
from mimo_jax.rollout.penalties import strategies
from mimo_jax.rollout.penalties.config import PenaltyConfig, RebalanceConfig

PENALTIES = {
    "two": PenaltyConfig(action="segment_penalty"),
    "three": PenaltyConfig(action="segment_penalty", kappa=3),
    "set": PenaltyConfig(action="set", value=-1),
    "half": PenaltyConfig(action="scale", value=0.5),
    "less": PenaltyConfig(action="subtract", value=0.25),
    "seen": PenaltyConfig(),
    "off": None,
}


def turn(length=1, *hits, context=0, masked=False):
    return Turn(context, length, hits=hits, masked=masked)


def rollout(advantage, *turns, failure=None):
    return Sequence((), "", 1.0, advantage=advantage, turns=turns, failure=failure)


def advantages(*samples):
    return [[turn.advantage for turn in s.turns] for sample in samples for s in sample.sequences]


def rebalanced(*samples, weights=None, **config):
    sources = {"main": PENALTIES, "other": {}}
    return strategies.rebalance(samples, weights or [1] * len(samples), sources, RebalanceConfig(**config))


def test_each_shaping_action():
    hits = ["set", "half", "less", "seen", "two", "off", "another run's"]
    turns = [*(turn(1, hit) for hit in hits), turn(1, "less", "half", "set"), turn(1, "set", masked=True)]
    sample = strategies.shape_group(sample_of([rollout(0.75, *turns)]), PENALTIES)
    assert advantages(sample) == [[-1, 0.375, 0.5, None, None, None, None, -0.75, None]]


def test_masks_escalate():
    partly = rollout(0.5, turn(2), turn(3, masked=True), turn(5, context=1, masked=True))
    wholly, failed = rollout(-0.5, turn(6, masked=True)), rollout(0.0, turn(4), failure="down")
    groups = [
        sample_of([partly, wholly]),
        sample_of([wholly, failed]),
        sample_of([wholly], rejection="equal"),
    ]
    groups = [strategies.shape_group(group, PENALTIES) for group in groups]
    assert [group.rejection for group in groups] == [None, strategies.ALL_MASKED, "equal"]
    assert [sequence.advantage for sequence in groups[0].sequences] == [0.5, 0]
    assert strategies.penalty_metrics(groups, {"main": PENALTIES}) == {
        "penalty/masked_tokens": 26 / 32,
        "penalty/dropped_contexts": 4,
        "penalty/dropped_sequences": 3,
        "penalty/rejected_groups": 1,
    }


def test_the_worked_example_spans_groups_and_sources_and_counts_only_tokens_that_take_loss():
    ignored = turn(50, "two", masked=True)
    first = sample_of([rollout(0.5, turn(2), turn(1, "two"), ignored, turn(1))])
    second = dataclasses.replace(sample_of([rollout(0.25, turn(2, "two"))]), source="other")
    third = sample_of([rollout(-0.75, turn(1, "two"), turn(4)), rollout(9, turn(9), failure="down")])
    samples, metrics = rebalanced(first, second, third, weights=[0.1, 0.4, 0.1])
    assert advantages(*samples) == [[0.625, 0, None, 0.625], [0.3125], [-1.5, -0.5625], [None]]
    assert metrics == {"penalty/alpha": 1.25, "penalty/beta": 0.75, "penalty/flagged_tokens": 2 / 11}
    _, metrics = rebalanced(first, second, third, weights=[0.1, 0.4, 0.1], weighted=True)
    assert metrics["penalty/alpha"] == pytest.approx(1.142857, abs=1e-6)
    _, metrics = rebalanced(first, second, third, max_alpha=1.125, min_beta=0.875)
    assert (metrics["penalty/alpha"], metrics["penalty/beta"]) == (1.125, 0.875)


def test_the_largest_kappa_wins_and_acts_on_the_shaped_advantage():
    sample = sample_of([rollout(-1.0, turn(1, "two", "three", "half"), turn(8))])
    samples, _ = rebalanced(strategies.shape_group(sample, PENALTIES))
    assert advantages(*samples) == [[-1.5, -0.875]]


def test_nothing_changes_without_penalties_or_without_groups():
    sample = sample_of([rollout(0.5, turn())])
    assert strategies.shape_group(sample, {}) is sample
    assert strategies.rebalance([sample], [1], {"main": {}}, RebalanceConfig()) == ([sample], {})
    assert strategies.penalty_metrics([sample], {"main": {"off": None}}) == {}
    assert rebalanced() == ([], {"penalty/alpha": 1, "penalty/beta": 1, "penalty/flagged_tokens": 0})


def test_shaping_again_gives_the_same_even_after_rebalancing():
    rng = np.random.default_rng(0)

    def random_turn():
        hits = [name for name in PENALTIES if rng.random() < 0.2]
        return turn(int(rng.integers(1, 9)), *hits, masked=rng.random() < 0.4)

    for _ in range(200):
        group = [rollout(rng.normal(), *(random_turn() for _ in range(rng.integers(3)))) for _ in range(3)]
        once = strategies.shape_group(sample_of(group), PENALTIES)
        assert strategies.shape_group(once, PENALTIES) == once
        assert strategies.shape_group(rebalanced(once)[0][0], PENALTIES) == once


def test_sources_inherit_change_and_switch_off_penalties():
    values = {
        "penalties": {"garbled": {"action": "mask"}, "repetition": {}},
        "sources": {"a": {}, "b": {"penalties": {"garbled": {"level": "context"}}}},
    }
    flags = {"sources.b.penalties.repetition": "None", "penalties.unknown_tool.action": "early_stop"}
    a, b = (source.penalties for source in mimo_jax.load_config(values, flags).mixture.values())
    stop = {"unknown_tool": PenaltyConfig(action="early_stop")}
    assert a == {"garbled": PenaltyConfig(action="mask"), "repetition": PenaltyConfig(), **stop}
    assert b == {"garbled": PenaltyConfig(action="mask", level="context"), "repetition": None, **stop}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"action": "msak"}, "action is 'msak'; did you mean 'mask'"),
        ({"action": "scale"}, "value is missing"),
        ({"action": "subtract", "value": -1}, "value must be at least 0"),
        ({"action": "set", "value": float("inf")}, "value must be finite"),
        ({"value": 1}, "value means nothing to the action monitor"),
        ({"scope": "context", "level": "segment"}, "level is segment"),
        ({"trigger": "mask"}, "trigger needs the action early_stop"),
        ({"action": "early_stop", "earlier": "set"}, "earlier_value is missing"),
        ({"action": "early_stop", "level": "context"}, "level means nothing"),
        ({"kappa": 0.5}, "kappa must be at least 1"),
        ({"window": 0}, "window must be from 1"),
    ],
)
def test_a_mistaken_key_is_named(keys, message):
    with pytest.raises(UserError, match=rf"penalties\.mine\.{message}"):
        mimo_jax.load_config({"penalties": {"mine": keys}})
