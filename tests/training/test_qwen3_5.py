"""The commands on a Qwen3.5 folder, as a user runs them."""

import dataclasses

import jax
import numpy as np
import pytest
from support import runs
from support.models import QWEN3_5, random_params

import mimo_jax
from mimo_jax.checkpoint import huggingface as hf
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.model.execution import Execution

pytestmark = pytest.mark.slow

FROM_BASE = ("--config.model.source=base", "--config.model.architecture=None", "--config.model.alphabet=")


@pytest.fixture
def base(project):
    tokenizer, layers = Tokenizer.characters("0123456789"), ("delta_dense", "global_dense")
    config = dataclasses.replace(QWEN3_5, vocab_size=tokenizer.vocab_size, layers=layers)
    hf.export(hf.ModelCard(config, tokenizer, (tokenizer.eos_id,)), params := random_params(config), "base")
    return config, params


@pytest.mark.parametrize(
    ("flags", "gap"),
    [
        pytest.param(("model.dtype=float32", "mesh.fsdp=2", "mesh.tensor=2"), 1e-5, id="float32 on a mesh"),
        pytest.param(("model.dtype=bfloat16",), 1e-3, id="bfloat16"),
        # Only the CPU kernels round alike in sampler and trainer. This is bfloat16's spacing.
        pytest.param(("model.dtype=bfloat16", "model.kernels=xla"), 2**-7, id="bfloat16 in XLA"),
    ],
)
def test_grpo_with_muown_trains_every_parameter_on_the_samplers_own_logprobs(base, flags, gap):
    config, before = base
    if flags == ("model.dtype=bfloat16",) and Execution().backend(jax.numpy.bfloat16).name != "native":
        pytest.skip("the CPU kernels need a CPU and a C++ compiler")
    runs.train("run", *FROM_BASE, "--config.optimizer.name=muown", *(f"--config.{flag}" for flag in flags))
    gaps = [row["logprob_gap"] for row in mimo_jax.read_metrics("run")]
    assert len(gaps) == 2 and max(gaps) < gap

    assert runs.run("export", "--model=run", "--out=trained").status == 0
    assert hf.read_card("trained").config == config
    after = hf.read_params("trained", config)
    moved = jax.tree.map(lambda new, old: 0 < np.abs(new - old).max() < 0.05, after, before)
    assert all(jax.tree.leaves(moved)), moved


def test_score_agrees_with_sample(base):
    prompts, common = [[1], [3, 4, 5, 6, 7]], ("--model=base", "--input=rows.jsonl", "--dtype=float32")
    runs.write_jsonl("rows.jsonl", [{"tokens": prompt} for prompt in prompts])
    sampled = runs.run("sample", *common, "--max_new_tokens=9", "--top_p=1").rows
    runs.write_jsonl(
        "rows.jsonl", [{"tokens": p + row["tokens"]} for p, row in zip(prompts, sampled, strict=True)]
    )
    for row, scored in zip(sampled, runs.run("score", *common).rows, strict=True):
        np.testing.assert_allclose(row["logprobs"], scored["logprobs"][-len(row["tokens"]) :], atol=1e-4)


@pytest.mark.parametrize(
    ("flag", "message"), [("mesh.context=2", "would split rows"), ("draft.steps=1", "drafter")]
)
def test_context_parallelism_and_drafters_are_refused_before_anything_is_compiled(base, flag, message):
    result = runs.run("train", runs.PLAIN, "--workdir=run", *FROM_BASE, f"--config.{flag}")
    assert message in result.error and result.compiled == 0
