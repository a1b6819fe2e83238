"""`mimo-jax`, which also keeps the bytes of its heap that are in use in the file that SOAK_HEAP names.

Resident memory also holds what was freed since the last save, and so cannot tell a leak from a passing peak.
Python keeps its small objects outside this heap, so a leak of those shows in resident memory alone. It needs
glibc 2.33.
"""

import ctypes
import os
import threading
import time

_IN_USE, _IN_OWN_MAPPINGS = 7, 4  # uordblks and hblkhd, in glibc's struct mallinfo2.


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_in_use() -> int:
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    counts = mallinfo().counts
    return counts[_IN_USE] + counts[_IN_OWN_MAPPINGS]


def _keep_telling(descriptor: int) -> None:
    while True:
        time.sleep(1)
        os.pwrite(descriptor, b"%20d" % heap_in_use(), 0)


if __name__ == "__main__":
    from mimo_jax import runtime
    from mimo_jax.cli.main import run

    runtime.tune()  # Or the thread would take an arena of its own.
    file = os.open(os.environ["SOAK_HEAP"], os.O_WRONLY | os.O_CREAT)
    threading.Thread(target=_keep_telling, args=(file,), daemon=True).start()
    run()
