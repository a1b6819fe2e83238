"""Files that survive a kill at any instant, on a disk or in a bucket.

`epath` does the reading and the buckets. Its local writes are neither atomic nor synced, so those are here.
"""

import contextlib
import errno
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath

from mimo_jax.errors import UserError

METRICS = "metrics.jsonl"
WORKDIR_VERSION = 1  # The `format_version` of config.json. It covers the layout and metrics.jsonl.

_PARTIAL_PREFIX = ".partial-"
_UPLOAD_SECONDS = 30.0
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_MAKE_ROOM = "free some space and run again"


def is_local(path: epath.PathLike) -> bool:
    """False for a path in a bucket, which has no append, no atomic rename and no locks."""
    return "://" not in os.fspath(epath.Path(path))


def lack_of_room(error: BaseException | None) -> str | None:
    """The OS's message for a full disk, if the error contains it. TensorStore and XLA give no errno."""
    return next((words for words in map(os.strerror, _NO_ROOM) if words in str(error)), None)


@contextlib.contextmanager
def explained(verb: str, path: epath.PathLike) -> Iterator[None]:
    """Turns a failure of the storage into the `UserError` "cannot <verb> <path>: cause; remedy"."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or " ".join(str(error).split()) or type(error).__name__
        remedy = _MAKE_ROOM if error.errno in _NO_ROOM else "check the path and its permissions"
        raise UserError(f"cannot {verb} {path}: {cause}; {remedy}") from error
    except (ValueError, RuntimeError) as error:
        if not (words := lack_of_room(error)):
            raise
        raise UserError(f"cannot {verb} {path}: {words}; {_MAKE_ROOM}") from error
    except ImportError as error:
        if is_local(path):
            raise
        raise UserError(
            f"cannot {verb} {path}: the bucket's driver is missing; install gcsfs for gs://, s3fs for s3://"
        ) from error


def raise_if_unwritable(error: Exception, folder: epath.PathLike) -> None:
    """Raises if a download failed on the local disk. A network failure, also an `OSError`, passes."""
    file = error.filename if isinstance(error, OSError) else None
    if file or lack_of_room(error):
        with explained("write", file or folder):
            raise error


@contextlib.contextmanager
def streamed(path: epath.PathLike) -> Iterator[Callable[[bytes], Any]]:
    """Yields `write(data)`, whose pieces replace the file when the block ends, as in `write_whole`."""
    path = epath.Path(path)
    file: Any
    with explained("write", path):
        if not is_local(path):
            with path.open("wb") as file:  # An object appears only once its upload is complete.
                yield file.write
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.parent / f"{_PARTIAL_PREFIX}{uuid.uuid4().hex}"
        try:
            with open(partial, "wb") as file:
                yield file.write
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        except BaseException:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise
        _sync_folder(path.parent)


def write_whole(path: epath.PathLike, data: bytes | str) -> None:
    """Replaces a file durably, making its folders. A reader sees all the old content or all the new."""
    content = data.encode() if isinstance(data, str) else data
    with streamed(path) as write:
        write(content)


def _sync_folder(folder: epath.Path) -> None:
    # Makes a rename durable. Windows and some network file systems cannot do it.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def list_names(folder: epath.PathLike) -> list[str]:
    """The sorted names in a folder; none if it does not exist."""
    with explained("list", folder):
        try:
            return sorted(path.name for path in epath.Path(folder).iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []


def remove(path: epath.PathLike) -> None:
    """Removes a file if it exists."""
    with explained("remove", path):
        epath.Path(path).unlink(missing_ok=True)


def remove_partial_files(folder: epath.PathLike) -> None:
    """Removes what `write_whole` left in a folder when it was killed."""
    for name in list_names(folder):
        if name.startswith(_PARTIAL_PREFIX):
            remove(epath.Path(folder) / name)


def read_bytes(path: epath.PathLike) -> bytes:
    with explained("read", path):
        return epath.Path(path).read_bytes()


def read_optional(path: epath.PathLike) -> bytes | None:
    """A file's content, or None if it does not exist."""
    with explained("read", path):
        return epath.Path(path).read_bytes() if epath.Path(path).exists() else None


def read_json(path: epath.PathLike) -> dict[str, Any]:
    """The JSON object in a file, which may be UTF-8 or UTF-16, with or without a BOM."""
    return parse_json(read_bytes(path), path)


def parse_json(content: bytes, path: epath.PathLike, remedy: str = "restore it") -> dict[str, Any]:
    try:
        value = json.loads(content)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); mend the file or {remedy}") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object, in braces; mend the file or {remedy}")
    return value


def check_format_version(stored: object, known: int, where: object) -> None:
    """Refuses a stored `format_version` that is missing or newer than `known`."""
    if type(stored) is not int or stored < 1:
        raise UserError(f"{where} has no valid format_version, so mimo-jax did not write it; check the path")
    if stored > known:
        raise UserError(
            f"{where} has format_version {stored}, but this mimo-jax reads up to {known}; upgrade mimo-jax"
        )


def read_run(workdir: epath.PathLike) -> dict[str, Any]:
    """A workdir's config.json. Refuses a folder that is not a workdir, or one of a newer format."""
    path = epath.Path(workdir) / "config.json"
    with explained("read", path):
        if not path.exists():
            raise UserError(
                f"{workdir} is not a workdir: it has no config.json; name the --workdir of a training run"
            )
    run = read_json(path)
    check_format_version(run.get("format_version"), WORKDIR_VERSION, path)
    if not isinstance(run.get("config"), dict):
        raise UserError(f'{path} has no "config" object; restore the file')
    return run


def read_metric_lines(workdir: epath.PathLike) -> list[tuple[bytes, dict[str, Any]]]:
    """Each line of a workdir's metrics, with its row. A torn last line is left out."""
    path = epath.Path(workdir) / METRICS
    lines = (read_optional(path) or b"").split(b"\n")
    rows = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError:
            if number == len(lines):  # No line end follows it.
                break
            row = None
        if not (isinstance(row, dict) and isinstance(row.get("stage"), str) and type(row.get("step")) is int):
            raise UserError(
                f'{path} line {number} is not a JSON object with "stage" and "step"; mend or delete that line'
            )
        rows.append((line, row))
    return rows


class GrowingFile:
    """A log that starts as `content`. On a disk it is appended to; in a bucket it is uploaded again whole.

    A kill may leave the last piece torn on a disk, and loses the pieces since the last upload in a bucket.
    """

    def __init__(self, path: epath.PathLike, content: bytes = b"") -> None:
        self._path = epath.Path(path)
        write_whole(path, content)
        self._held = None if is_local(path) else bytearray(content)
        self._synced = True
        self._next_upload = time.monotonic() + _UPLOAD_SECONDS

    def append(self, data: bytes) -> None:
        self._synced = False
        if self._held is None:
            with explained("write", self._path), open(self._path, "ab") as file:
                file.write(data)
        else:
            self._held += data
            if time.monotonic() >= self._next_upload:
                self.sync()

    def sync(self) -> None:
        """Returns once everything appended is durable."""
        if self._synced:
            return
        if self._held is None:
            with explained("write", self._path), open(self._path, "ab") as file:
                os.fsync(file.fileno())
        else:
            start = time.monotonic()
            write_whole(self._path, bytes(self._held))
            # Uploads grow with the log: space them so that they take at most 1% of the run's time.
            self._next_upload = start + max(_UPLOAD_SECONDS, 100 * (time.monotonic() - start))
        self._synced = True
