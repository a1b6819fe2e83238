"""The keeper: the first process of a bubblewrap sandbox. It starts commands, limits them and handles files.

As process 1 of its namespace, it cannot be signalled by the others, it inherits their orphans, and they all
die when it ends. It ends when its channel to the host closes, for whatever reason.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import os
import resource
import select
import sys
import time

from . import files, usage, wire
from .relay import Relay, wait

USER = 65534  # nobody
SOCKETS = "/run/sandbox/ports"
_GROWTH = 8 << 30  # Bytes a second. Memory is checked before this rate could pass the limit.
_SOONEST, _LATEST = 0.01, 0.1
_PR_SET_DUMPABLE = 4


class _RootsRelay(Relay):
    def connect(self, outer: _socket.socket, path: str) -> None:
        os.seteuid(0)  # The socket is root's, and need not be open to all.
        try:
            outer.connect(path)
        finally:
            os.seteuid(USER)


class Keeper:
    def __init__(self, workdir: str, memory: str, processes: str, disk: str, *rest: str) -> None:
        """`rest` has the ports to forward, and the paths of further writable folders."""
        ports = [word for word in rest if word.isdigit()]
        self.workdir = os.fsencode(workdir)
        self.memory, self.processes, self.disk = int(memory), int(processes), int(disk)
        further = [os.fsencode(word) for word in rest if not word.isdigit()]
        self.folders = list({self.workdir, b"/tmp", b"/dev/shm", *further})
        self.channel = _socket.socket(fileno=0)
        self.relay = (Relay if os.getuid() else _RootsRelay)({int(p): f"{SOCKETS}/{p}" for p in ports})
        # For each command's pid, the socket on which the host asks to stop it and hears how it ended.
        self.commands: dict[int, int] = {}
        self.killed: dict[int, bytes] = {}  # With the limit that was the reason, if any.
        self.next_look = 0.0

    def serve(self) -> None:
        exits, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        wire.send(self.channel, [b"0"])
        while True:
            lines = {line: pid for pid, line in self.commands.items() if pid not in self.killed}
            events = dict.fromkeys((0, exits, *lines), select.POLLIN) | self.relay.wanted()
            for ready in wait(events, self.next_look - time.monotonic() if self.commands else None):
                if ready == 0:
                    self.answer(*wire.receive(self.channel))
                elif ready == exits:
                    os.read(exits, 1 << 16)
                elif ready in lines:
                    self.killed[lines[ready]] = b""
                    _kill(-lines[ready], lines[ready])
                else:
                    self.relay.serve(ready)
            self.reap()
            if self.commands and time.monotonic() >= self.next_look:
                self.look()

    def answer(self, request: list[bytes], descriptors: list[int]) -> None:
        verb, *arguments = request
        reply = [b"0"]
        try:
            if verb == b"start":
                self.start(arguments, descriptors)
            elif verb == b"read":
                reply.append(files.read(arguments[0], self.disk))
            elif verb == b"write":
                for path, content, executable in zip(*[iter(arguments)] * 3, strict=True):
                    files.write(path, content, bool(executable))
            elif verb == b"delete":
                files.delete(arguments[0])
            else:
                reply += [part for pair in files.collect(self.workdir, self.disk).items() for part in pair]
        except OSError as error:
            reply = [b"%d" % (error.errno or errno.EIO), str(error.strerror).encode()]
        wire.send(self.channel, reply)

    def start(self, arguments: list[bytes], descriptors: list[int]) -> None:
        *streams, line = descriptors
        try:
            if not (pid := os.fork()):
                self.become(arguments, streams)
        except OSError:
            os.close(line)
            raise
        finally:
            for stream in streams:
                os.close(stream)
        if not self.commands:
            self.next_look = time.monotonic() + _SOONEST
        self.commands[pid] = line

    def become(self, arguments: list[bytes], streams: list[int]) -> None:
        """In the forked child, executes the command, or exits with the status that a shell would give."""
        count, status = int(arguments[0]), 126
        command, variables = arguments[1 : count + 1], arguments[count + 1 :]
        try:
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            os.setsid()
            os.setresuid(USER, USER, USER)
            _restrict(self.processes)
            if not os.access(self.workdir, os.X_OK):
                os.chmod(self.workdir, 0o755)
            os.chdir(self.workdir)
            environment = dict(variable.split(b"=", 1) for variable in variables)
            program = command[0]
            if b"/" not in program:  # As os.execvpe does, which would first import `warnings`.
                places = (os.path.join(folder, program) for folder in environment[b"PATH"].split(b":"))
                program = next((p for p in places if os.access(p, os.X_OK) and os.path.isfile(p)), b"/-")
            os.execve(program, command, environment)
        except Exception as error:
            status = 127 if isinstance(error, FileNotFoundError) else 126
            os.write(2, b"%.200s: %s\n" % (command[0], str(getattr(error, "strerror", error)).encode()))
        finally:
            os._exit(status)

    def look(self) -> None:
        threads, resident = usage.measure(self.folders, self.disk, self.memory)
        limit = b"processes" if threads > self.processes else b"memory" if resident > self.memory else b""
        if limit:
            _kill(-1)
            self.killed = dict.fromkeys(self.commands, limit) | self.killed
        self.next_look = time.monotonic() + min(max((self.memory - resident) / _GROWTH, _SOONEST), _LATEST)

    def reap(self) -> None:
        while self.commands and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            pid = ended.si_pid
            if pid in self.commands:
                self.look()  # A refused fork may have ended it, so count the processes now.
                _kill(-pid)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            if (line := self.commands.pop(pid, None)) is None:
                continue
            if not self.commands:
                _sweep()
            try:
                os.write(
                    line, b"%d %s" % (status if status >= 0 else 128 - status, self.killed.pop(pid, b""))
                )
            except OSError:
                continue
            finally:
                os.close(line)


def _kill(*targets: int) -> None:
    for target in targets:
        try:
            os.kill(target, _signal.SIGKILL)
        except ProcessLookupError:
            continue


def _sweep() -> None:
    """Ends all other processes, and waits until they are gone. No fork can outrun a signal to -1."""
    _kill(-1)
    try:
        while True:
            os.wait()
    except ChildProcessError:
        return


def _restrict(processes: int) -> None:
    for number in _signal.SIGPIPE, _signal.SIGXFSZ:  # Python ignores them, which exec would pass on.
        _signal.signal(number, _signal.SIG_DFL)
    # A core limit of 1, unlike 0, also stops dumps from being piped to a handler on the host.
    limits = {resource.RLIMIT_CORE: 1, resource.RLIMIT_NOFILE: 4096, resource.RLIMIT_MSGQUEUE: 0}
    # Older kernels count the user's processes on the whole machine.
    if [int(part) for part in os.uname().release.replace("-", ".").split(".")[:2]] >= [5, 14]:
        limits[resource.RLIMIT_NPROC] = processes + 2  # Plus the keeper, and one to detect the excess.
    for kind, wanted in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (wanted if hard < 0 else min(wanted, hard),) * 2)


def main() -> None:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2:  # bwrap leaves some open.
            os.closerange(descriptor, descriptor + 1)
    keeper = Keeper(*sys.argv[1:])
    os.umask(0o022)
    with open("/proc/self/oom_score_adj", "wb") as file:
        file.write(b"1000")  # If the machine runs short, sandboxes go before the trainer.
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP, _signal.SIGPIPE}:
        _signal.signal(number, _signal.SIG_DFL)  # Process 1 gets only the signals that it handles.
    if os.getuid() == 0:
        # Even with no capability, root owns the host's /dev/null, and has no limit on processes.
        for folder in keeper.folders:
            os.chown(folder, USER, USER)
        os.setgroups([])
        os.setresgid(USER, USER, USER)
        os.setresuid(USER, USER, 0)  # The saved id keeps the commands from tracing this process.
    else:
        import ctypes

        if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
            raise OSError("the keeper cannot shield itself from tracing")
    try:
        keeper.serve()
    except ConnectionError:
        os._exit(0)
