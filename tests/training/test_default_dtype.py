"""What the compute type "auto" stands for on each machine, and in a run that goes on."""

import dataclasses
import json
import pathlib

import pytest
from support import runs, tpu
from support.programs import rl_programs

from mimo_jax import compile_cache, load_config
from mimo_jax.checkpoint.sources import open_model
from mimo_jax.model.execution import Execution
from mimo_jax.model.options import ModelOptions
from mimo_jax.native import library

pytestmark = pytest.mark.usefixtures("on_a_cpu")

ZEN_3 = "vendor_id\t: AuthenticAMD\nflags\t\t: fma avx2\n"
ZEN_5 = "vendor_id\t: AuthenticAMD\nflags\t\t: fma avx2 avx512f avx512_bf16\n"
XEON = "vendor_id\t: GenuineIntel\nflags\t\t: fma avx2 avx512f avx512_bf16\n"
GRAVITON = "CPU implementer\t: 0x41\nFeatures\t: asimd bf16\n"
MAC = "arm64 laptop"


@pytest.fixture
def on_a_cpu():
    if Execution().platform != "cpu":
        pytest.skip("the choice depends on the processor only where JAX computes on it")


@pytest.mark.parametrize(
    ("processor", "with_kernels", "without"),
    [
        (ZEN_3, "bfloat16", "float32"),
        (ZEN_5, "bfloat16", "bfloat16"),
        (XEON, "bfloat16", "float32"),
        (GRAVITON, "float32", "float32"),
        (MAC, "float32", "float32"),
    ],
)
def test_the_default_is_the_faster_type_of_the_processor(processor, with_kernels, without, monkeypatch):
    monkeypatch.setattr(compile_cache, "processor", lambda: processor)
    monkeypatch.setattr(library, "available", lambda: True)
    assert ModelOptions().precision.dtype == with_kernels
    assert ModelOptions(kernels="xla").precision.dtype == without
    monkeypatch.setattr(library, "available", lambda: False)
    assert ModelOptions().precision.dtype == without
    assert ModelOptions(dtype="bfloat16").precision.dtype == "bfloat16"
    monkeypatch.setattr(Execution, "platform", "tpu")
    assert ModelOptions().precision.dtype == "bfloat16"


def test_programs_for_another_machine_take_its_type(monkeypatch):
    monkeypatch.setattr(compile_cache, "processor", lambda: MAC)
    config = load_config("nano", {"model.dtype": "auto"})
    assert rl_programs(config).precision("backbone").dtype == "float32"
    assert rl_programs(config, tpu.stand_in_devices("v5p:2x2x1")).precision("backbone").dtype == "bfloat16"


def test_a_run_stores_its_type_and_keeps_it_where_the_other_is_faster(project, monkeypatch):
    def stored_after(workdir, faster, *flags):
        monkeypatch.setattr(Execution, "faster_dtype", faster)
        runs.train(workdir, "--config.model.dtype=auto", *flags)
        return json.loads(pathlib.Path(workdir, "config.json").read_text())["config"]["model"]["dtype"]

    assert stored_after("run", "float32", "--config.steps=1") == "float32"
    assert stored_after("run", "bfloat16") == "float32"
    assert stored_after("fork", "bfloat16", "--from=run@2") == "float32"
    refused = runs.run("train", runs.PLAIN, "--workdir=run", "--config.model.dtype=bfloat16")
    assert "model.dtype changed from 'float32' to 'bfloat16'" in refused.error


def test_a_stored_model_is_used_in_the_faster_type_unless_it_is_tiny(project, monkeypatch):
    monkeypatch.setattr(Execution, "faster_dtype", "bfloat16")
    tiny = open_model(str(project.plain()))
    card = dataclasses.replace(tiny.card, config=dataclasses.replace(tiny.card.config, width=576))
    assert tiny.precision("auto").dtype == "float32"
    assert dataclasses.replace(tiny, card=card).precision("auto").dtype == "bfloat16"
