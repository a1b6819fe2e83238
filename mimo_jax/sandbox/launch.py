"""Starts and ends the `bwrap` process of one sandbox.

We avoid --die-with-parent, which follows the thread that started it and not the process. We also avoid
`preexec_fn` and `user`, which would turn Python's vfork into a fork of all the trainer's memory.
"""

import contextlib
import ctypes
import functools
import json
import os
import platform
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from mimo_jax.errors import InfrastructureError
from mimo_jax.sandbox import seccomp, view
from mimo_jax.sandbox.base import Limits, Spec
from mimo_jax.sandbox.inside import keeper, wire

_PATIENCE = 120.0  # Seconds for the keeper to answer.
_MFD_CLOEXEC = 1
_COMPILE = """
import marshal, sys
codes = [compile(open(path, "rb").read(), path.rpartition("/")[2], "exec") for path in sys.argv[1:]]
sys.stdout.buffer.write(marshal.dumps(codes))
"""
_BOOT = """
import marshal, sys
for code in marshal.loads(open(int(sys.argv.pop(1)), "rb").read()):
    name = f"inside.{code.co_filename[:-3]}".removesuffix(".__init__")
    module = sys.modules[name] = type(sys)(name)
    exec(code, vars(module))
module.main()
"""
_ISOLATION = (
    *(f"--unshare-{kind}" for kind in ("user", "ipc", "pid", "net", "uts", "cgroup-try")),
    *("--as-pid-1", "--hostname", "sandbox", "--chdir", "/", "--cap-drop", "ALL"),
)
# What root's keeper needs in order to become another user. Commands get none of it.
_HANDOVER = ("--cap-add", "CAP_CHOWN", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_SETUID")


def launch(spec: Spec, limits: Limits) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """Starts bwrap and waits for its keeper. Returns the channel to the keeper, and the process."""
    with contextlib.ExitStack() as stack:
        complaints = _holding(b"", stack)
        gate, their_gate = map(stack.enter_context, socket.socketpair())
        info, their_info = map(stack.enter_context, socket.socketpair())
        channel, their_channel = socket.socketpair()
        try:
            with their_channel, their_gate, their_info:
                bwrap = _spawn(spec, limits, their_channel, their_gate, (info, their_info), complaints)
        except BaseException:
            channel.close()
            raise
        try:
            channel.settimeout(_PATIENCE)
            if _is_root():
                _map_users(gate, info)
            wire.receive(channel)
        except BaseException as error:
            gate.close()
            with channel:
                end(channel, bwrap, os.getpid())
            if not isinstance(error, OSError):
                raise
            said = os.pread(complaints, 1 << 16, 0).decode(errors="replace").strip().rpartition("\n")[2]
            raise InfrastructureError(f"bubblewrap failed: {said or error}") from error
        return channel, bwrap


def end(channel: socket.socket, bwrap: subprocess.Popen[bytes], owner: int) -> None:
    """Ends the sandbox. bwrap exits last, so all of its processes are gone when this returns."""
    if os.getpid() != owner:  # A forked copy of the owner is exiting.
        return
    with contextlib.suppress(OSError):
        channel.shutdown(socket.SHUT_RDWR)
    try:
        bwrap.wait(10)
    except subprocess.TimeoutExpired:
        os.killpg(bwrap.pid, signal.SIGKILL)
        bwrap.wait()


def _spawn(
    spec: Spec,
    limits: Limits,
    channel: socket.socket,
    gate: socket.socket,
    info: tuple[socket.socket, socket.socket],
    complaints: int,
) -> subprocess.Popen[bytes]:
    with contextlib.ExitStack() as stack:
        disk = limits.disk_mib << 20
        rules = _holding(seccomp.program(platform.machine()) or b"", stack)
        texts = {path: _holding(text.encode(), stack) for path, text in view.TEXTS.items()}
        code = _holding(_compiled_keeper(view.python()), stack)
        passed = [rules, code, *texts.values()]
        program = shutil.which("bwrap") or "bwrap"
        words = [program, *_ISOLATION, "--seccomp", str(rules)]
        words += view.arguments(spec, disk if _sizes_disks(program) else None, texts)
        if _is_root():
            view.check_open_to_all(spec)
            # bwrap holds our end too. If we died first, its write would kill it, and its child wait for ever.
            ours, theirs = (each.fileno() for each in info)
            passed += [gate.fileno(), ours, theirs]
            words += ["--userns-block-fd", str(gate.fileno()), "--info-fd", str(theirs), *_HANDOVER]
        else:
            words += ["--uid", str(keeper.USER), "--gid", str(keeper.USER)]
        words += [str(view.python()), "-ISB", "-c", _BOOT, str(code), os.path.normpath(spec.workdir)]
        words += map(str, (limits.memory_mib << 20, limits.processes, disk, *spec.ports, *spec.folders))
        return subprocess.Popen(
            words,
            stdin=channel.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=complaints,
            pass_fds=passed,
            env={},
            start_new_session=True,  # Away from the user's terminal.
        )


@functools.cache
def _compiled_keeper(python: Path) -> bytes:
    """Compiles the keeper's modules in import order, with the Python that will run them."""
    names = "__init__", "files", "usage", "wire", "relay", "keeper"
    paths = [Path(keeper.__file__).with_name(f"{name}.py") for name in names]
    done = subprocess.run([python, "-ISB", "-c", _COMPILE, *paths], capture_output=True, env={})
    if done.returncode:
        raise InfrastructureError(f"{python} cannot run: {done.stderr[-200:].decode(errors='replace')!r}")
    return done.stdout


@functools.cache
def _sizes_disks(program: str) -> bool:
    """Returns whether bwrap has --size. Without it, as on Ubuntu 22.04, excess files count as memory."""
    return b"--size" in subprocess.run([program, "--help"], capture_output=True, timeout=_PATIENCE).stdout


def _holding(content: bytes, stack: contextlib.ExitStack) -> int:
    # os.memfd_create is missing from a Python built against an old C library, as conda's is.
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"sandbox", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    stack.callback(os.close, descriptor)
    os.pwrite(descriptor, content, 0)
    return descriptor


def _is_root() -> bool:
    """Returns whether we can switch users. Root of a namespace with no other user cannot."""
    return os.getuid() == 0 and any(first <= keeper.USER < first + count for first, count in _ranges("uid"))


@functools.cache  # A namespace's maps are written only once.
def _ranges(kind: str) -> list[tuple[int, int]]:
    lines = map(str.split, Path(f"/proc/self/{kind}_map").read_text().splitlines())
    return [(int(first), int(count)) for first, _, count in lines]


def _map_users(gate: socket.socket, info: socket.socket) -> None:
    """Maps all our users into the sandbox. bwrap maps only root, which the keeper could not leave."""
    info.settimeout(_PATIENCE)
    told = b""
    while b"}" not in told:
        if not (piece := info.recv(4096)):
            raise ConnectionResetError("bwrap has gone")
        told += piece
    for kind in "uid", "gid":
        same = "".join(f"{first} {first} {count}\n" for first, count in _ranges(kind))
        Path(f"/proc/{json.loads(told)['child-pid']}/{kind}_map").write_text(same)
    gate.send(b".")
