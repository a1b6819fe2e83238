"""`mimo-jax plan`, with the real TPU compiler."""

import importlib.util
import json
import os
import re

import jax
import jax.numpy as jnp
import pytest
from support import runs, tpu

import mimo_jax
from mimo_jax.chips import GIB, chip
from mimo_jax.cli.plan_text import describe_plan
from mimo_jax.training.planning import memory, slices
from mimo_jax.training.planning.phases import Phase


def plan(*arguments):
    tpu.tpu_devices()
    result = runs.run("plan", *arguments, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize(
    "topology",
    ["v9:2x2", "v5p:4x8", "v5e:0x2", "v5e-8", "v5p:999x999x999", "v5e:2x2\n", "h100:0", "h100:2x2"],
)
def test_an_unknown_topology_is_one_line(topology):
    assert "unknown topology" in runs.run("plan", "--config=nano", f"--topology={topology}").error


def test_other_mistakes_are_one_line(monkeypatch):
    nano = ("plan", "--config=nano", "--topology=v5e:2x2")
    assert "'decode'" in runs.run(*nano, "--only=decoder").error
    assert "steps is 0" in runs.run(*nano, "--config.steps=0").error
    assert "a multiple of 8" in runs.run(*nano, "--topology=h100:12").error
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "mimo-jax[tpu]" in runs.run(*nano).error
    assert "mimo-jax[plan-cuda]" in runs.run(*nano, "--topology=h100:1").error


def test_libtpu_is_kept_offline_only_for_the_while(monkeypatch):
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    with slices.offline_libtpu():
        assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"
    assert "TPU_SKIP_MDS_QUERY" not in os.environ


@pytest.mark.tpu
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--topology=v5e:2x2", "mesh does not match the 4 device(s) of v5e:2x2"),
        ("--topology=v5e:2x2 --config.mesh.fsdp=8", "mesh.fsdp=8 does not match"),
        ("--topology=v5e:2x2 --config.mesh.fsdp=4 --config.rollout.mesh.tensor=2", "rollout.mesh has 2"),
        ("--topology=v5e:2x2 --config.rollout.mesh.tensor=2 --only=decode", "rollout.mesh.tensor=2 does not"),
        ("--topology=v5e:4x4 --config.mesh.expert=-1", "number of experts of 8"),
        ("--topology=v5e:3x3", "libtpu has no topology v5e:3x3"),
    ],
)
def test_a_mesh_that_does_not_suit_the_slice_is_one_line(flags, message):
    tpu.tpu_devices()
    assert message in runs.run("plan", "--config=nano", *flags.split()).error


@pytest.mark.tpu
def test_nano_fits_four_chips():
    layers = f"--config.model.architecture.layers={('window_moe',) * 3}"  # One body compiles sooner.
    quick = ("--config.draft.steps=0", "--config.optimizer.name=adamw", "--config.data.train=missing.jsonl")
    meshes = ("--config.mesh.fsdp=2", "--config.mesh.expert=2", "--config.rollout.mesh.data=4")
    found = plan("--config=nano", "--topology=v5e:2x2", layers, *quick, *meshes)

    assert found["fits"] and found["advice"] == [] and found["capacity_gib"] == 15.75
    totals = {phase: sum(sizes.values()) for phase, sizes in found["memory_gib"].items()}
    assert list(totals) == ["publish", "for_sampler", "prefill", "fork", "decode", "accumulate", "apply"]
    assert found["memory_per_chip_gib"] == pytest.approx(max(totals.values()))
    assert "window_attention_dq_kernel" in found["kernels"]["accumulate"]
    assert "mxfp4_matmul" in found["kernels"]["decode"]

    traffic = found["collectives"]
    assert sum(traffic["by_scope"].values()) == sum(traffic["by_kind"].values()) == traffic["bytes_per_step"]
    assert not [scope for scope in traffic["by_scope"] if scope.startswith("decode/window_moe")]
    # 128 sequences of 76 tokens, each alone in one of the 16 rows of a micro-batch.
    assert traffic["by_program"]["accumulate"]["runs"] == 8
    # Each of 3 layers sends the other rank's rows there and back, and their gradients. A row is 64 floats.
    rows = int(mimo_jax.load_config("nano").model.expert_capacity * 4 * 96 * 2 / 2)
    assert traffic["by_scope"]["accumulate/window_moe/combine"] == 8 * 3 * 2 * rows * 64 * 4
    text = describe_plan(found)
    assert "Fits:" in text and "Roofline estimate" in text and "not a measurement" in text


@pytest.mark.tpu
def test_flash_cannot_train_on_sixteen_chips_and_says_so_without_compiling():
    resident = "--config.memory.offload_optimizer=false"
    found = plan("--config=flash:decode", "--topology=v6e:4x4", "--only=train", resident)
    assert (found["fits"], found["parameters"]) == (False, 308_778_780_864)
    assert found["memory_gib"]["apply"]["masters"] > 4 * found["parameters"] / 16 / GIB
    assert found["compile_seconds"] == {} and found["collectives"] is None
    assert "mesh.fsdp" in found["advice"][0] and "memory.offload_optimizer" in found["advice"][1]
    assert "Does not fit" in describe_plan(found)


@pytest.mark.tpu
def test_the_9b_recipe_fits_thirty_two_chips_at_its_whole_context():
    found = plan("--config=distill_9b", "--topology=v5p:2x4x4")
    assert (found["fits"], found["parameters"]) == (True, 8_953_803_264)
    assert found["kernels"]["decode"] == ["paged_attention"]


@pytest.mark.tpu
def test_a_source_gives_only_its_config_and_a_sampler_can_be_planned_alone(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 8, "vocab_size": 1000}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "num_attention_heads": 8, **sizes})
    )
    many = (
        "--config.rollout.prompts=1000",
        "--config.rollout.slots=1023",
        "--config.rollout.max_new_tokens=512",
    )
    found = plan(
        "--config=grpo", f"--config.model.source={tmp_path}", "--topology=v5e:1x1", "--only=decode", *many
    )
    assert not found["fits"] and "rollout.slots" in found["advice"][0]
    # Pages of 128 tokens: 4 for each prompt of twice 128 groups and one prompt row, and 5 for each slot.
    pages = (2 * 128 + 1) * 4 + 1023 * 5
    cache = pages * 128 * 2 * 8 * 1024 * 2  # Keys and values for 8 layers, in bfloat16.
    expected = {"sampler_weights": 2 * found["parameters"] / GIB, "sampler_cache": cache / GIB}
    assert found["memory_gib"]["decode"] == pytest.approx(expected, rel=0.01)


@pytest.mark.tpu
@pytest.mark.parametrize("topology", ["v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1"])
def test_a_refusal_by_the_compiler_is_a_verdict_with_its_figures(topology):
    device = tpu.tpu_devices(topology)[0]
    layout = jax.NamedSharding(jax.sharding.Mesh([device], ("chip",)), jax.P())
    x, figures = jax.ShapeDtypeStruct((2**14, 2**14), jnp.float32, sharding=layout), chip(device.device_kind)
    capacity = figures.memory - figures.reserved

    def holding(gib):
        program = jax.jit(lambda x: jax.lax.optimization_barrier(jnp.tile(x, (gib, 1, 1)) + 1)[1, 0, 0])
        return Phase("greedy", lambda: program.lower(x), {"x": x}, {})

    modest, usage = memory.measure([holding(4), holding(120)], capacity)
    assert memory.fits([modest], capacity) and not memory.fits([usage], 1000 * GIB)
    assert (usage.total - modest.total) / GIB == pytest.approx(116, abs=0.01)
    available = float(re.search(r"available HBM \(([\d.]+)G", usage.refusal)[1])
    assert available - 0.75 < capacity / GIB <= available + 0.005
