"""Forwards ports of the sandbox's loopback to Unix sockets. In a container, it runs as its own script."""

import _socket
import os
import select
import sys

_MOST_CONNECTIONS = 256


class Relay:
    """A non-blocking forwarder. The caller polls for `wanted()`, and passes what is ready to `serve`."""

    def __init__(self, sockets: "dict[int, str]") -> None:
        self.listeners = {}
        self.ends: dict[int, _socket.socket] = {}
        self.peers: dict[int, int] = {}
        self.unsent: dict[int, bytes] = {}  # Data waiting to be sent to each socket.
        self.silent: set[int] = set()  # Sockets that have reached their end of file.
        for port, path in sockets.items():
            listener = _socket.socket()
            listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            listener.bind(("127.0.0.1", port))
            listener.listen(_MOST_CONNECTIONS)
            listener.setblocking(False)
            self.listeners[listener.fileno()] = listener, path

    def wanted(self) -> "dict[int, int]":
        events = dict.fromkeys(
            self.listeners if len(self.ends) < 2 * _MOST_CONNECTIONS else (), select.POLLIN
        )
        for end, peer in self.peers.items():
            reading = end not in self.silent and not self.unsent[peer]
            if mask := select.POLLIN * reading | select.POLLOUT * bool(self.unsent[end]):
                events[end] = mask
        return events

    def serve(self, ready: int) -> None:
        if ready in self.listeners:
            self._accept(*self.listeners[ready])
        elif ready in self.ends:
            try:
                self._move(ready, self.peers[ready])
            except BlockingIOError:
                pass
            except OSError:
                self._drop(ready)

    def connect(self, outer: _socket.socket, path: str) -> None:
        outer.connect(path)

    def _accept(self, listener: _socket.socket, path: str) -> None:
        try:
            inner = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
        except OSError:
            return
        outer = _socket.socket(_socket.AF_UNIX)
        try:
            outer.setblocking(False)
            inner.setblocking(False)
            inner.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
            self.connect(outer, path)
        except OSError:
            inner.close()
            outer.close()
            return
        for end, peer in (inner, outer), (outer, inner):
            number = end.fileno()
            self.ends[number], self.peers[number], self.unsent[number] = end, peer.fileno(), b""

    def _move(self, end: int, peer: int) -> None:
        if self.unsent[end]:
            try:
                sent = self.ends[end].send(self.unsent[end])
            except BlockingIOError:
                sent = 0
            self.unsent[end] = self.unsent[end][sent:]
        if end not in self.silent and not self.unsent[peer]:
            self.unsent[peer] = self.ends[end].recv(1 << 16)
            if not self.unsent[peer]:
                self.silent.add(end)
                self.ends[peer].shutdown(_socket.SHUT_WR)
                if peer in self.silent:
                    self._drop(end)

    def _drop(self, end: int) -> None:
        for each in end, self.peers[end]:
            self.ends.pop(each).close()
            del self.peers[each], self.unsent[each]
            self.silent.discard(each)


def wait(events: "dict[int, int]", seconds: "float | None" = None) -> "list[int]":
    """Returns the descriptors that are ready. Unlike `select.select`, it takes numbers over 1,023."""
    poll = select.poll()
    for descriptor, mask in events.items():
        poll.register(descriptor, mask)
    return [descriptor for descriptor, _ in poll.poll(None if seconds is None else max(seconds, 0) * 1000)]


def _main(folder: str, *ports: str) -> None:
    """Returns once the relay is listening, and leaves it running in the background."""
    relay = Relay({int(port): f"{folder}/{port}" for port in ports})
    if os.fork():
        return
    os.setsid()
    os.closerange(0, 3)
    while True:
        for ready in wait(relay.wanted()):
            relay.serve(ready)


if __name__ == "__main__":
    _main(*sys.argv[1:])
