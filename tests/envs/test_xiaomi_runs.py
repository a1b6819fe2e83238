"""Xiaomi's general and web rows through `train` and `eval`, with a model that picks one of two calls."""

import dataclasses
import json
import shutil

import pyarrow
import pytest
from pyarrow import parquet
from support import xiaomi_rows
from support.chats import chat_tokenizer
from support.endpoints import ruling, scripted_endpoint
from support.models import MIMO, random_params
from support.runs import run, write_jsonl
from support.sandboxes import sandboxes  # noqa: F401

import mimo_jax
from mimo_jax.checkpoint import huggingface
from mimo_jax.envs.visual import browser

MODEL = dataclasses.replace(MIMO, vocab_size=128, layers=("global_dense",), max_positions=4096)
CHARGE = (
    "<tool_call><function=mcp__loans__charge><parameter=book>7</parameter>"
    "<parameter=amount>2</parameter></function></tool_call>"
)
BUILD = (
    "<tool_call><function=bash><parameter=command>mkdir dist; echo Menu >dist/index.html</parameter>"
    "</function></tool_call>"
)
CONFIG = """
import mimo_jax

def get_config():
    config = mimo_jax.default_config()
    config.model.update(source="model", dtype="float32")
    config.rollout.update(prompts=1, group_size=4, max_new_tokens=4, max_prompt_tokens=3072, filter="none")
    config.agent.max_turns = config.steps = 1
    config.optimizer.name = "adamw"
    return config
"""


def write_model(folder):
    tokenizer, params = chat_tokenizer(words=[CHARGE, BUILD]), random_params(MODEL)
    params["final_norm"]["scale"][:], params["head"] = 1, 0 * params["head"]
    followers = {"<|assistant|>": [CHARGE, BUILD], CHARGE: ["<|end|>"], BUILD: ["<|end|>"]}
    for place, (word, after) in enumerate(followers.items()):
        (token,), ids = tokenizer.encode(word), [tokenizer.encode(each)[0] for each in after]
        params["embedding"][token, place], params["head"][ids, place] = 30, 5
    huggingface.export(huggingface.ModelCard(MODEL, tokenizer, (tokenizer.eos_id,)), params, folder)
    return tokenizer


@pytest.mark.slow
@pytest.mark.usefixtures("sandboxes")
def test_both_kinds_of_row_train_and_evaluate(tmp_path, monkeypatch):
    if not any(map(shutil.which, browser.PROGRAMS)):
        pytest.skip("Chromium is not installed")
    monkeypatch.chdir(tmp_path)
    tokenizer = write_model(tmp_path / "model")
    (tmp_path / "config.py").write_text(CONFIG)
    xiaomi_rows.write_task_folder(tmp_path / "general/envs/fine-7", (xiaomi_rows.RULE, xiaomi_rows.JUDGED))
    parquet.write_table(pyarrow.Table.from_pylist([xiaomi_rows.general_row()]), "general/train.parquet")
    write_jsonl("webdev.jsonl", [xiaomi_rows.webdev_row()])

    with scripted_endpoint(lambda body: ruling(body, True) if body["messages"][1:] else "1") as judge:
        flags = ["--config=config.py", "--config.judge.name=endpoint", "--config.judge.model=wise"]
        flags.append(f"--config.judge.url={judge.url}")
        general = "--config.env.name=general", "--config.data.train=general/train.parquet"
        trained = run("train", "--workdir=run", *flags, *general)
        assert trained.status == 0, trained.err
        visual = "--config.env.name=visual", "--config.env.options.seconds=120", "--data=webdev.jsonl"
        evaluated = run("eval", "--model=model", "--n=4", "--temperature=1", *flags, *visual)
        assert evaluated.status == 0, evaluated.err

    [group] = mimo_jax.read_rollouts("run", 1)
    earned = {(tokenizer.decode(x.generated[0].tokens[:1]), x.reward) for x in group.sequences}
    assert earned == {(CHARGE, 1), (BUILD, 0)}
    metrics = json.loads(evaluated.out)
    assert 0 < metrics["pass_rate"] == metrics["reward"] < 1 and metrics["failure_ratio"] == 0
    assert "data:image/png" in json.dumps(judge.requests[-1]) and "Menu" in json.dumps(judge.requests[-1])
