import json
import os
import pathlib
import platform
import resource
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is tuned")

PEAK_MIB = 128
SCRIPT = f"""
import json, re
from mimo_jax import runtime

def look():
    resident = int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])
    mappings = re.findall(r"(?ms)^Size:\\s+(\\d+).*?^VmFlags:(.*?)$", open("/proc/self/smaps").read())
    advised = sum(int(size) for size, flags in mappings if "hg" in flags.split())
    return {{"resident": resident >> 10, "advised": advised >> 10}}

runtime.tune()
seen = [look()]
peak = b"x" * ({PEAK_MIB} << 20)
del peak
seen.append(look())
runtime.release_freed_memory()
print(json.dumps([*seen, look()]))
"""


def around_a_peak(**variables):
    """Memory in MiB: before the peak, after it, and after the release."""
    tunings = ("MALLOC_", "LD_PRELOAD", "GLIBC_TUNABLES")
    own = {name: value for name, value in os.environ.items() if not name.startswith(tunings)}
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], env=own | variables))


def test_freed_memory_is_kept_until_it_is_released_and_huge_pages_outlast_that():
    before, kept, released = around_a_peak()
    assert kept["resident"] > before["resident"] + 0.9 * PEAK_MIB
    assert released["resident"] < before["resident"] + 0.1 * PEAK_MIB
    assert released["advised"] == before["advised"]
    limits = {resource.getrlimit(x)[0] for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    if limits == {resource.RLIM_INFINITY} and pathlib.Path("/sys/kernel/mm/transparent_hugepage").exists():
        assert before["advised"] > PEAK_MIB


def test_the_users_own_malloc_settings_are_left_alone():
    before, freed, _ = around_a_peak(MALLOC_ARENA_MAX="2")
    assert freed["resident"] < before["resident"] + 0.1 * PEAK_MIB
    assert not before["advised"]


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_preloaded_allocator_is_left_alone(tmp_path):
    source = "void *__libc_malloc(unsigned long); void *malloc(unsigned long n) { return __libc_malloc(n); }"
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "other.so"]
    subprocess.run(command, input=source, text=True, check=True)
    assert not around_a_peak(LD_PRELOAD=str(tmp_path / "other.so"))[0]["advised"]


@pytest.mark.parametrize("own", ["", " ", "--xla_gpu_enable_triton_gemm=true"])
def test_with_the_cuda_plugin_xla_gets_flags_that_it_knows_and_the_users_stand(own, tmp_path):
    (tmp_path / "jax_cuda12_plugin.py").touch()
    script = """
import os, jax
from mimo_jax import runtime
runtime.tune(), runtime.tune()
print(jax.jit(abs)(-1), os.environ["XLA_FLAGS"])
"""
    variables = os.environ | {"XLA_FLAGS": own, "JAX_PLATFORMS": "cpu"}
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=variables, text=True)
    result, *flags = said.split()
    assert result == "1" and len(flags) == 3
    assert "--xla_gpu_enable_command_buffer=+WHILE,+CONDITIONAL" in flags
    assert (own.strip() or "--xla_gpu_enable_triton_gemm=false") in flags
