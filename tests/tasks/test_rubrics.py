"""Rubrics from a run's rollouts, to the file, to the rewards of the next run."""

import contextlib
import csv
import dataclasses
import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest
from support import runs
from support.agents import STOP, roll_out
from support.chats import chat_tokenizer
from support.endpoints import fenced_texts, ruling, scripted_endpoint
from support.grading import QUESTION, each, graded_source, model, play
from support.runs import project  # noqa: F401
from support.workdirs import make_workdir

import mimo_jax
from mimo_jax.data.chat_format import ChatFormat
from mimo_jax.data.rows import Row
from mimo_jax.data.tasks import load_tasks
from mimo_jax.errors import UserError
from mimo_jax.report.rollouts import write_rollouts
from mimo_jax.rollout.demonstrations import demonstrate

ANSWERS = ["It is 42", "So it is 42", "The product is 42", "Let me think, and think again, and say: 42", "41"]
WRITTEN = {
    "solution": [{"score": 0.5, "text": "It is right."}, {"score": 1, "text": "It shows its work."}],
    "behaviour": [{"text": "It checks."}],
}
SLOW = pytest.mark.slow


def store(folder, *samples):
    write_rollouts(make_workdir(folder), 1, samples or [play(graded_source("none"), ANSWERS)])
    return folder


def command(*arguments):
    return runs.run("tasks", "rubrics", *arguments)


def check(path, judge=None):
    with contextlib.closing(graded_source("grs", judge)) as source:
        source.grader.check(load_tasks(path))


def test_rules_build_rubrics_that_tell_passes_apart(tmp_path):
    [row] = command(store(tmp_path)).rows
    rubrics = row["grading_rubrics"]
    assert row == QUESTION | {"grading_rubrics": rubrics}
    assert (rubrics["format_version"], rubrics["written_by"], rubrics["rollouts"]) == (1, "rules", 5)
    assert [level.get("limit") for level in rubrics["solution"][-2:]] == [22, 14]  # The median is 11.
    sample = play(graded_source("grs"), [*ANSWERS, "The product of both is 42"], row)
    assert each(sample, "reward") == [1, 1, 1, 0.7, 0, 0.85]

    # A run on these rows gets new rubrics in place of the old, from the tests' outcomes.
    [again] = command(store(tmp_path / "next", sample), "--rollouts=2").rows
    assert again.keys() == row.keys() and again["grading_rubrics"]["solution"][-1]["limit"] == 25


@pytest.mark.parametrize(
    "flags", [("--endpoint", "--model"), ("--judge.url", "--judge.model", "--judge=endpoint")]
)
def test_a_model_writes_them_and_is_told_its_mistakes(tmp_path, flags):
    def script(body):
        falling = {**WRITTEN, "solution": WRITTEN["solution"][::-1]}
        return json.dumps(WRITTEN if "they must rise" in body["messages"][-1]["content"] else falling)

    out = tmp_path / "tasks.jsonl"
    with scripted_endpoint(script) as endpoint:
        named = (f"{flags[0]}={endpoint.url}", f"{flags[1]}=writer", *flags[2:])
        assert command(store(tmp_path), f"--out={out}", *named).status == 0
    assert [text.rpartition("\n")[2] for text in fenced_texts(endpoint.requests[0])[1:]] == ANSWERS
    row = json.loads(out.read_text())
    assert row["grading_rubrics"] == {"format_version": 1, "rollouts": 5, "written_by": "writer", **WRITTEN}
    with pytest.raises(UserError, match=r"line 1.*'It is right\.' with no rule, so it needs a model"):
        check(out)
    with scripted_endpoint(
        lambda body: ruling(body, [True, "product" in fenced_texts(body)[1], True])
    ) as judge:
        check(out, model(judge.url))
        assert each(play(graded_source("grs", model(judge.url)), ANSWERS, row), "reward") == [
            0.5,
            0.5,
            1,
            0.5,
            0,
        ]


def test_tasks_are_left_out_with_their_reasons(tmp_path):
    def group(name, answers, **columns):
        return play(graded_source("none"), answers, QUESTION | {"id": name, **columns})

    groups = [
        group("kept", ["42"]),
        group("lone", ["42"]),
        group("hard", ["42", "1", "2"]),
        group("kept", ["1"]),
    ]
    store(tmp_path, *groups, group("picture", ["42", "42"], image=b"png"))
    result = command(tmp_path, "--min_pass_rate=0.5")
    assert [row["id"] for row in result.rows] == ["kept"]
    for reason in ("lone: it has fewer than two", "hard: only 1 of its 3", "picture: its row holds bytes"):
        assert reason in result.err
    with scripted_endpoint(lambda body: "No.") as endpoint:
        result = command(tmp_path, f"--endpoint={endpoint.url}", "--model=m", "--endpoint.retries=0")
    assert "no task was built" in result.error and "gave no usable JSON" in result.err


def test_one_source_is_picked(tmp_path):
    sample = play(graded_source("none"), ANSWERS)
    store(tmp_path, sample, dataclasses.replace(sample, source="sums"))
    assert "pick one with --source" in command(tmp_path).error
    assert "sums" in command(tmp_path, "--source=sum").error
    assert "from 0 to 1" in command(tmp_path, "--min_pass_rate=50").error
    with mimo_jax.Workbench() as bench:
        [result] = mimo_jax.build_rubrics(bench, tmp_path, source="sums")
    assert result["row"]["grading_rubrics"]["rollouts"] == 5


def test_rubrics_survive_other_formats(tmp_path):
    [row] = command(store(tmp_path)).rows
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    for name, spell in ("json.csv", json.dumps), ("python.csv", repr):
        with open(tmp_path / name, "w", newline="") as file:
            csv.writer(file).writerows([row, [*QUESTION.values(), spell(row["grading_rubrics"])]])
    for name in ("a.parquet", "json.csv", "python.csv"):
        [task] = load_tasks(tmp_path / name)
        assert each(play(graded_source("grs"), ANSWERS, dict(task.columns)), "reward") == [1, 1, 1, 0.7, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "has no 'grading_rubrics'.*mimo-jax tasks rubrics"),
        ({"format_version": 2}, "upgrade mimo-jax"),
        ({"behavior": []}, "unknown key 'behavior'.*behaviour"),
        ({"solution": []}, "needs a level"),
        ({"solution": [{"score": 5, "rule": "tidy"}]}, "at most 1"),
        ({"solution": [{"rule": "tidy"}]}, "needs 'score'"),
        ({"behaviour": [{"rule": "tdy"}]}, "unknown rule 'tdy'.*tidy"),
        ({"behaviour": [{"rule": "max_turns"}]}, "needs 'limit'"),
        ({"behaviour": [{"rule": "tidy", "limit": 3}]}, "no rule that takes one"),
        ({"behaviour": [{"text": " "}]}, "'text' is empty"),
        ({"behaviour": [{"rule": "tidy"}] * 33}, "keep at most 32"),
    ],
)
def test_bad_rubrics_are_refused_at_set_up(tmp_path, change, message):
    good = {"solution": [{"score": 1, "rule": "tidy"}]}
    rows = [QUESTION | {"grading_rubrics": rubrics} for rubrics in (good, change and good | change)]
    runs.write_jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(UserError, match=f"line 2.*{message}"):
        check(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "generator", "program"),
    [
        ("general", "records", None),
        ("following", "constraints", None),
        ("code", "functions", "bwrap"),
        pytest.param("visual", "svg_scenes", "bwrap", marks=SLOW),
        pytest.param("code", "repairs", "bwrap", marks=SLOW),
        pytest.param("general", "office", "bwrap", marks=SLOW),
        pytest.param("crash", "crashes", "gcc", marks=SLOW),
    ],
)
def test_each_environments_reference_keeps_its_reward(name, generator, program, request, tmp_path):
    if program:
        request.getfixturevalue("sandboxes")
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    tokenizer, replies = chat_tokenizer(), {}

    def script(text, lazy):
        return "Done." if lazy else replies[text]

    with contextlib.closing(graded_source("gar", env=name)) as source:
        environment = source.agents.environment
        rows = environment.generators[generator]("test")[: 1 if program else 2]
        tasks = [(index, environment.task(Row(row, "row"))) for index, row in enumerate(rows)]
        for context in demonstrate(source.agents, tasks, ChatFormat(tokenizer), tokenizer, [STOP]):
            text = ""
            for segment in context.segments:
                replies[text] = segment.tokens[:-1].tolist()
                text += tokenizer.spell(segment.tokens)
        samples, _ = roll_out(source, script, rows, n=2)
    assert [each(sample, "quality") for sample in samples] == [[1, None]] * len(rows)
    with contextlib.closing(graded_source("grs", env=name)) as source:
        samples, _ = roll_out(source, script, command(store(tmp_path, *samples)).rows, n=2)
    assert [each(sample, "reward") for sample in samples] == [[1, 0]] * len(rows)


def test_a_run_trains_on_the_rubrics_of_another(project):  # noqa: F811
    assert command(project.plain(), "--out=graded.jsonl").status == 0
    flags = ("--config.grading.method=grs", "--config.grading.length_penalty.enabled=True")
    assert "tasks rubrics" in runs.run("train", runs.PLAIN, "--workdir=refused", *flags).error
    runs.train("grs", *flags, "--config.data.train=graded.jsonl")
    sequences = [s for sample in mimo_jax.read_rollouts("grs", 1) for s in sample.sequences if s.reward]
    products = [[s.scores[f"grading/{x}"] for x in ("test", "solution", "behaviour")] for s in sequences]
    assert [s.reward for s in sequences] == pytest.approx([a * b * c for a, b, c in products])
    assert any(b * c < 1 for _, b, c in products)
    row = mimo_jax.read_metrics("grs")[-1]
    assert row["grading/unscored"] == 0 and row["grad_norm"] > 0
    assert "rewards/grading/length_penalty/mean" in row
