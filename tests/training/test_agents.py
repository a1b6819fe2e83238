"""Whole runs with agents: real clients, a real sampler, and the trainer's agreement with it."""

import dataclasses
import importlib.util
import itertools
import json
import pathlib
import re
import sys

import numpy as np
import pytest
from support.chats import chat_tokenizer
from support.models import MIMO, random_params
from support.runs import run, write_jsonl
from support.sandboxes import sandboxes  # noqa: F401

import mimo_jax
from mimo_jax.checkpoint import huggingface
from mimo_jax.data import packing
from mimo_jax.sampling.engine import Engine

DOCS = pathlib.Path(__file__).parents[2] / "docs"
MODEL = dataclasses.replace(MIMO, vocab_size=128, layers=("global_dense", "window_moe"), max_positions=8192)
OPEN, CLOSE = "<tool_call><function=bash><parameter=command>", "</parameter></function></tool_call>"
# Which token may follow which. The tokenizer would write "l", "s" as one token, and the template would
# begin each reply with <think></think>.
FOLLOWERS = {
    "<|assistant|>": [OPEN],
    OPEN: ["echo 1 > out", "echo 2 > out", "echo 3 > out", "l"],
    "l": ["s"],
    **dict.fromkeys(["echo 1 > out", "echo 2 > out", "echo 3 > out", "s"], (CLOSE,)),
    CLOSE: ["<|end|>"],
}
ENVIRONMENT = """
import contextlib, mimo_jax

class Out(mimo_jax.Environment):
    @contextlib.contextmanager
    def start(self, task):
        with self.sandboxes(mimo_jax.SandboxSpec(files={"out": "0"})) as workspace:
            yield mimo_jax.Episode(lambda answer: int(workspace.read("out")) / 3, workspace=workspace)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its embedding and head hold `FOLLOWERS`; random layers make each choice depend on the whole context."""
    tokenizer = chat_tokenizer(words=[OPEN, CLOSE, "ls", *FOLLOWERS[OPEN][:3]])
    params, folder = random_params(MODEL), tmp_path_factory.mktemp("model")
    params["final_norm"]["scale"][:], params["head"] = 1, 0.3 * params["head"]
    for place, (word, followers) in enumerate(FOLLOWERS.items()):
        (token,), ids = tokenizer.encode(word), [tokenizer.encode(follower)[0] for follower in followers]
        params["embedding"][token, place], params["head"][ids, place] = 30, 5
    huggingface.export(huggingface.ModelCard(MODEL, tokenizer, (tokenizer.eos_id,)), params, folder)
    return folder


def guide(page, name):
    """The block of a page of the docs that begins with the comment `# name`."""
    (block,) = re.findall(rf"```\w+\n(# {re.escape(name)}\n.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return block


def one_step(model, folder, monkeypatch, **keys):
    """Trains a step, and checks that the batch holds what the engine sampled. Returns its row and groups."""
    sampled, trained, tick, pack = {}, [], Engine.tick, packing.pack

    def watched_tick(engine, steps):
        for update in (updates := tick(engine, steps)):
            sampled.setdefault((update.ticket, update.member), []).extend(update.tokens.tolist())
        return updates

    def watched_pack(examples, shape):
        for batch in pack(examples, shape):
            trained.extend(batch.values["targets"][batch.mask].tolist())
            yield batch

    monkeypatch.setattr(Engine, "tick", watched_tick)
    monkeypatch.setattr(packing, "pack", watched_pack)
    monkeypatch.chdir(folder)
    write_jsonl("tasks.jsonl", [{"prompt": "Write 3 into out.", "answer": 3}])
    pathlib.Path("out.py").write_text(ENVIRONMENT)
    defaults = {
        "steps": 1,
        "model.source": str(model),
        "model.dtype": "float32",
        "data.train": "tasks.jsonl",
        "rollout.prompts": 1,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 8,
        "rollout.filter": "none",
        "optimizer.name": "adamw",
    }
    (row,) = mimo_jax.train(mimo_jax.load_config(mimo_jax.default_config(), defaults | keys), "run")
    samples = mimo_jax.read_rollouts("run", 1)
    turns = [turn for sample in samples for sequence in sample.sequences for turn in sequence.generated]
    assert sorted(turn.tokens.tolist() for turn in turns) == sorted(sampled.values())
    assert sorted(trained) == sorted(itertools.chain(*sampled.values()))
    assert row["logprob_gap_max"] < 1e-4 and row["failure_ratio"] == 0 and row["grad_norm"] > 0
    # Were the choices the same in every context, a wrong context would leave no gap.
    assert len({round(float(turn.logprobs[1]), 3) for turn in turns}) > len(FOLLOWERS[OPEN])
    return row, samples


@pytest.mark.slow
@pytest.mark.usefixtures("sandboxes")
def test_the_guides_openai_script_trains_on_what_was_sampled(model, tmp_path, monkeypatch):
    (tmp_path / "my_agent.py").write_text(guide("agents.md", "my_agent.py"))
    keys = {"env.name": "out.py:Out", "agent.function": "my_agent.py:solve", "agent.max_turns": 4}
    keys |= {"seed": 1, "rollout.max_prompt_tokens": 384}
    row, (sample,) = one_step(model, tmp_path, monkeypatch, **keys)
    assert (row["agent/turns"], row["agent/contexts"]) == (4, 1)
    assert [m["role"] for m in sample.sequences[0].contexts[0].messages[:3]] == ["user", "assistant", "tool"]
    assert any(len(turn.tokens) == 5 for sequence in sample.sequences for turn in sequence.generated)  # l, s


FOUR_CLIENTS = """
from support import apis
from support.chats import tool

WAYS = [(agent, stream) for agent in (apis.responses_agent, apis.messages_agent) for stream in (False, True)]

def solve(messages, base_url, api_key, workspace):
    agent, stream = WAYS.pop()
    run = lambda name, arguments: workspace.run(arguments["command"]).stdout.decode()
    agent({"base_url": base_url, "api_key": api_key}, messages, [tool("bash", command="string")], run, stream)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("sandboxes")
def test_the_responses_and_messages_apis_train_on_what_was_sampled(model, tmp_path, monkeypatch):
    (tmp_path / "my_agent.py").write_text(FOUR_CLIENTS)  # One for each rollout of the group.
    keys = {"env.name": "out.py:Out", "agent.function": "my_agent.py:solve", "agent.max_turns": 4}
    keys |= {"seed": 1, "rollout.max_prompt_tokens": 384}
    row, (sample,) = one_step(model, tmp_path, monkeypatch, **keys)
    assert (row["agent/turns"], row["agent/contexts"], row["rewards/agent/crashed/mean"]) == (4, 1, 0)
    assert any(len(turn.tokens) == 5 for sequence in sample.sequences for turn in sequence.generated)  # l, s


@pytest.mark.oracle
@pytest.mark.usefixtures("sandboxes")
def test_mini_swe_agent_trains_from_inside_the_sandbox(model, tmp_path, monkeypatch):
    if not importlib.util.find_spec("minisweagent"):
        pytest.skip("mini-swe-agent is not installed")
    config = mimo_jax.default_config()
    exec(
        guide("agents.md", "In a config file; VENV holds mini-swe-agent"),
        {"VENV": sys.prefix, "config": config},
    )
    keys = {
        "env.name": "out.py:Out",
        "agent.command": config.agent.command,
        "agent.max_turns": 3,
        "sandbox.mounts": config.sandbox.mounts,
        "sandbox.variables": dict(config.sandbox.variables),
        "rollout.max_prompt_tokens": 4088,
    }
    row, (sample,) = one_step(model, tmp_path, monkeypatch, **keys)
    assert (row["agent/turns"], row["agent/contexts"]) == (3, 1)
    for sequence in sample.sequences:  # The agent ran the commands in the workspace that was graded.
        written = re.findall(r"echo (\d) > out", json.dumps(sequence.contexts[0].messages[2:]))
        assert sequence.reward == int(["0", *written][-1]) / 3


@pytest.mark.slow
def test_the_guides_environment_trains_resumes_and_evaluates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("lock.py").write_text(code := guide("environments/README.md", "lock.py"))
    assert len(code.splitlines()) <= 35
    lines = (
        guide("environments/README.md", "Audit it, train on it, evaluate").replace("\\\n", " ").splitlines()
    )
    check, train, evaluate = (line.split()[1:] for line in lines[1:])
    quick = ["--config.sft.steps=2", "--config.eval.limit=4", "--config.rollout.filter=none"]
    quick += ["--config.rollout.prompts=2", "--config.draft.steps=1", "--config.draft.batch=2"]
    quick += ["--config.model.architecture.layers=window_moe", "--config.draft.model.layers=1"]
    quick += [f"--config.{stage}optimizer.name=adamw" for stage in ("sft.", "draft.", "")]
    for arguments in (
        check,
        *([*train, *quick, f"--config.steps={n}"] for n in (1, 2)),
        [*evaluate, "--limit=4"],
    ):
        result = run(*arguments)
        assert result.status == 0, result.err
    assert result.rows[0]["tasks"] == 4 and result.rows[0]["agent/turns"] >= 1
    rows = mimo_jax.read_metrics("runs/lock")
    assert [(row["stage"], row["step"]) for row in rows if "loss" in row] == [
        *(("sft", 1), ("sft", 2), ("draft", 1), ("rl", 1), ("rl", 2))
    ]
    assert np.max([row.get("logprob_gap", 0) for row in rows]) < 1e-4
    assert "--config" in run("eval", "--model=runs/lock", "--data=generated:locks").error
    pathlib.Path("lock.py").write_text(code + "\n# Changed.\n")
    assert "lock.py changed" in run(*train, *quick, "--config.steps=3").error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.reward=exact"], "have no effect with env.name"),
        (["--config.env.name=generl"], "'general'"),
        (["--config.env.options.colour=1"], "colour"),
        (["--config.agent.harnesses=bsh"], "'bash'"),
        (["--config.agent.function=a.py:b", "--config.agent.command=c"], "keep one"),
        (["--config.agent.max_turns=0"], "agent.max_turns must be above 0"),
        (["--config.data.train=generated:sort"], "no generated task 'sort'"),
        (["--config.data.columns=prompt=x"], "leave out data.columns"),
    ],
)
def test_mistakes_are_one_line(flags, message):
    assert message in run("train", "--config=nano_agent", "--dry_run", *flags).error


def test_without_a_sandbox_no_model_code_runs(monkeypatch):
    monkeypatch.setattr("mimo_jax.sandbox.bubblewrap.trouble", lambda: "bubblewrap is not installed")
    flags = [
        "--config.env.name=code",
        "--config.data.train=generated:tiny_functions:test",
        "--config.data.eval=generated:tiny_functions:test",
    ]
    assert "unsafe_host" in run("train", "--config=nano_agent", "--dry_run", *flags).error


@pytest.mark.slow
def test_an_agent_is_distilled_and_taught_from_its_teachers_prefixes(model, tmp_path, monkeypatch, sandboxes):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    write_jsonl("tasks.jsonl", [{"prompt": "Write 3 into out."}])
    pathlib.Path("out.py").write_text(ENVIRONMENT)
    keys = {"model.source": str(model), "model.dtype": "float32", "steps": 0, "env.name": "out.py:Out"}
    keys |= {"data.train": "tasks.jsonl", "rollout.max_new_tokens": 8, "agent.max_turns": 2}
    keys |= {"rollout.max_prompt_tokens": 1000, "agent.eval_harnesses": ["silent+xml"]}
    keys |= {"teacher.model": str(model), "teacher.rollouts": 8, "teacher.prefixes": "teacher"}
    keys |= {"distill.steps": 1, "distill.batch": 2, "mopd.steps": 1, "mopd.prompts": 4}
    keys |= {f"{stage}.optimizer.name": "adamw" for stage in ("distill", "mopd")}
    distilled, taught = mimo_jax.train(mimo_jax.load_config(mimo_jax.default_config(), keys), "run")
    rows = [*map(json.loads, pathlib.Path("run/transcripts/main/000000.jsonl").read_text().splitlines())]
    assert rows and all(row["reward"] > 0.5 and row["tools"][0]["function"]["name"] == "bash" for row in rows)
    assert all(row["messages"][0]["role"] == "system" for row in rows)  # The held-out harness has none.
    samples = mimo_jax.read_rollouts("run/mopd", 1)
    assert {sample.prompt.count("<|assistant|>") for sample in samples} == {1, 2}
    assert all(len(sequence.turns) == 1 for sample in samples for sequence in sample.sequences)
    assert distilled["grad_norm"] > 0 and taught["logprob_gap"] < 1e-4
