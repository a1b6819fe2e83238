"""A running server: one thread for HTTP and one for the engine."""

import contextlib
import functools
import ipaddress
import socket
import threading
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from mimo_jax.errors import UserError
from mimo_jax.serving.app import Endpoint
from mimo_jax.serving.connections import IDLE_SECONDS, Connection, within_open_files
from mimo_jax.serving.driver import Driver
from mimo_jax.serving.errors import ApiError

_BACKLOG = 2048
_CLOSING_SECONDS = 5  # For clients to take their last bytes.


def listen(host: str, port: int) -> socket.socket:
    """Opens the listening socket. Clients that connect before the server starts will wait for it."""
    if not 0 <= port < 2**16 or not host:
        raise UserError(f"give a host, and a port from 0 (any free one) to 65535; got {host!r} and {port}")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise UserError(
            f"cannot listen on {host}:{port} ({cause}): choose another --port or --host"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def http_server(app: ASGIApp, max_connections: int) -> uvicorn.Server:
    protocol: Any = functools.partial(Connection, within_open_files(max_connections))
    config = uvicorn.Config(
        app,
        http=protocol,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        backlog=_BACKLOG,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=_CLOSING_SECONDS,
    )
    return uvicorn.Server(config)


class Server(contextlib.AbstractContextManager["Server"]):
    """A running server. It stops at `close`, or at the end of its `with` block.

    Attributes:
      url: A client's `base_url`, such as `http://127.0.0.1:8000/v1`.
      is_local: Whether only this machine can reach it.
    """

    def __init__(
        self, endpoint: Endpoint, driver: Driver, listener: socket.socket, max_connections: int
    ) -> None:
        host, self.port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/v1"
        self.is_local = ipaddress.ip_address(host).is_loopback
        self._driver, self._http = driver, http_server(endpoint.app, max_connections)
        self._thread = threading.Thread(target=self._http.run, args=([listener],), name="http", daemon=True)
        driver.thread.start()
        self._thread.start()

    def wait(self) -> None:
        """Blocks until the server is closed. If the engine fails, raises what it raised."""
        while self._driver.thread.is_alive() and self._thread.is_alive():
            self._driver.thread.join(0.5)  # In short waits, which a signal can interrupt on every system.
        if self._driver.failure:
            raise self._driver.failure

    def close(self) -> None:
        """Ends the requests under way with an error, and frees the port."""
        self._driver.stop(ApiError(503, "The server is shutting down", code="shutting_down"))
        self._http.should_exit = True
        self._thread.join()
        self._driver.thread.join()

    def __exit__(self, *_: object) -> None:
        self.close()
