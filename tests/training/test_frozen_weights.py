"""Frozen weights cost no more memory than using them does, and keep every bit."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from support.programs import rl_programs
from support.runs import arrays, assert_same_run, rewound, train

import mimo_jax
from mimo_jax.checkpoint import huggingface
from mimo_jax.checkpoint.sources import open_model
from mimo_jax.model.parameters import in_float32
from mimo_jax.training.planning import memory
from mimo_jax.training.planning.phases import phases
from mimo_jax.training.worker import Worker

LORA = {"model.dtype": "bfloat16", "model.lora.rank": 2, "model.lora.targets": ("ffn",)}


def exported(project, dtype):
    mimo_jax.export(project.plain(), "base", dtype=dtype)
    return flatten_dict(huggingface.read_params("base", huggingface.read_card("base").config), sep=".")


def started(worker, config, stage):
    worker.start_stage(stage, config.stage(stage).lengths_at_limits())
    worker.start_state()
    return worker


def held_bytes(*trees):
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in jax.tree.leaves(trees)}.values())


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 2), ("float32", 4)])
def test_a_lora_run_holds_its_base_once_and_whole(project, dtype, size):
    base = exported(project, dtype)
    config = mimo_jax.load_config("tiny.py", LORA | {"model.source": "base", "kl_weight": 0.1})
    worker = started(Worker(config, open_model("base")), config, "rl")
    np.testing.assert_equal(flatten_dict(jax.device_get(in_float32(worker.masters.backbone)), sep="."), base)

    matrices = sum(x.size for name, x in base.items() if "norm" not in name)
    norms = sum(x.nbytes for name, x in base.items() if "norm" in name)
    converted = sum(x.size for name, x in base.items() if ".ffn." in name) if size == 2 else matrices
    weights = worker.masters, worker.models[None].weights
    assert held_bytes(weights) == size * matrices + norms + 2 * converted
    assert (held_bytes(weights, worker._frozen) == held_bytes(weights)) == (size == 2)  # The KL's reference.
    planned = {x.name: x.bytes for x in memory.measure(phases(worker.programs, "train"), 0)}["accumulate"]
    assert planned["masters"] + planned["compute_weights"] == held_bytes(weights)
    assert planned["accumulator"] == planned["adapter"] == 3 * 2 * (32 + 32) * 4
    assert planned["optimizer"] < 2.01 * planned["adapter"]


@pytest.mark.slow
def test_a_stage_that_trains_weights_which_the_last_one_froze_gets_them_in_float32(project):
    base = exported(project, "bfloat16")
    keys = {"model.source": "base", "model.dtype": "bfloat16", "draft.steps": 1, "draft.model.taps": 1}
    config = mimo_jax.load_config("tiny.py", keys)
    worker = Worker(config, open_model("base"))
    worker.start_stage("draft", config.stage("draft").lengths_at_limits())
    backbone = worker.masters.backbone, worker.models[None].weights.backbone
    assert held_bytes(backbone) == sum(x.size * (4 if "norm" in name else 2) for name, x in base.items())
    masters = flatten_dict(jax.device_get(started(worker, config, "rl").masters.backbone), sep=".")
    assert {x.dtype for x in masters.values()} == {np.dtype("float32")}
    np.testing.assert_equal(masters, base)


@pytest.mark.parametrize("frozen", [False, True])
def test_frozen_routers_and_encoders_have_no_accumulator_and_no_float32_master(frozen):
    keys = {"freeze_encoders": frozen, "freeze_router": frozen, "model.dtype": "bfloat16"}
    config = mimo_jax.load_config("omni", keys)
    programs = rl_programs(config)
    programs = dataclasses.replace(programs, narrow=programs.narrowable)
    summed = {name for path in flatten_dict(programs.trainer.abstract_grads) for name in (path[0], path[-2:])}
    assert "audio_tokenizer" not in summed
    assert {"vision" in summed, "audio" in summed, ("router", "kernel") in summed} == {not frozen}
    assert (programs.masters.backbone["vision"]["patches"]["kernel"].dtype == jnp.bfloat16) == frozen


@pytest.mark.slow
def test_a_lora_run_on_a_bfloat16_base_agrees_with_its_sampler_resumes_and_exports_exactly(project):
    base = exported(project, "bfloat16")
    keys = LORA | {"model.source": "base", "model.lora.targets": "ffn", "optimizer.learning_rate": 1e-2}
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    train("lora", *flags)
    assert max(row["logprob_gap"] for row in mimo_jax.read_metrics("lora")) < 5e-3
    train(again := rewound("lora", "rl:1"), *flags)
    assert_same_run(again, "lora")

    name, adapter = "layers.global_dense.ffn.up.kernel", arrays("lora", "adapter")
    assert arrays("lora", "policy")[name].dtype == jnp.bfloat16
    mimo_jax.export("lora", "merged")
    merged = huggingface.read_params("merged", huggingface.read_card("merged").config)
    for found in (merged, jax.device_get(open_model("lora").masters(mimo_jax.mesh.make_mesh()))):
        for path, value in flatten_dict(found, sep=".").items():
            change = 16 * adapter[f"{path}.lora_a"] @ adapter[f"{path}.lora_b"] if ".ffn." in path else 0
            np.testing.assert_allclose(value, base[path] + change, rtol=0, atol=1e-6 * np.abs(change).max())
    assert np.abs(flatten_dict(merged, sep=".")[name] - base[name]).max() > 1e-2
