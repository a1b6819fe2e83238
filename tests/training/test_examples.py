import numpy as np
import pytest

from mimo_jax.losses.drafts import draft_examples
from mimo_jax.losses.policy import policy_examples
from mimo_jax.losses.supervised import supervised_examples
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.rl.types import CandidateSets, Context, Sample, Segment, Sequence


def context(*turns):
    """Given and generated turns, alternating."""
    return Context(tuple(Segment(np.array(turn), generated=i % 2 == 1) for i, turn in enumerate(turns)))


def test_the_loss_follows_turns_not_token_values_and_weighs_tokens_alike():
    one, three = supervised_examples([context([5, 2, 6], [2]), context([2], [7, 2], [2, 9], [4])])
    assert (one.tokens.tolist(), one.index.tolist()) == ([5, 2, 6], [2])
    assert (three.index.tolist(), three.values["targets"].tolist()) == ([0, 1, 4], [7, 2, 4])
    assert [*one.values["weights"], *three.values["weights"]] == [0.25] * 4


def test_drafts_aim_at_the_tokens_after_their_anchor_and_stop_with_the_turn():
    chat = context([10, 11], [12, 13, 14], [15], [16])
    (example,) = draft_examples(
        [chat], DrafterConfig(block=3), anchors=9, decay=2.0, rng=np.random.default_rng(0)
    )
    targets, weights = example.values["drafts"], example.values["draft_weights"]
    assert example.tokens[example.index].tolist() == [11, 12, 13, 15]
    assert np.where(weights > 0, targets, 0).tolist() == [[12, 13], [13, 14], [14, 0], [16, 0]]
    second = np.exp(-1 / 2)
    expected = np.array([[1, second], [1, second], [1, 0], [1, 0]])
    np.testing.assert_allclose(weights, expected / expected.sum(), rtol=1e-6)


def test_mtps_drafts_all_aim_at_the_next_token_from_anchors_within_the_turn():
    chat = context([10, 11], [12, 13, 14], [15], [16])
    (example,) = draft_examples([chat], DrafterConfig("mtp", block=3), 9, 2.0, np.random.default_rng(0))
    aimed = np.where(example.values["draft_weights"] > 0, example.values["drafts"], 0)
    assert aimed.tolist() == [[12, 0], [13, 13], [14, 14], [16, 0]]


@pytest.mark.parametrize(("kind", "counts"), [("dflash", [2, 1, 2, 1]), ("mtp", [1, 2, 1, 2])])
def test_a_block_does_not_reach_over_a_given_turn_into_another_generated_one(kind, counts):
    chat = context([10], [11, 12], [13], [14, 15])
    (example,) = draft_examples([chat], DrafterConfig(kind, block=4), 9, 2.0, np.random.default_rng(0))
    assert (example.values["draft_weights"] > 0).sum(axis=1).tolist() == counts


def test_anchors_are_limited_and_distinct():
    (example,) = draft_examples([context([1], range(30))], DrafterConfig(), 5, 7.0, np.random.default_rng(0))
    assert len(set(example.index)) == len(example.index) == 5


def test_the_gap_leaves_out_stale_tokens_and_sets_of_one():
    sets = CandidateSets.from_sizes(np.array([3, 4, 4, 5, 6]), [2, 1, 2])
    turn = Segment(np.array([3, 4, 5]), True, np.zeros(3, np.float32), None, np.array([6, 7, 7]), sets)
    sequence = Sequence((Context((Segment(np.array([1])), turn)),), "", advantage=0.5)
    (example,) = policy_examples(Sample(0, None, "", (sequence,)), 0, np.array([0.25]), version=7)
    assert example.values["compared"].tolist() == [False, False, True]
    assert example.values["stale"].tolist() == [True, False, False]
    assert example.values["weights"].tolist() == [0.25] * 3
