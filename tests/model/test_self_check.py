"""A fast path runs only where it has matched its twin."""

import dataclasses
import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import cudnn, tpu
from support.processes import ended, free_port
from support.programs import OnGpu

from mimo_jax import mesh as mesh_lib
from mimo_jax.model import self_check
from mimo_jax.model.attention import causal_attention
from mimo_jax.model.attention_trial import AttentionTrial
from mimo_jax.model.backends import gpu
from mimo_jax.model.cache import KV
from mimo_jax.model.layout import Layout


@dataclasses.dataclass(frozen=True, eq=False)
class Sine:
    fast: object
    name, plain = "the sine", staticmethod(jnp.sin)

    def inputs(self):
        return (np.linspace(0, 3, 50, dtype=np.float32),)


def refused(x):
    raise NotImplementedError("no engine\nand pages of detail")


@pytest.mark.parametrize(
    ("fast", "fault"),
    [
        (lambda x: jnp.sin(x).astype("bfloat16").astype(x.dtype), None),
        (lambda x: 1.05 * jnp.sin(x), "is off by 5% in its result"),
        (lambda x: jnp.sin(x) + 0.1 * (x - jax.lax.stop_gradient(x)), "in a gradient"),
        (lambda x: jnp.sin(x).at[7].set(jnp.nan), "is off by nan% in its result"),
        (refused, "(NotImplementedError: no engine), so"),
    ],
    ids=["rounded", "result", "gradient_alone", "nan", "refused"],
)
def test_a_fault_is_said_once_and_in_one_line(fast, fault, caplog):
    trial = Sine(fast)
    meshes = (None, None, mesh_lib.make_mesh(devices=jax.devices()[:1]))
    assert [self_check.passes(trial, mesh) for mesh in meshes] == [fault is None] * 3
    assert [fault in line and "\n" not in line for line in caplog.messages] == [True] * bool(fault)


@pytest.mark.cpu
def test_first_use_may_be_deep_inside_a_trace():
    mesh, answers = mesh_lib.make_mesh(mesh_lib.MeshConfig(data=2)), []

    def body(x):
        answers.extend(self_check.passes(Sine(fast), mesh) for fast in (jnp.sin, jnp.cos))
        return x

    sharded = OnGpu(mesh).per_device(lambda x: jax.lax.map(body, x), *[mesh_lib.partition_spec("batch")] * 2)
    jax.jit(jax.grad(lambda x: sharded(x).sum())).trace(np.ones(4))
    assert answers == [True, False]


def test_nothing_runs_for_absent_devices(caplog):
    assert self_check.passes(Sine(refused), mesh_lib.make_mesh(devices=tpu.stand_in_devices("v5e:2x2")))
    assert not caplog.messages


def with_its_own_output(q, k, v, bias, *rest, **options):
    """The gradient that JAX's function gives when a sink or another tile is merged in by its log-sum-exp."""
    own = jnp.nan_to_num(cudnn.forward(q, k, v, bias, is_training=True, **options)[0])
    return cudnn.backward(q, k, v, bias, *rest[:-2], own, rest[-1], **options)


def ignoring_the_bias_if_causal(*operands, variadic_args, **options):
    has_bias = variadic_args[0] and options["mask_type"].name != "CAUSAL"
    return cudnn.forward(*operands, variadic_args=(has_bias, False), **options)


def with_the_first_rows_bias(q, k, v, bias, *rest, **options):
    return cudnn.forward(q, k, v, jnp.broadcast_to(bias[:1], bias.shape), *rest, **options)


def without_a_bias_if(condition):
    """A forward pass whose fault shows only at some sizes of tile."""

    def forward(q, k, v, bias, *rest, **options):
        return cudnn.forward(
            q, k, v, bias * (not condition(len(q), q.shape[2], k.shape[2])), *rest, **options
        )

    return forward


SIZES = {
    "one_row": lambda rows, queries, keys: rows == 1,
    "large": lambda rows, queries, keys: queries == keys > 256,
    "wide": lambda rows, queries, keys: queries < keys,
    "tall": lambda rows, queries, keys: queries > keys,
}


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("sizes", SIZES)
def test_a_fault_in_one_class_of_sizes_shows_in_the_trial(sizes, monkeypatch):
    cudnn.stand_in(monkeypatch, without_a_bias_if(SIZES[sizes]))
    trial = AttentionTrial(gpu.BACKEND.attention_tiles, 2, 2, 8, 8, jnp.bfloat16)
    found, expected = (
        np.float32(jax.jit(lambda *x, f=f: f(*x))(*trial.inputs())) for f in (trial.fast, trial.plain)
    )
    assert np.linalg.norm(found - expected) > 2 * self_check.TOLERANCE * np.linalg.norm(expected)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("kernels", "fault"),
    [
        pytest.param({}, None, id="right"),
        pytest.param({"backward": with_its_own_output}, "in a gradient", id="dropped_gradient"),
        pytest.param(
            {"forward": ignoring_the_bias_if_causal}, "in its result", id="mask", marks=pytest.mark.slow
        ),
        pytest.param({"forward": with_the_first_rows_bias}, "its result", id="rows", marks=pytest.mark.slow),
        pytest.param(None, "cannot run on cpu", id="no_cudnn", marks=pytest.mark.slow),
    ],
)
def test_the_model_uses_attention_tiles_only_if_they_are_right(kernels, fault, monkeypatch, caplog):
    if kernels is not None:
        cudnn.stand_in(monkeypatch, **kernels)
    cudnn.change_tiles(monkeypatch, name=f"tiles with the fault {fault}")  # A trial that has not yet run.
    x = jax.ShapeDtypeStruct((1, 64, 2, 8), jnp.bfloat16)

    def program(kernels):
        options = {"layout": Layout.causal((1, 64)), "window": None, "execution": OnGpu(kernels=kernels)}
        return str(jax.make_jaxpr(functools.partial(causal_attention, **options))(x, KV(x, x), None))

    assert (program("auto") == program("xla")) == bool(fault)
    assert [fault in line for line in caplog.messages] == [True] * bool(fault)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [(9, 3, 64, 64), (16, 8, 128, 128), (1, 1, 192, 128)], ids=str)
def test_real_models_heads_pass_with_room_to_spare(heads, monkeypatch):
    """On a GPU this is cuDNN itself, so a run there that fell back to XLA fails here."""
    if not cudnn.REAL:
        cudnn.stand_in(monkeypatch)
    elif heads[2] > gpu.BACKEND.attention_tiles.widest(jax.devices()[0]):
        pytest.skip("cuDNN takes no such heads on this GPU")
    monkeypatch.setattr(self_check, "TOLERANCE", self_check.TOLERANCE / 2)
    cudnn.change_tiles(monkeypatch, name="strictly held")
    assert self_check.passes(AttentionTrial(gpu.BACKEND.attention_tiles, *heads, jnp.bfloat16), None)


HOST = """
import sys, jax, jax.numpy as jnp, numpy as np, mimo_jax
from mimo_jax import mesh
from mimo_jax.model import self_check
mimo_jax.connect(sys.argv[1], 2, process := int(sys.argv[2]))

class Trial:
    name, plain, inputs = "the sine", staticmethod(jnp.sin), lambda self: (np.arange(9.0, dtype="f4"),)
    def __init__(self, wrong_on):
        self.fast = jnp.cos if process == wrong_on else jnp.sin

both = mesh.make_mesh(mesh.MeshConfig(data=2))
jax.jit(lambda: print(*(self_check.passes(Trial(wrong_on), both) for wrong_on in (None, 1)))).trace()
"""


@pytest.mark.slow
@pytest.mark.cpu
def test_a_fault_on_one_host_makes_all_take_the_twin():
    command = [sys.executable, "-c", HOST, f"127.0.0.1:{free_port()}"]
    options = {"env": os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, "text": True}
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with ended(*(subprocess.Popen([*command, number], **options, **pipes) for number in "01")) as processes:
        (first, said), (second, fault) = (process.communicate(timeout=600) for process in processes)
    assert first.splitlines()[-1:] == second.splitlines()[-1:] == ["True False"], said + fault
    assert "warning: the sine failed its check on another host" in said and "the sine is off by" in fault
