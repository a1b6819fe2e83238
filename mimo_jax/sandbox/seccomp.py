"""The seccomp filter of a bubblewrap sandbox, which refuses system calls that namespaces leave open.

The calls' numbers are from the kernel's tables for x86-64 and for arm64.
"""

import errno
import functools
import os
import socket
import struct

_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # The column below, and AUDIT_ARCH.
_LOAD, _EQUAL, _AT_LEAST, _ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24  # Offsets in seccomp_data.
_X32 = 0x40000000
_CLONE_NEWUSER = 0x10000000
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, 16)  # The last is AF_NETLINK.

# These fail with ENOSYS, as if they did not exist, so programs fall back on older calls.
_ABSENT = {
    # Memory that no process is charged for.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    # The user's keys.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Ways round this filter, which cannot see their arguments.
    "clone3": (435, 435),
    "io_uring_setup": (425, 425),
    # Ways to observe or attack the kernel.
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "syslog": (103, 116),
    "userfaultfd": (323, 282),
}
# Refused when the first argument passes the test.
_GUARDED = {
    # In a user namespace of its own, a process could mount a disk with no limit.
    "clone": ((56, 220), _ANY_BIT, _CLONE_NEWUSER),
    "unshare": ((272, 97), _ANY_BIT, _CLONE_NEWUSER),
    # Process 1 is the keeper, which must not be starved.
    "prlimit64": ((302, 261), _EQUAL, 1),
    "sched_setaffinity": ((203, 122), _EQUAL, 1),
    "sched_setattr": ((314, 274), _EQUAL, 1),
    "sched_setscheduler": ((144, 119), _EQUAL, 1),
}
_SOCKET, _SETPRIORITY = (41, 198), (141, 140)


@functools.cache
def program(machine: str) -> bytes | None:
    """Returns the filter as BPF instructions, or None for an unsupported processor."""
    if machine not in _MACHINES:
        return None
    column, architecture = _MACHINES[machine]
    allow = _step(_RETURN, _ALLOW)
    absent, refuse = _step(_RETURN, _ERRNO | errno.ENOSYS), _step(_RETURN, _ERRNO | errno.EPERM)
    steps = [_step(_LOAD, _ARCHITECTURE), _step(_EQUAL, architecture, if_so=1), absent]
    steps += [_step(_LOAD, _NUMBER), _step(_AT_LEAST, _X32, if_not=1), absent]

    def on(numbers: tuple[int, int], *body: bytes) -> None:
        steps.extend([_step(_EQUAL, numbers[column], if_not=len(body)), *body])

    for numbers in _ABSENT.values():
        on(numbers, absent)
    for numbers, test, value in _GUARDED.values():
        on(numbers, _step(_LOAD, _FIRST_ARGUMENT), _step(test, value, if_not=1), refuse, allow)
    one_process = _step(_LOAD, _FIRST_ARGUMENT), _step(_EQUAL, os.PRIO_PROCESS, if_not=2)
    on(_SETPRIORITY, *one_process, _step(_LOAD, _SECOND_ARGUMENT), _step(_EQUAL, 1, if_not=1), refuse, allow)
    # Some families, such as a virtual machine's sockets to its host, ignore network namespaces.
    known = [step for family in _FAMILIES for step in (_step(_EQUAL, family, if_not=1), allow)]
    on(_SOCKET, _step(_LOAD, _FIRST_ARGUMENT), *known, _step(_RETURN, _ERRNO | errno.EAFNOSUPPORT))
    return b"".join([*steps, allow])


def _step(operation: int, value: int, if_so: int = 0, if_not: int = 0) -> bytes:
    """Encodes one BPF instruction. A test skips the next `if_so` or `if_not` instructions."""
    return struct.pack("=HBBI", operation, if_so, if_not, value)
