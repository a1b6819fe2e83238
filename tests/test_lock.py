import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys
import tempfile

import pytest
from support import workdirs

from mimo_jax import lock, storage
from mimo_jax.errors import UserError

BUCKET = "gs://bucket/run"
RECORD = f"{BUCKET}/.lock/holder.json"

# Holds a workdir until its input closes.
HOLDER = """
import contextlib, sys
from mimo_jax import lock

workdir, bucket = sys.argv[1:]
with contextlib.ExitStack() as stack:
    if "://" in workdir:
        from support import workdirs
        stack.enter_context(workdirs.simulated_bucket(bucket))
        lock._HEARTBEAT_SECONDS, lock._SETTLE_SECONDS = 0.02, 0
    stack.enter_context(lock.exclusive(workdir))
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(lock, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with workdirs.simulated_bucket(tmp_path / "bucket"):
        yield


@pytest.fixture(params=["disk", "bucket"])
def workdir(request, tmp_path):
    return BUCKET if request.param == "bucket" else str(tmp_path / "run")


@contextlib.contextmanager
def holder(workdir, tmp_path, same_machine=True):
    """A process that holds the workdir. Machines are told apart by their temporary folders."""
    temporary = tmp_path if same_machine else tempfile.mkdtemp()
    tests = pathlib.Path(__file__).parent
    paths = os.pathsep.join([str(tests), str(tests.parent)])
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, workdir, tmp_path / "bucket"],
        env=os.environ | {"PYTHONPATH": paths, "TMPDIR": str(temporary)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout.readline() == "held\n", process.stderr.read()
            yield process
        finally:
            process.kill()


def take(workdir):
    with lock.exclusive(workdir):
        return storage.read_json(f"{workdir}/.lock/holder.json")["pid"]


def rival():
    return json.dumps({"format_version": 1, "host": "other", "pid": 7, "token": "ab" * 16, "beat": 0})


def test_a_live_holder_is_named_and_a_killed_one_is_replaced_without_waiting(workdir, tmp_path, capsys):
    with holder(workdir, tmp_path) as process:
        for _ in range(2):  # A refused run must leave the lock as it was.
            with pytest.raises(
                UserError, match=f"in use by process {process.pid} on {socket.gethostname()};"
            ):
                take(workdir)
    assert take(workdir) == os.getpid()
    assert "Waiting" not in capsys.readouterr().err


def test_one_process_cannot_hold_twice_and_an_error_releases(workdir, capsys):
    with pytest.raises(ZeroDivisionError), lock.exclusive(workdir):
        with pytest.raises(UserError, match=f"process {os.getpid()}"):
            take(workdir)
        raise ZeroDivisionError
    assert take(workdir) == os.getpid()
    assert "Waiting" not in capsys.readouterr().err


def test_a_lease_from_another_machine_holds_while_it_beats_and_then_expires(tmp_path, monkeypatch, capsys):
    with (
        holder(BUCKET, tmp_path, same_machine=False) as process,
        pytest.raises(UserError, match=f"in use by process {process.pid}"),
    ):
        take(BUCKET)
    monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 0.1)
    assert take(BUCKET) == os.getpid()
    assert f"Waiting up to 0.1 s to see whether process {process.pid}" in capsys.readouterr().err


def test_a_holder_whose_lease_is_taken_stops(tmp_path):
    with holder(BUCKET, tmp_path) as process:
        for _ in range(100):  # A beat that was already under way may overwrite the rival's claim.
            storage.write_whole(RECORD, rival())
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
                break
        assert process.returncode == 1
        assert process.stderr.read() == f"{BUCKET} was taken over by process 7 on other; stopping\n"


def test_of_two_claims_at_once_the_earlier_gives_way(monkeypatch):
    monkeypatch.setattr(lock.time, "sleep", lambda seconds: storage.write_whole(RECORD, rival()))
    with pytest.raises(UserError, match="in use by process 7 on other"):
        take(BUCKET)
    assert storage.read_json(RECORD)["pid"] == 7


def test_a_workdir_that_is_a_file_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"cannot write to .*file"):
        take(tmp_path / "file")
