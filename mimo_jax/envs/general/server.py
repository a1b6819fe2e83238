"""One episode's HTTP servers. Its software has MCP at /mcp, and the workspace's commands at /cli."""

import contextlib
import http.server
import json
import secrets
import selectors
import socket
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mimo_jax.envs.general.command_line import run_command
from mimo_jax.envs.general.protocol import INVALID_REQUEST, PARSE_ERROR, failure, respond
from mimo_jax.envs.general.software import Toolbox
from mimo_jax.errors import InfrastructureError
from mimo_jax.sandbox.children import temporary_folder

MAX_BODY_BYTES = 1 << 20
_NOT_FOUND = 404, failure(INVALID_REQUEST, "there is nothing at this path")

Route = Callable[[str, Any], tuple[int, object]]  # From a POST's path and JSON, to the status and the reply.


def route_to(software: Toolbox) -> Route:
    def route(path: str, request: Any) -> tuple[int, object]:
        if path == "/mcp":
            reply = respond(software, request)
            return 200 if reply else 202, reply
        if path != "/cli":
            return _NOT_FOUND
        if not (isinstance(request, list) and request and all(isinstance(word, str) for word in request)):
            return 400, failure(INVALID_REQUEST, "send a command as a list of words")
        status, text = run_command(software, request)
        return 200, {"status": status, "text": text}

    return route


@contextlib.contextmanager
def on_socket(route: Route) -> Iterator[Path]:
    """Serves on a Unix socket, for a sandbox. Any user may open it, but its folder is private."""
    with _serving(route, socket.AF_UNIX, "") as address:
        Path(address).chmod(0o666)
        yield Path(address)


@contextlib.contextmanager
def on_loopback(route: Route) -> Iterator[str]:
    """Serves on loopback, for an agent on the host. Yields the MCP URL, whose path is a secret."""
    prefix = f"/{secrets.token_urlsafe(24)}"
    with _serving(route, socket.AF_INET, prefix) as (host, port):
        yield f"http://{host}:{port}{prefix}/mcp"


@contextlib.contextmanager
def _serving(route: Route, family: int, prefix: str) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        try:
            on_disk = family == socket.AF_UNIX
            address: Any = f"{stack.enter_context(temporary_folder())}/s" if on_disk else ("127.0.0.1", 0)
            listener = stack.enter_context(socket.create_server(address, family=family, backlog=128))
            stack.callback(_Server(route, listener, prefix).close)
        except OSError as error:
            raise InfrastructureError(f"cannot serve the task's software: {error}") from error
        yield listener.getsockname()


class _Server:
    """Serves one connection at a time, so that a policy cannot use up the host's threads or descriptors."""

    def __init__(self, route: Route, listener: socket.socket, prefix: str) -> None:
        self.route, self.prefix, self._listener = route, prefix, listener
        self._lock, self._stopped = threading.Lock(), False
        self._connection: socket.socket | None = None
        self._bell, self._ringer = socket.socketpair()
        listener.setblocking(False)
        self._thread = threading.Thread(target=self._serve, daemon=True, name="software")
        self._thread.start()

    def _serve(self) -> None:
        with selectors.PollSelector() as selector, self._bell:
            for source in (self._listener, self._bell):
                selector.register(source, selectors.EVENT_READ)
            while selector.select() and not self._stopped:
                with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
                    with self._lock:
                        if self._stopped:
                            return
                        self._connection = connection
                    try:
                        _Handler(connection, ("", 0), self)  # type: ignore[arg-type]
                    finally:
                        with self._lock:
                            self._connection = None

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._stopped = True
            if self._connection:
                self._connection.shutdown(socket.SHUT_RDWR)
        with self._ringer, contextlib.suppress(OSError):
            self._ringer.send(b".")
        self._thread.join()


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Any
    timeout = 10  # A silent client keeps the others waiting this long.

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and len(length) < 12):
            return self._send(411, failure(INVALID_REQUEST, "give a Content-Length"))
        if int(length) > MAX_BODY_BYTES:
            return self._send(413, failure(INVALID_REQUEST, f"a request may have {MAX_BODY_BYTES} bytes"))
        body = self.rfile.read(int(length))
        if not self._is_local():
            return self._send(403, failure(INVALID_REQUEST, "web pages may not call this server"))
        prefix = self.server.prefix
        if not secrets.compare_digest(self.path[: len(prefix)].encode(), prefix.encode()):
            return self._send(*_NOT_FOUND)
        try:
            request = json.loads(body)
            json.dumps(request, ensure_ascii=False).encode()  # Refuses half a surrogate pair.
        except (ValueError, RecursionError):
            return self._send(400, failure(PARSE_ERROR, "the request is not JSON in UTF-8"))
        return self._send(*self.server.route(self.path[len(prefix) :], request))

    def do_GET(self) -> None:
        """Status 405 tells an MCP client that this server opens no stream and keeps no session."""
        self._send(405, None)

    do_DELETE = do_GET

    def _is_local(self) -> bool:
        try:
            origin = urllib.parse.urlsplit(self.headers.get("Origin", "http://localhost"))
        except ValueError:
            return False
        return origin.hostname in ("localhost", "127.0.0.1")

    def _send(self, status: int, reply: object) -> None:
        body = b"" if reply is None else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any, **__: Any) -> None:
        pass
