"""What every run does first."""

import ctypes
import os
import platform

from mimo_jax import mesh, progress

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def _keep_freed_memory() -> None:
    """Has glibc reuse large blocks rather than return them to the system.

    XLA's CPU back end allocates a program's buffers at every call, and faulting them in again can take
    longer than the arithmetic. The user's own MALLOC_ settings, and other C libraries, are left alone.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    mallopt = ctypes.CDLL(None).mallopt
    for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
        mallopt(option, value)


def start() -> None:
    """Tunes the allocator, and prints the devices."""
    _keep_freed_memory()  # Before JAX starts its threads, each of which would take an arena of its own.
    progress.say(f"Devices: {mesh.describe_devices()}")
