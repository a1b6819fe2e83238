"""MTP through a whole recipe: with SFT, on the answers, and then on RL's rollouts in FP8."""

import dataclasses
import itertools
import json
import shutil
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from support import reference, runs
from support.drafters import mtp_hidden, pointer_probs, random_drafter
from support.models import MIMO, random_params

import mimo_jax
from mimo_jax.checkpoint.sources import open_model
from mimo_jax.data.packing import BatchShape, pack
from mimo_jax.losses.drafts import DraftLoss, JointLoss, apart, draft_examples, joined, next_token_examples
from mimo_jax.model.backbone import Backbone, head_matrix
from mimo_jax.model.drafter import DrafterConfig, make_drafter
from mimo_jax.model.execution import Execution
from mimo_jax.rl.types import Context, Segment
from mimo_jax.sampling.state import Weights
from mimo_jax.stages import answers
from mimo_jax.training.setup import prepare


def test_the_joint_loss_and_its_slope_are_the_references():
    model = dataclasses.replace(MIMO, layers=("global_dense",), moe=None)
    config, rng = DrafterConfig("mtp", block=3, window=5, vocabulary=30), np.random.default_rng(0)
    weights = Weights(random_params(model), random_drafter(config, model))
    turns = [(rng.integers(43, size=given), rng.integers(43, size=new)) for given, new in [(1, 9), (4, 3)]]

    def expected(backbone, drafter):
        plain, drafts = [], []  # Each draft's weight, and its loss.
        for given, new in turns:
            tokens = np.concatenate([given, new])
            full, known = reference.forward(model, backbone, tokens), weights.drafter["tokens"].tolist()
            plain += [
                -np.log(reference.softmax(full.logits[s - 1])[tokens[s]])
                for s in range(len(given), len(tokens))
            ]
            for depth in range(2):
                inputs = (backbone["embedding"][tokens], full.streams[:, -1])
                probs = reference.softmax(
                    mtp_hidden(config, model, drafter, depth, *inputs) @ drafter["head"].T
                )
                for s in range(len(given) + depth, len(tokens)):
                    loss = -np.log(probs[s - 1, known.index(tokens[s])]) if tokens[s] in known else 0
                    drafts.append((np.exp(-depth / 2), loss))
        shares, losses = np.transpose(drafts)
        assert 0 in losses
        return np.mean(plain) + 0.3 * np.average(losses, weights=shares)

    contexts = [Context((Segment(given), Segment(new, generated=True))) for given, new in turns]
    (batch,) = pack(next_token_examples(contexts, config, 2.0), BatchShape(1, 16, 16, 43, False))
    objective = JointLoss(Backbone(model), make_drafter(config, model, Execution()), 0.3)
    (loss, _), grads = jax.jit(jax.value_and_grad(objective, has_aux=True))(joined(weights), None, batch)
    assert loss == pytest.approx(expected(*weights), rel=1e-5)

    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), weights)
    ends = [expected(*jax.tree.map(lambda x, d, h=h: x + h * d, weights, direction)) for h in (1e-6, -1e-6)]
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, apart(grads), direction)))
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-3)


def test_a_pointers_loss_is_its_distance_from_the_policys_likeliest_tokens():
    model = dataclasses.replace(MIMO, layers=("global_dense",) * 2, moe=None)
    config = DrafterConfig("pointer", block=3, window=5, vocabulary=30, tap_layers=(0, 1))
    weights, rng = Weights(random_params(model), random_drafter(config, model)), np.random.default_rng(0)
    turns = [(rng.integers(3, size=given), rng.integers(3, size=new)) for given, new in [(1, 9), (4, 3)]]
    drafts = []  # Each one's weight, its chance of being accepted, and its cross-entropy.
    for given, new in turns:
        tokens = np.concatenate([given, new])
        policy = reference.softmax(reference.forward(model, weights.backbone, tokens).logits)
        for rank in range(2):
            for last in range(len(given) - 1 + rank, len(tokens) - 1):
                p = np.where(policy[last] >= np.sort(policy[last])[-32], policy[last], 0)
                q = pointer_probs(config, model, weights, tokens[: last + 1], last - rank)
                drafts.append((np.exp(-rank / 2), np.minimum(p, q).sum(), -p @ np.log(q + 1e-7)))
    accepted, cross_entropy = np.average(drafts, axis=0, weights=np.array(drafts)[:, 0])[1:]

    contexts = [Context((Segment(given), Segment(new, generated=True))) for given, new in turns]
    (batch,) = pack(draft_examples(contexts, config, 9, 2.0, rng), BatchShape(1, 16, 16, 43, False))
    objective = DraftLoss(Backbone(model), make_drafter(config, model, Execution()))
    loss, stats = jax.jit(objective)(weights.drafter, weights.backbone, batch)
    assert stats["draft/acceptance"] == pytest.approx(accepted, rel=1e-4)
    assert loss == pytest.approx(1 - accepted + 0.1 * cross_entropy, rel=1e-4)


@pytest.mark.slow
def test_every_stage_trains_the_drafter_but_not_its_vocabulary(project):
    workdir = project.drafting()
    stages = [
        runs.arrays(f"{workdir}@{place}", "drafter") for place in ("sft:1", "sft:2", "draft", "rl:1", "rl:2")
    ]
    tokens = prepare(mimo_jax.load_config("tiny.py:drafting")).draft_tokens()
    for before, after in itertools.pairwise(stages):
        assert [name for name in after if np.array_equal(before[name], after[name])] == ["tokens"]
        assert after["tokens"].tolist() == tokens.tolist()
    np.testing.assert_equal(*(runs.arrays(f"{workdir}@{stage}", "policy") for stage in ("sft", "draft")))
    rows = [row for row in mimo_jax.read_metrics(workdir) if row["stage"] == "rl"]
    assert all(row["logprob_gap"] < 1e-4 < row["draft/grad_norm"] for row in rows)


@pytest.mark.slow
def test_a_pointer_starts_from_the_policys_head_and_learns_in_minibatches(project):
    keys = ("sft.steps=0", "steps=0", "draft.model.kind=pointer", "draft.optimizer.learning_rate=0")
    runs.train("run", *(f"--config.{key}" for key in (*keys, "draft.minibatches=2")), config=runs.DRAFTING)
    policy, drafter = (runs.arrays("run@draft", item) for item in ("policy", "drafter"))
    np.testing.assert_equal(drafter["head"], head_matrix(policy)[drafter["tokens"].astype(int)])
    assert open_model("run").checkpoint.state["progress"]["updates"] == 2


@pytest.mark.slow
def test_a_pointer_goes_on_learning_in_rl_and_resumes_exactly(project):
    keys = ("sft.steps=0", "draft.model.kind=pointer", "draft.model.vocabulary=2", "draft.minibatches=2")
    flags = [f"--config.{key}" for key in keys]
    runs.train("run", *flags, config=runs.DRAFTING)
    rows = [row for row in mimo_jax.read_metrics("run") if row["stage"] == "rl"]
    assert len(rows) == 2 and all(row["logprob_gap"] < 1e-4 < row["draft/grad_norm"] for row in rows)
    runs.train(again := runs.rewound("run", "rl:1"), *flags, config=runs.DRAFTING)
    runs.assert_same_run(again, "run")


def test_the_rows_answers_are_encoded_once_for_all_stages(project):
    with mock.patch.object(answers, "transcript_for", wraps=answers.transcript_for) as encode:
        assert mimo_jax.dry_run("tiny.py:drafting")["rows"]["train"] == encode.call_count == 7


def test_a_vocabulary_has_the_stop_token_and_the_most_frequent_others(project):
    runs.write_jsonl("few.jsonl", [{"question": "77", "answer": "9995"}, {"question": "7", "answer": "95"}])
    keys = {"data.train": "few.jsonl", "data.prompt_format": "text", "draft.model.vocabulary": 3}
    setup = prepare(mimo_jax.load_config("tiny.py:drafting", keys))
    assert setup.draft_tokens().tolist() == sorted([setup.tokenizer.eos_id, *setup.tokenizer.encode("79")])


@pytest.mark.slow
def test_training_the_drafter_online_leaves_the_policys_update_as_it_is(project):
    workdir, off = project.drafting(), ("--config.online_draft.batch=0", "--config.steps=1")
    runs.train("frozen", f"--from={workdir}@draft", *off, config=runs.DRAFTING)
    for item in ("policy", "optimizer"):
        np.testing.assert_equal(runs.arrays("frozen@rl:1", item), runs.arrays(f"{workdir}@rl:1", item))
    np.testing.assert_equal(runs.arrays("frozen@rl:1", "drafter"), runs.arrays(f"{workdir}@draft", "drafter"))
    # A fork may turn it on again, and then starts the drafter's optimizer afresh.
    runs.train("thawed", "--from=frozen", config=runs.DRAFTING)
    assert mimo_jax.read_metrics("thawed")[-1]["draft/grad_norm"] > 0


@pytest.mark.parametrize("lost", [["rl/2"], ["rl", "draft", "sft/2"]], ids=["rl", "sft"])
@pytest.mark.slow
def test_resuming_is_exact(project, lost):
    workdir = project.drafting("again")
    for folder in lost:
        shutil.rmtree(workdir / "checkpoints" / folder)
    runs.train(workdir, config=runs.DRAFTING)
    runs.assert_same_run(workdir, project.drafting())


@pytest.mark.slow
def test_sampling_with_an_fp8_drafter_changes_no_greedy_token(project):
    runs.write_jsonl("in.jsonl", [{"prompt": "31415"}])
    command = ("sample", f"--model={project.drafting()}", "--input=in.jsonl", "--temperature=0")
    ways = ([], ["--draft", "--draft_fp8"], ["--draft=auto", "--draft_fp8"])
    plain, fixed, automatic = (runs.run(*command, *flags).rows[0]["tokens"] for flags in ways)
    assert plain == fixed == automatic
    assert "add --draft" in runs.run(*command, "--draft_fp8").error


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["draft.model.block=5"], "block must be 2 to 4 for MTP"),
        (["draft.model.kind=eagle"], "dflash"),
        (["draft.model.vocabulary=17"], "over the model's 16 tokens"),
        (["draft.model.kind=pointer"], "set sft.draft_weight=0"),
        (["draft.model.kind=pointer", "draft.model.vocabulary=None"], "set for a pointer"),
        (["draft.minibatches=5"], "at most the batch of 4"),
        (["draft.steps=0", "sft.draft_weight=0"], "this run has none"),
    ],
)
def test_mistakes_are_named(project, keys, message):
    assert message in runs.run("train", runs.DRAFTING, "--dry_run", *(f"--config.{k}" for k in keys)).error


@pytest.mark.oracle
def test_the_benchmark_runs_every_arm_on_the_same_prompts(project, request, tmp_path):
    flags = [
        "--data=generated:sort",
        "--batches=2",
        "--blocks=3",
        "--repeats=2",
        f"--out={tmp_path}/out.json",
    ]
    command = [sys.executable, "-m", "experiments.speculation", f"--model={project.drafting().resolve()}"]
    subprocess.run([*command, *flags], cwd=request.config.rootpath, check=True)
    row = json.loads((tmp_path / "out.json").read_text())["rows"][-2]
    plain, again, fixed, _ = row["arms"].values()
    assert again["accepted_length"] == 1 and again["mean_length"] == plain["mean_length"]
    assert plain["accepted_length"] == plain["speed_up"]["max"] == 1 < fixed["accepted_length"] <= 3
