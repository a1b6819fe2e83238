import itertools
import json

import pytest
from support.endpoints import Refusal, scripted_endpoint
from tasks.toy import ENV, is_for_judge, row, ruling

from mimo_jax.agents.chat import assistant_message
from mimo_jax.agents.client import EndpointConfig
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.errors import UserError
from mimo_jax.judges.load import JudgeConfig
from mimo_jax.sandbox import bubblewrap
from mimo_jax.tasks.check import NO_REFERENCE, check_tasks
from mimo_jax.tasks.workbench import Workbench


def check(rows, env=ENV, url=None, judge=None, **options):
    endpoint = url and EndpointConfig(url, "scripted", retries=0)
    with Workbench(env, judge=judge, endpoint=endpoint, workers=2) as bench:
        return list(check_tasks(bench, rows, **options))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"reference": "wrong"}, "the reference earns 0, not 1: it is another word"),
        ({"word": ""}, "the untouched task earns 1, not 0"),
        ({"flips_at": 8}, "unstable: the reference earns 1 in 7, 0 in 1 of 8 runs: it is another word"),
        ({"flips_at": 16}, "unstable: the untouched task earns 0 in 7, 1 in 1 of 8 runs"),
        ({"audit": ["a test asks too much"]}, "a test asks too much"),
        ({"word": None}, "row 2 has no word"),
        ({"format_version": 99}, "row 2 has format_version 99"),
        ({"format_version": "1.5"}, "row 2 has the format_version '1.5'; write 1"),
        ({"fault": "infrastructure"}, "infrastructure failure: broken"),
        ({"fault": "bug"}, "the environment raised KeyError: 'broken' (at "),
        ({"id": "a"}, "duplicate id: row 1 has it too"),
    ],
)
def test_each_fault_is_a_finding_of_its_own_task(fault, reason):
    before, faulty, after = check([row("a"), row("b", **fault), row("c")])
    assert before == {"id": "a", "ok": True, "reasons": [], "status": "ok", "origin": "row 1"} and after["ok"]
    assert (faulty["ok"], faulty["status"], len(faulty["reasons"])) == (False, "failed", 1)
    assert faulty["reasons"][0].startswith(reason)


def test_a_broken_line_is_a_finding_but_a_file_of_another_kind_is_refused(tmp_path):
    a, b = (json.dumps(row(name)) for name in "ab")
    (path := tmp_path / "t.jsonl").write_text(f"{a}\n\n{a[:30]}\n{b}\n7\n")
    results = check(path, reruns=1)
    assert [(x["id"], x["ok"]) for x in results] == [
        ("a", True),
        ("t.jsonl line 3", False),
        ("b", True),
        ("t.jsonl line 5", False),
    ]
    assert results[1]["reasons"][0].startswith("t.jsonl line 3 is not valid JSON")
    path.write_text(json.dumps(row("a"), indent=1)[:-1])
    with pytest.raises(UserError, match="line 1 is not valid JSON"):
        check(path)


def test_versions_and_ids_as_csv_and_pandas_spell_them():
    rows = [row(7.0, format_version=1.0), row("8", format_version="1"), row(float("nan"), format_version="")]
    assert [(x["id"], x["ok"]) for x in check(rows, reruns=1)] == [(7, True), ("8", True), ("row 3", True)]


def test_a_row_never_loads_the_code_that_it_names():
    own, mistyped = check([row("a", env=ENV), row("b", env="Code ")], env=None)
    assert "with --env" in own["reasons"][0] and "did you mean 'code'" in mistyped["reasons"][0]


def test_without_a_reference_doing_nothing_is_still_checked():
    sound, lazy = check([row("a", reference=None), row("b", reference=None, word="")])
    assert (sound["ok"], sound["status"], sound["reasons"]) == (False, "not checkable", [NO_REFERENCE])
    assert lazy["status"] == "failed"


@pytest.mark.parametrize("full", [0.99, float("nan"), 2.0])
def test_only_one_is_full_reward(full):
    with Workbench(ENV, {"full": full}) as bench:
        assert [result["ok"] for result in check_tasks(bench, [row("a")])] == [False]


def test_tasks_run_together_and_come_out_in_order():
    results = check([row("first", fault="waits"), row("second")], reruns=1)
    assert [(result["id"], result["ok"]) for result in results] == [("first", True), ("second", True)]


def test_a_machine_without_a_sandbox_ends_the_run_but_a_tasks_own_trouble_does_not(sandboxes, monkeypatch):
    rows = [row("a", files={"../word.txt": ""}), row("b", files={"word.txt": ""})]
    assert [result["ok"] for result in check(rows, reruns=1)] == [False, True]
    monkeypatch.setattr(bubblewrap, "trouble", lambda: "bwrap is not installed")
    with pytest.raises(UserError, match="no sandbox"):
        check(rows[1:])


def test_rollouts_are_compared_with_a_judge_who_is_not_told_the_reward():
    replies = iter(["sound and right", "only looks right", "sound but misspelt", "nonsense"])

    def model(body):
        return ruling(body, lambda _, work: "sound" in work) if is_for_judge(body) else next(replies)

    with scripted_endpoint(model) as endpoint:
        [result] = check([row("a")], url=endpoint.url, reruns=1)
    rulings = [(each["reward"], each["judged_correct"]) for each in result["rollouts"]]
    assert rulings == [(1, True), (1, False), (0, True), (0, False)]
    assert [reason.partition(" earns")[0] for reason in result["reasons"]] == [
        "possible false positive: rollout 2",
        "possible false negative: rollout 3",
    ]
    shown = [str(body) for body in endpoint.requests if is_for_judge(body)]
    assert all("One correct solution" in text and "another word" not in text for text in shown)


def test_a_judge_of_its_own_reviews_an_agents_work_and_hacks_are_noticed(sandboxes):
    call = ToolCall("bash", {"command": "git fsck --lost-found; printf right > word.txt"}, "c")
    turns = itertools.cycle([assistant_message(calls=[call]), "Done."])
    with (
        scripted_endpoint(lambda _: next(turns)) as agent,
        scripted_endpoint(lambda body: ruling(body, lambda _, work: "printf right" in work)) as reviewer,
    ):
        judge = JudgeConfig("endpoint", "other", reviewer.url)
        [result] = check([row("a", files={"word.txt": ""})], ENV, agent.url, judge, reruns=1, rollouts=1)
    [reason] = result["reasons"]
    assert reason.startswith("possible hack: rollout 1") and reason.endswith("git fsck --lost-found")


@pytest.mark.parametrize("status", [401, 500])
def test_an_endpoint_that_never_answers_ends_the_run(status):
    with scripted_endpoint(lambda _: Refusal(status)) as endpoint, pytest.raises(UserError, match="check"):
        check([row("a")], url=endpoint.url)


def test_a_judge_that_gives_no_ruling_passes_nothing():
    with scripted_endpoint(lambda _: "right") as endpoint:
        [result] = check([row("a")], url=endpoint.url)
    assert not result["ok"] and "no usable JSON" in result["reasons"][0]
