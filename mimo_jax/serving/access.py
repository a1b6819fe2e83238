"""Reads the files and URLs that a request names. Only those that the operator allows can be read."""

import contextlib
import dataclasses
import http.client
import os
import pathlib
import socket
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Self
from urllib import parse

from mimo_jax.errors import UserError

MAX_BYTES, MAX_SECONDS = 128 << 20, 30.0  # The total for one request.
_MAX_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
_PORTS = {"http": 80, "https": 443}
_INLINE = "send it as a data URL"


@dataclasses.dataclass
class Allowance:
    """The bytes and the seconds that one request may still spend on files and URLs."""

    bytes: int = dataclasses.field(default_factory=lambda: MAX_BYTES)
    seconds: float = dataclasses.field(default_factory=lambda: MAX_SECONDS)

    def check(self, length: int) -> None:
        if length > self.bytes:
            raise UserError(f"the files that a request names may have {MAX_BYTES:,} bytes in all")


@dataclasses.dataclass(frozen=True)
class Access:
    """The media sources that the operator has allowed.

    `folders` is one folder, as written and with links resolved. `hosts` has (host, port) pairs.
    """

    folders: tuple[str, str] | None = None
    hosts: frozenset[tuple[str, int]] = frozenset()

    @classmethod
    def of(cls, folder: str | os.PathLike[str] | None, hosts: str | Iterable[str]) -> Self:
        folders = None
        if folder is not None:  # An empty one is usually an unset shell variable.
            if not os.path.isdir(path := os.path.expanduser(folder)):
                raise UserError(f"media_folder is {os.fspath(folder)!r}, which is no folder; name one")
            folders = os.path.abspath(path), os.path.realpath(path)
        names = hosts.split(",") if isinstance(hosts, str) else hosts
        return cls(folders, frozenset(pair for name in names if name.strip() for pair in _addresses(name)))

    def read(self, name: str, left: Allowance) -> bytes:
        content = (self._fetched if name.lower().startswith(("http:", "https:")) else self._file)(name, left)
        left.check(len(content))
        left.bytes -= len(content)
        return content

    def _file(self, name: str, left: Allowance) -> bytes:
        if self.folders is None:
            raise UserError(f"this server reads no files; {_INLINE}")
        try:
            with open(_open_within(_path_of(name), *self.folders), "rb") as file:
                left.check(os.fstat(file.fileno()).st_size)
                return file.read(left.bytes + 1)
        except (OSError, ValueError):  # One message for every cause, so as to reveal no other files.
            raise UserError(f"it is no file of this server's media folder; name one, or {_INLINE}") from None

    def _fetched(self, url: str, left: Allowance) -> bytes:
        deadline = time.monotonic() + left.seconds
        try:
            for redirects in range(_MAX_REDIRECTS + 1):
                if not self._allows(parts := parse.urlsplit(url)):
                    what = "it leads to a host that" if redirects else "its host is one that"
                    raise UserError(f"{what} this server does not fetch from; {_INLINE}")
                with _response(parts, deadline) as response:
                    if response.status not in _REDIRECTS:
                        return _body(response, left)
                    url = parse.urljoin(url, response.getheader("Location", ""))
            raise UserError(f"it is redirected more than {_MAX_REDIRECTS} times")
        except TimeoutError:
            raise UserError(f"a request's URLs must arrive within {MAX_SECONDS:g} seconds in all") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise UserError(f"it cannot be fetched ({type(error).__name__}); {_INLINE}") from None
        finally:
            left.seconds = deadline - time.monotonic()

    def _allows(self, url: parse.SplitResult) -> bool:
        return url.scheme in _PORTS and "@" not in url.netloc and _address(url) in self.hosts


def _addresses(name: str) -> list[tuple[str, int]]:
    with contextlib.suppress(ValueError):
        parts = parse.urlsplit(f"//{(name := name.strip())}")
        if parts.hostname and parts.netloc == name and not set(name) & set("@* "):
            return [(parts.hostname, port) for port in ([parts.port] if parts.port else _PORTS.values())]
    raise UserError(f"media_hosts has {name!r}; write each as HOST or HOST:PORT, such as images.example.org")


def _address(url: parse.SplitResult) -> tuple[str, int]:
    return url.hostname or "", _PORTS[url.scheme] if url.port is None else url.port


def _path_of(name: str) -> str:
    if not name.lower().startswith("file:"):
        return name
    if (url := parse.urlsplit(name)).netloc not in ("", "localhost"):
        raise ValueError("another machine's file")
    return parse.unquote(url.path)


def _open_within(path: str, written: str, real: str) -> int:
    """Opens a regular file inside the folder, and returns its descriptor. Raises OSError or ValueError."""
    # Check the path's text first, so that nothing outside the folder is looked at.
    whole = pathlib.Path(os.path.normpath(os.path.join(real, path)))
    inner = whole.relative_to(real if whole.is_relative_to(real) else written)
    steps = pathlib.Path(os.path.realpath(real / inner, strict=True)).relative_to(real).parts
    # Open each part in turn, so that a link made meanwhile is not followed. A pipe must not block.
    held = os.open(real, os.O_RDONLY)
    for step in steps:
        try:
            following = os.open(step, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=held)
        finally:
            os.close(held)
        held = following
    if not stat.S_ISREG(os.fstat(held).st_mode):
        os.close(held)
        raise ValueError("not a regular file")
    return held


@contextlib.contextmanager
def _response(url: parse.SplitResult, deadline: float) -> Iterator[http.client.HTTPResponse]:
    """Sends a GET with `http.client`, which follows no redirect, and uses no proxy or stored password."""
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    with contextlib.closing(kind(*_address(url), timeout=seconds)) as connection:
        connection.connect()
        # A socket's time-out applies to each read, so a host that drips bytes would never hit it.
        timer = threading.Timer(deadline - time.monotonic(), _hang_up, [connection.sock])
        timer.start()
        try:
            target = parse.urlunsplit(("", "", url.path or "/", url.query, ""))
            target = parse.quote(target, safe="%/?:@!$&'()*+,;=[]")
            connection.request("GET", target, headers={"User-Agent": "mimo-jax"})
            with connection.getresponse() as response:
                yield response
        finally:
            timer.cancel()
            if time.monotonic() >= deadline:  # Whichever error the hang-up caused.
                raise TimeoutError


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # Beneath any TLS, which another thread reads.


def _body(response: http.client.HTTPResponse, left: Allowance) -> bytes:
    if response.status != http.HTTPStatus.OK:
        raise UserError(f"its host answered with status {response.status}")
    left.check(response.length or 0)
    content = response.read(left.bytes + 1)
    if response.length:
        raise http.client.IncompleteRead(b"")
    return content
