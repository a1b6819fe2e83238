"""HTTP handling that all routes share: the API key, limits on bodies, streaming, and disconnects."""

import asyncio
import contextlib
import dataclasses
import functools
import hmac
import json
import math
import re
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from mimo_jax.serving.choices import Delta
from mimo_jax.serving.errors import ApiError
from mimo_jax.serving.wire import Job, Json, Writer

LEAST_BYTES_A_SECOND = 8192  # The slowest rate at which a client may send a body or read an answer.
_BODY_SECONDS = 60  # The longest silence in the middle of a body.
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_MESSAGES_PATH = re.compile(r"/messages(/|$)")
# A browser names a web page's origin so. Desktop apps have schemes of their own.
_FOREIGN_PAGE = re.compile(r"null|https?://(?!(localhost|127\.0\.0\.1|\[::1\])(:\d+)?$).*")

Deltas = AsyncIterator[tuple[int, Delta]]


def application(routes: list[Route], listed: str) -> Starlette:
    """Builds an app with errors in the API's format. `listed` names the routes, for a 404's message."""
    handled = (ApiError, HTTPException, ClientDisconnect, Exception)
    handlers: Any = dict.fromkeys(handled, functools.partial(_error_response, listed))
    return Starlette(routes=routes, exception_handlers=handlers)


def check_key(request: Request, expected: str | None) -> None:
    """With no key to ask for, it refuses other sites' pages, which a browser lets post to loopback."""
    if expected is None:
        if _FOREIGN_PAGE.fullmatch(request.headers.get("origin", "")):
            message = "A web page of another host may call this server only if it is started with an API key"
            raise ApiError(403, message, code="origin_not_allowed")
        return
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    keys = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
    if not any(hmac.compare_digest(key.strip().encode(), expected.encode()) for key in keys):
        message = (
            "The API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        )
        raise ApiError(401, message, code="invalid_api_key")


def is_anthropic(request: Request) -> bool:
    """Whether the client expects Anthropic's formats. Its header tells on shared and unknown paths."""
    return "anthropic-version" in request.headers or bool(_MESSAGES_PATH.search(request.scope["path"]))


@dataclasses.dataclass
class Intake:
    """Reads bodies, and limits the requests under way: each holds its body until it has been answered."""

    max_body_bytes: int
    max_held_bytes: int
    max_requests: float = math.inf
    _requests: int = 0
    _held_bytes: int = 0

    @contextlib.asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        if self._requests >= self.max_requests:
            raise _busy(f"{self.max_requests} requests are under way")
        pieces: list[bytes] = []
        self._requests += 1
        try:
            await self._read(request, pieces)
            pieces = [b"".join(pieces)]
            yield pieces[0]
        finally:
            self._requests -= 1
            self._held_bytes -= sum(map(len, pieces))

    @contextlib.contextmanager
    def recalling(self, body_bytes: int, more: int) -> Iterator[None]:
        """Counts the `more` bytes that a body names by their ids, as if it had held them."""
        if body_bytes + more > self.max_body_bytes:
            message = f"The body and the history that it names are larger than {self.max_body_bytes} bytes"
            raise ApiError(413, message, code="request_too_large")
        self._hold(more)
        try:
            yield
        finally:
            self._held_bytes -= more

    def _hold(self, count: int) -> None:
        if self._held_bytes + count > self.max_held_bytes:
            raise _busy(f"The requests under way would hold over {self.max_held_bytes} bytes")
        self._held_bytes += count

    async def _read(self, request: Request, pieces: list[bytes]) -> None:
        limit, length, clock = self.max_body_bytes, 0, asyncio.get_running_loop().time
        too_large = ApiError(413, f"The body is larger than {limit} bytes", code="request_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        start = clock()
        try:
            async with asyncio.timeout(_BODY_SECONDS) as deadline:
                async for piece in request.stream():
                    if (length := length + len(piece)) > limit:
                        raise too_large
                    self._hold(len(piece))
                    pieces.append(piece)
                    # Each byte earns a little time, so that a trickle cannot keep the connection for ever.
                    deadline.reschedule(min(clock(), start + length / LEAST_BYTES_A_SECOND) + _BODY_SECONDS)
        except TimeoutError as error:
            raise ApiError(
                408, f"The body stopped arriving, or fell {_BODY_SECONDS} seconds behind"
            ) from error


def _busy(cause: str) -> ApiError:
    return ApiError(429, f"{cause}; wait for an answer, and try again", code="too_many_requests")


async def respond(
    job: Job, writer: Writer, deltas: Deltas, scope: Scope, receive: Receive, send: Send
) -> None:
    """Sends the answer, whole or as a stream."""
    if job.body.stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        stream = StreamingResponse(_events(writer, deltas), headers=headers, media_type="text/event-stream")
        return await stream.stream_response(send)
    wholes = [Delta() for _ in job.choices]
    async for index, delta in deltas:
        wholes[index].extend(delta)
    await json_response(writer.whole(wholes))(scope, receive, send)


async def unless_abandoned(work: Awaitable[None], receive: Receive) -> None:
    async def departure() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(departure())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _events(writer: Writer, deltas: Deltas) -> AsyncIterator[str]:
    try:
        for event in writer.opening():
            yield _framed(event)
        async for index, delta in deltas:
            for event in writer.events(index, delta):
                yield _framed(event)
        for last in writer.closing():
            yield _framed(last)
    except ApiError as error:
        for event in writer.failure(error):
            yield _framed(event)


def _framed(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {_dumps(event)}\n\n"


def _dumps(value: Any) -> str:
    """Encodes JSON in ASCII, so that no client takes a character of the text for the end of a line."""
    try:
        return json.dumps(value, allow_nan=False, separators=(",", ":"))
    except ValueError as error:
        raise ApiError(500, "The model gave a log-probability that is not a number") from error


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_dumps(value), status, headers, "application/json")


def refusal(request: Request, error: ApiError, headers: dict[str, str]) -> Response:
    headers = headers | _ERROR_HEADERS.get(error.status, {})
    if is_anthropic(request):
        return json_response(error.anthropic_body, error.anthropic_status, headers)
    return json_response(error.body, error.status, headers)


async def _error_response(routes: str, request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
        asked = f"{request.method} {request.scope['path'][:200]}"
        error = ApiError(error.status_code, f"{error.detail}: {asked}. The routes are {routes}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "The connection closed before the body ended")
    elif not isinstance(error, ApiError):  # Starlette raises it again, and uvicorn logs it.
        error = ApiError(500, "The server failed; its log says why")
    return refusal(request, error, headers)
