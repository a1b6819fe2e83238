"""Compiles the kernels for this processor, keeps the result with the compiled programs, and loads it."""

import ctypes
import functools
import hashlib
import os
import pathlib
import platform
import shlex
import shutil
import subprocess
import tempfile

import jax

from mimo_jax import compile_cache, progress

TARGET = "mimo_jax_kernel"
_SOURCES = pathlib.Path(__file__).parent / "src"
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread", "-w")


@functools.cache
def available() -> bool:
    """Whether the kernels can be called. If they cannot, says why, once."""
    try:
        library = _load(_binary(_compiler()))
    except (OSError, ValueError) as error:
        progress.say(f"The CPU kernels are off, so models run more slowly: {error}")
        return False
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.MimoKernel), platform="cpu")
    return True


def bfloat16_is_faster(with_kernels: bool) -> bool:
    """Than float32 in XLA, on this processor. Only Linux on x86-64 lists these flags."""
    flags = compile_cache.processor().split()
    if with_kernels and "avx2" in flags and available():
        return True
    return "avx512_bf16" in flags and not _slow_bfloat16_instructions()


def _slow_bfloat16_instructions() -> bool:
    """Intel's do half the arithmetic of its float32 ones in the same time."""
    return "GenuineIntel" in compile_cache.processor()


def _compiler() -> list[str]:
    """The compiler and its flags. `CXXFLAGS` is ignored, since conda's targets a processor from 2004."""
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if os.name != "posix" or shutil.which(command[0]) is None:
        raise FileNotFoundError(f"{command[0]} was not found; install GCC or Clang, or name one in CXX")
    return [*command, *_FLAGS, *_processor_flags(), *shlex.split(os.environ.get("MIMO_JAX_CXXFLAGS", ""))]


def _processor_flags() -> list[str]:
    if platform.machine() != "x86_64":
        return ["-mcpu=native"]
    return ["-march=native", "-mno-avx512bf16"] if _slow_bfloat16_instructions() else ["-march=native"]


def _binary(compiler: list[str]) -> bytes:
    sources = [file.read_bytes() for file in sorted(_SOURCES.iterdir())]
    identity = repr([compiler, sources, jax.lib.__version__, platform.libc_ver()])
    return compile_cache.kept(
        f"kernels-{hashlib.sha256(identity.encode()).hexdigest()}", lambda: _compile(compiler)
    )


def _compile(compiler: list[str]) -> bytes:
    progress.say("Compiling the CPU kernels")
    with tempfile.TemporaryDirectory() as folder:
        output = pathlib.Path(folder) / "kernels.so"
        command = [
            *compiler,
            "-isystem",
            jax.ffi.include_dir(),
            str(_SOURCES / "handlers.cc"),
            "-o",
            str(output),
        ]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
            raise OSError(f"{compiler[0]} failed: {next((x for x in lines if 'error' in x), lines[0])}")
        return output.read_bytes()


def _load(binary: bytes) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name)
