import contextlib
import json
import pathlib

import openai
import pytest
from support import runs
from support.servers import random_model  # noqa: F401

import mimo_jax
from mimo_jax.checkpoint.sources import ModelSource
from mimo_jax.loaded.model import LoadedModel

DATA = "my data/test.csv"
SEVENS = {"reward": "ideas.py:sevens", "n": 3, "seed": 5}


def read(file):
    return [json.loads(line) for line in pathlib.Path(file).read_text().splitlines()]


def test_named_sets_are_reported_apart_and_their_answers_stored(project):
    rows = [{"question": "7171"}, {"question": "12"}]
    found = mimo_jax.evaluate(project.plain(), {"file": DATA, "rows": rows}, out="new/a.jsonl", **SEVENS)
    answers = read("new/a.jsonl")
    assert [answer["set"] for answer in answers] == ["file"] * 12 + ["rows"] * 6
    assert all(answer["passed"] == ("7" in answer["completion"]) for answer in answers)
    assert found["rows"]["pass_rate"] == sum(answer["passed"] for answer in answers[12:]) / 6
    texts = mimo_jax.sample("plain", rows, n=3, seed=5, max_new_tokens=6, top_p=0.9)
    assert [answer["completion"] for answer in answers[12:]] == [row["text"] for row in texts]
    assert mimo_jax.evaluate("plain", DATA, out="new/a.jsonl", **SEVENS) == found["file"]
    assert [answer["set"] for answer in read("new/a.jsonl")] == [None] * 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": DATA}, "something other than answers"),
        ({"out": "my data"}, "is not a file"),
        ({"out": "a.txt/answers.jsonl"}, "a.txt/answers.jsonl"),
        ({"out": "page.html"}, "name it page.jsonl"),
        ({"out": "table.parquet"}, "name it table.jsonl"),
        ({"out": "link.jsonl", "data": {"a": DATA, "b": []}}, "the set named 'b': .* no rows"),
        ({"out": "new.jsonl", "against": "absent"}, "no such folder"),
        ({"out": "new.jsonl", "data": {"a": DATA, "b": "absent.csv"}}, "absent.csv"),
        ({"data": {}}, "give each set of tasks a name"),
    ],
)
def test_a_mistake_is_found_before_any_work_and_changes_no_file(project, monkeypatch, options, message):
    project.plain()
    pathlib.Path("earlier.jsonl").touch()
    (link := pathlib.Path("link.jsonl")).symlink_to("earlier.jsonl")
    before = runs.files(".")
    monkeypatch.setattr(ModelSource, "weights", lambda *_: pytest.fail("the model was loaded"))
    with pytest.raises(mimo_jax.UserError, match=message):
        mimo_jax.evaluate("plain", **{"data": DATA, "reward": "exact"} | options)
    assert runs.files(".") == before and link.is_symlink()


def test_two_models_are_compared_one_at_a_time_with_the_runs_settings(project, monkeypatch):
    mimo_jax.export(project.recipe(), "folder")
    events, weights, release = [], ModelSource.weights, LoadedModel.release
    monkeypatch.setattr(ModelSource, "weights", lambda *x: (events.append("load"), weights(*x))[1])
    monkeypatch.setattr(LoadedModel, "release", lambda self: (events.append("free"), release(self)))
    found = mimo_jax.evaluate("folder", DATA, against=project.plain(), out="both.jsonl", **SEVENS)
    assert events == ["load", "free"] * 2
    assert found["against"] == mimo_jax.evaluate("plain", DATA, **SEVENS)
    assert found["model"] == mimo_jax.evaluate("folder", DATA, max_new_tokens=6, top_p=0.9, **SEVENS)
    for side, file in (("model", "both.jsonl"), ("against", "both.against.jsonl")):
        assert sum(answer["passed"] for answer in read(file)) / 12 == found[side]["pass_rate"]
    gain = found["model"]["pass_rate"] - found["against"]["pass_rate"]
    assert gain and found["comparison"]["overall"][0]["difference"] == pytest.approx(gain)
    assert "folder" in pathlib.Path("both.html").read_text()

    with mimo_jax.load_model("plain") as baseline:
        assert mimo_jax.evaluate("folder", DATA, against=baseline, **SEVENS) == found


def talk_until_full(messages, base_url, api_key):
    with (
        contextlib.suppress(openai.BadRequestError),
        openai.OpenAI(base_url=base_url, api_key=api_key) as client,
    ):
        for _ in range(12):
            reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message
            messages = [*messages, {"role": "assistant", "content": reply.content}, messages[0]]
    return {"reward": 1.0}


@pytest.mark.slow
def test_an_agent_has_the_configs_room_on_a_loaded_model_too(random_model):  # noqa: F811
    rollout = {"max_prompt_tokens": 24, "max_new_tokens": 4}
    config = {"agent": {"function": f"{__file__}:talk_until_full"}, "rollout": rollout}
    found = mimo_jax.load_model(random_model).evaluate([{"question": "a"}], config=config)
    assert 1 < found["agent/turns"] < 8
    assert found == mimo_jax.evaluate(random_model, [{"question": "a"}], config=config)
