"""What a user stored with a release opens whole."""

import json
import pathlib
import shutil

import numpy as np
import pytest
from support import runs

import mimo_jax
from mimo_jax.checkpoint import huggingface, lazy, store
from mimo_jax.config.stored import changed_keys


@pytest.mark.parametrize("stage", ["sft", "draft", "rl"])
def test_each_checkpoint_gives_the_releases_scores(release, stage):
    for found, expected in zip(
        mimo_jax.score(f"run@{stage}", release["rows"]), release["scores"][stage], strict=True
    ):
        np.testing.assert_allclose(found["logprobs"], expected["logprobs"], atol=1e-5)


@pytest.mark.parametrize("draft", [False, True])
def test_it_samples_the_releases_tokens(release, draft):
    (found,) = mimo_jax.sample("run", [{"question": "314"}], temperature=0, max_new_tokens=6, draft=draft)
    assert found["tokens"] == release["greedy"][0]["tokens"]


def test_an_export_reads_the_same_arrays(release):
    head = lazy.lazy_params(store.find_checkpoint("run"), "policy")["embedding"][(slice(None),)]
    np.testing.assert_array_equal(head, runs.arrays("run", "policy")["embedding"])


def test_its_records_and_its_card_are_read(release):
    lines = [json.loads(line) for line in pathlib.Path("run/rollouts/000002.jsonl").read_text().splitlines()]
    sequences = [sequence for group in mimo_jax.read_rollouts("run", 2) for sequence in group.sequences]
    assert [(s.text, s.reward, s.advantage) for s in sequences] == [
        (line["completion"], line["reward"], line["advantage"]) for line in lines
    ]
    assert [context.routes.tolist() for s in sequences for context in s.contexts] == release["routes"]
    assert len(mimo_jax.read_metrics("run")) == 9
    assert sequences[0].text in pathlib.Path(mimo_jax.write_report(["run"])).read_text()
    card = huggingface.read_card("run/model")
    assert (card.config.moe.experts, card.config.window_attention.window) == (3, 4)
    assert card.tokenizer.decode(card.tokenizer.encode("314")) == "314" and card.stop_tokens


def test_it_resumes_as_the_release_would_and_keeps_all_its_rollouts(release):
    before = runs.files("run/checkpoints") | runs.files("run/rollouts")
    rows = mimo_jax.train(mimo_jax.load_config("tiny.py", {"steps": 3}), "run")
    assert [[g.index, g.task.origin] for g in mimo_jax.read_rollouts("run", 3)] == release["tasks of step 3"]
    for name in ("step", "clip_shift", "learning_rate"):
        assert rows[-2][name] == pytest.approx(release["step 3"][name])
    assert rows[-2]["logprob_gap"] < 1e-4 and rows[-2]["grad_norm"] > 0
    assert runs.checkpoints("run") == ["sft:2", "draft:2", "rl:2", "rl:3"]
    assert {int(x) for name, x in runs.arrays("run", "optimizer").items() if "count" in name} == {3}
    assert before.items() <= (runs.files("run/checkpoints") | runs.files("run/rollouts")).items()
    assert json.loads(pathlib.Path("run/config.json").read_text())["config"]["log"]["keep_rollouts"] is None


def test_its_own_config_opens_and_it_names_its_best(release):
    config = mimo_jax.workdir_config("run", {"reward": "exact,ideas.py:sevens*0.5"})
    assert not changed_keys(json.loads(pathlib.Path("run/config.json").read_text())["config"], config)
    rows = [row for row in mimo_jax.read_metrics("run") if row["step"] and "eval/pass_rate" in row]
    best = max(rows, key=lambda row: row["eval/pass_rate"])
    assert store.find_checkpoint("run@best").place == f"{best['stage']}:{best['step']}"


def test_a_change_to_its_data_is_still_refused(release):
    rows = pathlib.Path("train.jsonl")
    rows.write_text(rows.read_text().replace('"system": "9"', '"system": "8"'))
    assert "content of data.train changed" in runs.run("train", "--config=tiny.py", "--workdir=run").error


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sft", "draft"])
def test_it_resumes_within_an_earlier_stage(release, stage):
    for later in {"sft": ("draft", "rl"), "draft": ("rl",)}[stage]:
        shutil.rmtree(f"run/checkpoints/{later}")
    runs.train("run", f"--config.{stage}.steps=3", config="--config=tiny.py")
    assert (
        store.find_checkpoint(f"run@{stage}:3").state["progress"]["stage"]["ledgers"]["main"]["taken"] == 12
    )
    assert runs.checkpoints("run")[-1] == "rl:2"


def test_a_run_of_a_shipped_config_resumes_under_the_same_name(release):
    upgrade_steps = {"grpo:report": {"rollout.staleness": 0}}
    for name, stored in release["configs"].items():
        assert not changed_keys(stored, mimo_jax.load_config(name, upgrade_steps.get(name))), name
