"""Each evaluation's answers are stored, and the best checkpoint is kept."""

import json
import pathlib

import numpy as np
import pyarrow.json
import pytest
from support.runs import PLAIN, assert_same_run, checkpoints, rewound, run, state_bits, train, write_jsonl

import mimo_jax
from mimo_jax.checkpoint import store

# Of the four held-out tasks, so many pass at each step.
SCRIPTED = """
PASSING = [4, 1, 3, 2, 3, 0, 1]

def scripted(completions, trainer_state, **_):
    return [float(place < len(completions) * PASSING[trainer_state.global_step] // 4)
            for place in range(len(completions))]

def noise(completions, **_):
    return [float(completion[-1]["content"].count("7")) + len(completion[-1]["content"]) / 16
            for completion in completions]
"""
FLAGS = (
    "--config.data.eval=my data/test.csv",
    "--config.eval.every=1",
    "--config.eval.n=2",
    "--config.reward=scripted.py:noise,scripted.py:scripted",
    "--config.check=scripted",
    "--config.checkpoint.every=3",
    "--config.checkpoint.keep=1",
)


@pytest.fixture
def scripted(project):
    pathlib.Path("scripted.py").write_text(SCRIPTED)


def test_the_stored_answers_give_the_logged_metrics(project):
    workdir = project.recipe()
    evaluations = [row for row in mimo_jax.read_metrics(workdir) if "eval/reward" in row]
    names = [f"{row['stage']}-{row['step']:06d}.jsonl" for row in evaluations]
    assert len(names) > 2 and sorted(names) == sorted(path.name for path in (workdir / "evals").iterdir())
    questions = [line.split(",") for line in pathlib.Path("my data/test.csv").read_text().splitlines()[1:]]
    tasks = set()
    for row, name in zip(evaluations, names, strict=True):
        answers = pyarrow.json.read_json(workdir / "evals" / name).to_pylist()
        assert [answer["answer"] for answer in answers] == [pair[1] for pair in questions for _ in range(2)]
        assert all(pair[0] in answer["prompt"] for pair, answer in zip(questions, answers[::2], strict=True))
        for answer in answers:
            text = answer["completion"]
            assert answer["reward"] == answer["scores"]["sevens"] == text.count("7") + len(text) / 16
        assert np.mean([answer["reward"] for answer in answers]) == pytest.approx(row["eval/reward"])
        assert np.mean([answer["passed"] for answer in answers]) == row["eval/pass_rate"]
        tasks |= {answer["task"] for answer in answers}
    assert len(tasks) == 4


def test_the_best_checkpoint_is_saved_kept_and_named(scripted):
    train("run", *FLAGS, "--config.steps=6")
    rates = [row["eval/pass_rate"] for row in mimo_jax.read_metrics("run") if "eval/pass_rate" in row]
    assert rates == [1, 0.25, 0.75, 0.5, 0.75, 0, 0.25]
    # Step 0 is the model that the run began with, and step 4 only equals step 2.
    assert checkpoints("run") == ["rl:2", "rl:6"]
    assert store.find_checkpoint("run@best").step == 2
    train("short", *FLAGS, "--config.steps=2")
    assert state_bits("run@best") == state_bits("short")

    train(resumed := rewound("run", "rl:2"), *FLAGS, "--config.steps=3")
    assert sorted(path.name for path in pathlib.Path(resumed, "evals").iterdir())[-1] == "rl-000003.jsonl"
    train(resumed, *FLAGS, "--config.steps=6")
    assert_same_run(resumed, "run")

    # A fork's rates are its own, though they are lower than the one that it starts with.
    train("fork", *FLAGS, "--config.steps=3", "--from=run@best")
    assert store.find_checkpoint("fork@best").step == 3
    (change,) = mimo_jax.compare("fork@2", "fork").overall
    assert (change.a, change.b) == (0.75, 0.5)
    train("fork", *FLAGS, "--config.steps=3", "--from=run@best")

    result = run("sample", "--model=run@best", "--prompt=12", "--max_new_tokens=3")
    assert result.status == 0 and "rl:2" in result.err and "75.0%" in result.err
    assert result.out == run("sample", "--model=run@2", "--prompt=12", "--max_new_tokens=3").out


def test_a_new_best_displaces_no_periodic_checkpoint_and_neither_a_tie_nor_damage_displaces_it(scripted):
    flags = (*FLAGS, "--config.checkpoint.keep=2")
    train("odd", *flags, "--config.checkpoint.every=0", "--config.steps=1")
    train("odd", *flags, "--config.checkpoint.every=0", "--config.steps=3")
    assert checkpoints("odd") == ["rl:1", "rl:2", "rl:3"]
    train("odd", *flags, "--config.steps=4")  # This saves a step that equals the best.
    assert checkpoints("odd") == ["rl:2", "rl:3", "rl:4"] and store.find_checkpoint("odd@best").step == 2

    state = pathlib.Path("odd/checkpoints/rl/2/state.json")
    whole = state.read_bytes()
    state.write_bytes(whole[:-1])
    assert "rl:2 is damaged" in run("export", "--model=odd@best", "--out=x").error
    train("odd", *flags, "--config.steps=6")
    state.write_bytes(whole)
    assert store.find_checkpoint("odd@best").step == 2


@pytest.mark.parametrize(("saves", "kept"), [(False, ["rl:2"]), (True, ["rl:1", "rl:2"])])
def test_a_former_best_stays_only_if_a_loop_of_ones_own_has_saved_it_too(scripted, saves, kept):
    keys = dict(flag.removeprefix("--config.").split("=") for flag in FLAGS)
    with mimo_jax.open_run(mimo_jax.load_config("tiny.py", keys), "own") as own:
        for _ in range(2):
            own.end_step(own.advantage(own.reward(own.sample(3))))
            own.evaluate()
            if saves and own.step == 1:
                own.save()
    assert checkpoints("own") == kept


def test_a_run_that_has_no_best_says_why(scripted, project):
    assert (
        "none has a held-out pass rate" in run("export", f"--model={project.plain()}@best", "--out=x").error
    )
    train("run", *FLAGS, "--config.steps=3", "--noconfig.checkpoint.keep_best", config=PLAIN)
    assert checkpoints("run") == ["rl:3"]
    assert "did best at rl:2" in run("export", "--model=run@best", "--out=x").error
    train("run", *FLAGS, "--config.steps=3", "--config.checkpoint.keep_best=true")
    assert "did best at rl:2" in run("export", "--model=run@best", "--out=x").error
    train("run", *FLAGS, "--config.steps=4")
    assert store.find_checkpoint("run@best").step == 4  # It equals the one that is gone.
    assert json.loads(pathlib.Path("run/evals/rl-000002.jsonl").read_text().splitlines()[0])["passed"]


def test_without_a_pass_rate_sft_keeps_its_least_held_out_loss(project):
    # Both answers begin alike, so the held-out loss first falls and then rises.
    for name, answer in (("seen", "1111"), ("unseen", "1122")):
        write_jsonl(f"{name}.jsonl", [{"prompt": "5", "completion": answer}])
    flags = ["--config.data.transcripts=seen.jsonl", "--config.data.eval_transcripts=unseen.jsonl"]
    flags += ["--config.sft.steps=12", "--config.sft.eval_every=1", "--config.sft.batch=2"]
    flags += ["--config.sft.optimizer.name=adamw", "--config.sft.optimizer.learning_rate=5e-3"]
    flags += ["--config.checkpoint.every=0", "--config.checkpoint.keep=1"]
    train("run", *flags, "--config.steps=0")
    losses = {row["step"]: row["eval/loss"] for row in mimo_jax.read_metrics("run") if "eval/loss" in row}
    best = min(losses, key=losses.get)
    assert 1 < best < 12 and checkpoints("run") == [f"sft:{best}", "sft:12"]
    assert f"sft:{best}, chosen for its held-out loss" in run("export", "--model=run@best", "--out=x").err

    train("recipe", *flags, "--config.steps=1")  # RL has another aim, and no figure to choose by.
    assert "has no best" in run("export", "--model=recipe@best", "--out=y").error
