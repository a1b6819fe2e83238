"""The check that `train` makes on the attached devices, and what it counts."""

import collections
import os
import types

import chex
import jax
import pytest
from support import runs, trainers

import mimo_jax
from mimo_jax.mesh import make_mesh
from mimo_jax.model import backends
from mimo_jax.training.planning import memory
from mimo_jax.training.planning.advice import advise
from mimo_jax.training.planning.phases import phases
from mimo_jax.training.programs import Programs

NANO_PARAMETERS = 380_000


def nano(**overrides):
    config = mimo_jax.load_config("nano", overrides)
    return Programs(config, config.model.architecture, (0,), None, make_mesh(config.mesh), "rl")


def test_each_phase_holds_what_is_alive_then():
    usages = {usage.name: usage.bytes for usage in memory.measure(phases(nano()), capacity=0)}
    trainer, sampler = {"masters", "optimizer", "compute_weights"}, {"sampler_weights", "sampler_cache"}
    assert usages["decode"].keys() == trainer | sampler
    assert usages["accumulate"].keys() == trainer | {"accumulator", "batch", "replay_inputs"}
    assert usages["apply"].keys() == {"masters", "optimizer", "accumulator"}
    assert usages["apply"]["masters"] == 4 * NANO_PARAMETERS
    assert usages["apply"]["accumulator"] == 4 * (NANO_PARAMETERS - 3 * 64 * 8)  # RL freezes the routers.
    experts = 3 * 8 * 3 * 64 * 64
    assert usages["decode"]["sampler_weights"] == 4 * (NANO_PARAMETERS - experts) + experts * 4.25 / 8


def test_offloading_moves_the_optimizer_to_the_host():
    kept, moved = (
        memory.measure(phases(nano(**{"memory.offload_optimizer": offload}), "train"), capacity=0)[-1]
        for offload in (False, True)
    )
    assert kept.host_bytes == 0 and kept.total - moved.total == moved.host_bytes > 3.9 * NANO_PARAMETERS


@pytest.mark.parametrize(
    ("phase", "largest", "key"),
    [
        ("apply", "optimizer", "memory.offload_optimizer=true"),
        ("apply", "masters", "mesh.expert or mesh.fsdp or mesh.tensor, in place of mesh.data"),
        ("accumulate", "temporaries", "model.remat=full, or lower micro_batch.rows"),
        ("accumulate", "replay_inputs", "replay.candidates"),
        ("decode", "sampler_cache", "rollout.slots"),
        ("decode", "sampler_weights", "rollout.mesh.expert"),
    ],
)
def test_the_advice_starts_with_what_is_largest(phase, largest, key):
    sizes = {"code": 9, "masters": 1, "optimizer": 2, "temporaries": 3, largest: 8}
    first, *_ = advise(nano(**{"mesh.data": 2, "rollout.mesh.fsdp": 2}), phase, sizes)
    assert first.startswith(largest) and key in first


def test_a_kernel_that_is_too_large_for_the_chip_has_its_own_advice():
    refusal = "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem while allocating on stack"
    assert "model.kernels=xla" in advise(nano(), "accumulate", {"masters": 1}, refusal)[0]


def test_a_model_that_refuses_context_is_not_advised_to_raise_it():
    config = mimo_jax.load_config("distill_9b", {"mesh.fsdp": 1})
    programs = Programs(config, config.model.architecture, (0,), None, make_mesh(config.mesh), "rl")
    (advice,) = advise(programs, "accumulate", {"temporaries": 1})
    assert "raise mesh.tensor" in advice and "context" not in advice


def test_virtual_devices_share_the_machine():
    one, four = (memory.device_capacity(nano(**{"mesh.data": size}).mesh) for size in (1, 4))
    assert four == one // 4 and 0 < one <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_weights_that_cannot_fit_are_refused_before_anything_is_made(project):
    huge = [f"--config.model.architecture.{key}={2**20}" for key in ("width", "ffn_width")]
    result = runs.run("train", runs.PLAIN, "--workdir=out", *huge)
    assert "does not fit" in result.error and "memory.offload_optimizer=true" in result.error
    assert result.compiled == 0 and not os.path.exists("out")


@pytest.mark.parametrize(
    ("tokens", "message"), [(4_000_000, "4,000,000 tokens on each device"), (2_000_000, "does not fit")]
)
def test_rows_that_cannot_fit_are_refused_without_compiling(project, monkeypatch, tokens, message):
    monkeypatch.setattr(memory, "device_capacity", lambda mesh: 512 << 20)
    monkeypatch.setattr(memory, "_compile", lambda *_: pytest.fail("it began to compile"))
    result = runs.run("train", runs.PLAIN, "--workdir=out", f"--config.micro_batch.tokens={tokens}")
    assert message in result.error and "lower micro_batch.tokens" in result.error
    assert not os.path.exists("out")


@pytest.mark.slow
@pytest.mark.parametrize(("remat", "rank"), [("full", 0), ("matmuls", 0), ("matmuls", 2), ("none", 0)])
def test_the_quick_estimate_of_activations_is_below_the_compilers(project, remat, rank):
    """The model is deep and its rows are short, so that little else is among the temporaries."""
    keys = {"model.remat": remat, "model.lora.rank": rank, "micro_batch.rows": 64}
    config = mimo_jax.load_config("tiny.py", keys | {"model.architecture.layers": ["global_dense"] * 48})
    programs = Programs(config, config.model.architecture, (0,), None, make_mesh(), "rl")
    step = [phase for phase in phases(programs, "train") if phase.name == "accumulate"]
    compiled = memory.measure(step, capacity=1 << 60)[0].bytes["temporaries"]
    assert compiled / 16 < memory.least_activations(programs) <= compiled


def test_a_cache_that_cannot_fit_is_refused_and_the_remedy_runs_without_compiling_twice(project, monkeypatch):
    monkeypatch.setattr(memory, "device_capacity", lambda mesh: 64 << 20)
    many = ("--config.rollout.prompts=50000", "--config.rollout.slots=200000")
    result = runs.run("train", runs.PLAIN, "--workdir=out", *many)
    assert "sampler_cache" in result.error and "rollout.slots" in result.error
    assert not mimo_jax.read_metrics("out")

    names = collections.Counter()
    trainers.forget()

    def listen(event, seconds, fun_name="", **_):
        names[fun_name] += event == "/jax/core/compile/backend_compile_duration"

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        runs.train("out")
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert names["jit(_accumulate)"] == names["jit(apply)"] == 1
    assert max(names[f"jit({name})"] for name in ("publish", "prefill", "fork", "decode")) <= 1


def test_temporaries_count_and_the_check_can_be_turned_off(project, monkeypatch):
    config = mimo_jax.load_config("tiny.py")
    programs = Programs(config, config.model.architecture, (0,), None, make_mesh(), "rl")
    arrays = max(usage.total for usage in memory.measure(phases(programs, "train"), capacity=0))
    monkeypatch.setattr(memory, "device_capacity", lambda mesh: arrays + memory.least_activations(programs))
    memory.check_arrays(programs)
    with pytest.raises(mimo_jax.UserError, match=r"temporaries .* memory\.check=false"):
        memory.check_memory(programs, samples=False)
    unchecked = mimo_jax.load_config("tiny.py", {"memory.check": False})
    memory.check_memory(Programs(unchecked, config.model.architecture, (0,), None, make_mesh(), "rl"))


@pytest.mark.slow
def test_a_run_resumes_with_its_optimizer_in_host_memory(project):
    for steps in (1, 2):
        runs.train("out", "--config.memory.offload_optimizer", f"--config.steps={steps}")
    expected = runs.arrays(project.plain(), "optimizer")
    chex.assert_trees_all_close(runs.arrays("out", "optimizer"), expected, atol=1e-7)


def test_no_micro_batch_is_queued_behind_a_large_one(monkeypatch):
    trainer, awaited = nano().trainer, []
    monkeypatch.setitem(backends.PLATFORMS, "cpu", backends.Platform(launches_ahead=True))
    monkeypatch.setattr(jax, "block_until_ready", awaited.append)
    trainer.zero_grads = lambda: "grads"
    trainer.place = lambda mib: types.SimpleNamespace(nbytes=mib << 20)
    trainer._add = lambda weights, grads, fixed, batch, backbone: (grads, {"mib": batch.nbytes >> 20})
    trainer.gradient({}, None, [1, 2, 600, 3])
    assert awaited == [[], [{"mib": 1}], "grads", [{"mib": 600}]]
