"""The commands on a Qwen3-MoE folder, as a user runs them."""

import dataclasses
import json
import pathlib

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from support import runs
from support.models import QWEN3_MOE, random_params

import mimo_jax
from mimo_jax.checkpoint import huggingface as hf
from mimo_jax.data.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

FROM_BASE = ("model.source=base", "model.architecture=None", "model.alphabet=")
ROUTER = "layers/global_moe/ffn/router/kernel"


@pytest.fixture
def base(project):
    tokenizer = Tokenizer.characters("0123456789")
    config = dataclasses.replace(QWEN3_MOE, vocab_size=tokenizer.vocab_size)
    hf.export(hf.ModelCard(config, tokenizer, (tokenizer.eos_id,)), params := random_params(config), "base")
    return config, params


def train(workdir, *keys):
    runs.train(workdir, *(f"--config.{key}" for key in (*FROM_BASE, *keys)))
    return [row for row in mimo_jax.read_metrics(workdir) if "loss" in row]


def unchanged(workdir, config, before):
    """Exports the run, and returns the paths of the weights that it has left as they were."""
    assert runs.run("export", f"--model={workdir}", "--out=trained").status == 0
    assert json.loads(pathlib.Path("trained/config.json").read_text())["model_type"] == "qwen3_moe"
    before, after = (flatten_dict(tree, sep="/") for tree in (before, hf.read_params("trained", config)))
    return {path for path in before if np.array_equal(before[path], after[path])}


def test_grpo_has_the_samplers_logprobs_and_is_the_same_with_experts_on_four_devices(base):
    alone, split = train("alone", "log.expert_statistics=True"), train("split", "mesh.expert=4")
    # This is reported only for a batch with routes, and is 0 only if they are the sampler's.
    assert [row["experts/rerouted"] for row in alone] == [0, 0]
    assert len(split) == 2 and all(row["logprob_gap"] < 1e-5 for row in alone + split)
    for key in ("reward", "grad_norm", "experts/load_cv"):
        assert [row[key] for row in split] == pytest.approx([row[key] for row in alone], rel=1e-4)
    assert unchanged("split", *base) == {ROUTER}


def test_lora_adapts_attention_the_dense_layer_and_the_experts(base):
    rows = train("run", "model.lora.rank=2")
    assert len(rows) == 2 and all(row["logprob_gap"] < 1e-5 for row in rows)
    norms = {path for path in flatten_dict(base[1], sep="/") if path.endswith("scale")}
    assert unchanged("run", *base) == {ROUTER, "embedding", "head", *norms}


def test_pretraining_balances_the_router_by_its_loss_alone(base):
    keys = ("steps=2", "batch=2", "length=16", "text=digits.txt", "mtp_weight=0")
    pathlib.Path("digits.txt").write_text("3141592653" * 30)
    rows = train("run", "steps=0", *(f"pretrain.{key}" for key in keys))
    assert len(rows) == 2
    for row in rows:
        assert row["loss"] - row["cross_entropy"] == pytest.approx(
            1e-3 * row["experts/balance_loss"], rel=0.01
        )
        assert row["experts/balance_loss"] > 1 and row["router_update"] > 0
