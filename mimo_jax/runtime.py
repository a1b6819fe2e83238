"""What every run does first."""

import ctypes
import os
import platform

import jax

from mimo_jax import mesh, progress

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -4, -8  # From glibc's malloc.h.


def _keep_freed_memory() -> None:
    """Has glibc reuse large blocks rather than return them to the system.

    XLA's CPU back end allocates a program's buffers at every call, and faulting them in again can take
    longer than the arithmetic. The user's own MALLOC_ settings, and other C libraries, are left alone.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    mallopt = ctypes.CDLL(None).mallopt
    for option, value in ((_M_MXFAST, 0), (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
        mallopt(option, value)


def start() -> None:
    """Tunes how the CPU back end uses memory, and prints the devices."""
    _keep_freed_memory()  # Before JAX starts its threads, each of which would take an arena of its own.
    # A CPU program that runs in the background frees its scratch memory only after its results are
    # ready, by when the next one may have taken as much again.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    progress.say(f"Devices: {mesh.describe_devices()}")
