import datetime
import json
import pathlib
import re

import jax
import numpy as np
import pytest
from support import runs

import mimo_jax
from mimo_jax import runtime
from mimo_jax.training.learner import Learner
from mimo_jax.training.loop import Loop
from mimo_jax.training.setup import prepare
from mimo_jax.training.worker import Worker
from pallas_kernels.mxfp4 import mxfp4_qdq_reference

IDEAS = """
import jax.numpy as jnp, numpy as np, optax

def ranks(rewards):
    return np.argsort(np.argsort(rewards)) - 1.5

def no_sevens(rewards):
    return "a seven" if rewards.max() >= 1 else None

def doubled(inputs):
    return -2 * inputs.advantages * inputs.logprobs, dict.fromkeys(
        ("three", "three_max", "entropy"), jnp.full(inputs.mask.shape, 3.0)
    )

def sgd(config, learning_rate, axes):
    return optax.sgd(learning_rate)

def ones(tokens_per_group):
    return np.ones(len(tokens_per_group))

def huge(rewards):
    return 1e30 * (rewards - rewards.mean())

def zero(completions, **_):
    return [0] * len(completions)

def first_epoch_only(completions, trainer_state, **_):
    return [place * (trainer_state.epoch < 1) for place in range(len(completions))]
"""


def steps_of(workdir, stage):
    return [row for row in mimo_jax.read_metrics(workdir) if row["stage"] == stage and "seconds" in row]


def test_a_recipe_runs_its_stages_in_order(project):
    workdir = project.recipe()
    rows = mimo_jax.read_metrics(workdir)
    evaluations = [(row["stage"], row["step"]) for row in rows if "eval/pass_rate" in row]
    assert evaluations == [("sft", 2), ("rl", 0), ("rl", 2), ("rl", 4)]
    assert runs.checkpoints(workdir) == ["sft:2", "draft:8", "rl:2", "rl:4"]
    assert [row["learning_rate"] for row in steps_of(workdir, "rl")] == [
        np.float32(1e-3) * np.float32(ramp) for ramp in (1 / 3, 2 / 3, 1, 1)
    ]
    for row in steps_of(workdir, "rl"):
        assert row["logprob_gap"] < 1e-4 and row["logprob_gap_max"] < 1e-3
        assert 1 < row["draft/accepted_length"] <= row["draft/proposed_length"] + 1 and row["grad_norm"] > 0
        assert 0.85 < row["head/top_p_mass"] <= 1
        samples = mimo_jax.read_rollouts(workdir, row["step"])
        trained = [s.generated[0] for sample in samples if sample.rejection is None for s in sample.sequences]
        assert abs(row["head/entropy"] - np.concatenate([turn.entropy for turn in trained]).mean()) < 1e-4
        assert row["reward"] == np.mean([s.reward for sample in samples for s in sample.sequences])
    losses = [row["loss"] for row in steps_of(workdir, "draft")]
    assert np.mean(losses[-3:]) < np.mean(losses[:3])


def test_the_docs_list_exactly_the_metrics_that_are_written(project):
    text = (pathlib.Path(__file__).parents[2] / "docs/workdir.md").read_text()
    table = text[text.index("| Rows | Key") :].partition("\n\n")[0]
    names = [name for line in table.splitlines() for name in re.findall("`(.+?)`", line.split("|")[2])]
    patterns = [re.sub("<.+?>", ".+", name).translate(str.maketrans("{,}", "(|)")) for name in names]
    rows = [
        row
        for run in (project.recipe, project.drafting, project.text)
        for row in mimo_jax.read_metrics(run())
    ]
    written = {key for row in rows for key in row} - {"stage", "step"}
    assert [key for key in written if not any(re.fullmatch(pattern, key) for pattern in patterns)] == []
    unwritten = [pattern for pattern in patterns if not any(re.fullmatch(pattern, key) for key in written)]
    of_the_tokenizer = ["audio/error", "audio/codebook_loss"]
    of_teachers = ["reverse_kl", "clip_ratio/teacher", "groups/prefixed"]
    on_request = ["experts/(rerouted|rounding_error)"]
    of_scoring = ["time/reference", "time/reference_wait", "groups/scored_ahead", "eval/reverse_kl"]
    of_a_pointer = ["draft/acceptance"]
    of_sets = ["eval/set/.+/.+"]  # test_held_out_sets.py has them.
    assert unwritten == [*of_a_pointer, *of_the_tokenizer, *of_teachers, *on_request, *of_scoring, *of_sets]


def test_each_stage_moves_only_what_it_trains(project):
    workdir = project.recipe()
    sft, draft, rl = (runs.arrays(f"{workdir}@{stage}", "policy") for stage in ("sft", "draft", "rl"))
    np.testing.assert_equal(sft, draft)
    np.testing.assert_equal(*(runs.arrays(f"{workdir}@{stage}", "drafter") for stage in ("draft", "rl")))
    still = {name for name in rl if np.array_equal(rl[name], sft[name])}
    assert still == {name for name in rl if "router" in name} != set()


def test_muowns_rows_pass_from_sft_through_the_drafter_to_rl(project):
    workdir = project.recipe()
    sft, draft, rl = (runs.arrays(f"{workdir}@{stage}", "rows") for stage in ("sft", "draft", "rl"))
    np.testing.assert_equal(sft, draft)
    counts = [name for name in sft if name.startswith("t.")]
    assert counts and all((sft[name] == 2).all() and (rl[name] == 2 + 4).all() for name in counts)


def test_rl_samples_from_the_rounded_experts_of_the_latest_masters(project):
    """The trainer's gap is small, so it reads these too."""
    workdir = project.recipe()
    mimo_jax.export(f"{workdir}@rl:2", "rounded")
    masters = runs.arrays(f"{workdir}@rl:2", "policy")
    source = mimo_jax.checkpoint.sources.open_model("rounded")
    experts = source.masters(mimo_jax.mesh.make_mesh())["layers"]["window_moe"]["ffn"]["experts"]
    for name, rounded in experts.items():
        master = masters[f"layers.window_moe.ffn.experts.{name}"]
        np.testing.assert_array_equal(rounded, jax.jit(mxfp4_qdq_reference)(master))
        assert not np.array_equal(rounded, master)

    context = mimo_jax.read_rollouts(workdir, 3)[0].sequences[0].contexts[0]
    turn = context.segments[-1]
    sets = np.split(turn.candidates.ids, turn.candidates.offsets[1:-1])
    rows = [{"tokens": [*context.segments[0].tokens, token]} for token in sets[0]]
    logits = np.array([row["logprobs"][-1] for row in mimo_jax.score("rounded", rows)]) / 0.8
    expected = logits[sets[0] == turn.tokens[0]] - np.logaddexp.reduce(logits)
    np.testing.assert_allclose(turn.logprobs[0], expected, atol=1e-5)
    assert (turn.versions == 2).all()


def test_no_stage_compiles_after_its_first_step(project):
    # What follows a stage's last row is the next stage's warm-up.
    assert {tuple(row) for row in project.compiled_after()} == {("sft", 2), ("draft", 8), ("rl", 0)}


def test_nothing_compiles_when_the_candidate_sets_shrink(project):
    setup = prepare(
        mimo_jax.load_config("tiny.py", {"model.architecture.vocab_size": 2500, "rollout.filter": "none"})
    )
    worker = Worker(setup.config, setup.model)
    loop = Loop(Learner("rl", setup, worker))
    worker.start_state()
    _, wide = loop.train_step()
    head = worker.masters.backbone["head"]
    worker.masters.backbone["head"] = jax.device_put(np.asarray(head) * 15, head.sharding)
    with runs.compilations() as compiled:
        _, narrow = loop.train_step()
    loop.learner.close()
    assert wide["candidates/mean_size"] > 1500 and narrow["candidates/mean_size"] < 8
    assert wide["logprob_gap"] < 1e-4 and narrow["logprob_gap"] < 1e-4
    assert compiled == []


def test_plugins_from_a_file_decide_the_update(project):
    pathlib.Path("mine.py").write_text(IDEAS)
    keys = {"advantage": "ranks", "rollout.filter": "no_sevens", "loss": "doubled", "optimizer.name": "sgd"}
    overrides = {key: f"mine.py:{name}" for key, name in (keys | {"aggregation": "ones"}).items()}
    overrides |= {"rollout.prompts": 8, "rollout.slots": 12, "optimizer.clip": 0}
    rows = mimo_jax.train(mimo_jax.load_config("tiny.py", overrides), "run")

    samples = mimo_jax.read_rollouts("run", 2)
    assert {sample.rejection for sample in samples} == {None, "a seven"}
    accepted = [sample for sample in samples if sample.rejection is None]
    assert all(sorted(s.advantage for s in group.sequences) == [-1.5, -0.5, 0.5, 1.5] for group in accepted)
    loss = sum(
        -2 * s.advantage * s.generated[0].logprobs.sum() for group in accepted for s in group.sequences
    )
    np.testing.assert_allclose([rows[1]["loss"], rows[1]["three"]], [loss, 3], atol=1e-3)
    assert rows[1]["three_max"] == rows[1]["loss/entropy"] == 3 != rows[1]["entropy"]
    before, after = (runs.arrays(f"run@{step}", "policy") for step in (1, 2))
    distance = np.sqrt(sum(np.sum((after[name] - before[name]) ** 2) for name in after))
    np.testing.assert_allclose(distance, 1e-3 * rows[1]["grad_norm"], rtol=1e-3)


def test_a_gradient_that_is_not_finite_changes_nothing_and_is_reported(project):
    pathlib.Path("mine.py").write_text(IDEAS)
    flags = [f"--from={project.plain()}", "--config.advantage=mine.py:huge", "--config.steps=9"]
    result = runs.run("train", runs.PLAIN, "--workdir=run", *flags, "--config.rollout.patience=2")
    assert "rl step 3: skipped the update, since the gradient is not finite" in result.err
    assert "stopped after 2 steps in a row without an update" in result.error
    assert [(row["skipped"], row["grad_norm"]) for row in mimo_jax.read_metrics("run")] == [(1, None)] * 2
    assert runs.state_bits("run@3") == runs.state_bits("plain@2")


def test_a_run_without_signal_stops_and_says_why(project):
    pathlib.Path("mine.py").write_text(IDEAS)
    flags = ["--config.reward=mine.py:zero", "--config.steps=1000", "--config.rollout.patience=2"]
    error = runs.run("train", runs.PLAIN, "--workdir=run", *flags).error
    assert "no group carries signal" in error and "every rollout earned 0" in error
    counts = [(row["groups/sampled"], row["groups/accepted"]) for row in mimo_jax.read_metrics("run")]
    assert counts == [(3 * 4, 0)] * 2
    assert "all rewards equal" in pathlib.Path("run/report.html").read_text()


@pytest.mark.slow
def test_a_run_that_loses_its_signal_saves_before_it_stops_and_can_go_on(project):
    pathlib.Path("mine.py").write_text(IDEAS)
    flags = ["--config.reward=mine.py:first_epoch_only", "--config.steps=6", "--config.checkpoint.every=0"]
    error = runs.run("train", runs.PLAIN, "--workdir=run", *flags, "--config.rollout.patience=2").error
    assert "rl step 5: stopped after 2 steps" in error
    assert runs.checkpoints("run") == ["rl:5"]
    runs.train("run", *flags, "--config.rollout.patience=9")
    assert [row["skipped"] for row in mimo_jax.read_metrics("run")] == [0, 0, 0, 1, 1, 1]


def test_each_save_gives_freed_memory_back(project, monkeypatch):
    releases = []
    monkeypatch.setattr(runtime, "release_freed_memory", lambda: releases.append(runs.checkpoints("run")))
    runs.train("run", "--config.steps=2", "--config.checkpoint.every=1")
    assert releases == [[], ["rl:1"]]


@pytest.mark.slow
def test_a_run_that_stops_at_its_last_step_is_evaluated_by_the_next_start(project):
    pathlib.Path("mine.py").write_text(IDEAS)
    flags = ["--config.reward=mine.py:first_epoch_only", "--config.steps=5", "--config.rollout.patience=2"]
    flags += ["--config.data.eval=generated:sort:test", "--config.eval.limit=2"]
    assert "rl step 5: stopped" in runs.run("train", runs.PLAIN, "--workdir=run", *flags).error
    runs.train("run", *flags)
    assert [row["step"] for row in mimo_jax.read_metrics("run") if "eval/pass_rate" in row] == [0, 5]


def test_a_resumed_run_keeps_its_templates_date_and_its_earlier_versions(project):
    workdir = project.plain()
    record = workdir / "config.json"
    stored = json.loads(record.read_text())
    assert abs(datetime.date.fromisoformat(stored["date"]) - datetime.date.today()).days <= 1
    versions = stored["versions"] | {"jax": "0.1"}
    record.write_text(json.dumps(stored | {"date": "1999-12-31", "versions": versions}))
    (workdir / "model/chat_template.jinja").write_text("{{ strftime_now('%Y') }}{{ messages[0].content }}")
    assert "Changed since the last start: jax." in runs.train(workdir, "--config.steps=3").err
    assert all(sample.prompt.startswith("1999") for sample in mimo_jax.read_rollouts(workdir, 3))
    stored = json.loads(record.read_text())
    assert (stored["date"], stored["earlier_versions"]) == ("1999-12-31", [versions])


def test_sampling_from_a_run_uses_its_system_prompt(project):
    record = (workdir := project.plain()) / "config.json"

    def complete(**options):
        return list(mimo_jax.sample(workdir, [{"question": "12"}], max_new_tokens=6, **options))

    without, given = complete(), complete(system_prompt="7")
    stored = json.loads(record.read_text())
    stored["config"]["data"]["system_prompt"] = "7"
    record.write_text(json.dumps(stored))
    assert complete() == given != without
