"""Measures a sandbox's processes and memory from its own /proc, since we can rarely create cgroups."""

import os

_INODE_BYTES = 1024  # The kernel's memory for each file of a tmpfs, which its size limit omits.


def measure(folders: list[bytes], disk_bytes: int, most_bytes: int) -> tuple[int, int]:
    """Returns the number of threads and the resident bytes of all processes but the keeper.

    Pages of programs and libraries belong to the host's cache, and are left out. Counting the pages that
    forked processes share only once is slow, so it is done only when the quick sum is over `most_bytes`.
    """
    threads, resident = 0, {}
    for pid in os.listdir("/proc"):
        if pid.isdigit() and pid != "1":
            folder, status = _status(pid)
            threads += status.get(b"Threads", 0)
            own = sum(status.get(key, 0) for key in (b"RssAnon", b"RssShmem", b"VmSwap"))
            resident[folder] = own, status.get(b"VmPTE", 0)
    files = sum(_charge(os.statvfs(folder), disk_bytes) for folder in folders)
    total = files + 1024 * sum(own + tables for own, tables in resident.values())
    if total > most_bytes:
        total = files + 1024 * sum(_share(folder, own) + tables for folder, (own, tables) in resident.items())
    return threads, total


def _charge(disk: os.statvfs_result, disk_bytes: int) -> int:
    """Returns the memory that a tmpfs takes beyond the disk limit: its inodes, and any excess data."""
    excess = (disk.f_blocks - disk.f_bfree) * disk.f_frsize - disk_bytes
    return _INODE_BYTES * (disk.f_files - disk.f_ffree) + max(excess, 0)


def _status(pid: str) -> tuple[str, dict[bytes, int]]:
    status = _numbers(f"/proc/{pid}/status")
    if b"RssAnon" not in status and status.get(b"Threads", 0) > 1:  # Its main thread has exited.
        try:
            threads = os.listdir(f"/proc/{pid}/task")
        except OSError:
            threads = []
        for thread in threads:
            if b"RssAnon" in (other := _numbers(f"/proc/{pid}/task/{thread}/status")):
                return f"/proc/{pid}/task/{thread}", other
    return f"/proc/{pid}", status


def _share(folder: str, whole: int) -> int:
    """Returns a process's proportional share of memory in KiB, or `whole` if that cannot be read."""
    shares = _numbers(f"{folder}/smaps_rollup")
    if b"Pss_Anon" in shares:
        return sum(shares.get(key, 0) for key in (b"Pss_Anon", b"Pss_Shmem", b"SwapPss"))
    return whole if b"RssAnon" in _numbers(f"{folder}/status") else 0


def _numbers(path: str) -> dict[bytes, int]:
    try:
        with open(path, "rb", buffering=0) as file:
            lines = file.read(1 << 14).split(b"\n")
    except OSError:
        return {}
    wanted = (line.split() for line in lines if line.startswith((b"Rss", b"Vm", b"Threads", b"Pss", b"Swap")))
    return {fields[0][:-1]: int(fields[1]) for fields in wanted}
