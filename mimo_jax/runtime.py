"""What every run does first."""

import ctypes
import functools
import mmap
import os
import platform

import jax

from mimo_jax import mesh, progress

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -4, -8  # From glibc's malloc.h.
_MADV_HUGEPAGE = 14
_HUGE_PAGE_HEAP = 16 << 30


@functools.cache
def _keep_freed_memory() -> None:
    """Has glibc reuse large blocks rather than return them to the system, and back them by huge pages.

    XLA's CPU back end allocates a program's buffers at every call, and faulting them in again can take
    longer than the arithmetic. The user's own MALLOC_ settings, and other C libraries, are left alone.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    import resource  # Not on Windows.

    libc = ctypes.CDLL(None)
    for option, value in ((_M_MXFAST, 0), (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
        libc.mallopt(option, value)
    if any(
        resource.getrlimit(x)[0] != resource.RLIM_INFINITY for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    ):
        return
    # The advice sticks to addresses, so the heap is grown first. No memory is used until it is touched.
    size = min(_HUGE_PAGE_HEAP, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 3)
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), ctypes.c_size_t(size), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


def start() -> None:
    """Tunes how the CPU back end uses memory, and prints the devices."""
    _keep_freed_memory()  # Before JAX starts its threads, each of which would take an arena of its own.
    # A CPU program that runs in the background frees its scratch memory only after its results are
    # ready, by when the next one may have taken as much again.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    progress.say(f"Devices: {mesh.describe_devices()}")
