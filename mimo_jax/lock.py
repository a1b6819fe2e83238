"""Keeps two live runs out of one workdir: an OS lock on a disk, a lease in a bucket."""

import contextlib
import dataclasses
import json
import os
import pathlib
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Self

import filelock
from etils import epath

from mimo_jax import progress, storage
from mimo_jax.errors import UserError

_FORMAT_VERSION = 1
_HEARTBEAT_SECONDS = 5.0
_EXPIRY_SECONDS = 60.0  # A lease that stands still for this long has lost its holder.
_SETTLE_SECONDS = 2.0  # Of runs that claim a lease within this time, the last to write wins.
_SHARED_SECONDS = 70.0  # NFS may show a host a stale folder for a minute.


@dataclasses.dataclass(frozen=True)
class _Holder:
    """By default, this process under a new token."""

    host: str = dataclasses.field(default_factory=socket.gethostname)
    pid: int = dataclasses.field(default_factory=os.getpid)
    token: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    beat: int = 0

    @classmethod
    def read(cls, path: epath.Path) -> Self | None:
        content = storage.read_optional(path)
        if content is None:
            return None
        try:
            row = json.loads(content)
            storage.check_format_version(row["format_version"], _FORMAT_VERSION, path)
            return cls(row["host"], row["pid"], uuid.UUID(row["token"]).hex, row["beat"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged; delete it if no run is using the workdir") from error

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def write(self, path: epath.Path) -> None:
        storage.write_whole(path, json.dumps({"format_version": _FORMAT_VERSION, **dataclasses.asdict(self)}))

    @property
    def witness(self) -> pathlib.Path:
        """A file on the holder's machine that is locked for as long as the holder lives."""
        return pathlib.Path(tempfile.gettempdir()) / f"mimo-jax-{self.token}.lock"


def _in_use(workdir: epath.Path, holder: _Holder | None) -> UserError:
    who = holder or "another run"
    return UserError(f"{workdir} is in use by {who}; stop that run or choose another --workdir")


def _record(workdir: epath.PathLike) -> epath.Path:
    # In a folder that nothing lists, so that a bucket driver's cache of listings cannot go stale on it.
    return epath.Path(workdir) / ".lock" / "holder.json"


def token(workdir: epath.PathLike) -> str | None:
    """The unique id of the lock's present holder, or None if it has none."""
    holder = _Holder.read(_record(workdir))
    return None if holder is None else holder.token


def check_shared(workdir: epath.PathLike, held: str | None) -> None:
    """Checks that this host sees the same workdir as process 0, which read the lock's token as `held`."""
    deadline = time.monotonic() + _SHARED_SECONDS
    while token(workdir) != held:
        if time.monotonic() > deadline:
            raise UserError(
                f"{workdir} is not the folder that process 0 has; every host writes its part of a checkpoint,"
                " so give a --workdir in a bucket or on a shared file system"
            )
        time.sleep(0.5)


def exclusive(workdir: epath.PathLike) -> contextlib.AbstractContextManager[None]:
    """Holds the workdir, making it if need be. Raises `UserError` if a live run holds it.

    In a bucket, a holder that finds its lease taken ends its process at once, with status 1.
    """
    hold = _os_lock if storage.is_local(workdir) else _lease
    return hold(epath.Path(workdir), _record(workdir))


@contextlib.contextmanager
def _os_lock(workdir: epath.Path, record: epath.Path) -> Iterator[None]:
    lock = filelock.FileLock(os.fspath(record.parent / "lock"))
    with storage.explained("write to", workdir):
        record.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise _in_use(workdir, _Holder.read(record)) from None
    try:
        storage.remove_partial_files(record.parent)
        _Holder().write(record)
        yield
    finally:
        with contextlib.suppress(UserError):
            storage.remove(record)
        lock.release()


@contextlib.contextmanager
def _lease(workdir: epath.Path, record: epath.Path) -> Iterator[None]:
    # filelock has a lease too, but it works through the OS's file calls, which cannot reach a bucket.
    _wait_until_free(workdir, record)
    me = _Holder()
    with contextlib.ExitStack() as stack:
        stack.callback(me.witness.unlink, missing_ok=True)
        stack.enter_context(filelock.FileLock(me.witness))
        stack.callback(_give_up, record, me)
        me.write(record)
        time.sleep(_SETTLE_SECONDS)
        if (winner := _Holder.read(record)) != me:
            raise _in_use(workdir, winner)

        done = threading.Event()
        heart = threading.Thread(target=_beat, args=(workdir, record, me, done), name="lease", daemon=True)
        heart.start()
        stack.callback(heart.join)
        stack.callback(done.set)
        yield


def _wait_until_free(workdir: epath.Path, record: epath.Path) -> None:
    """Returns once the lease has no live holder; raises as soon as its holder shows life."""
    holder = _Holder.read(record)
    if holder is None:
        return
    if os.access(holder.witness, os.W_OK):  # It ran on this machine, so the OS knows.
        try:
            with filelock.FileLock(holder.witness, timeout=0):
                pass
        except filelock.Timeout:
            raise _in_use(workdir, holder) from None
        holder.witness.unlink(missing_ok=True)
        return

    # Watching for a beat, unlike reading a time stamp, needs no agreement between clocks.
    progress.say(f"Waiting up to {_EXPIRY_SECONDS:g} s to see whether {holder} still uses {workdir}")
    deadline = time.monotonic() + _EXPIRY_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_HEARTBEAT_SECONDS / 5)
        latest = _Holder.read(record)
        if latest is None:
            return
        if latest != holder:
            raise _in_use(workdir, latest)


def _beat(workdir: epath.Path, record: epath.Path, me: _Holder, done: threading.Event) -> None:
    while not done.wait(_HEARTBEAT_SECONDS):
        # Bucket drivers raise errors of their own types. Whatever failed, the next beat tries again.
        with contextlib.suppress(Exception):
            holder = _Holder.read(record)
            if holder is not None and holder.token != me.token:
                _end_process(f"{workdir} was taken over by {holder}; stopping")
            me = dataclasses.replace(me, beat=me.beat + 1)
            me.write(record)


def _end_process(message: str) -> None:
    # Unwinding would flush logs and finish saves over the new holder's files. A kill is always safe.
    try:
        progress.say(message)
    finally:
        os._exit(1)


def _give_up(record: epath.Path, me: _Holder) -> None:
    with contextlib.suppress(UserError):  # A lease that cannot be removed expires.
        holder = _Holder.read(record)
        if holder is not None and holder.token == me.token:
            storage.remove(record)
