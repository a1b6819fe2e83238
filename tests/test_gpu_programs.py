"""XLA's real GPU compiler compiles whole training and sampling programs. Nothing runs them."""

import json
import os
import subprocess
import sys

import pytest

from mimo_jax import runtime
from mimo_jax.cli.plan_text import describe_plan

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(
        not runtime.has_cuda_plugin(), reason="needs the GPU compiler, of the extra plan-cuda"
    ),
]

# A dense global layer, and a layer with a window, sinks and experts.
SMALL = {
    "model.architecture.layers": ("global_dense", "window_moe"),
    "model.dtype": "bfloat16",
    "model.mxfp4": False,
    "model.remat": "full",
    "draft.steps": 0,
    "optimizer.name": "adamw",
    "mesh.expert": 2,
}


def python(*arguments):
    """In a process of its own, where nothing tells JAX which platforms to try."""
    variables = {name: x for name, x in os.environ.items() if not name.startswith(("JAX_PLAT", "JAX_SKIP"))}
    variables["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    done = subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def planned():
    keys = [f"--config.{key}={value}" for key, value in SMALL.items()]
    return python("-m", "mimo_jax", "plan", "--config=nano", "--topology=h100:2", "--json", *keys)


def test_the_whole_step_compiles_with_nothing_said_but_its_progress(planned):
    found = json.loads(planned.stdout)
    assert planned.stderr.splitlines() == [f"Compiling {name}" for name in found["memory_gib"]]
    assert found["fits"] and found["capacity_gib"] == pytest.approx(0.75 * 79.1, abs=0.01)
    assert all(found["memory_gib"][name]["temporaries"] > 0 for name in ("accumulate", "prefill", "decode"))
    assert found["collectives"]["by_scope"]["accumulate/window_moe/dispatch"] > 0
    assert "Fits:" in describe_plan(found)


def test_attention_is_fused_in_both_passes_and_in_the_prefill(planned):
    kernels, forward = json.loads(planned.stdout)["kernels"], "cudnn$fmhaScaleBiasSoftmax"
    assert {forward, f"{forward}Backward"} <= set(kernels["accumulate"]) and forward in kernels["prefill"]


def test_each_kind_of_gpu_has_published_figures_and_its_hosts():
    script = """
from mimo_jax import chips, runtime
from mimo_jax.training.planning.slices import slice_devices
runtime.start()
for topology in ("a100:1", "h100:3", "h200:8", "b200:16"):
    devices = slice_devices(topology)
    hosts = {device.process_index for device in devices}
    print(chips.chip(devices[0].device_kind).name, devices[0].compute_capability, len(devices), len(hosts))
"""
    done = python("-c", script)
    assert done.stdout.splitlines() == ["A100 8.0 1 1", "H100 9.0 3 1", "H200 9.0 8 1", "B200 10.0 16 2"]
    # The plugin is silent where it finds no GPU.
    assert [line.partition(":")[0] for line in done.stderr.splitlines()] == ["Devices"]


def test_a_gpu_that_cannot_be_used_is_reported_with_the_way_to_plan_beside_it():
    script = """
import os, sys, jax
from jax._src import hardware_utils
from mimo_jax import UserError, runtime
from mimo_jax.training.planning.slices import slice_devices
hardware_utils.has_visible_nvidia_gpu = lambda: True
os.environ["CUDA_VISIBLE_DEVICES"] = ""
jax.config.update("jax_platforms", sys.argv[1] or None)
runtime.prepare_cuda()
try:
    print(len(slice_devices("h100:2")))
except UserError as error:
    print(error)
"""
    refused = python("-c", script, "")
    assert "set JAX_PLATFORMS=cpu" in refused.stdout and "_check_cuda_versions" in refused.stderr
    assert python("-c", script, "cpu").stdout == "2\n"


# Each script below follows this one. `compiled` takes a function and the shapes of its arguments.
BOTH_PASSES = """
import json, re, jax, jax.numpy as jnp
from mimo_jax import chips, mesh, runtime
from mimo_jax.model import attention, cache, execution, grouped, layout
from mimo_jax.training.planning.slices import slice_devices
runtime.start()

def on(gpu):
    return execution.Execution(mesh.make_mesh(devices=slice_devices(f"{gpu}:1")))

def compiled(function, where, floats, integers):
    def both(floats, integers):
        out, pullback = jax.vjp(lambda *floats: function(*floats, *integers), *floats)
        return pullback(out)

    def shaped(shapes, dtype):
        return [jax.ShapeDtypeStruct(shape, dtype, sharding=mesh.sharding(where.mesh)) for shape in shapes]

    lowered = jax.jit(both).lower(shaped(floats, "bfloat16"), shaped(integers, "int32"))
    return lowered.compile(chips.WITHOUT_GPU)
"""


def test_attention_is_fused_on_each_gpu_in_memory_linear_in_the_length():
    script = """
long = [("h100", 16384, 128), ("h100", 65536, 128)]
for gpu, tokens, width in [*long, ("b200", 1024, 192), ("a100", 1024, 128), ("a100", 128, 192)]:
    def attend(q, k, v, sinks, *rows):
        options = {"layout": layout.Layout(*rows, shared=True), "window": None, "execution": where}
        return attention.causal_attention(q, cache.KV(k, v), sinks, **options)

    where, floats = on(gpu), [(1, tokens, 16, width), (1, tokens, 8, width), (1, tokens, 8, 128), (16,)]
    program = compiled(attend, where, floats, [(1, tokens)] * 2)
    queries = program.memory_analysis().temp_size_in_bytes / (2 * tokens * 16 * width)
    print(json.dumps(["__cudnn$fmha" in program.as_text(), "__cublas" in program.as_text(), queries]))
"""
    fused, products, memory = zip(
        *map(json.loads, python("-c", BOTH_PASSES + script).stdout.splitlines()), strict=True
    )
    assert fused == (True, True, True, True, False) and products == (False, False, False, False, True)
    assert memory[1] <= memory[0] < 9  # In arrays of the queries' size.


def test_the_expert_products_work_follows_the_rows_and_not_the_experts():
    script = r"""
for experts in (16, 256):
    where, w = on("h100"), jax.ShapeDtypeStruct((experts, 2048, 768), jnp.bfloat16)
    tile, rows = grouped.arrangement(65536, w, where)
    product = lambda x, w, sizes: grouped.grouped_matmul(x, w, sizes, tile, where)
    text = compiled(product, where, [(rows, 2048), w.shape], [(experts,)]).as_text()
    print(json.dumps([tile, rows, re.findall(r"= \(\w+\[(\d+),(\d+),(\d+)\].*__cublas", text)]))
"""
    for line in python("-c", BOTH_PASSES + script).stdout.splitlines():
        tile, rows, results = json.loads(line)
        (at_once,) = {int(shape[0]) for shape in results}
        # A turn of each loop multiplies that many tiles, each by one matrix. The worst load fills `rows`.
        shapes = sorted((int(shape[1]), int(shape[2])) for shape in results)
        assert shapes == sorted([(tile, 768), (tile, 2048), (2048, 768)])
        assert rows + at_once * tile < 1.6 * 65536
