"""`train --workdir=DIR` takes the config from the workdir, and runs no code that only the workdir names."""

import json
import pathlib
import re
import shlex
import tomllib

import pytest
from support.runs import assert_same_run, run, state_bits, train
from support.shipped import CONFIGS, shipped

import mimo_jax
from mimo_jax.sections import to_json
from mimo_jax.training.workdir import object_keys

REWARD = "--config.reward=ideas.py:sevens"
TRAP = "import pathlib\npathlib.Path('sprung').touch()\n"


def stored(config, folder):
    """As much of a workdir as says what its run is."""
    run = {"format_version": 1, "config": to_json(config) | {"then": {}}, "from_python": object_keys(config)}
    (folder / "config.json").write_text(json.dumps(run | {"later_runs": to_json(config.later_runs)}))
    return folder


def named_in(error):
    words = shlex.split(str(error).partition("; run: ")[2])
    assert words[:2] == ["mimo-jax", "train"]
    return words[1:]


@pytest.mark.parametrize("spec", [*shipped()])
def test_each_shipped_config_comes_back_the_same(spec, tmp_path):
    config, overrides = mimo_jax.load_config(spec), {}
    try:
        mimo_jax.workdir_config(stored(config, tmp_path))
    except mimo_jax.UserError as error:
        overrides = dict(word.removeprefix("--config.").split("=", 1) for word in named_in(error)[2:])
    assert to_json(mimo_jax.workdir_config(tmp_path, overrides)) == to_json(config)


def test_an_override_reaches_the_sources_and_the_later_runs_that_inherit_the_key(tmp_path):
    sources = {"a": {"share": 2}, "b": {"agent": {"concurrency": 3}}}
    later = {
        "x": {"steps": 2, "agent": {"max_turns": 5}},
        "y": {"sources": {"b": {"agent": {"concurrency": 64}}}},
    }
    written, overrides = {"sources": sources, "then": later}, {"agent.concurrency": 7, "steps": 9}
    found = mimo_jax.workdir_config(stored(mimo_jax.load_config(written), tmp_path), overrides)
    assert found == mimo_jax.load_config(written, overrides)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, "trap.py:f") for key in ("reward", "loss", "advantage", "aggregation", "rollout.filter")),
        *((key, "trap.py:f") for key in ("env.name", "agent.function", "judge.name", "sandbox.name")),
        *((key, ["trap.py:f"]) for key in ("log.sinks", "agent.harnesses", "agent.eval_harnesses")),
        *((key, "trap:f") for key in ("sft.optimizer.name", "penalties.text.rule", "sources.data.reward")),
        ("reward", ["number", ["trap.py:f", 0.5]]),
        ("then.model.sources.model.reward", "number, trap.py:f*2"),
        ("agent.command", "echo 'it is'"),
        ("sandbox.name", "unsafe_host"),
        ("pool.address", "elsewhere"),
        ("log.wandb", "their-team/project"),
        ("sandbox.mounts", ["/home"]),
        ("env.options.chromium", "/home/program"),
    ],
)
def test_what_would_act_must_be_named(key, value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("trap.py").write_text(TRAP)
    needs = {
        "pool.address": {"pool": {"backend": "ray"}},
        "env.options.chromium": {"env": {"name": "visual"}},
    }
    base = needs.get(key, {})
    config = mimo_jax.load_config(base, {key: value})
    words = named_in(run("train", f"--workdir={stored(config, tmp_path)}").error)
    assert [word.partition("=")[0] for word in words] == ["train", "--workdir", f"--config.{key}"]
    assert not pathlib.Path("sprung").exists()
    assert to_json(mimo_jax.workdir_config(tmp_path, {key: words[2].partition("=")[2]})) == to_json(config)


def test_a_name_with_a_dot_hides_no_plug_in(tmp_path):
    config = mimo_jax.load_config({"penalties": {"a": {"rule": "trap.py:f"}, "a.rule": None}})
    error = run("train", f"--workdir={stored(config, tmp_path)}").error
    assert named_in(error)[2:] == ["--config.penalties.a.rule=trap.py:f"]


@pytest.mark.parametrize("command", ["hidden\x1b[2K\rshown", "first\nsecond", "a\u202eb"])
def test_no_command_is_offered_that_a_terminal_would_change(command, tmp_path):
    config = mimo_jax.load_config({"agent": {"command": command}})
    error = run("train", f"--workdir={stored(config, tmp_path)}").error
    assert error.isprintable() and "agent.command" in error and "run: " not in error


def test_a_judges_address_and_key_must_be_named(tmp_path):
    judge = {"name": "endpoint", "model": "m:7b", "url": "http://127.0.0.1:9/v1", "key_variable": "SECRET"}
    error = run("train", f"--workdir={stored(mimo_jax.load_config({'judge': judge}), tmp_path)}").error
    assert named_in(error)[2:] == [f"--config.judge.{key}={judge[key]}" for key in ("url", "key_variable")]


def test_the_command_in_the_error_resumes_and_forks_as_the_config_file_does(project):
    train(expected := project.plain("expected"), "--config.steps=3")
    words = named_in(run("train", f"--workdir={project.plain('my run')}", "--config.steps=3").error)
    assert words == ["train", "--workdir=my run", REWARD, "--config.steps=3"]
    assert run(*words).status == 0
    assert_same_run("my run", expected)

    assert run(*named_in(run("train", "--from=my run@2", "--workdir=fork").error)).status == 0
    assert state_bits("fork") == state_bits(expected)


def test_a_function_is_not_taken_for_the_built_in_of_its_name(project):
    def exact(completions, **_):
        return [len(completion[-1]["content"]) + str(completion).count("7") for completion in completions]

    later = {"then.more.steps": 1, "then.more.seed": 5}
    mimo_jax.train(mimo_jax.load_config("tiny.py", {"reward": exact, "steps": 1, **later}), "run")
    assert "the Python objects that were its reward;" in run("train", "--workdir=run").error
    config = mimo_jax.workdir_config("run", {"reward": exact, "then.more.steps": 2})
    assert config.later_runs["more"].seed == 5
    mimo_jax.train(config, "run")
    assert mimo_jax.read_metrics("run/then/more")[-1]["step"] == 2
    later = "run/then/more"
    with pytest.raises(mimo_jax.UserError, match="to go on with DIR/then/NAME, give --workdir=DIR"):
        mimo_jax.train(mimo_jax.workdir_config(later, {"reward": exact, "steps": 3}), later)


def test_a_folder_without_a_run_needs_a_config(tmp_path):
    assert re.search("needs --config.* holds no run", run("train", f"--workdir={tmp_path}").error)


def test_the_version_is_the_projects():
    version = tomllib.loads((CONFIGS.parent / "pyproject.toml").read_text())["project"]["version"]
    assert run("--version").out == f"mimo-jax {version}\n"
