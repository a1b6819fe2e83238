import pytest

import mimo_jax
from mimo_jax import Ablation, Claim, Tuned
from mimo_jax.ablation.cells import cells_of


def planned(arms, keys={}, **options):  # noqa: B006
    return {cell.name: cell for cell in cells_of(Ablation("nano", arms, keys, seeds=[0], **options), {})}


def origins(cell):
    return [*origins(cell.after[0]), cell.after[0].name] if cell.after else []


@pytest.mark.parametrize(
    ("keys", "shared"),
    [
        ({"optimizer.name": "muon", "rollout.staleness": 2}, ["sft", "draft"]),
        ({"draft.steps": 0}, ["sft"]),
        ({"draft.model.block": 3}, ["sft"]),
        ({"loss": "ppo", "sft.batch": 8}, None),
        ({"rollout.top_p": 1}, None),  # SFT's evaluations sample, and decide when it stops.
        ({"model.mxfp4": False}, None),
        ({"steps": 0, "draft.steps": 0}, None),  # Its whole run would be a copy.
    ],
)
def test_only_the_stages_that_no_key_reaches_are_shared(keys, shared):
    after = planned({"a": {}, "b": keys})["b/seed0"].after
    assert (after and [*mimo_jax.load_config("nano", after[0].keys).stages]) == shared


def test_a_stage_that_all_arms_leave_out_is_not_run_for_them():
    shared, *_ = planned({"a": {}, "b": {"loss": "ppo"}}, {"draft.steps": 0}).values()
    assert [*mimo_jax.load_config("nano", shared.keys).stages] == ["sft"]


def test_a_drafter_that_sft_trains_is_not_shared():
    assert not planned({"a": {}, "b": {"draft.model.block": 3}}, {"sft.draft_weight": 1})["b/seed0"].after


def test_arms_part_one_after_another():
    cells = planned({"a": {}, "b": {"loss": "ppo"}, "c": {"draft.batch": 2}, "d": {"sft.batch": 2}})
    both = origins(cells["a/seed0"])
    assert [name.partition("-")[0] for name in both] == ["shared/sft", "shared/draft"]
    assert [origins(cells[f"{arm}/seed0"]) for arm in "abcd"] == [both, both, both[:1], []]
    assert [cell.wave for cell in cells.values()] == [1, 1, 2, 2, 3, 3]


def test_a_stage_is_not_shared_while_its_keys_are_being_tuned():
    cells = planned({"a": {}, "b": {"loss": "ppo"}}, {"draft.batch": Tuned(2, 4)})
    (shared,) = origins(cells["a/seed0"])
    assert origins(cells["b/seed0"]) == [shared] and shared.startswith("shared/sft-")
    trials = [origins(cells[name])[-1] for name in ("a/trial0", "a/trial1", "b/trial0", "b/trial1")]
    assert trials[:2] == trials[2:] and trials[0] != trials[1]
    assert all(name.startswith("shared/draft-") and name.endswith("/seed1000") for name in trials)


def test_a_shared_stage_is_named_by_what_it_depends_on():
    def folder(arms, keys):
        return origins(planned(arms | {"b": {"loss": "ppo"}}, keys)["b/seed0"])[-1]

    first = folder({"a": {}}, {"sft.batch": 4})
    assert folder({"c": {"steps": 3}, "a": {}}, {"sft.batch": 4}) == first
    assert folder({"renamed": {}}, {"sft.batch": "4", "steps": 7, "checkpoint.keep": 9}) == first
    assert folder({"a": {}}, {"sft.batch": 2}) != first


def test_a_named_arm_runs_first_on_the_same_seed():
    taught = {"model.source": "run:start@sft", "optimizer.clip": Tuned(1, 2)}
    cells = planned({"a": taught, "b": {"sft.batch": 2}, "start": {}}, claims=[Claim("a", "b")])
    order = [*cells]
    for cell in cells.values():
        assert all(order.index(need.name) < order.index(cell.name) for need in cell.needs)
    assert [cells[name].named["start"].name for name in ("a/seed0", "a/trial1")] == [
        "start/seed0",
        "start/seed1000",
    ]


def test_an_arms_own_keys_come_last():
    ablation = Ablation("nano", {"a": {"steps": 1}, "b": {}}, {"steps": 2, "eval.n": 3}, seeds=[5])
    *_, a, b = cells_of(ablation, {"steps": "7"})
    assert (a.keys, b.keys) == ({"steps": 1, "eval.n": 3, "seed": 5}, {"steps": "7", "eval.n": 3, "seed": 5})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: planned({"a": {}, "b": {"model.source": "run:c"}}), "run:c, which is no arm"),
        (
            lambda: planned({"a": {"model.source": "run:b"}, "b": {"model.source": "run:a"}}),
            "need each other",
        ),
        (lambda: planned({"a": {}, "b": {"steps": Tuned(1, -1)}}), "the arm b: steps must be at least 0"),
        (lambda: planned({"a": {}, "b": {"steps": 1}}, claims=[Claim("a", "B")]), "'B', which is no arm"),
        (lambda: planned({"a": {}, "b": {"steps": 1}}, claims=Claim("a", "b")), "claims must be a list"),
        (lambda: planned({"a": {}, "b": {"then.more.steps": 1}}), "has `then`"),
        (
            lambda: planned(
                {"a": {}, "b": {"steps": 1}, "c": {"steps": Tuned(1, 2)}}, claims=[Claim("a", "b")]
            ),
            "no claim says by which metric",
        ),
        (lambda: Tuned([1, 2]), "two or more values"),
        (lambda: Claim("a", "a"), "with itself"),
        (lambda: Claim("a", "b", last=0), "whole number from 1"),
        (lambda: Claim("a", "b", margin=-1), "at least 0"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(mimo_jax.UserError, match=message):
        make()
