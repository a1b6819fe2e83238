import functools
import json
import re
import subprocess
import sys

import pyarrow.csv
import pyarrow.parquet
import pytest
from support import workdirs
from support.answers import answers, evaluated
from support.pages import Page
from support.runs import leave_plots_blank, project  # noqa: F401

import mimo_jax
from mimo_jax import UserError, compare
from mimo_jax.checkpoint import store
from mimo_jax.report import evals
from mimo_jax.report.graders import with_graders
from mimo_jax.report.html import make_report
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.sources import Source


def test_the_lines_and_figures_of_a_published_table():
    result = compare(
        answers("1 " * 59 + "0 " * 6 + "1 " * 16 + "0 " * 80),
        answers("1 " * 59 + "1 " * 6 + "0 " * 16 + "0 " * 80),
        names=("old", "new"),
    )
    assert str(result) == (
        "A: old\nB: new\nHeld-out pass rate on 161 tasks: A 46.6%, B 40.4%. B won 6, lost 16, tied 139.\n"
        "  Difference -6.2 points (95% interval -12.4 to -0.5): A is better."
    )
    (overall,) = json.loads(json.dumps(result.as_dict(), allow_nan=False))["overall"]
    assert (overall["difference"], overall["low"]) == pytest.approx((-10 / 161, -0.1240), abs=5e-5)
    assert [pair.task for pair in result.won] == [f"t{n}" for n in range(59, 65)]
    assert result.won[0].answers_b[0]["completion"] == "said 1 to 59."


def test_the_unit_is_the_task_whatever_its_rollouts_and_their_order():
    result = compare(answers("0 11111111 10"), answers("1110 1 0x")[::-1])
    (overall,) = result.overall
    assert (overall.tasks, overall.a, overall.b) == (3, 0.5, pytest.approx(1.75 / 3))
    assert (overall.won, overall.lost, overall.tied) == (1, 1, 1)
    assert result.notes == [
        '1 of B\'s 7 rollouts failed, most often with "the sandbox died". They count as not passed, and have'
        " no reward."
    ]
    assert "1 of A's 2 rollouts failed" in str(compare(answers("1x", failure=None), answers("1")))
    assert compare(answers("0000 1111"), answers("1111 1111")).overall == (
        compare(answers("0 1"), answers("1 1")).overall
    )


def test_tasks_on_one_side_and_repeated_ones_are_counted():
    a = answers("1 0 1 1", "math") + answers("0", "math", finish="length")
    result = compare(a, answers("1 1 - - 1", "math"))
    assert (result.overall[0].tasks, result.overall[0].a) == (2, 0.25)
    assert result.notes == [
        "Left out, since only A has them: 2 tasks (2 in math).",
        "A has 1 task more than once. Each counts once, with all its rollouts.",
        "1 of A's 3 rollouts reached the token limit.",
        "Left out, since only B has them: 1 task (1 in math).",
    ]
    with pytest.raises(UserError, match=r"list A \(2 tasks\) and list B \(1 task\) have no task in common"):
        compare(answers("1 0"), answers("- - 1"))
    with pytest.raises(UserError, match="no task has a reward in both"):
        compare(answers("1 0"), answers("x x"))


def test_each_set_stands_apart_and_a_task_in_two_counts_once_overall():
    def side(math, code, easy):
        return answers(math, "math") + answers(code, "code") + answers(easy, "math", set="easy")

    result = compare(side("0 0 0", "1 1", "0"), side("1 1 0", "0 1", "0"))
    assert [(x.set, x.tasks, x.difference) for x in result.sets + result.overall] == [
        ("code", 2, -0.5),
        ("easy", 1, 0),
        ("math", 3, 2 / 3),
        (None, 5, 0.1),
    ]
    assert "\ncode: pass rate on 2 tasks: A 100.0%, B 50.0%" in str(result)
    renamed = compare(side("0", "1", ""), answers("1", "math", set=None) + answers("1", "code", set="py"))
    assert [x.set for x in renamed.sets] == ["code = py", "math"]


def test_without_a_check_rewards_are_compared_on_their_own_scale():
    def side(outcomes, scale):
        rows = answers(outcomes, passed=None)
        return [row | {"reward": row["reward"] and scale * row["reward"]} for row in rows]

    small, large = (compare(side("2 35 x", scale), side("4 6x 1", scale)) for scale in (1, 100))
    assert small.overall[0][1:6] == ("reward", 2, 3, 5, 2) and "has no reward for them: 1 task" in str(small)
    assert large.overall[0][3:8] == pytest.approx([100 * x for x in small.overall[0][3:8]])
    (same,) = compare(side("0 0", 1), side("0 0", 1)).overall
    assert same.low < 0 < same.high
    mixed = answers("1 0") + answers("3 4", "poems", passed=None, source="poet")
    assert [(x.measure, x.tasks) for x in compare(mixed, mixed).overall] == [("pass rate", 2), ("reward", 2)]


def brief(completion, **_):
    return 1.0


def tidy(completion, **_):
    return 1.0


def graded(outcomes, reward, **settings):
    source = Source("main", SourceConfig(reward=reward, **settings))
    rows = [
        row
        | {"scores": {f.name: row["reward"] for f in source.reward.functions}}
        | ({} if source.reward.deciding else {"passed": None})
        for row in answers(outcomes)
    ]
    return with_graders(rows, {"main": source})


@pytest.mark.parametrize(
    ("a", "b", "measure", "note"),
    [
        (["number"], ["number", (brief, 0.2)], "pass rate", "number in A, and brief*0.2,number in B"),
        ([brief, tidy], [tidy, brief], "reward", None),
        ([brief, tidy], [brief], "score brief", "Only B has a check"),
        ([brief], [tidy], None, "The checks differ: brief >= 0.5 in A, and tidy >= 0.5 in B"),
    ],
)
def test_sides_are_compared_on_a_grader_that_they_share(a, b, measure, note):
    a, b = graded("0 " * 9, a), graded("1 " * 9, b)
    unnamed = [[row | {"rewarded_by": None, "checked_by": None} for row in side] for side in (a, b)]
    for (overall,) in (compare(a, b).overall, compare(*unnamed).overall):
        expected = (measure, "B is better") if measure else ("pass rate", "not comparable")
        assert (overall.measure, overall.verdict) == expected
    assert note in re.sub("#[0-9a-f]{6}", "", str(compare(a, b))) if note else not compare(a, b).notes


def test_other_weights_thresholds_and_code_are_noticed():
    weighted = compare(graded("0", [brief, tidy]), graded("1", [brief, (tidy, 9)]))
    assert [x.measure for x in weighted.overall] == ["score brief", "score tidy"]
    assert compare(graded("0", brief), graded("1", brief, pass_reward=0.9)).overall[0].measure == "reward"
    edited = compare(answers("0 1", completion="Same"), answers("1 1", completion="Same"))
    assert "On 1 task both sides gave the same answer, and it was graded differently" in str(edited)


def test_two_functions_of_one_name_are_told_apart_by_their_code():
    def verdict(a, b):
        return compare(graded("0 " * 9, a), graded("1 " * 9, b)).overall[0].verdict

    def short(completion, most=5, **_):
        return len(completion) < most

    assert (
        verdict(lambda completion, **_: "a" in completion, lambda completion, **_: "b" in completion)
        == "not comparable"
    )
    assert verdict(short, functools.partial(short, most=9)) == "not comparable"

    def at_most(limit, calls=0):
        def fits(completion, **_):
            nonlocal calls
            calls += 1
            return len(completion) < limit

        return fits

    assert verdict(at_most(5), at_most(9)) == "not comparable"
    assert verdict(at_most(5), at_most(5, calls=7)) == "B is better"
    first = graded("0", lambda completion, **_: any(x in {"a", "b"} for x in completion))
    assert graded("0", lambda completion, **_: any(x in {"a", "b"} for x in completion)) == first
    assert graded("0", "number")[0]["checked_by"] == "number >= 0.5"


def test_a_task_that_two_sources_grade_differently_is_not_pooled():
    def side(checked, unchecked):
        return answers(checked, source="math") + answers(unchecked, source="style", passed=None)

    assert [x[1:5] for x in compare(side("1", "3"), side("1", "5")).overall] == [
        ("pass rate", 1, 1, 1),
        ("reward", 1, 3, 5),
    ]


def test_a_real_run_compares_with_its_own_sft_as_its_metrics_do(project):  # noqa: F811
    run = project.recipe()
    rates = [row["eval/pass_rate"] for row in mimo_jax.read_metrics(run) if "eval/pass_rate" in row]
    result = compare(f"{run}@sft", run)
    assert (result.b, *result.overall[0][1:5]) == ("recipe@rl:4", "pass rate", 4, rates[0], rates[-1])
    assert "Held-out answers" in Page(run / "report.html").text


def test_each_way_to_name_an_evaluation(tmp_path, monkeypatch):
    steps = {("sft", 0): "0 0 0 0", ("sft", 9): "1 0 0 0", ("rl", 0): "1 1 0 0", ("rl", 2): "1 1 1 1"}
    steps[("rl", 1_000_000)] = "1 1 1 0"
    run = evaluated(tmp_path / "run@1", {place: answers(own) for place, own in steps.items()})
    best = {f"{run}@best": store.Checkpoint(run, "rl", 2)}
    monkeypatch.setattr(store, "find_checkpoint", best.get)
    named = {
        "": "rl:1000000",
        "@0": "rl:0",
        "@002": "rl:2",
        "@sft": "sft:9",
        "@sft:0": "sft:0",
        "@best": "rl:2",
    }
    for suffix, place in named.items():
        result = compare(run / "evals/sft-000000.jsonl", f"{run}{suffix}")
        stage, step = place.split(":")
        assert (result.a, result.b) == ("sft-000000.jsonl", f"run@1@{place}")
        assert result.overall[0].won == steps[stage, int(step)].count("1")
        assert ("B was selected by its pass rate" in str(result)) == (suffix == "@best")
    with pytest.raises(UserError, match="no stored evaluation rl:9; it has sft:0, sft:9, rl:0, rl:2"):
        compare(run, f"{run}@9")
    (old := workdirs.make_workdir(tmp_path / "old")).joinpath("evals").mkdir()
    (old / "evals/mine-20260101.jsonl").write_text('{"pass_rate": 1}')
    with pytest.raises(UserError, match="old has no stored evaluation; mimo-jax eval"):
        compare(run, old)
    with pytest.raises(UserError, match="is not a workdir or a file of answers: it does not exist"):
        compare(run, tmp_path / "absent")
    with pytest.raises(UserError, match="exists and is no report"):
        compare(run, run, out=run / "config.json")


def test_the_command_does_not_wait_for_jax_to_load(tmp_path):
    runs = [evaluated(tmp_path / name, {("rl", 2): answers("1 0 1")}) for name in "ab"]
    command = [sys.executable, "-X", "importtime", "-m", "mimo_jax", "report", *runs, "--out=page.html"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tied 3" in done.stderr and "numpy" in imported and "jax" not in imported


def test_runs_in_a_bucket(tmp_path):
    with workdirs.simulated_bucket(tmp_path):
        for name, outcomes in (("a", "0 0"), ("b", "1 0")):
            run = workdirs.make_workdir(f"gs://bucket/{name}")
            evals.write_answers(evals.eval_path(run, "rl", 3), answers(outcomes))
        assert compare("gs://bucket/a@3", "gs://bucket/b").overall[0].difference == 0.5


def test_a_file_saved_by_a_tables_tools_reads_the_same(tmp_path):
    a, b = answers("10 0x 11"), answers("11 01 00")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(a), tmp_path / "a.parquet")
    flat = [{key.title(): repr(x) if key == "scores" else x for key, x in row.items()} for row in a]
    pyarrow.csv.write_csv(pyarrow.Table.from_pylist(flat), tmp_path / "a.csv")
    for name in ("a.parquet", "a.csv"):
        assert compare(tmp_path / name, b).as_dict() == compare(a, b, names=(name, "list B")).as_dict()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": None}, "line 1 is no evaluation's answer"),
        ({"contexts": []}, "line 1 is no evaluation's answer"),
        ({"passed": "maybe"}, "line 1: passed is 'maybe'"),
        ({"reward": "0,5"}, "line 1: reward is '0,5'"),
        ({"scores": [1]}, r"line 1: scores is \[1\]"),
        ({"format_version": 2}, "upgrade mimo-jax"),
    ],
)
def test_a_bad_answer_is_named(tmp_path, change, message):
    evals.write_answers(tmp_path / "a.jsonl", answers("1", **change))
    with pytest.raises(UserError, match=message):
        compare(tmp_path / "a.jsonl", answers("1"))


def test_a_report_compares_each_run_with_the_first_and_says_where_it_cannot(tmp_path):
    def run(name, outcomes, temperature=1):
        return evaluated(
            tmp_path / name, {("rl", 5): answers(outcomes)}, {"eval": {"temperature": temperature}}
        )

    a, b, c, other = run("a", "0 1 1"), run("b", "1 0 1"), run("c", "1 1 1", 0), run("other", "- - - 1")
    old = workdirs.make_workdir(tmp_path / "old")
    report = make_report([a, b, old, c, other])
    text = Page(report.path).text
    assert str(report.path) == str(a / "comparison.html")
    assert report.summary.startswith(f"{compare(a, b)}\n\n{compare(a, c)}\n\n")
    for said in (
        "old has no stored evaluation",
        "no task in common",
        "eval.temperature is 1 in A and 0 in B",
    ):
        assert said in text and said in report.summary
    assert "A: a@rl:5 B: c@rl:5" in text and "66.7% → 100.0% B won 1, lost 0, tied 2 +33.3 points" in text
    assert "Lost by B : 1 t1 question 1 Reference reference 1 A Passed · reward 1 said 1 to 1. B Not" in text
    assert not make_report([old, a]).comparisons and not make_report([a]).summary
    with pytest.raises(UserError, match="no task in common"):
        mimo_jax.write_report([f"{a}@5", other])
    file = b / "evals/rl-000005.jsonl"
    assert "B won 1, lost 1" in Page(path := mimo_jax.write_report([file, a])).text
    assert (
        path.name == "rl-000005-comparison.html"
        and "said 0 to 1." in Page(mimo_jax.write_report([file])).text
    )


def test_one_runs_report_shows_its_answers_and_charts_each_set(tmp_path, monkeypatch):
    leave_plots_blank(monkeypatch)
    rows = [
        {"stage": "rl", "step": step, "eval/set/math/pass_rate": step / 10, "eval/set/poems/reward": step}
        | {
            "eval/set/math/pass_rate_low": 0,
            "eval/set/math/pass_rate_high": step / 5,
            "eval/set/math/reward": step,
        }
        for step in (0, 4)
    ]
    last = answers("00 10 11", "math") + answers("35", "poems", source="poet", passed=None)
    run = evaluated(tmp_path, {("rl", 0): answers("0", completion="early"), ("rl", 4): last}, rows=rows)
    text = Page(mimo_jax.write_report([run])).text
    assert "math: held-out pass rate 0.4" in text and "poems: held-out reward 4" in text
    assert "math: held-out reward" not in text and "pass_rate_high" not in text and "early" not in text
    assert (
        "Passed in some rollouts : 1 math matht1 question math1 Reference reference 1 1 of 2 passed" in text
    )
    assert "Without a check : 1 poet/poems" in text and "mean reward 4 over 2 rollouts" in text
    assert "early" in Page(mimo_jax.write_report([f"{run}@0"])).text


def test_pages_do_not_grow_with_the_answers(tmp_path):
    def sizes(count):
        text = {"prompt": "p" * 10 * count, "completion": "c" * 10 * count, "reasons": "r" * count}
        a, b = (answers(words * count, **text) + answers(words, "rare") for words in ("0 1 10 ", "1 0 10 "))
        result = compare(a, b, out=tmp_path / "page.html")
        page = Page(tmp_path / "page.html")
        assert "question rare0" in page.text
        return len(page.source), len(result._repr_html_())

    for small, large in zip(sizes(400), sizes(1200), strict=True):
        assert large < 1.01 * small < 1_000_000
