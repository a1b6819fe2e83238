"""Xiaomi's general and web rows through `train`, with a model that picks one of two calls."""

import dataclasses
import json
import shutil

import pyarrow
import pytest
from pyarrow import parquet
from support import xiaomi_rows
from support.chats import chat_tokenizer
from support.endpoints import fenced_texts, ruling, scripted_endpoint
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
MENU, DRAFT = (
    f"<tool_call><function=bash><parameter=command>mkdir dist; echo {word} >dist/index.html</parameter>"
    "</function></tool_call>"
    for word in ("Menu", "Draft")
)
CONFIG = """
import mimo_jax

def get_config():
    config = mimo_jax.default_config()
    config.model.update(dtype="float32")
    config.rollout.update(prompts=1, group_size=4, max_new_tokens=4, max_prompt_tokens=3072, filter="none")
    config.agent.max_turns = config.steps = 1
    config.optimizer.name = "adamw"
    return config
"""


def write_model(folder, calls):
    tokenizer, params = chat_tokenizer(words=calls), random_params(MODEL)
    params["final_norm"]["scale"][:], params["head"] = 1, 0 * params["head"]
    followers = {"<|assistant|>": calls} | {call: ["<|end|>"] for call in calls}
    for place, (word, after) in enumerate(followers.items()):
        (token,), ids = tokenizer.encode(word), [tokenizer.encode(each)[0] for each in after]
        params["embedding"][token, place], params["head"][ids, place] = 30, 5
    huggingface.export(huggingface.ModelCard(MODEL, tokenizer, (tokenizer.eos_id,)), params, folder)
    return tokenizer


def rule(body):
    """Passes every item and every page, and prefers a menu to a draft."""
    if not body["messages"][1:]:
        return "1"
    _, *pages = fenced_texts(body)
    return ruling(body, [9 if "Menu" in page else 1 for page in pages] if pages[1:] else True)


@pytest.mark.slow
@pytest.mark.usefixtures("sandboxes")
def test_both_kinds_of_row_train(tmp_path, monkeypatch):
    if not any(map(shutil.which, browser.PROGRAMS)):
        pytest.skip("Chromium is not installed")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.py").write_text(CONFIG)
    xiaomi_rows.write_task_folder(tmp_path / "general/envs/fine-7", (xiaomi_rows.RULE, xiaomi_rows.JUDGED))
    parquet.write_table(pyarrow.Table.from_pylist([xiaomi_rows.general_row()]), "general/train.parquet")
    write_jsonl("webdev.jsonl", [xiaomi_rows.webdev_row()])

    def earned(environment, data, calls):
        tokenizer = write_model(model := tmp_path / "models" / environment, calls)
        flags = ["--config=config.py", f"--config.env.name={environment}", f"--config.data.train={data}"]
        flags += [
            "--config.judge.name=endpoint",
            "--config.judge.model=wise",
            f"--config.judge.url={judge.url}",
        ]
        flags += ["--config.env.options.seconds=120"] * (environment == "visual")
        trained = run("train", f"--workdir=runs/{environment}", f"--config.model.source={model}", *flags)
        assert trained.status == 0, trained.err
        [group] = mimo_jax.read_rollouts(f"runs/{environment}", 1)
        return {(tokenizer.decode(x.generated[0].tokens[:1]), x.reward) for x in group.sequences}

    with scripted_endpoint(rule) as judge:
        assert earned("general", "general/train.parquet", [CHARGE, MENU]) == {(CHARGE, 1), (MENU, 0)}
        assert earned("visual", "webdev.jsonl", [MENU, DRAFT]) == {(MENU, 1), (DRAFT, 0.5)}
    assert json.dumps(judge.requests[-1]).count("data:image/png") == 2
