"""Runs and ablations whose data is in memory."""

import json
import pathlib
import pickle

import pyarrow
import pytest
from support import runs

import mimo_jax
from mimo_jax import UserError
from mimo_jax.training.setup import prepare


def file_rows(path="my data/train@1.jsonl"):
    with open(path) as file:
        return [*map(json.loads, file)]


def test_a_run_on_rows_is_the_run_on_their_file_and_resumes_only_on_them(project):
    def train(data, steps):
        return mimo_jax.train(mimo_jax.load_config("tiny.py", {"data.train": data, "steps": steps}), "run")

    train(rows := file_rows(), 1)
    stored = json.loads(pathlib.Path("run/config.json").read_text())["config"]["data"]["train"]
    assert stored.startswith("<7 rows in memory")
    with pytest.raises(UserError, match=r"the content of data\.train changed"):
        train([*rows[:-1], rows[-1] | {"answer": "0"}], 2)
    train(pyarrow.Table.from_pylist(rows), 2)
    assert runs.state_bits("run") == runs.state_bits(project.plain())
    train("my data/train@1.jsonl", 2)


def test_a_dry_run_reads_transcripts_and_held_out_rows(project):
    transcripts = [{"prompt": row["question"], "completion": row["answer"]} for row in file_rows()]
    keys = {"data.train": file_rows(), "data.eval": [{"question": "12"}], "sft.steps": 1}
    keys |= {"data.transcripts": transcripts[:3], "data.eval_transcripts": transcripts[3:]}
    shown = mimo_jax.dry_run(mimo_jax.load_config("tiny.py", keys))
    assert (shown["rows"], shown["transcripts"]) == ({"train": 7, "eval": 1}, 3)


def test_an_ablations_arms_share_a_stage_only_on_equal_rows(project):
    def arm(rows, rate):
        return {"data.train": pyarrow.Table.from_pylist(rows), "optimizer.learning_rate": rate}

    rows = file_rows()
    arms = {"a": arm(rows, 0.1), "b": arm(rows, 0.2), "c": arm(rows[::-1], 0.1), "d": arm(rows[::-1], 0.2)}
    ablation = mimo_jax.Ablation("tiny.py", arms, {"sft.steps": 1}, seeds=[0])
    cells = mimo_jax.ablate(ablation, "out", dry_run=True)["cells"]
    assert sum(cell["name"].startswith("shared/sft") for cell in cells) == 2
    assert all(cell["command"] is None and "in memory" in cell["why_no_command"] for cell in cells)


def test_other_hosts_and_actors_are_sent_no_rows(project):
    keys = {
        "data.train": [{"question": "1", "note": "private"}],
        "pretrain.text": [["private"]],
        "sources.a": {},
    }
    setup = prepare(config := mimo_jax.load_config("tiny.py", keys))
    assert b"private" in pickle.dumps(config) and setup.config == config
    assert b"private" not in pickle.dumps((setup.config, setup.sources["a"].config))


def test_pre_training_on_rows_learns_the_tokenizer_and_the_tokens_of_their_files(project):
    texts = [[pathlib.Path("a.txt").read_text()], file_rows("b.jsonl")]
    held, filed = (prepare(mimo_jax.load_config("tiny.py:text", x)) for x in ({"pretrain.text": texts}, {}))
    assert held.tokenizer.digest == filed.tokenizer.digest and held.hashes == filed.hashes
