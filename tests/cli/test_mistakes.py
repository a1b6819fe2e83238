"""A mistake costs one line: nothing is compiled, and no workdir is left."""

import json
import pathlib

import pytest
from support import runs

from mimo_jax.cli.commands import COMMANDS

BROKEN = """
def raises(completions, **_):
    return [1 / 0]

def nan(completions, **_):
    return [float("nan")] * len(completions)

def mean(inputs):
    return inputs.logprobs.mean()

def nothing(config, learning_rate, axes):
    pass
"""
ROW = '{"question": "1", "answer": "1"}\n'
FILES = {
    "broken.py": BROKEN,
    "broken.jsonl": ROW + '{"question": "2", \n' + ROW,
    "columns.csv": "riddle;answer\n1;2\n",
    "sums.jsonl": ROW + '{"question": "1+1", "answer": "2"}',
    "bare.jsonl": '{"question": "1"}',
    "long.jsonl": ROW + json.dumps({"question": "1" * 60, "answer": "1"}),
    "essay.jsonl": ROW + json.dumps({"question": "1", "answer": "1" * 60}),
    "ids.jsonl": '{"tokens": [1]}\n{"tokens": [1, 16]}',
    "gpt/config.json": '{"model_type": "gpt2"}',
}
PRETRAINED = "--config.model.architecture=None --config.model.source="


@pytest.fixture(autouse=True)
def broken_files(project):
    pathlib.Path("gpt").mkdir()
    for name, text in FILES.items():
        pathlib.Path(name).write_text(text)


def assert_refused(command, *messages):
    result = runs.run(*command.split())
    for message in messages:
        assert message in result.error
    assert result.compiled == 0 and not pathlib.Path("out").exists()


@pytest.mark.parametrize("mode", ["--workdir=out", "--dry_run"])
@pytest.mark.parametrize(
    ("flags", "messages"),
    [
        ("--config.rollout.promts=2", ["rollout.promts", "'rollout.prompts'"]),
        ("--config.data.train=sums.jsonl", ["sums.jsonl line 2", "'+'", "model.alphabet"]),
        ("--config.model.architecture.width=0", ["model.architecture.width must be above 0"]),
        ("--config.steps=many", ["steps is 'many'"]),
        ("--config.steps=0", ["are all 0"]),
        ("--dry-run", ["did you mean 'dry_run'"]),
        ("--config.data.train=None", ["data.train is not set"]),
        ("--config.data.train=long.json", ["no such file", "long.jsonl"]),
        ("--config.data.train=generated:srt", ["did you mean 'sort'"]),
        ("--config.data.train=columns.csv", ["columns.csv", "no prompt column", "riddle"]),
        ("--config.data.eval=broken.jsonl", ["broken.jsonl line 2"]),
        ("--config.data.train=bare.jsonl --config.reward=number", ["bare.jsonl line 1 has no answer"]),
        ("--config.data.train=bare.jsonl --config.sft.steps=1", ["no answer for the sft stage"]),
        ("--config.data.train=essay.jsonl --config.sft.steps=1", ["essay.jsonl line 2", "64 tokens"]),
        ("--config.data.train=long.jsonl --config.rollout.max_prompt_tokens=9", ["line 2", "62 tokens"]),
        ("--config.data.eval=long.jsonl", ["long.jsonl line 2", "48 positions"]),
        ("--config.micro_batch.tokens=8", ["micro_batch.tokens is too small"]),
        (PRETRAINED + "gpt", ["gpt2"]),
        ("--config.model.mxfp4", ["this model has none"]),
        ("--config.mesh.fsdp=3", ["mesh.fsdp=3 does not divide the 8"]),
        ("--config.mesh.fsdp=8 --config.model.architecture.width=12", ["width of 12"]),
        ("--config.reward=numbr", ["did you mean 'number'"]),
        ("--config.reward=broken.py:raises", ["train@1.jsonl line 1", "ZeroDivisionError", "broken.py:3"]),
        ("--config.reward=broken.py:nan", ["returned nan", "train@1.jsonl line 1"]),
        ("--config.loss=broken.py:mean", ["one value for each token"]),
        ("--config.advantage=broken.py:nothing", ["must be a function of (rewards)"]),
    ],
)
def test_train(mode, flags, messages):
    assert_refused(f"train {runs.PLAIN} {mode} {flags}", *messages)


def test_train_with_a_broken_optimizer():
    result = runs.run("train", runs.PLAIN, "--workdir=out", "--config.optimizer.name=broken.py:nothing")
    assert "optax.GradientTransformation" in result.error and not pathlib.Path("out").exists()


@pytest.mark.parametrize("mode", ["--workdir=out", "--dry_run"])
def test_train_on_a_model_without_weights(project, mode):
    assert_refused(f"train {runs.PLAIN} {mode} {PRETRAINED}{project.plain()}/model", "no safetensors weights")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "did you mean 'train'"),
        ("train --config=tiny.py", "needs --workdir"),
        ("train --workdir=out", "needs --config"),
        ("train --config=sft --dry_run --config.steps=2 --config.data.transcripts=x.jsonl", "`sft.steps`"),
        ("train nano", "does not take 'nano'"),
        ("sample --model=plain", "either --prompt"),
        ("sample --model=plain --prompt=1 --n=two", "--n=two"),
        ("sample --model=plain --prompt=1 --n=0", "n must be at least 1"),
        ("sample --model=plain --prompt=1 --top_p=0", "top_p must be above 0"),
        ("sample --model=plain --prompt=1 --dtype=half", "dtype is 'half'"),
        ("sample --model=plain --prompt=1 --draft", "no drafter"),
        ("sample --model=plain --prompt=1 --config.seed=1", "no flag --config.seed"),
        ("sample --model=plain --input=long.jsonl", "long.jsonl line 2"),
        ("sample --model=plain@9 --prompt=1", "it has rl:1, rl:2"),
        ("sample --model=./nowhere --prompt=1", "no such folder"),
        ("score --model=plain --input=ids.jsonl", "ids.jsonl line 2: token 16"),
        ("eval --model=plain --data=essay.jsonl", "name the one to use with --reward"),
        ("eval --model=plain --data=essay.jsonl --reward=broken.py:nan", "returned nan"),
        ("eval --model=plain --data=columns.csv --reward=exact", "no prompt column"),
        ("export --model=gpt --out=out", "gpt2"),
        ("report", "needs one or more workdirs"),
        ("report out", "not a workdir"),
    ],
)
def test_other_commands(project, command, message):
    project.plain()
    assert_refused(command, message)


def test_the_real_process_fails_with_one_line(project):
    assert project.start("train", "--config=nano", "--config.stepz=1", "--workdir=out").wait() == 1
    expected = "mimo-jax: error: unknown config key stepz: did you mean 'steps'?\n"
    assert pathlib.Path("log").read_text() == expected


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_the_commands_and_their_flags(name):
    assert f"  {name} " in runs.run("--help").out
    flags = COMMANDS[name].required + COMMANDS[name].optional
    for asked in ([name, "--help"], ["help", name]):
        assert all(f"--{flag} " in runs.run(*asked).out for flag in flags)
