"""How the kernels are built and kept, and what happens when they cannot be."""

import functools
import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest

from mimo_jax import compile_cache, native
from mimo_jax.model.execution import Execution
from mimo_jax.model.matmul import matmul
from mimo_jax.native import library

_SCRIPT = """
import jax.numpy as jnp
from mimo_jax.model.execution import Execution
from mimo_jax.model.matmul import matmul
x = jnp.ones((2, 2), jnp.bfloat16)
print(matmul(matmul(x, x, False, Execution()), x, False, Execution()).sum())
"""


def in_a_process(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)


def test_a_second_process_loads_what_the_first_compiled_whatever_flags_other_builds_use():
    done = in_a_process("-c", _SCRIPT, CXXFLAGS="-march=nocona -ffast-math")
    assert done.stdout == "16.0\n" and "CPU kernels" not in done.stderr


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", "was not found"), ("false", "false failed")]
)
def test_without_a_compiler_that_works_the_twins_run_and_say_why(compiler, cause, monkeypatch, capsys):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(native, "available", functools.cache(native.available.__wrapped__))
    cubed = jax.jit(lambda x: matmul(matmul(x, x, False, Execution()), x, False, Execution()).sum())
    x = np.ones((2, 2), "bfloat16")
    assert cubed(x) == 16 and library.TARGET not in cubed.lower(x).as_text()
    said = capsys.readouterr().err
    assert said.count("The CPU kernels are off") == 1 and cause in said


@pytest.mark.slow
def test_the_number_of_threads_changes_no_bit():
    script = """
import hashlib, jax, numpy as np
from mimo_jax.native import attending, available, products
assert available()
x = np.random.default_rng(0).normal(size=(1, 700, 2, 80)).astype("bfloat16")
positions, reach = np.arange(700)[None], np.full((1, 700), 700)
out, pullback = jax.vjp(lambda *qkv: attending.attention(*qkv, None, positions, reach, None), x, x, x)
rows = x.reshape(700, 160)
outer, inner = products.outer_product(rows, rows), products.product(rows, rows[None], transposed=True)
results = out, *pullback(x), outer, inner
print(hashlib.sha256(b"".join(np.asarray(result).tobytes() for result in results)).hexdigest())
"""
    one, five = (in_a_process("-c", script, MIMO_JAX_THREADS=count).stdout for count in "15")
    assert one == five != ""


@pytest.mark.parametrize(("vendor", "widens"), [("GenuineIntel", True), ("AuthenticAMD", False)])
def test_bfloat16_instructions_are_left_out_where_they_are_the_slower(monkeypatch, vendor, widens):
    monkeypatch.setattr(library.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(compile_cache, "processor", lambda: f"vendor_id\t: {vendor}\n")
    assert ("-mno-avx512bf16" in library._compiler()) == widens


def test_with_avx2_no_product_of_a_tile_reads_memory(tmp_path):
    if os.uname().machine != "x86_64":
        pytest.skip("these instructions are x86-64's")
    source = tmp_path / "tile.cc"
    source.write_text("""
#include "tiles.h"
using namespace mimo;
void product(const Word* a, Index rows, const Step* b, Index steps, Panel* to) {
  multiply(a, steps, rows, b, 1, steps, [to](Index row, Index, Panel result) { to[row] = result; });
}
""")
    command = [library._compiler()[0], *library._FLAGS, "-march=znver2", f"-I{library._SOURCES}"]
    assembly = subprocess.check_output([*command, "-S", "-o-", source], text=True)
    products = [line.partition("#")[0] for line in assembly.splitlines() if "vfmadd" in line]
    assert products and not [line for line in products if "(" in line]


@pytest.mark.oracle
@pytest.mark.parametrize("flags", ["-mno-avx512f", "-mno-avx", "the other product"])
def test_the_kernels_hold_as_built_for_other_processors(flags):
    if os.uname().machine != "x86_64":
        pytest.skip("these flags are for x86-64")
    if flags == "the other product":
        unused = "avx512_bf16" in compile_cache.processor() and "-mno-avx512bf16" in library._compiler()
        flags = "-mavx512bf16" if unused else "-mno-avx512bf16"
    tests = pathlib.Path(__file__).with_name("test_kernels.py")
    done = in_a_process("-m", "pytest", tests, "--no-skips", MIMO_JAX_CXXFLAGS=flags)
    assert done.returncode == 0, done.stdout
