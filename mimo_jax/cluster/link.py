"""Ordered messages between the leader and one follower, with no time limit and no limit on their size.

Device collectives would need fixed shapes and a compile, and time out while the leader runs rewards.
A socket does neither, and its closing tells at once that the other process is gone.
"""

import contextlib
import hmac
import pickle
import secrets
import socket
import struct
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from mimo_jax.errors import UserError

SECRET_BYTES = 32
_JOIN_SECONDS = 120.0
_HELLO_SECONDS = 5.0
_HELLO = struct.Struct(f"!{SECRET_BYTES}sII")  # The secret, the process's id and its `jax.process_index()`.


class Link:
    """Any thread may send, and one receives. `index` is the other end's `jax.process_index()`."""

    def __init__(self, connection: Connection, index: int = 0) -> None:
        self._connection, self._sending, self.index = connection, threading.Lock(), index

    def send(self, message: bytes, timeout: float = -1) -> None:
        """Does nothing if the other process is gone, since the receiving thread reports that."""
        if self._sending.acquire(timeout=timeout):
            try:
                with contextlib.suppress(OSError):
                    self._connection.send_bytes(message)
            finally:
                self._sending.release()

    def receive(self) -> bytes | None:
        """Returns the next message, or None once the other process is gone."""
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            return None


def encode(kind: bytes, content: Any = None) -> bytes:
    """A message starts with the one byte of its kind, so that this can be read without unpickling."""
    return kind + pickle.dumps(content, pickle.HIGHEST_PROTOCOL)


def decode(message: bytes) -> Any:
    return pickle.loads(memoryview(message)[1:])


def _link(connected: socket.socket, index: int = 0) -> Link:
    connected.settimeout(None)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Link(Connection(connected.detach()), index)


class Door:
    """The leader's listening socket. Nothing is unpickled from a peer that lacks the secret."""

    def __init__(self, host: str) -> None:
        """With an empty `host`, it listens on every interface."""
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        self._server = socket.create_server((host, 0), family=family, backlog=4096, dualstack_ipv6=both)
        self.port: int = self._server.getsockname()[1]
        self.secret = secrets.token_bytes(SECRET_BYTES)

    def admit(self, followers: int) -> dict[int, Link]:
        """Waits for the processes with ids 1 to `followers`, returns their links, and stops listening."""
        links: dict[int, Link] = {}
        deadline = time.monotonic() + _JOIN_SECONDS
        with self._server:
            while len(links) < followers:
                self._server.settimeout(max(deadline - time.monotonic(), 1e-3))
                try:
                    peer = self._server.accept()[0]
                except TimeoutError:
                    missing = min(set(range(1, followers + 1)) - set(links))
                    raise UserError(
                        f"process {missing} did not reach process 0 on port {self.port};"
                        " let the hosts reach each other on any TCP port"
                    ) from None
                with peer, contextlib.suppress(OSError, struct.error):
                    peer.settimeout(_HELLO_SECONDS)
                    secret, process, index = _HELLO.unpack(peer.recv(_HELLO.size))
                    if hmac.compare_digest(secret, self.secret):
                        links[process] = _link(peer, index)
        return links


def knock(host: str, port: int, secret: bytes, process: int, index: int) -> Link:
    """Connects a follower to the leader's `Door`."""
    try:
        connected = socket.create_connection((host, port), _JOIN_SECONDS)
        connected.sendall(_HELLO.pack(secret, process, index))
    except OSError as error:
        raise UserError(
            f"cannot reach process 0 at {host}:{port} ({error});"
            " let the hosts reach each other on any TCP port"
        ) from error
    return _link(connected)
