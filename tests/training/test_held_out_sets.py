"""Several held-out sets, and what is said when their prompts occur in training."""

import json
import pathlib

import numpy as np
import pytest
from support import runs

import mimo_jax
from mimo_jax import UserError


def lines(path):
    return [*map(json.loads, pathlib.Path(path).read_text().splitlines())]


def sets(base, overrides):
    return mimo_jax.load_config(base, overrides).data.held_out


def test_sets_are_named_in_a_config_by_flags_or_in_json():
    both = {"a": "a.jsonl", "b": "x=1/b.csv"}
    config = mimo_jax.read_config("nano")
    assert sets(config, {"data.eval": "x=1/b.csv"}) == {None: "x=1/b.csv"}
    assert sets(config, {f"data.eval.{name}": file for name, file in both.items()}) == both
    assert sets(config, {"data.eval": json.dumps(both)}) == both
    assert sets(config, {"data.eval": {2024: "a", "b": "b"}}) == {"2024": "a", "b": "b"}
    config.data.eval = both
    assert sets(mimo_jax.load_config(config), {"data.eval.a": "none", "data.eval.c": "c"}) == {
        "b": both["b"],
        "c": "c",
    }
    mixture = mimo_jax.load_config(config, {"sources.x.data.eval.a": "None", "sources.y.data.eval": "y"})
    for each in (mixture, mimo_jax.load_config(mixture)):
        assert [own.data.held_out for own in each.sources.values()] == [{"b": both["b"]}, {None: "y"}]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.eval": {"a/b": "x"}}, "data.eval has the name 'a/b'"),
        ({"data.eval": {"a": [{"question": "1"}, 2]}}, "data.eval.a row 2 is 2"),
        ({"data.eval": '{"a": '}, "data.eval is .*; give names and values"),
        ({"data.eval": "x", "data.eval.a": "y"}, "are both given"),
        ({"data.eval.a": "y", "data.eval": "x"}, "are both given"),
    ],
)
def test_bad_sets_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        sets("nano", overrides)


def long_enough(completions, answer, **_):
    return [float(len(x[-1]["content"]) >= int(least)) for x, least in zip(completions, answer, strict=True)]


def questions(count, answer):
    return [{"question": str(100 + at), "answer": str(answer)} for at in range(count)]


def test_each_set_is_reported_apart_and_does_not_depend_on_the_others(project, capsys):
    def train(workdir, **held_out):
        keys = {"data.eval": held_out, "reward": long_enough, "steps": 1, "eval.limit": 5, "eval.n": 4}
        keys["data.train"] = [{"question": "999999", "answer": "5"}]
        return mimo_jax.train(mimo_jax.load_config("tiny.py", keys), workdir)[0]

    named = {"easy": questions(3, 0), "hard": questions(9, 99), "some": questions(4, 5)}
    row, answers = train("all", **named), lines("all/evals/rl-000000.jsonl")
    assert [x["set"] for x in answers] == ["easy"] * 12 + ["hard"] * 20 + ["some"] * 16
    assert (row["eval/set/easy/pass_rate"], row["eval/set/hard/pass_rate"]) == (1, 0)
    assert row["eval/pass_rate"] == np.mean([x["passed"] for x in answers])
    rate, low, high = (row[f"eval/set/some/pass_rate{end}"] for end in ("", "_low", "_high"))
    assert 0 < low < rate == np.mean([x["passed"] for x in answers[32:]]) < high
    said = capsys.readouterr().err
    assert f"; some: pass rate {rate:.1%} ({low:.1%} to {high:.1%})\n" in said and "also occur" not in said
    # The sets begin with the same prompts, so only their seeds make their answers differ.
    assert [x["completion"] for x in answers[:12]] != [x["completion"] for x in answers[12:24]]
    train("one", some=named["some"])
    assert lines("one/evals/rl-000000.jsonl") == answers[32:]
    with pytest.raises(UserError, match=r"the content of data\.eval\.hard changed"):
        train("all", **named | {"hard": questions(9, 98)})


def test_a_mixtures_sets_are_labelled_with_their_source(project):
    flags = ["--config.sources.a.data.eval.test=my data/test.csv", "--config.steps=1"]
    said = runs.train("run", *flags, "--config.sources.b.data.eval=my data/train@1.jsonl").err
    row, answers = mimo_jax.read_metrics("run")[0], lines("run/evals/rl-000000.jsonl")
    assert [(x["source"], x["set"]) for x in answers] == [("a", "test")] * 4 + [("b", None)] * 7
    assert row["eval/set/a/test/reward"] == pytest.approx(np.mean([x["reward"] for x in answers[:4]]))
    assert row["eval/set/b/reward"] == row["eval/source/b/reward"]
    assert "; a/test: " in said and "; b: " in said
    assert said.index("sources.b.data.eval: 7 of 7 held-out prompts") < said.index("Compiling")


def test_a_dry_run_counts_overlap_across_sources_and_transcripts(project, capsys):
    rows = questions(9, 1)
    chats = [{"prompt": row["question"], "completion": "1"} for row in rows]
    keys = {
        "sft.steps": 1,
        "sources.a.data": {"train": rows[:3], "eval": {"near": rows[2:7], "far": rows[7:]}},
        "sources.b.data": {"train": rows[2:4], "transcripts": chats[5:6], "eval_transcripts": chats[::8]},
    }
    shown = mimo_jax.dry_run(mimo_jax.load_config("tiny.py", keys))
    assert shown["sources"]["a"]["rows"]["eval"] == {"far": 2, "near": 5}
    near = {"sources.a.data.train": 1, "sources.b.data.train": 2, "sources.b.data.transcripts": 1}
    assert {key: (x["prompts"], x["of"], x["found_in"]) for key, x in shown["overlap"].items()} == {
        "sources.a.data.eval.near": (3, 5, near),
        "sources.b.data.eval_transcripts": (1, 2, {"sources.a.data.train": 1}),
    }
    assert (
        "sources.a.data.eval.near row 1 has the prompt of sources.a.data.train row 3"
        in capsys.readouterr().err
    )


def test_each_set_has_its_own_distance_from_the_teacher(project):
    keys = {
        "steps": 0,
        "mopd.steps": 1,
        "mopd.prompts": 6,
        "mopd.rollouts": 2,
        "rollout.max_prompt_tokens": 16,
    }
    keys |= {"teacher.model": project.plain(), "reward": "none", "mopd.optimizer.name": "adamw"}

    def first(workdir, **held_out):
        return mimo_jax.train(mimo_jax.load_config("tiny.py", keys | {"data.eval": held_out}), workdir)[0]

    both, one = first("both", a=questions(2, 0), b=questions(3, 0)), first("one", b=questions(3, 0))
    for name in ("reverse_kl", "reverse_kl_error"):
        assert both[f"eval/set/b/{name}"] == pytest.approx(one[f"eval/{name}"], rel=1e-3)
        assert both[f"eval/set/b/{name}"] != pytest.approx(both[f"eval/{name}"], rel=1e-3)
