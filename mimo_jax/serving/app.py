"""What `serve` answers with: the shared routes over one engine, and completions and health beside them."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mimo_jax.serving import http, routes
from mimo_jax.serving.bodies import ChatBody, CompletionBody
from mimo_jax.serving.driver import Driver, Event, Order
from mimo_jax.serving.errors import ApiError
from mimo_jax.serving.jobs import ServedModel
from mimo_jax.serving.responses.store import Store
from mimo_jax.serving.wire import Job

_READERS = 4  # Requests whose media are read at once. That bounds their memory, and leaves threads for text.
_HELD_BYTES = 1 << 30  # The total size of the bodies of all requests under way.
_STORED_BYTES = 256 << 20

_Result = TypeVar("_Result")


class Endpoint(routes.Service):
    """Serves one model's routes. `app` is the ASGI application."""

    def __init__(self, model: ServedModel, driver: Driver, api_key: str | None, max_body_bytes: int) -> None:
        intake = http.Intake(max_body_bytes, max(_HELD_BYTES, max_body_bytes))
        store = Store(max(_STORED_BYTES, 2 * max_body_bytes))
        super().__init__(model.name, model.max_tokens, model.format, intake, store)
        self._model, self._driver, self._api_key = model, driver, api_key
        self._readers = asyncio.Semaphore(_READERS)
        table = routes.SHARED | {"POST /completions": routes.reading(self._complete)}
        served = [*routes.mounted("", table, self._admit), Route("/health", self._health)]
        self.app = http.application(served, f"{', '.join(table)}, under /v1")

    def check_name(self, name: str) -> None:
        self._model.check_name(name)

    async def count(self, body: ChatBody) -> int:
        return await self._prepared(self._model.count, body)

    async def answer(self, body: ChatBody, writing: routes.Writing, client: routes.Client) -> None:
        await self._run(await self._prepared(self._model.chat, body), writing, client)

    def _admit(self, request: Request) -> routes.Service:
        http.check_key(request, self._api_key)
        return self

    async def _health(self, request: Request) -> Response:
        if refusal := self._driver.refusal:
            raise ApiError(503, str(refusal), code=refusal.code)
        return http.json_response({"sequences": self._driver.sequences, **self._driver.usage._asdict()})

    async def _prepared(self, prepare: Callable[[ChatBody], _Result], body: ChatBody) -> _Result:
        async with self._readers if body.has_media else contextlib.nullcontext():
            return await asyncio.to_thread(prepare, body)

    async def _complete(self, _: routes.Service, raw: bytes, client: routes.Client) -> None:
        job = await asyncio.to_thread(lambda: self._model.completion(CompletionBody.parse(raw)))
        await self._run(job, lambda job: job, client)

    async def _run(self, job: Job, writing: routes.Writing, client: routes.Client) -> None:
        with self._running(job) as deltas:
            await http.unless_abandoned(http.respond(job, writing(job), deltas, *client), client.receive)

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
