"""A sandbox against a listener, files and variables that the test makes."""

import contextlib
import http.server
import json
import os
import random
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.sandboxes import marked, new_mark

from mimo_jax.errors import UserError
from mimo_jax.sandbox import launch, view
from mimo_jax.sandbox.base import Outcome, Spec
from mimo_jax.sandbox.load import SandboxConfig, load_sandboxes

CONNECT = """
import socket, sys
port, name = sys.argv[1:]
for family, address in (2, ("127.0.0.1", int(port))), (1, name), (1, "\\0" + name):
    print(socket.socket(family).connect_ex(address) == 0)
"""
ECHO = """
import socket, sys, threading
data = sys.stdin.buffer.read()
def ask(replies):
    with socket.create_connection(("127.0.0.1", 8000)) as connection:
        def feed():
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
        threading.Thread(target=feed).start()
        replies.append(connection.makefile("rb").read())
replies = []
threads = [threading.Thread(target=ask, args=[replies]) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(replies == [data + b"end"] * 4)
"""


@contextlib.contextmanager
def serving(path, handler):
    with socketserver.ThreadingUnixStreamServer(str(path), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield
        finally:
            server.shutdown()


def test_the_hosts_listeners_are_out_of_reach(isolating, open_folder):
    name = str(open_folder / "socket")
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        for address in name, "\0" + name:
            stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        os.chmod(name, 0o777)
        words = ["-c", CONNECT, str(port), name]
        assert subprocess.check_output([sys.executable, *words]) == b"True\n" * 3
        with isolating(Spec()) as sandbox:
            assert sandbox.run(["python3", *words]).stdout == b"False\n" * 3


def test_the_hosts_files_variables_and_processes_are_unseen(isolating, open_folder, monkeypatch):
    mark = new_mark()
    monkeypatch.setenv("MIMO_TEST_SECRET", mark)
    (secret := open_folder / "secret").write_text(mark)
    with open(secret) as opened, subprocess.Popen(["/bin/sleep", mark]) as neighbour:
        os.set_inheritable(opened.fileno(), True)
        with isolating(Spec()) as sandbox:
            seen = sandbox.run(f"env; cat {secret} {__file__} /proc/[0-9]*/{{environ,cmdline}}").stdout
            descriptors = sandbox.run(["ls", "/proc/self/fd"]).stdout
        neighbour.kill()
    assert b"PATH=" in seen and mark.encode() not in seen and b"def test_" not in seen
    assert descriptors.split() == [b"0", b"1", b"2", b"3"]  # The last is the listing's own.


def test_mounts_are_read_only(isolating, open_folder):
    (shared := open_folder / "shared").mkdir()
    (shared / "file").write_text("given")
    for path in shared, shared / "file":
        path.chmod(0o777)
    with isolating(Spec(mounts={"/opt/a/b": shared, "/workspace/one": shared / "file"})) as sandbox:
        outcome = sandbox.run("cat /opt/a/b/file one; echo x >/opt/a/b/file; echo x >one; touch /opt/a/b/new")
        assert outcome.stdout == b"givengiven" and outcome.stderr.count(b"Read-only") == 3
        with pytest.raises(OSError):
            sandbox.write("/opt/a/b/file", "changed")
    assert os.listdir(shared) == ["file"] and (shared / "file").read_text() == "given"


def test_commands_have_no_privileges(bubblewraps):
    mark = new_mark()
    with bubblewraps(Spec()) as sandbox:
        process = sandbox.start(f"echo up; cat; : {mark}")
        process.readline()
        status = dict(
            line.split(":") for line in Path(f"/proc/{marked(mark)[0]}/status").read_text().splitlines()
        )
        assert "0" not in status["Uid"].split() and int(status["NoNewPrivs"]) == 1
        assert [int(status[key], 16) for key in ("CapPrm", "CapEff", "CapAmb")] == [0, 0, 0]
        assert set(sandbox.run("ls /etc").stdout.split()).isdisjoint([b"shadow", b"ssh", b"ssl", b"pip.conf"])


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("c = ctypes.CDLL(None); c.memfd_create(b'unbounded', 0) < 0 and c.perror(None)", "not implemented"),
        ("socket.socket(socket.AF_PACKET, socket.SOCK_RAW)", "not supported"),
        ("subprocess.run(['unshare', '--user', 'true'], check=True)", "not permitted"),
    ],
)
def test_calls_that_would_dodge_the_limits_are_refused(sandboxes, call, error):
    with sandboxes(Spec()) as sandbox:
        done = sandbox.run(["python3", "-c", f"import ctypes, socket, subprocess; {call}"])
        assert error in done.stderr.decode()


def test_a_python_without_memfd_create_starts_one(bubblewraps, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    with bubblewraps(Spec()) as sandbox:
        assert sandbox.run("echo up").stdout == b"up\n"


def test_a_policy_cannot_harm_the_keeper(bubblewraps):
    with bubblewraps(Spec(files={"a": "1"})) as sandbox:
        sandbox.run("for signal in {1..64}; do kill -$signal 1; done; chmod 000 . /tmp")
        for attempt in (
            "prlimit -p 1 -n0",
            "renice 19 -p 1",
            "chrt -ip 0 1",
            ": </proc/1/mem",
            "ls /proc/1/fd",
        ):
            outcome = sandbox.run(attempt)
            assert b"not permitted" in outcome.stderr or b"denied" in outcome.stderr, attempt
        assert sandbox.run("cat a") == Outcome(0, b"1", b"")


def test_a_sandbox_that_is_lost_fails_like_the_policy(sandboxes):
    mark = new_mark()
    with sandboxes(Spec(workdir=f"/{mark}")) as sandbox:
        running = sandbox.start("sleep 100")
        for pid in marked(mark):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        assert running.finish().status == 137
        assert sandbox.run("true") == Outcome(137, b"", b"The sandbox has ended\n")
        with pytest.raises(OSError, match="has ended"):
            sandbox.files()
        sandbox.reset()
        assert sandbox.run("true").status == 0


def test_a_port_leads_to_its_socket(isolating, open_folder, request):
    class Echo(socketserver.BaseRequestHandler):
        def handle(self):
            while data := self.request.recv(50_000):
                self.request.sendall(data)
            self.request.sendall(b"end")

    with serving(path := open_folder / "socket", Echo):
        path.chmod(0o777 if "ordinary" in request.node.name else 0o600)
        with isolating(Spec(ports={8000: path})) as sandbox:
            for size in 0, 2_000_000:
                outcome = sandbox.run(["python3", "-c", ECHO], stdin=random.Random(0).randbytes(size))
                assert outcome == Outcome(0, b"True\n", b"")


@pytest.mark.slow
def test_the_openai_client_of_a_mounted_venv_reaches_the_endpoint(sandboxes, tmp_path):
    pytest.importorskip("openai")

    class Endpoint(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = {"role": "assistant", "content": asked["messages"][0]["content"].upper()}
            self.send_response_only(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"index": 0, "message": message}]}).encode())

    script = """
import openai
reply = openai.OpenAI().chat.completions.create(model="m", messages=[{"role": "user", "content": "hi"}])
print(reply.choices[0].message.content)
"""
    variables = {"OPENAI_BASE_URL": "http://127.0.0.1:8000/v1", "OPENAI_API_KEY": "key"}
    make = load_sandboxes(SandboxConfig(mounts=(sys.prefix,), variables=variables))
    with serving(tmp_path / "socket", Endpoint), make(Spec(ports={8000: tmp_path / "socket"})) as sandbox:
        assert sandbox.run([f"{sys.prefix}/bin/python3", "-c", script], seconds=120) == Outcome(
            0, b"HI\n", b""
        )


@pytest.mark.parametrize("copies", [[], ["--copies"]])
def test_a_venv_brings_its_python(sandboxes, open_folder, copies):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", *copies, open_folder / "venv"], check=True)
    (next(open_folder.glob("venv/lib/*/site-packages")) / "mine.py").write_text("print('mine')")
    config = SandboxConfig(mounts=(f"{open_folder}/venv:/venv",), variables={"PATH": "/venv/bin:/usr/bin"})
    with load_sandboxes(config)(Spec()) as sandbox:
        assert sandbox.run("python3 -c 'import mine, sqlite3'") == Outcome(0, b"mine\n", b"")


def test_without_a_system_python_the_hosts_serves(sandboxes, monkeypatch):
    monkeypatch.setattr(view, "_SYSTEM_PYTHON", Path("/usr/bin/absent"))
    monkeypatch.setattr(view, "python", view.python.__wrapped__)
    with sandboxes(Spec()) as sandbox:
        assert (
            sandbox.run("python3 -c 'import sqlite3, sys; print(sys.version)'").stdout.decode()
            == sys.version + "\n"
        )
        if not Path(sys.base_prefix).is_relative_to("/usr"):
            listing = f"find {sys.base_prefix}/lib/python3*/site-packages -mindepth 1"
            assert sandbox.run(listing) == Outcome(0, b"", b"")


def test_a_project_under_usr_is_covered(sandboxes, monkeypatch):
    assert os.listdir("/usr/share/doc")
    monkeypatch.chdir("/usr/share/doc")
    with sandboxes(Spec()) as sandbox:
        assert sandbox.run("ls -A /usr/share/doc") == Outcome(0, b"", b"")


def test_root_is_told_of_a_mount_that_nobody_cannot_read(sandboxes, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "_is_root", lambda: True)
    tmp_path.chmod(0o700)
    with pytest.raises(UserError, match=r"chmod -R o\+rX"):
        sandboxes(Spec(mounts={"/data": tmp_path}))
