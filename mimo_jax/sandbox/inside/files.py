"""Reads and writes files safely where a policy may have left FIFOs, sparse files or locked folders.

The caller owns the files, so it can grant itself any permission that it lacks. Every failure is an OSError.
"""

import errno
import os
import stat

MOST_ENTRIES = 100_000


class _Access:
    """Grants the owner permissions on some paths, and restores their modes when the block ends."""

    def __init__(self) -> None:
        self.modes: list[tuple[bytes, int]] = []

    def grant(self, path: bytes, writing: bool = False) -> None:
        try:
            mode = os.stat(path).st_mode
            wanted = stat.S_IRUSR | stat.S_IWUSR * writing | stat.S_IXUSR * stat.S_ISDIR(mode)
            if mode & wanted != wanted:
                os.chmod(path, stat.S_IMODE(mode) | wanted)
                self.modes.append((path, stat.S_IMODE(mode)))
        except OSError:
            pass  # The operation that needed the permission will report the error.

    def grant_folders(self, path: bytes, writing: bool = False) -> None:
        for end in range(1, len(path)):
            if path[end : end + 1] == b"/":
                self.grant(path[:end], writing)

    def __enter__(self) -> "_Access":
        return self

    def __exit__(self, *_: object) -> None:
        for path, mode in reversed(self.modes):
            try:
                os.chmod(path, mode)
            except OSError:
                continue


def read(path: bytes, most_bytes: int) -> bytes:
    with _Access() as access:
        access.grant_folders(path)
        access.grant(path)
        return _content(path, most_bytes)


def write(path: bytes, content: bytes, executable: bool = False) -> None:
    """Replaces whatever is at the path, even a link. An existing regular file keeps its mode."""
    folder = os.path.dirname(path)
    with _Access() as access:
        access.grant_folders(path, writing=True)
        _make_folders(folder)
        # Write to a new file first, so that a full disk does not destroy the old content.
        draft = os.path.join(folder, b".draft-" + os.urandom(8).hex().encode())
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
                os.fchmod(descriptor, 0o755 if executable else _mode(path))
            os.replace(draft, path)
        except OSError:
            os.unlink(draft)
            raise


def delete(path: bytes) -> None:
    with _Access() as access:
        access.grant_folders(path, writing=True)
        if os.path.lexists(path):
            os.unlink(path)


def collect(root: bytes, most_bytes: int) -> dict[bytes, bytes]:
    """Returns the regular files under `root`, by relative path, without following links."""
    found, folders, entries = {}, [root], 0
    with _Access() as access:
        while folders:
            access.grant(folder := folders.pop())
            with os.scandir(folder) as listing:
                for entry in listing:
                    if (entries := entries + 1) > MOST_ENTRIES:
                        raise OSError(errno.EFBIG, f"More than {MOST_ENTRIES:,} files and folders")
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif entry.is_file(follow_symlinks=False):
                        access.grant(entry.path)
                        content = found[entry.path[len(root) + 1 :]] = _content(entry.path, most_bytes)
                        most_bytes -= len(content)
    return found


def _content(path: bytes, most_bytes: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "Not a regular file")
        if status.st_size > most_bytes:
            raise OSError(errno.EFBIG, "Larger than the sandbox's disk limit")
        # Read only the stated size: a file may grow, and files in /proc would reveal the keeper's state.
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(status.st_size)
    finally:
        os.close(descriptor)


def _make_folders(folder: bytes) -> None:
    missing = []  # os.makedirs recurses, which a deep path would overflow.
    while not os.path.lexists(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    for each in reversed(missing):
        if not os.path.isdir(each):  # "a/.." is there as soon as "a" is.
            os.mkdir(each)


def _mode(path: bytes) -> int:
    try:
        mode = os.lstat(path).st_mode
    except FileNotFoundError:
        return 0o644
    return mode & 0o777 if stat.S_ISREG(mode) else 0o644
