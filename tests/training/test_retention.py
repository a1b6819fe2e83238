"""A resume keeps what the run has kept, unless the command itself asks for less."""

import json
import pathlib

import pytest
from support import runs

import mimo_jax
from mimo_jax.config.files import overridden_keys
from mimo_jax.sections import to_json
from mimo_jax.training import retention

KEEP, EVERY, ROLLOUTS = "checkpoint.keep", "checkpoint.keep_every", "log.keep_rollouts"


def in_a_file(key, value):
    section, name = key.split(".")
    return {section: {name: value}}


@pytest.mark.parametrize(
    ("key", "stored", "file", "flag", "expected"),
    [
        (KEEP, 10, 2, (), 10),
        (KEEP, 10, 3, (), 10),
        (KEEP, 1, 2, (), 1),
        (KEEP, 3, 10, (), 10),
        (KEEP, 10, 2, [2], 2),  # A flag counts, though it only repeats the default.
        (EVERY, 10, None, (), 10),
        (EVERY, 10, 15, (), 10),
        (EVERY, 10, 5, (), 5),
        (EVERY, None, 7, (), 7),
        (EVERY, 10, None, ["None"], None),
        ("checkpoint.keep_best", True, False, (), True),
        ("checkpoint.keep_best", True, False, ["false"], False),
        (ROLLOUTS, None, 250, (), None),
        (ROLLOUTS, None, 900, (), None),
        (ROLLOUTS, 900, 250, (), 900),
        (ROLLOUTS, 5, None, (), None),
        (ROLLOUTS, None, 250, ["5"], 5),
    ],
)
def test_only_an_override_keeps_less(key, stored, file, flag, expected):
    config = mimo_jax.load_config(mimo_jax.load_config(in_a_file(key, file), {key: flag[0]} if flag else {}))
    run = to_json(mimo_jax.load_config(in_a_file(key, stored)))
    found = retention.with_own_retention(config, run, overridden_keys(config))
    assert found == mimo_jax.load_config(in_a_file(key, expected))


def test_a_later_run_is_named_by_its_own_flag_or_by_one_that_it_inherits():
    file = {"then": {"heir": {"steps": 1}, "own": {"steps": 1, "checkpoint": {"keep": 5}}}}
    config = mimo_jax.load_config(file, {KEEP: 1, f"then.own.{EVERY}": 4})
    named = {
        name: retention.named_for_later_run(config, name, overridden_keys(config)) for name in file["then"]
    }
    assert named == {"heir": {KEEP}, "own": {EVERY}}


def test_a_forgotten_flag_deletes_nothing_in_any_run_of_a_recipe(project):
    later, folders = "--config.then.next.steps=3", ("run", "run/then/next")
    runs.train("run", later, "--config.steps=4", f"--config.{KEEP}=10")
    assert "Keeping the run's own checkpoint.keep=10" in runs.train("run", later, "--config.steps=4").err
    mimo_jax.train(mimo_jax.load_config("tiny.py", {"steps": 4, "then.next.steps": 4}), "run")
    for folder in folders:
        assert runs.checkpoints(folder) == ["rl:1", "rl:2", "rl:3", "rl:4"]
        assert (
            json.loads(pathlib.Path(folder, "config.json").read_text())["config"]["checkpoint"]["keep"] == 10
        )
    runs.train("run", "--config.then.next.steps=4", "--config.steps=4", f"--config.{KEEP}=2")
    assert [runs.checkpoints(folder) for folder in folders] == [["rl:3", "rl:4"]] * 2


def test_a_fork_has_its_own_retention_and_leaves_the_other_runs_alone(project):
    before = runs.files(project.plain())
    runs.train("fork", "--from=plain@1", "--config.steps=3", f"--config.{KEEP}=10")
    runs.train("fork", "--from=plain@1", "--config.steps=4")
    assert runs.checkpoints("fork") == ["rl:1", "rl:2", "rl:3", "rl:4"] and runs.files("plain") == before
