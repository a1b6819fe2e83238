"""`python -m experiments.kernels`, rehearsed on a CPU and compiled for a TPU."""

import argparse
import json
import subprocess
import sys

import jax.numpy as jnp
import pytest
from support import tpu

from experiments import kernel_cases, kernels
from experiments.kernel_cases import Arm, Case
from mimo_jax.errors import UserError


def flags(**changes):
    return argparse.Namespace(**{"tokens": None, "only": None, "small": False, "compile": None} | changes)


@pytest.mark.cpu
@pytest.mark.slow
def test_the_command_prints_and_writes_ratios(tmp_path, request):
    command = [sys.executable, "-m", "experiments.kernels", "--small", "--only", "decode_ring", "qdq"]
    done = subprocess.run(
        [*command, f"--out={tmp_path}/out.json"], cwd=request.config.rootpath, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [row["arm"] for row in rows] == ["xla", "kernel", "twin", "xla", "kernel"]
    assert rows[1]["speedup"] == pytest.approx(rows[0]["milliseconds"] / rows[1]["milliseconds"], rel=0.01)
    assert done.stdout.startswith("Run on cpu") and len(done.stdout.splitlines()) == 2 + len(rows)


def test_an_arm_that_disagrees_or_fails_is_not_timed():
    arms = {
        "xla": Arm(lambda x: 2 * x),
        "right": Arm(lambda x: x + x),
        "no gradient": Arm(lambda x: x + jnp.round(x)),
        "not a number": Arm(lambda x: x * jnp.nan),
        "broken": Arm(lambda x: x.reshape(7)),
    }
    rows = list(kernels.compare(Case(lambda: (jnp.arange(4.0),), arms, differentiable=1)))
    timed = [(row["pass"], row["arm"]) for row in rows if "milliseconds" in row]
    assert timed == [("forward", arm) for arm in list(arms)[:3]] + [("both", "xla"), ("both", "right")]
    assert sum("failed" in row for row in rows) == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [({}, "JAX_PLATFORMS"), ({"tokens": 100}, "multiple of 128"), ({"only": ["flash"]}, "window, span")],
)
def test_mistakes_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        kernels.measure(flags(**changes))


@pytest.mark.tpu
def test_every_arm_compiles_for_a_tpu():
    tpu.tpu_devices()
    cases = [name for name in kernel_cases.CASES if name != "span_packed"]  # Its programs are those of span.
    rows = kernels.measure(flags(small=True, compile="v5e:2x2", only=cases))["rows"]
    assert [row for row in rows if "failed" in row] == []
    assert {row["case"] for row in rows if row["arm"] == "kernel"} == set(cases)
