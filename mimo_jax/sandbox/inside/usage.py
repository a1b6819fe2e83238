"""What the processes of a sandbox use, from its own /proc: cgroups are rarely ours to write."""

import os

_INODE_BYTES = 1024  # The kernel's memory for a file of a tmpfs, which the size of that does not count.


def measure(folders: list[bytes], disk_bytes: int, most_bytes: int) -> tuple[int, int]:
    """The threads and the resident bytes of every process but the keeper.

    Pages of programs and libraries are left out, being the host's cache. Pages that forked processes share
    are counted once, which is slow to find out, and so is done only when the quick sum is over `most_bytes`.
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
    """The memory that a disk takes beyond its own limit."""
    excess = (disk.f_blocks - disk.f_bfree) * disk.f_frsize - disk_bytes
    return _INODE_BYTES * (disk.f_files - disk.f_ffree) + max(excess, 0)


def _status(pid: str) -> tuple[str, dict[bytes, int]]:
    status = _numbers(f"/proc/{pid}/status")
    if b"RssAnon" not in status and status.get(b"Threads", 0) > 1:  # Its first thread has left the others.
        try:
            threads = os.listdir(f"/proc/{pid}/task")
        except OSError:
            threads = []
        for thread in threads:
            if b"RssAnon" in (other := _numbers(f"/proc/{pid}/task/{thread}/status")):
                return f"/proc/{pid}/task/{thread}", other
    return f"/proc/{pid}", status


def _share(folder: str, whole: int) -> int:
    """A process's proportional share in KiB, or the whole if it hides that."""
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
