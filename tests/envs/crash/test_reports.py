"""The samples are cut from reports of gcc 12 and clang 14."""

import random

import pytest

from mimo_jax.envs.crash.reports import Crash, parse_report

GCC_INTERCEPTOR = """\
==12129==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x602000000014 at pc 0x7f35c0848061
    #0 0x7f35c0848060 in __interceptor_memcpy ../../src/libsanitizer/sanitizer_common_interceptors.inc:827
    #1 0x401275 in heap /workspace/t.c:4
    #2 0x401483 in main /workspace/t.c:8

SUMMARY: AddressSanitizer: heap-buffer-overflow ../../src/libsanitizer/sanitizer_common_interceptors.inc:827
"""
CLANG_DOUBLE_FREE = """\
==12252==ERROR: AddressSanitizer: attempting double-free on 0x602000000010 in thread T0:
    #0 0x4a1ea2 in free (/workspace/target+0x4a1ea2) (BuildId: d8eec3e3e6296fda80f2ea1fa6dbedb72e93bb72)
    #1 0x4dd1a7 in twice /workspace/t.c:6:50

previously allocated by thread T0 here:
    #0 0x4a214e in __interceptor_malloc (/workspace/target+0x4a214e)
    #1 0x4dd191 in make /workspace/t.c:6:32

SUMMARY: AddressSanitizer: double-free (/workspace/target+0x4a1ea2) in free
"""
CLANG_LIBC = """\
==12259==ERROR: AddressSanitizer: SEGV on unknown address 0x000000000002
    #0 0x7fd3b9764919 in __strlen_avx2 string/../sysdeps/x86_64/multiarch/strlen-avx2.S:76
    #1 0x7fd3b9764a00  (/lib/x86_64-linux-gnu/libc.so.6+0x27249)
    #2 0x4352f8 in strlen (/workspace/target+0x4352f8)
    #3 0x4dd029 in main /workspace/./t.c:8:73
SUMMARY: AddressSanitizer: SEGV string/../sysdeps/x86_64/multiarch/strlen-avx2.S:76 in __strlen_avx2
"""
UNDEFINED = """\
t.c:5:35: runtime error: division by zero
    #0 0x4e1ef0 in divide /workspace/t.c:5
    #1 0x4e20b8 in main /workspace/t.c:8

SUMMARY: UndefinedBehaviorSanitizer: integer-divide-by-zero t.c:5:35 in
"""


@pytest.mark.parametrize(
    ("report", "crash"),
    [
        (GCC_INTERCEPTOR, Crash("heap-buffer-overflow", "heap")),
        (CLANG_DOUBLE_FREE, Crash("double-free", "twice")),
        (CLANG_LIBC, Crash("SEGV", "main")),
        (UNDEFINED, Crash("integer-divide-by-zero", "divide")),
        (UNDEFINED + GCC_INTERCEPTOR, Crash("integer-divide-by-zero", "divide")),
        (
            UNDEFINED.replace("divide /workspace/", "divide.part.0 "),
            Crash("integer-divide-by-zero", "divide"),
        ),
        (
            UNDEFINED.replace("divide /workspace/", "divide ../stdlib/"),
            Crash("integer-divide-by-zero", "main"),
        ),
        # Where the memory came from is not where the crash is.
        (CLANG_DOUBLE_FREE.replace("twice /workspace/t.c", "twice /lib/u.c"), Crash("double-free", None)),
        (UNDEFINED.partition("SUMMARY")[0], None),
        ("", None),
    ],
)
def test_the_type_and_the_top_project_frame(report, crash):
    assert parse_report(report, ["t.c"]) == crash


def test_frames_outside_the_project_change_nothing():
    rng = random.Random(0)
    foreign = [line for line in CLANG_LIBC.splitlines() if "#" in line and "t.c" not in line]
    for _ in range(100):
        lines = GCC_INTERCEPTOR.splitlines()
        for line in rng.choices(foreign, k=rng.randrange(5)):
            lines.insert(rng.randint(2, 4), line.replace("#0", "#7"))
        assert parse_report("\n".join(lines), ["t.c"]) == Crash("heap-buffer-overflow", "heap")
