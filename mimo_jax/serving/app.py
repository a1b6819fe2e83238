"""The HTTP routes of `serve`."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Iterator

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from mimo_jax.serving import http
from mimo_jax.serving.bodies import ChatBody, CompletionBody
from mimo_jax.serving.driver import Driver, Event, Order
from mimo_jax.serving.errors import ApiError
from mimo_jax.serving.jobs import ServedModel
from mimo_jax.serving.wire import Job

_READERS = 4  # Requests whose media are read at once. That bounds their memory, and leaves threads for text.
_HELD_BYTES = 1 << 30  # The total size of the bodies of all requests under way.
_LISTED = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"


class Endpoint:
    """Serves one model's routes. `app` is the ASGI application."""

    def __init__(self, model: ServedModel, driver: Driver, api_key: str | None, max_body_bytes: int) -> None:
        self._model, self._driver, self._api_key = model, driver, api_key
        self._intake = http.Intake(max_body_bytes, max(_HELD_BYTES, max_body_bytes))
        self._readers = asyncio.Semaphore(_READERS)
        self._card = {
            "id": model.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "mimo-jax",
            "max_model_len": model.max_tokens,
        }
        routes = [
            Route("/v1/chat/completions", functools.partial(self._answer, self._chat), methods=["POST"]),
            Route("/v1/completions", functools.partial(self._answer, self._completion), methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/health", self._health),
        ]
        self.app = http.application(routes, _LISTED)

    async def _models(self, request: Request) -> Response:
        http.check_key(request, self._api_key)
        return http.json_response({"object": "list", "data": [self._card]})

    async def _one_model(self, request: Request) -> Response:
        http.check_key(request, self._api_key)
        self._model.check_name(request.path_params["name"])
        return http.json_response(self._card)

    async def _health(self, request: Request) -> Response:
        if refusal := self._driver.refusal:
            raise ApiError(503, str(refusal), code=refusal.code)
        return http.json_response({"sequences": self._driver.sequences, **self._driver.usage._asdict()})

    async def _chat(self, raw: bytes) -> Job:
        body = await asyncio.to_thread(ChatBody.parse, raw)
        async with self._readers if body.has_media else contextlib.nullcontext():
            return await asyncio.to_thread(self._model.chat, body)

    async def _completion(self, raw: bytes) -> Job:
        return await asyncio.to_thread(lambda: self._model.completion(CompletionBody.parse(raw)))

    async def _answer(self, read: Callable[[bytes], Awaitable[Job]], request: Request) -> ASGIApp:
        http.check_key(request, self._api_key)

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            async with self._intake.body(request) as raw:
                job = await read(raw)
                with self._running(job) as deltas:
                    await http.unless_abandoned(http.respond(job, deltas, scope, receive, send), receive)

        return answer

    @contextlib.contextmanager
    def _running(self, job: Job) -> Iterator[http.Deltas]:
        """Submits the job and yields its deltas. However the block ends, the job leaves the engine."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def deliver(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(events.put_nowait, event)

        async def deltas() -> http.Deltas:
            unfinished = len(job.choices)
            while unfinished:
                if isinstance(event := await events.get(), ApiError):
                    raise ApiError(event.status, str(event), event.param, event.code)
                index, update = event
                if not (choice := job.choices[index]).finish:
                    delta = choice.read(update)
                    if delta.finish:
                        self._driver.cancel(order, index)  # The engine knows nothing of stop strings.
                        unfinished -= 1
                    yield index, delta

        self._driver.submit(order := Order(job.requests, deliver))
        try:
            yield deltas()
        finally:
            self._driver.cancel(order)
