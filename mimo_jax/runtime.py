"""Process-wide setup before any run: the allocator, XLA's flags and the compilation cache."""

import ctypes
import functools
import importlib.util
import mmap
import os
import platform

import jax
from jax._src import hardware_utils

from mimo_jax import compile_cache, mesh, progress

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -4, -8  # From glibc's malloc.h.
_MADV_HUGEPAGE = 14
_HUGE_PAGE_HEAP = 16 << 30
_LARGER_THAN_ANY_HOLE = 256 << 20
_GPU_FLAGS = {
    # Loops run inside a CUDA graph. Otherwise the host fetches every turn's condition, in every layer.
    "--xla_gpu_enable_command_buffer": "+WHILE,+CONDITIONAL",
    "--xla_gpu_graph_min_graph_size": "1",
    # Products go to cuBLAS. Tuning a Triton kernel for each takes minutes.
    "--xla_gpu_enable_triton_gemm": "false",
}
_FLAGS_KNOWN_BEFORE = (0, 13)  # XLA aborts on a flag that it does not know.


@functools.cache
def _keep_freed_memory() -> ctypes.CDLL | None:
    """Has glibc reuse large blocks rather than return them to the system, and back them by huge pages.

    XLA's CPU back end allocates a program's buffers at every call, and faulting them in again can take
    longer than the arithmetic. The user's own MALLOC_ settings, and other allocators, are left alone.
    Returns glibc, if it was tuned.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return None
    libc = ctypes.CDLL("libc.so.6")
    if len({ctypes.cast(each.malloc, ctypes.c_void_p).value for each in (libc, ctypes.CDLL(None))}) > 1:
        return None  # Another is preloaded, as tcmalloc often is on TPU hosts.
    for option, value in ((_M_MXFAST, 0), (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
        libc.mallopt(option, value)
    _reserve_huge_pages(libc)
    return libc


def _reserve_huge_pages(libc: ctypes.CDLL) -> None:
    import resource  # Not on Windows.

    if any(
        resource.getrlimit(x)[0] != resource.RLIM_INFINITY for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    ):
        return
    # The advice sticks to addresses, so the heap is grown first. No memory is used until it is touched.
    size = min(_HUGE_PAGE_HEAP, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 3)
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), ctypes.c_size_t(size), _MADV_HUGEPAGE)
        # A byte in use above the block keeps a trim from unmapping it, and the advice with it.
        if above := libc.malloc(ctypes.c_size_t(_LARGER_THAN_ANY_HOLE)):
            libc.realloc(ctypes.c_void_p(above), ctypes.c_size_t(1))
        libc.free(ctypes.c_void_p(block))


def release_freed_memory() -> None:
    """Returns freed memory to the system, so that a brief peak is not held for the rest of a run."""
    if libc := _keep_freed_memory():
        libc.malloc_trim(ctypes.c_size_t(0))


def has_cuda_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def prepare_cuda() -> None:
    """If JAX has its CUDA plugin, adds those of `_GPU_FLAGS` to XLA_FLAGS that the user has not set."""
    if not has_cuda_plugin():
        return
    if jax.config.values["jax_platforms"] == "cpu" or not hardware_utils.has_visible_nvidia_gpu():
        # The plugin would look for a driver and libraries, print a traceback, and not even compile.
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    if jax.__version_info__ < _FLAGS_KNOWN_BEFORE:
        own = os.environ.get("XLA_FLAGS", "").strip()
        if own and not own.startswith("--"):  # It names a file of flags.
            return
        named = {flag.partition("=")[0] for flag in own.split()}
        added = [f"{name}={value}" for name, value in _GPU_FLAGS.items() if name not in named]
        os.environ["XLA_FLAGS"] = " ".join([own, *added]).strip()


def tune() -> None:
    """Tunes the CPU and GPU back ends. It must come before anything asks JAX for its devices."""
    prepare_cuda()
    _keep_freed_memory()  # Before JAX starts its threads, each of which would take an arena of its own.
    # A CPU program that runs in the background frees its scratch memory only after its results are
    # ready, by when the next one may have taken as much again.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def start() -> None:
    """Tunes, keeps compiled programs for the next start, and prints the devices."""
    tune()
    compile_cache.enable()
    progress.say(f"Devices: {mesh.describe_devices()}")
