"""What docs/experiments.md offers beside Eq. 1, in whole runs."""

import json
import pathlib
import re
import sys

import numpy as np
import pytest
from support.runs import PLAIN, arrays, assert_same_run, rewound, run, train

import mimo_jax
from mimo_jax.checkpoint import huggingface
from mimo_jax.plugins import load_module
from mimo_jax.report.metrics import read_metrics

GUIDE = pathlib.Path(__file__).parents[2] / "docs/experiments.md"


def test_the_guides_loss_advantage_and_optimizer_run(project):
    code, command = re.search(r"```python\n(.*?)```\s*```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL).groups()
    pathlib.Path("guide.py").write_text(code)
    given = [flag.replace("ideas.py", "guide.py") for flag in command.split() if flag.startswith("--config.")]
    assert len(given) == 3
    train("own", *given)
    first, second = mimo_jax.read_metrics("own")
    assert first["pull"] < 1e-10 and 0 < first["rewarded"] < 1 and second["grad_norm"] > 0
    assert {s.advantage for sample in mimo_jax.read_rollouts("own", 1) for s in sample.sequences} <= {
        -1,
        0,
        1,
    }
    moved = arrays("own@2", "policy")["final_norm.scale"] - arrays("own@1", "policy")["final_norm.scale"]
    np.testing.assert_allclose(np.abs(moved), 1e-3, rtol=1e-3)  # Lion moves each weight by the whole rate.


@pytest.mark.slow
def test_lora_with_ppo_epochs_and_a_kl_term_resumes_and_exports_merged(project):
    keys = {"model.source": project.plain(), "model.lora.rank": 2, "loss": "ppo", "kl_weight": 0.1}
    keys |= {"minibatches": 3, "epochs": 2, "optimizer.learning_rate": 1e-2, "optimizer.schedule": "linear"}
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    train("lora", *flags)
    first, second = mimo_jax.read_metrics("lora")
    assert max(first["logprob_gap"], second["logprob_gap"]) < 1e-5 < first["kl"] < second["kl"]
    assert first["clip_ratio/high_mean"] + first["clip_ratio/low_mean"] > 0
    assert second["learning_rate"] == pytest.approx(1e-2 * (1 - np.arange(6, 12).mean() / 12))
    train(again := rewound("lora", "rl:1"), *flags)
    assert_same_run(again, "lora")

    base, adapter = arrays("plain", "policy"), arrays("lora", "adapter")
    for item in ("policy", "reference"):
        np.testing.assert_equal(arrays("lora", item), base)
    assert all("lora_" in name or "count" in name for name in arrays("lora", "optimizer"))
    mimo_jax.export("lora", "merged")
    merged = huggingface.read_params("merged", huggingface.read_card("merged").config)
    name = "layers.global_dense.ffn.up.kernel"
    change = 16 * adapter[f"{name}.lora_a"] @ adapter[f"{name}.lora_b"]
    assert np.abs(change).max() > 1e-2
    np.testing.assert_allclose(
        merged["layers"]["global_dense"]["ffn"]["up"]["kernel"], base[name] + change, atol=1e-6
    )

    # A fork keeps the reference in another type too.
    for origin, dtype in (("lora", "bfloat16"), ("bfloat16", "float32")):
        train(dtype, f"--from={origin}", *flags, f"--config.model.dtype={dtype}")
        kept = arrays(dtype, "reference")[name]
        assert kept.dtype == dtype and np.array_equal(kept, base[name].astype("bfloat16"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["minibatches=4"], "at most rollout.prompts=3"),
        (["ppo.dual=1"], "ppo.dual must be above 1"),
        (["model.lora.rank=2", "optimizer.name=muown"], "set optimizer.name=adamw"),
        (["model.lora.rank=2", "model.lora.targets=experts"], "the model has none"),
        (["log.wandb=mine"], "pip install 'mimo-jax[wandb]'"),
        (["log.sinks=json:dumps"], "must be a subclass of mimo_jax.report.sink.Sink"),
    ],
)
def test_mistakes(project, flags, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert message in run("train", PLAIN, "--workdir=w", *(f"--config.{flag}" for flag in flags)).error


def test_a_sink_of_ones_own_follows_a_run_across_restarts(project):
    pathlib.Path("sink.py").write_text(
        """
from mimo_jax.report.sink import Sink

calls = []

class Recorder(Sink):
    def start(self, rows): calls.append(("start", rows))
    def write(self, row): calls.append(("write", row))
    def close(self, failed): calls.append(("close", failed))
"""
    )
    for steps in (1, 2):
        train("w", "--config.log.sinks=sink.py:Recorder", f"--config.steps={steps}")
    calls, rows = load_module("sink.py").calls, read_metrics("w")
    kept = calls.index(("close", False)) - 1
    assert 0 < kept < len(rows)
    assert calls == [
        *[("start", []), *[("write", row) for row in rows[:kept]], ("close", False)],
        *[("start", rows[:kept]), *[("write", row) for row in rows[kept:]], ("close", False)],
    ]


@pytest.mark.oracle
def test_wandb_gets_one_run_across_restarts(project, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(pathlib.Path("wandb home").absolute()))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    for steps in (1, 2):
        train("w", "--config.log.wandb=team/mine", f"--config.steps={steps}")
    wandb.teardown()
    runs, rewards = set(), {}
    for file in pathlib.Path("w/wandb").glob("offline-run-*/*.wandb"):
        content, at = file.read_bytes(), 7  # A LevelDB log, here of one block: headers have seven bytes.
        while at < len(content):
            size = int.from_bytes(content[at + 4 : at + 6], "little")
            record, at = Record.FromString(content[at + 7 : at + 7 + size]), at + 7 + size
            if record.HasField("run"):
                runs.add((record.run.entity, record.run.project, record.run.run_id))
            if row := {"".join(x.nested_key) or x.key: json.loads(x.value_json) for x in record.history.item}:
                rewards[row["rl/step"]] = row["rl/reward"]
    assert runs == {("team", "mine", json.loads(pathlib.Path("w/config.json").read_text())["id"])}
    assert rewards == {row["step"]: row["reward"] for row in mimo_jax.read_metrics("w")} and len(rewards) == 2
