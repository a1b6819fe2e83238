"""A program that follows a release's docs keeps working. The docs are the release's own, from its archive."""

import pathlib
import pkgutil
import re
import shlex
import shutil

import jax
import numpy as np
import pyarrow.json
import pytest
from jax.experimental.pallas import tpu as pltpu
from support import runs, servers

import mimo_jax
from mimo_jax.cli import main


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", pathlib.Path("docs", page).read_text("utf-8"), re.DOTALL)


def execute(code, **names):
    exec(code, names)
    return names


def pages():
    return [page.name for page in pathlib.Path("docs").iterdir()]


def test_every_example_has_a_test_below(release):
    counts = {page.removesuffix(".md"): len(blocks(page)) for page in pages() if blocks(page)}
    once, twice = (
        ("commands", "data", "models", "workdir"),
        ("configuration", "kernels", "optimizers", "rewards"),
    )
    assert counts == dict.fromkeys(once, 1) | dict.fromkeys(twice, 2)


@pytest.mark.slow
def test_training_and_sampling(release, capsys):
    """With the archive's small config in place of nano."""
    names = execute(blocks("commands.md")[0].replace('"nano"', '"tiny.py"'))
    assert names["rows"][-1]["step"] == 2
    assert capsys.readouterr().out.endswith(names["completion"]["text"] + "\n")


def test_a_config_file(release):
    pathlib.Path("mine.py").write_text(blocks("configuration.md")[0])
    pathlib.Path("style.py").write_text("def brevity(completions, **_):\n    return [1.0] * len(completions)")
    servers.write_random_model(model := pathlib.Path("model"))
    config = mimo_jax.load_config("mine.py", {"model.source": str(model), "rollout.max_new_tokens": 8})
    assert config.rollout.group_size == 16 and "1.2" in str(mimo_jax.dry_run(config))


def test_a_loss_an_optimizer_and_rewards_of_ones_own(release):
    code = blocks("configuration.md")[1], blocks("optimizers.md")[1], blocks("rewards.md")[1]
    pathlib.Path("own.py").write_text("\n".join(code))
    keys = {"loss": "own.py:reinforce", "optimizer.name": "own.py:lion", "steps": 3}
    keys["reward"] = "own.py:style,own.py:compute_score,ideas.py:sevens"
    rows = mimo_jax.train(mimo_jax.load_config("tiny.py", keys), "fork", fork_from="run@2")
    (row,) = [row for row in rows if "grad_norm" in row]
    assert row["grad_norm"] > 0 and row["rewards/style/mean"] == 0 and "rewards/compute_score/mean" in row


def test_loading_tasks(release):
    """With a file in place of the hub's data set."""
    pathlib.Path("rows.csv").write_text("body,gold\n6*7?,42\n")
    (task,) = execute(blocks("data.md")[0].replace("openai/gsm8k:test", "test.csv"))["tasks"]
    assert (task.prompt[-1]["content"], task.answer) == ("6*7?", "42")


def test_scoring_a_rollout(release):
    runs.write_jsonl("train.jsonl", [{"question": "8*9?", "answer": "72"}])
    (score,) = execute(blocks("rewards.md")[0].replace("reward.score(", "scores = reward.score("))["scores"]
    assert score.reward == 1


def test_copying_a_model(release):
    servers.write_random_model(
        pathlib.Path("HuggingFaceTB/SmolLM2-135M-Instruct")
    )  # A folder wins over the hub.
    names = execute(blocks("models.md")[0])
    assert names["hf"].read_card("smollm2-copy").config == names["card"].config


def test_reading_rollouts(release):
    """With pyarrow, which the example offers in place of pandas."""
    shutil.copytree("run", "DIR")
    for kind in ("jsonl", "npz"):
        shutil.copy(f"DIR/rollouts/000002.{kind}", f"DIR/rollouts/000012.{kind}")
    names = execute(blocks("workdir.md")[0].replace(", lines=True", ""), pandas=pyarrow.json)
    assert len(names["table"]) == sum(len(sample.sequences) for sample in names["samples"]) == 12


def test_muown_on_ones_own_model(release):
    updates = execute(blocks("optimizers.md")[0])["updates"]
    assert all(0 < np.abs(update).max() < 0.1 for update in updates.values())


def test_the_kernels(release):
    rng = np.random.default_rng(0)
    q, k, v, k0, v0 = (jax.numpy.float32(rng.normal(size=(1, 8, 1, 16))) for _ in range(5))
    ids, sinks = np.zeros((1, 8), np.int32), np.zeros(1, np.float32)
    attention, rounding = blocks("kernels.md")
    with pltpu.force_tpu_interpret_mode():
        out = execute(attention, q=q, k=k, v=v, k0=k0, v0=v0, ids=ids, ids0=ids, sinks=sinks)["out"]
        rounded = execute(rounding, w=jax.numpy.full((32, 8), 1.4))["rounded"]
    assert out.shape == v.shape and np.isfinite(out).all() and (rounded == 1.5).all()


def test_the_names_that_the_text_shows_exist(release):
    text = "".join(pathlib.Path("docs", page).read_text("utf-8") for page in pages())
    names = {*re.findall(r"`(mimo_jax\.[\w.]+)", text), *(f"mimo_jax.{name}" for name in release["names"])}
    names |= {f"mimo_jax.optim.{name}" for name in ("carry_row_state", "row_state", "with_row_state", "muon")}
    names |= {"mimo_jax.data.tokenizer.Tokenizer.characters", "mimo_jax.checkpoint.huggingface.write_card"}
    names |= {"mimo_jax.data.tasks.fingerprint", "mimo_jax.data.stream.TaskStream"}
    assert all(pkgutil.resolve_name(name) for name in names)


def test_its_commands_flags_and_keys_are_understood(release):
    shell = "".join(block for page in pages() for block in blocks(page, "sh")).replace("\\\n", " ")
    lines = [line for line in re.findall(r"mimo-jax (.*)", shell) if not re.search(r"\[--|=C\b", line)]
    assert len(lines) > 8
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        call = main._parse(name, main._COMMANDS[name], words)
        if name == "train":
            mimo_jax.load_config(call.flags["config"], call.overrides)
    for name, flags in release["flags"].items():
        assert set(flags) <= main._flags_of(name).keys()
    for every_key in release["configs"].values():
        mimo_jax.load_config(every_key)
