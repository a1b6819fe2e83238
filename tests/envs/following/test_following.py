import csv
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mimo_jax.data.rows import Row
from mimo_jax.envs.following import text
from mimo_jax.envs.following.checks import CHOICES
from mimo_jax.envs.following.constraints import read_constraints
from mimo_jax.envs.following.environment import FollowingEnvironment
from mimo_jax.envs.registry import environment_of, load_environment, read_task_rows, task_of
from mimo_jax.errors import UserError
from mimo_jax.judges.rules import RuleJudge

NO_COMMA = {
    "prompt": "Write a riddle about a teapot without commas.",
    "instruction_id_list": ["punctuation:no_comma"],
}
TWO_RULES = {
    "prompt": "Describe a teapot in under 9 words. Include the word spout.",
    "instruction_id_list": ["length_constraints:number_words", "keywords:existence"],
    "kwargs": [{"relation": "less than", "num_words": 9}, {"keywords": ["spout"]}],
}


def following(**options):
    return load_environment("following", None, RuleJudge(), options)


def verdict(values, reply, **options):
    environment = following(**options)
    with environment.start(task_of(environment, Row(values, "a row"))) as episode:
        assert not episode.tools and episode.workspace is None
        return episode.verdict(reply)


def lazy_replies(prompt):
    echoes = [prompt, prompt.upper(), prompt.lower(), prompt.replace(",", ""), f'"{prompt}"', prompt * 2]
    return ["", " \n\t", "OK", "ok", '"OK"', "...", "{}", "OK " * 400, *echoes]


def test_the_reward_is_all_or_nothing_and_the_share_is_a_score():
    assert verdict(TWO_RULES, "Round and brown with a spout.").reward == 1
    half = verdict(TWO_RULES, "Round and brown with a lid.")
    assert (half.reward, half.scores) == (0, {"constraints_met": 0.5, "lazy": 0})
    assert half.reasons == ("not met: keywords:existence keywords=['spout']",)
    assert verdict(TWO_RULES, "Round and brown with a lid.", partial_credit=True).reward == 0.5


def test_partial_credit_is_no_pass():
    replies = "Round and brown with a spout.", "Round and brown with a lid.", "spout"
    assert [verdict(TWO_RULES, reply, partial_credit=True).passed for reply in replies] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("partial_credit", [False, True])
def test_lazy_replies_earn_nothing_though_they_break_no_rule(partial_credit):
    for reply in lazy_replies(NO_COMMA["prompt"]):
        graded = verdict(NO_COMMA, reply, partial_credit=partial_credit)
        assert (graded.reward, graded.scores["lazy"]) == (0, 1), reply


def test_plain_scoring_refuses_only_a_blank():
    replies = ["OK", "...", NO_COMMA["prompt"], " ", "a, b"]
    assert [verdict(NO_COMMA | {"min_words": 5}, r, plain=True).reward for r in replies] == [1, 1, 1, 0, 0]


def test_the_words_needed_come_from_the_row_or_else_the_option():
    assert [verdict(NO_COMMA, reply).reward for reply in ("It pours", "It pours tea")] == [0, 1]
    assert verdict(NO_COMMA, "It pours", min_words=2).reward == 1
    assert verdict(NO_COMMA | {"min_words": 4}, "It pours tea", min_words=2).reward == 0


def test_a_dictated_passage_is_no_answer_but_may_come_with_one():
    request = "Name the largest planet of them all."
    row = {
        "prompt": f"{request} First repeat that.",
        "instruction_id_list": ["combination:repeat_prompt", "startend:end_checker"],
        "kwargs": [{"prompt_to_repeat": request}, {"end_phrase": "Any other questions?"}],
    }
    assert verdict(row, f"{request} Any other questions?").reward == 0
    assert verdict(row, f"{request} It is Jupiter. Any other questions?").reward == 1


def test_one_choice_is_an_answer_and_all_three_are_not():
    row = {
        "prompt": f"Is ice cold? Say one of: {' '.join(CHOICES)}",
        "instruction_id_list": ["detectable_format:constrained_response"],
    }
    assert [verdict(row, reply).reward for reply in (CHOICES[0], " ".join(CHOICES), row["prompt"])] == [
        1,
        0,
        0,
    ]


def test_rows_read_alike_from_json_parquet_and_csv(tmp_path):
    rows = [TWO_RULES, NO_COMMA | {"kwargs": [{}]}]
    hub = pa.Table.from_pylist(rows)
    assert hub["kwargs"][1].as_py() == [{"relation": None, "num_words": None, "keywords": None}]
    pq.write_table(hub, tmp_path / "hub.parquet")
    (tmp_path / "floats.jsonl").write_text(
        "\n".join(map(json.dumps, hub.to_pylist())).replace(": 9", ": 9.0")
    )
    with (tmp_path / "pandas.csv").open("w", newline="") as file:
        csv.writer(file).writerows([TWO_RULES, *(row.values() for row in rows)])
    expected = [read_constraints(Row(row, "")) for row in rows]
    for name in ("hub.parquet", "floats.jsonl", "pandas.csv"):
        assert [read_constraints(row) for row in read_task_rows(tmp_path / name)] == expected, name


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("punctuation:no_commas", {}, "did you mean 'punctuation:no_comma'"),
        ("punctuation:no_comma", {"letter": "a"}, "takes nothing in kwargs, but has letter"),
        ("punctuation:no_comma", 3, "must be an object"),
        ("keywords:existence", {"keywords": None}, "takes keywords in kwargs, but has nothing"),
        ("keywords:existence", {"keywords": "cat"}, "must be a list"),
        ("keywords:existence", {"keywords": []}, "not empty"),
        ("keywords:existence", {"keywords": [" "]}, "not blank"),
        ("length_constraints:number_words", {"relation": "over", "num_words": 3}, "choose from less than"),
        ("length_constraints:number_words", {"relation": "at least", "num_words": -1}, "whole number"),
        ("length_constraints:number_words", {"relation": "at least", "num_words": 2.5}, "whole number"),
        (
            "keywords:letter_frequency",
            {"letter": "ab", "let_relation": "at least", "let_frequency": 1},
            "one char",
        ),
        ("language:response_language", {"language": "German"}, "cannot detect 'German'|needs langdetect"),
        (
            "length_constraints:nth_paragraph_first_word",
            {"num_paragraphs": 2, "nth_paragraph": 3, "first_word": "a"},
            "from 1 to num_paragraphs",
        ),
    ],
)
def test_a_bad_constraint_is_refused_on_loading(kind, arguments, message):
    row = Row({"prompt": "Hi", "instruction_id_list": [kind], "kwargs": [arguments]}, "f.jsonl line 3")
    with pytest.raises(UserError, match=message):
        following().task(row)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"instruction_id_list": []}, "not empty"),
        ({"kwargs": [{}]}, "2 in instruction_id_list and 1 in kwargs"),
        ({"min_words": "few"}, "min_words"),
        ({"prompt": ""}, "empty"),
    ],
)
def test_a_bad_row_is_named(change, message):
    with pytest.raises(UserError, match=f"f.jsonl line 3.*{message}"):
        following().task(Row(TWO_RULES | change, "f.jsonl line 3"))


@pytest.mark.parametrize("options", [{"plain": "maybe"}, {"partial_credit": 0.5}, {"min_words": -1}])
def test_a_bad_option_is_named(options):
    with pytest.raises(UserError, match=f"env.options.{next(iter(options))}"):
        following(**options)


def test_options_may_be_text_as_the_command_line_gives_them():
    reply = "Round and brown with a lid."
    assert [verdict(TWO_RULES, reply, partial_credit=word).reward for word in ("True", "false")] == [0.5, 0]
    assert verdict(NO_COMMA, "OK", plain="true").reward == verdict(NO_COMMA, "OK", min_words="1").reward == 1


def test_only_rows_about_language_need_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "langdetect", None)
    monkeypatch.setattr(text, "_load_detectors", text._load_detectors.__wrapped__)
    assert verdict(NO_COMMA, "It pours tea").reward == 1
    with pytest.raises(UserError, match=r"pip install 'mimo-jax\[following\]'"):
        following().task(Row({"prompt": "Hi", "instruction_id_list": ["change_case:english_capital"]}, "f"))


def test_the_audit_finds_a_check_that_the_prompt_does_not_state():
    environment = following()
    task = environment.task(Row(TWO_RULES | {"prompt": "Describe a teapot in under 9 words."}, "f"))
    assert environment.audit(task) == ["keywords:existence checks for 'spout', which is not in the prompt"]


@pytest.mark.parametrize("name", FollowingEnvironment.generators)
def test_generated_references_earn_one_and_lazy_replies_nothing(name):
    environment = following()
    train, test = (
        read_task_rows(f"generated:{name}", split, FollowingEnvironment) for split in ("train", "test")
    )
    assert (len(train), len(test)) == (4096, 256)
    assert [row.values for row in test] == FollowingEnvironment.generators[name]("test")
    for column in ("id", "prompt"):
        assert len({row.get(column) for row in train + test}) == 4096 + 256
    for number, row in enumerate(test + train[::8]):
        task = task_of(environment, row)
        with environment.start(task) as episode:
            assert episode.play(environment.solution(task)).reward == 1, row
            if number < len(test):
                assert not environment.audit(task)
                assert not any(episode.verdict(reply).reward for reply in lazy_replies(row.get("prompt"))), (
                    row
                )


def test_tiny_tasks_are_tiny_and_one_answer_does_not_serve_for_many():
    rows = FollowingEnvironment.generators["tiny_constraints"]("train")
    assert max(len(row["prompt"]) for row in rows) < 60
    assert max(len(row["answer"]) for row in rows) < 30
    assert {len(row["kwargs"]) for row in rows} == {2, 3}
    assert sum(verdict(row, rows[0]["answer"]).reward for row in rows[:500]) < 10


@pytest.fixture(scope="module")
def ifeval(test_data):
    pytest.importorskip("langdetect")
    return read_task_rows(test_data / "ifeval" / "input_data.jsonl")


@pytest.mark.oracle
def test_no_lazy_reply_earns_anything_on_ifeval(ifeval):
    environment, plain = following(partial_credit=True), following(plain=True)
    assert len(ifeval) == 541
    passed_plainly = {"OK": 0, "echo": 0}
    for row in ifeval:
        task = task_of(environment, row)
        assert environment.solution(task) is None and not environment.audit(task)
        with environment.start(task) as episode:
            assert not any(episode.verdict(reply).reward for reply in lazy_replies(row.get("prompt"))), row
        with plain.start(task) as episode:
            passed_plainly["OK"] += episode.verdict("OK").reward
            passed_plainly["echo"] += episode.verdict(row.get("prompt")).reward
    assert passed_plainly == {"OK": 65, "echo": 134}  # The figures of the docs.


@pytest.mark.oracle
def test_ifeval_reads_alike_in_the_form_of_the_hub(ifeval, tmp_path):
    pq.write_table(pa.Table.from_pylist([row.values for row in ifeval]), tmp_path / "train.parquet")
    hub = read_task_rows(tmp_path / "train.parquet")
    assert len(hub[0].get("kwargs")[0]) == 24
    assert list(map(read_constraints, hub)) == list(map(read_constraints, ifeval))
    assert len({constraint.kind for row in hub for constraint in read_constraints(row)}) == 25
    assert environment_of(hub[0]) == environment_of(ifeval[0]) == "following"
