import json
import pathlib

import numpy as np
import pytest
from support.runs import TEXT, arrays, assert_same_run, rewound, run, train, write_jsonl

import mimo_jax
from mimo_jax.checkpoint.sources import open_model

BIAS = "layers.global_moe.ffn.router.bias"


def rows_of(workdir, stage, key):
    return [row for row in mimo_jax.read_metrics(workdir) if row["stage"] == stage and key in row]


def test_pretraining_sums_its_three_losses_and_held_out_loss_falls(project):
    workdir = project.text()
    for row in rows_of(workdir, "pretrain", "loss"):
        terms = row["cross_entropy"] + 0.3 * row["draft/loss"] + 1e-5 * row["experts/balance_loss"]
        assert row["loss"] == pytest.approx(terms, abs=3e-6) and row["experts/balance_loss"] > 0.9
        assert row["num_tokens"] == 64 * row["step"]
    first, last = rows_of(workdir, "pretrain", "eval/loss")
    assert first["step"] == 0 and last["eval/loss"] < first["eval/loss"] - 0.3
    assert last["eval/loss"] == pytest.approx(
        0.75 * last["eval/text/1/loss"] + 0.25 * last["eval/text/2/loss"]
    )
    assert "eval/loss" in (workdir / "report.html").read_text()


def test_each_stage_steps_the_bias_by_its_own_size(project):
    workdir = project.text()
    first, last, later = (
        arrays(f"{workdir}@{at}", "policy")[BIAS] for at in ("pretrain:1", "pretrain", "midtrain:1")
    )
    assert set(np.round(first.ravel() / 1e-3, 3)) >= {-1, 1} and np.abs(first).max() == np.float32(1e-3)
    assert np.abs(later - last).max() == pytest.approx(1e-5, rel=1e-3)


def test_midtraining_switches_to_muown_rounds_experts_and_extends_the_context(project):
    workdir, found = project.text(), {}
    for stage in ("pretrain", "midtrain"):
        model = open_model(f"{workdir}@{stage}")
        config, rows = model.card.config, model.checkpoint.state["items"]["rows"]
        found[stage] = (config.max_positions, config.global_attention.rope_theta, bool(rows))
        found[stage] += (model.precision("float32").mxfp4, model.drafter.block)
    assert found == {"pretrain": (16, 1e4, False, False, 2), "midtrain": (32, 5e4, True, True, 2)}
    for stage in found:  # As a checkpoint that does not record it.
        del (model := open_model(f"{workdir}@{stage}")).checkpoint.state["progress"]["rounds_experts"]
        assert model.precision("float32").mxfp4 == (stage == "midtrain")


def test_the_held_out_loss_is_what_score_gives_for_the_end_of_the_text(project):
    workdir = project.text()
    tokenizer = open_model(workdir).card.tokenizer
    tokens = [*tokenizer.encode(pathlib.Path("a.txt").read_text()), tokenizer.eos_id]
    (scored,) = mimo_jax.score(workdir, [{"tokens": tokens[-(len(tokens) // 10) :]}])
    expected = rows_of(workdir, "midtrain", "eval/loss")[-1]["eval/text/1/loss"]
    assert -np.mean(scored["logprobs"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_it_resumes_bit_for_bit_within_a_stage_and_across_the_switch(project):
    workdir = project.text()
    train(again := rewound(workdir, "pretrain:2"), "--config.midtrain.steps=0", config=TEXT)
    train(again, config=TEXT)
    assert_same_run(again, workdir)
    pathlib.Path("a.txt").write_text("to be\n" * 99)
    assert "the content of pretrain.text changed" in run("train", TEXT, f"--workdir={again}").error


@pytest.mark.slow
def test_a_later_stage_starts_further_mtp_depths_as_copies(project):
    write_jsonl("chats.jsonl", [{"prompt": "to be", "completion": " or not"}])
    flags = {"pretrain.steps": 0, "midtrain.steps": 0, "model.source": project.text(), "draft.steps": 1}
    flags |= {"draft.model.kind": "mtp", "draft.model.block": 3, "draft.optimizer.learning_rate": 0}
    flags |= {"draft.text": "answers", "data.transcripts": "chats.jsonl", "draft.optimizer.name": "adamw"}
    train("deep", *(f"--config.{key}={value}" for key, value in flags.items()), config=TEXT)
    deep = arrays("deep", "drafter")
    for name, x in arrays("text", "drafter").items():
        np.testing.assert_array_equal(deep[name.replace("depths_0", "depths_1")], x)


def test_a_dflash_drafter_is_not_silently_replaced(project):
    flags = (f"--config.model.source={project.recipe()}", "--config.model.architecture=None")
    assert "would replace the model's DFlash" in run("train", TEXT, "--dry_run", *flags).error


def test_a_dry_run_counts_the_tokens(project):
    result = run("train", TEXT, "--dry_run")
    counts = json.loads(result.out)["text_tokens"]
    assert counts["pretrain"] == counts["midtrain"] and len(counts["pretrain"]) == 2


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("pretrain.text=a.text,b.jsonl", "pretrain.text: a.text: no such file; did you mean a.txt?"),
        ("pretrain.weights=1", "pretrain.weights is (1.0,); give a number above 0 for each of the 2 texts"),
        ("pretrain.length=17", "pretrain.length is over the model's 16 positions"),
        ("pretrain.column=body", "b.jsonl line 1 has no column 'body'"),
        ("model.architecture.vocab_size=99", "vocab_size of at least 259"),
        ("model.alphabet=abc", "model.alphabet would lose"),
        ("model.lora.rank=2", "model.lora trains only an adapter"),
    ],
)
def test_mistakes(project, flag, message):
    assert message in run("train", TEXT, "--workdir=w", f"--config.{flag}").error
    assert not pathlib.Path("w").exists()
