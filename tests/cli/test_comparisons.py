"""`eval` and `report` compare models and runs, and keep the answers."""

import json
import pathlib

import numpy as np
from support import runs

EVAL = ("eval", "--reward=ideas.py:sevens", "--n=3")
DATA = "--data=my data/test.csv"


def answers(path):
    return [json.loads(line) for line in pathlib.Path(path).read_text().splitlines()]


def test_eval_and_report_give_the_same_paired_difference(project):
    model = project.recipe()
    flags = (f"--model={model}", f"--against={model}@sft", DATA, "--out=new.jsonl", "--pass_reward=0.3")
    result = runs.run(*EVAL, *flags)
    (found,) = result.rows
    a, b = (np.mean([row["passed"] for row in answers(file)]) for file in ("new.against.jsonl", "new.jsonl"))
    assert (found["against"]["pass_rate"], found["model"]["pass_rate"]) == (a, b)
    assert answers("new.against.jsonl") != answers("new.jsonl") and "95% interval" in result.err
    (difference,) = found["comparison"]["overall"]
    np.testing.assert_allclose(difference["difference"], b - a, atol=1e-12)

    plain = runs.run("report", "new.against.jsonl", "new.jsonl", "--out=page.html")
    assert plain.out == "page.html\n" and "95% interval" in plain.err
    whole = json.loads(runs.run("report", "new.against.jsonl", "new.jsonl", "--json").out)
    assert whole["comparisons"][0]["overall"] == [difference] and pathlib.Path(whole["path"]).exists()


def test_named_sets_are_reported_apart_and_a_file_keeps_its_name(project):
    model = f"--model={project.plain()}"
    pathlib.Path("split=test.csv").write_text(pathlib.Path("my data/test.csv").read_text())
    (alone,) = runs.run(*EVAL, model, "--data=split=test.csv").rows
    (both,) = runs.run(*EVAL, model, "--data=small=my data/test.csv", "--data=big=my data/train@1.jsonl").rows
    assert both["small"] == alone and both["big"]["tasks"] == 7
    for second in (DATA, "--data=small=split=test.csv"):
        assert "a name of its own" in runs.run(*EVAL, model, "--data=small=a.csv", second).error


def test_the_flag_mesh_reaches_the_model(project):
    runs.write_jsonl("tokens.jsonl", [{"tokens": [3, 5, 6, 7]}])
    score = ("score", f"--model={project.plain()}", "--input=tokens.jsonl")
    one, two = (runs.run(*score, *mesh).rows[0]["logprobs"] for mesh in ((), ("--mesh=fsdp=2",)))
    np.testing.assert_allclose(one, two, atol=1e-5)
    assert "whole numbers" in runs.run(*score, "--mesh=fsdp=two").error
    assert "999" in runs.run(*score, "--mesh=fsdp=999").error
