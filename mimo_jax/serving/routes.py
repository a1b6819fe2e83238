"""The routes that `serve` and a run's endpoint share. Every API's request reaches them as a `ChatBody`."""

import abc
import asyncio
import contextlib
import datetime
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from mimo_jax.data.chat_format import ChatFormat
from mimo_jax.serving import http
from mimo_jax.serving.bodies import ChatBody
from mimo_jax.serving.errors import ApiError, unsupported
from mimo_jax.serving.messages.bodies import CountedMessages, MessagesBody
from mimo_jax.serving.messages.wire import MessageWriter
from mimo_jax.serving.responses.bodies import ResponsesBody
from mimo_jax.serving.responses.store import Store
from mimo_jax.serving.responses.wire import ResponseWriter
from mimo_jax.serving.translation import Translation
from mimo_jax.serving.wire import Job, Json, Writer

# OpenAI's clients expect /v1 in the base URL, and Anthropic's add it. Either may be given the other's URL.
_VERSIONS = ("/v1", "", "/v1/v1")

Writing = Callable[[Job], Writer]


class Client(NamedTuple):
    scope: Scope
    receive: Receive
    send: Send


class Service(abc.ABC):
    """A model, as the holder of one key sees it."""

    def __init__(
        self, name: str, max_tokens: int, format: ChatFormat, intake: http.Intake, store: Store
    ) -> None:
        self.name, self.max_tokens, self.format = name, max_tokens, format
        self.intake, self.store, self.created = intake, store, int(time.time())

    @abc.abstractmethod
    async def answer(self, body: ChatBody, writing: Writing, client: Client) -> None:
        """Samples the reply, and sends it. It stops if the client leaves."""

    @abc.abstractmethod
    async def count(self, body: ChatBody) -> int:
        """The tokens of the prompt."""

    def check_name(self, name: str) -> None:  # noqa: B027 (by default, any name will do)
        """Raises if the model does not go by this name."""

    def refused(self, error: ApiError) -> None:  # noqa: B027 (a hook)
        """Is told of each error that a request with a body gets."""


Handler = Callable[[Service, Request], ASGIApp]


def mounted(root: str, table: Mapping[str, Handler], admit: Callable[[Request], Service]) -> list[Route]:
    """The routes of a table such as `SHARED`. No handler runs until `admit` has checked the key."""

    async def endpoint(handler: Handler, request: Request) -> ASGIApp:
        return handler(admit(request), request)

    return [
        Route(root + version + path, functools.partial(endpoint, handler), methods=[method])
        for version in _VERSIONS
        for (method, path), handler in zip(map(str.split, table), table.values(), strict=True)
    ]


def reading(respond: Callable[[Service, bytes, Client], Awaitable[None]]) -> Handler:
    """Makes a handler that reads the body within the service's limits, and holds it until it is answered."""

    async def answer(service: Service, request: Request, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with service.intake.body(request) as raw:
                await respond(service, raw, Client(scope, receive, send))
        except ApiError as error:
            service.refused(error)
            raise

    return lambda service, request: functools.partial(answer, service, request)


async def _chat(service: Service, raw: bytes, client: Client) -> None:
    await service.answer(await asyncio.to_thread(ChatBody.parse, raw), lambda job: job, client)


async def _message(service: Service, raw: bytes, client: Client) -> None:
    chat = await asyncio.to_thread(lambda: MessagesBody.parse(raw).translated(service.format))
    with chat.blamed():
        await service.answer(chat.body, MessageWriter, client)


async def _count_message(service: Service, raw: bytes, client: Client) -> None:
    chat = await asyncio.to_thread(lambda: CountedMessages.parse(raw).translated(service.format))
    with chat.blamed():
        await http.json_response({"input_tokens": await service.count(chat.body)})(*client)


@contextlib.asynccontextmanager
async def _recalled(service: Service, raw: bytes) -> AsyncIterator[tuple[Translation, Writing]]:
    """Translates a request of the Responses API, with the stored items that it names."""
    body = await asyncio.to_thread(ResponsesBody.parse, raw)
    history, named = service.store.history(body.previous_response_id), service.store.items(body.references)
    with service.intake.recalling(len(raw), sum(map(len, [*history, *named]))):

        def translate() -> tuple[Translation, Writing]:
            whole = body.resolved(named)
            chat = whole.translated(history, service.format)
            return chat, functools.partial(ResponseWriter, whole, whole.inputs_to_store(), service.store)

        chat, writing = await asyncio.to_thread(translate)
        with chat.blamed():
            yield chat, writing


async def _response(service: Service, raw: bytes, client: Client) -> None:
    async with _recalled(service, raw) as (chat, writing):
        await service.answer(chat.body, writing, client)


async def _count_response(service: Service, raw: bytes, client: Client) -> None:
    async with _recalled(service, raw) as (chat, _):
        counted = {"object": "response.input_tokens", "input_tokens": await service.count(chat.body)}
        await http.json_response(counted)(*client)


def _stored_response(service: Service, request: Request) -> ASGIApp:
    if request.query_params.get("stream") == "true":
        raise unsupported("stream", "a stored response comes only whole")
    return Response(service.store.response(request.path_params["id"]), media_type="application/json")


def _delete_response(service: Service, request: Request) -> ASGIApp:
    service.store.delete(id := request.path_params["id"])
    return http.json_response({"id": id, "object": "response", "deleted": True})


def _card(service: Service, request: Request) -> Json:
    name, longest = service.name, service.max_tokens
    if http.is_anthropic(request):
        created = datetime.datetime.fromtimestamp(service.created, datetime.UTC).isoformat()
        card = {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
        return {"id": name, **card, "max_input_tokens": longest}
    card = {"object": "model", "owned_by": "mimo-jax"}
    return {"id": name, **card, "created": service.created, "max_model_len": longest}


def _models(service: Service, request: Request) -> ASGIApp:
    page = {"has_more": False, "first_id": service.name, "last_id": service.name}
    return http.json_response({"object": "list", "data": [_card(service, request)], **page})


def _one_model(service: Service, request: Request) -> ASGIApp:
    service.check_name(request.path_params["name"])
    return http.json_response(_card(service, request))


SHARED: dict[str, Handler] = {
    "POST /chat/completions": reading(_chat),
    "POST /responses": reading(_response),
    "POST /responses/input_tokens": reading(_count_response),
    "GET /responses/{id}": _stored_response,
    "DELETE /responses/{id}": _delete_response,
    "POST /messages": reading(_message),
    "POST /messages/count_tokens": reading(_count_message),
    "GET /models": _models,
    "GET /models/{name:path}": _one_model,
}
