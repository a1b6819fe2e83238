"""Runaways end within the limits and leave nothing behind. Each also stops by itself, in case they do not."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from support.processes import ended, wait_for
from support.sandboxes import marked, new_mark

from mimo_jax.sandbox import launch
from mimo_jax.sandbox.base import BadFiles, Limits, Spec

HOARD = """
import sys, time
kept = []
for step in range(int(sys.argv[1])):
    kept.append(b"x" * (1 << 20))
    print(step, flush=True)
    time.sleep(0.001)
time.sleep(20)
"""
HIDDEN_HOARD = """
import ctypes, threading, time
def hoard():
    time.sleep(0.1)
    kept = b"x" * (100 << 20)
    time.sleep(20)
threading.Thread(target=hoard).start()
ctypes.CDLL(None).prctl(4, 0)  # Not dumpable, which closes most of /proc/self.
ctypes.CDLL(None).pthread_exit(0)
"""
SHARED = """
import mmap, os, time
reserved, kept = mmap.mmap(-1, 1 << 40, mmap.MAP_PRIVATE, 0), b"x" * (30 << 20)
os.fork(), os.fork()
time.sleep(0.3)
"""
FORKS = """
import os, time
for _ in range(8):  # 256 at most.
    try:
        if os.fork():
            os.write(1, b".")
        else:
            os.setsid()
    except OSError:
        pass
time.sleep(20)
"""
THREADS = """
import threading, time
for _ in range(100):
    threading.Thread(target=time.sleep, args=[20]).start()
"""


def test_an_endless_loop_ends_whether_or_not_anyone_waits(every_kind):
    mark = new_mark()
    with every_kind(Spec(limits=Limits(seconds=0.1))) as sandbox:
        process = sandbox.start(f"trap '' TERM; exec >&- 2>&-; while ((SECONDS < 100)); do : {mark}; done")
        wait_for(lambda: process.ended, seconds=60)
        assert (process.finish().status, process.finish().limit) == (137, "time")
        wait_for(lambda: not marked(mark), seconds=30)
        assert sandbox.run("sleep 0.15", seconds=60).limit is None


def test_a_flood_of_output_is_cut_at_the_limit(every_kind):
    mark = new_mark()
    with every_kind(Spec(limits=Limits(output_bytes=5000))) as sandbox:
        outcome = sandbox.run(f"yes {mark} | head -c 1G >&2 & yes {mark} | head -c 1G")
        assert (outcome.limit, len(outcome.stdout + outcome.stderr)) == ("output", 5000)
        wait_for(lambda: not marked(mark), seconds=30)
        assert sandbox.run("head -c 5000 /dev/zero").limit is None
        outcome = sandbox.run("head -c 5001 /dev/zero")
        assert (outcome.status, outcome.limit) == (137, "output")


def test_runaway_memory_is_ended(bubblewraps):
    mark = new_mark()
    with bubblewraps(Spec(files={"hoard.py": HOARD}, limits=Limits(memory_mib=64))) as sandbox:
        outcome = sandbox.run(["python3", "hoard.py", "900", mark])
        assert (outcome.status, outcome.limit) == (137, "memory")
        assert 40 < len(outcome.stdout.split()) < 500
        assert sandbox.run(f"for _ in 1 2 3 4; do python3 hoard.py 25 {mark} & done; wait").limit == "memory"
        assert not marked(mark)
        assert sandbox.run(["python3", "-c", HIDDEN_HOARD]).limit == "memory"


def test_address_space_is_free_and_shared_pages_count_once(bubblewraps):
    with bubblewraps(Spec(limits=Limits(memory_mib=64))) as sandbox:
        outcome = sandbox.run(["python3", "-c", SHARED])
    assert (outcome.status, outcome.limit) == (0, None)


def test_empty_files_count_as_memory(sandboxes):
    with sandboxes(Spec(limits=Limits(memory_mib=16))) as sandbox:
        assert sandbox.run("seq 40000 | xargs touch; sleep 20").limit == "memory"


def test_runaway_processes_and_threads_are_ended(bubblewraps):
    mark = new_mark()
    with bubblewraps(Spec(limits=Limits(processes=20))) as sandbox:
        outcome = sandbox.run(["python3", "-c", FORKS, mark])
        assert (outcome.status, outcome.limit) == (137, "processes")
        assert len(outcome.stdout) <= 20
        assert not marked(mark)
        assert sandbox.run(["python3", "-c", THREADS]).limit == "processes"
        assert sandbox.run("for _ in {1..19}; do sleep 0.2 & done; wait").status == 0


def test_every_disk_is_bounded(bubblewraps):
    with bubblewraps(Spec(files={"kept": "old"}, limits=Limits(disk_mib=2))) as sandbox:
        for folder in ".", "/tmp", "/dev/shm":
            outcome = sandbox.run(f"head -c 20M /dev/zero >{folder}/big; stat -c %s {folder}/big")
            assert b"No space" in outcome.stderr and 1 << 20 < int(outcome.stdout) <= 2 << 20
        writable = sandbox.run("find / -path /proc -prune -o -path /usr -prune -o -type d -writable -print")
        assert set(writable.stdout.split()) - {b"/dev/pts"} == {b"/dev/shm", b"/tmp", b"/workspace"}
        with pytest.raises(OSError, match="No space"):
            sandbox.write("kept", "new" * 10_000)
        assert sandbox.files().keys() == {"big", "kept"} and sandbox.read("kept") == b"old"
    with pytest.raises(BadFiles, match="disk_mib"):
        bubblewraps(Spec(files={"big": bytes(3 << 20)}, limits=Limits(disk_mib=2)))


def test_with_an_old_bubblewrap_a_full_disk_counts_as_memory(sandboxes, monkeypatch):
    monkeypatch.setattr(launch, "_sizes_disks", lambda program: False)
    with sandboxes(Spec(limits=Limits(disk_mib=20, memory_mib=10))) as sandbox:
        assert sandbox.run("head -c 20M /dev/zero >/tmp/a").limit is None
        assert sandbox.run("head -c 20M /dev/zero >/tmp/b; sleep 20").limit == "memory"


@pytest.mark.slow
def test_a_deep_tree_is_read_or_refused(bubblewraps):
    dig = "import os\nfor _ in range({0}): os.mkdir('{1}'); os.chdir('{1}')\nopen('f', 'w')".format
    with bubblewraps(Spec()) as sandbox:
        sandbox.run(["python3", "-c", dig(1200, "d")])
        assert sandbox.files() == {"d/" * 1200 + "f": b""}
        sandbox.reset()
        sandbox.run(["python3", "-c", dig(50, "d" * 99)])
        with pytest.raises(OSError, match="too long"):
            sandbox.files()
        assert sandbox.run("true").status == 0


def test_a_daemon_ends_with_its_command(isolating):
    mark = new_mark()
    with isolating(Spec()) as sandbox:
        daemon = (
            f"(setsid env -i sh -c 'echo >up; exec sleep {mark}' &); until [ -s up ]; do sleep 0.01; done"
        )
        assert sandbox.run(daemon).status == 0
        assert not marked(mark)


@pytest.mark.parametrize("name", ["bubblewrap", pytest.param("docker", marks=pytest.mark.slow)])
def test_nothing_outlives_an_owner_that_is_killed(name, engine):
    mark = new_mark()
    program = f"""
from mimo_jax.sandbox import launch
from mimo_jax.sandbox.base import Spec
from mimo_jax.sandbox.load import SandboxConfig, load_sandboxes
sandbox = load_sandboxes(SandboxConfig(name={name!r}, image="plain"))(Spec(workdir="/{mark}"))
print(sandbox.start("setsid sleep {mark} & echo up; wait", seconds=600).readline(), flush=True)
input()
"""
    owner = subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with owner, ended(owner):
        assert b"up" in owner.stdout.readline() and len(marked(mark)) > 2
        owner.kill()
        wait_for(lambda: not marked(mark) and not os.listdir(engine / "containers"), seconds=60)


@pytest.mark.usefixtures("sandboxes")
def test_nothing_outlives_an_owner_that_dies_as_bwrap_starts(tmp_path, monkeypatch):
    late, dead, mark = tmp_path / "bwrap", tmp_path / "dead", new_mark()
    late.write_text(f"""#!/bin/sh
while [ "$1" != --help ] && [ ! -e "{dead}" ]; do {shutil.which("sleep")} 0.05; done
exec {shutil.which("bwrap")} "$@"
""")
    late.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    program = f"""
import os
from mimo_jax.sandbox import launch
from mimo_jax.sandbox.base import Limits, Spec
spawn = launch._spawn
launch._spawn = lambda *arguments: os._exit(0 if spawn(*arguments) else 1)
launch.launch(Spec(workdir="/{mark}"), Limits())
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    try:
        wait_for(lambda: marked(mark), seconds=20)  # Linux shows the arguments a little after exec begins.
        dead.touch()
        wait_for(lambda: not (marked(mark) or marked(mark)), seconds=20)  # A fork may slip past one look.
    finally:
        for pid in marked(mark):
            os.kill(pid, signal.SIGKILL)


def test_address_sanitizer_runs(sandboxes):
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    source = "int main(int count, char **_) { char *bytes = __builtin_malloc(1); return bytes[count]; }"
    with sandboxes(Spec(files={"a.c": source}, limits=Limits(memory_mib=256))) as sandbox:
        outcome = sandbox.run("gcc -fsanitize=address a.c && ./a.out")
    assert outcome.limit is None and b"heap-buffer-overflow" in outcome.stderr


@pytest.mark.slow
def test_chromium_runs(sandboxes):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    page = "<script>document.write(6 * 7)</script>"
    with sandboxes(Spec(files={"a.html": page}, limits=Limits(seconds=120, processes=512))) as sandbox:
        outcome = sandbox.run("chromium --headless --no-sandbox --dump-dom --screenshot=a.png a.html")
        assert b"<body>42" in outcome.stdout and sandbox.read("a.png").startswith(b"\x89PNG")
