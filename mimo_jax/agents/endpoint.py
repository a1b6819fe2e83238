"""The OpenAI-compatible endpoint of rollouts: each has a base URL and a key of its own, while it lasts."""

import asyncio
import contextlib
import dataclasses
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from mimo_jax.agents.chat import ContextFull, Halted, OutOfBudget
from mimo_jax.agents.session import Session
from mimo_jax.errors import UserError
from mimo_jax.sandbox.children import temporary_folder
from mimo_jax.serving import http
from mimo_jax.serving.attachments import Attachments, TooManyTokens
from mimo_jax.serving.bodies import ChatBody
from mimo_jax.serving.errors import ApiError, invalid, invalid_messages
from mimo_jax.serving.server import http_server, listen
from mimo_jax.serving.wire import ChatJob

_MODEL = "policy"  # Any name will do.
_MAX_BODY_BYTES = 32 << 20
_MAX_REQUESTS, _MAX_HELD_BYTES = 64, 128 << 20  # One rollout's open requests, and their bytes.
_MAX_CONNECTIONS = 1 << 16
_MAX_MEDIA = 1024
_KEPT_REFUSALS = 16  # Only a rollout's latest errors are kept, since it may cause any number.
_CODES = {
    OutOfBudget: "turn_limit_exceeded",
    ContextFull: "context_length_exceeded",
    Halted: "rollout_halted",
}


@dataclasses.dataclass
class Tenant:
    """Where one rollout's agent finds the policy. The same URL holds inside its sandbox."""

    session: Session
    base_url: str
    api_key: str
    intake: http.Intake
    requests: set[asyncio.Task] = dataclasses.field(default_factory=set)
    refusals: list[str] = dataclasses.field(default_factory=list)  # The latest error messages that it got.


class RolloutEndpoint:
    """It listens on loopback, and on a Unix socket for sandboxes. Made by `serve_rollouts`."""

    def __init__(self, port: int, unix_socket: Path) -> None:
        self.port, self.unix_socket = port, unix_socket
        self._tenants: dict[str, Tenant] = {}
        routes = [
            Route("/rollouts/{id}/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/rollouts/{id}/v1/models", self._models),
        ]
        self.app = http.application(routes, "POST chat/completions and GET models, under the base URL")

    @contextlib.contextmanager
    def opened(self, session: Session) -> Iterator[Tenant]:
        """Gives a rollout its URL and key. After the block, both are void, and open requests are dropped."""
        id, key = secrets.token_hex(8), f"sk-{secrets.token_hex(24)}"
        intake = http.Intake(_MAX_BODY_BYTES, _MAX_HELD_BYTES, _MAX_REQUESTS)
        url = f"http://127.0.0.1:{self.port}/rollouts/{id}/v1"
        tenant = self._tenants[id] = Tenant(session, url, key, intake)
        try:
            yield tenant
        finally:
            del self._tenants[id]
            for request in tenant.requests:
                request.cancel()

    def _tenant(self, request: Request) -> Tenant:
        if (tenant := self._tenants.get(request.path_params["id"])) is None:
            raise ApiError(401, "This rollout has ended", code="rollout_ended")
        http.check_key(request, tenant.api_key)
        return tenant

    async def _models(self, request: Request) -> Response:
        self._tenant(request)
        card = {"id": _MODEL, "object": "model", "created": 0, "owned_by": "mimo-jax"}
        return http.json_response({"object": "list", "data": [card]})

    async def _chat(self, request: Request) -> ASGIApp:
        tenant = self._tenant(request)

        async def reply(raw: bytes, scope: Scope, receive: Receive, send: Send) -> None:
            await http.respond(*await self._turn(request, raw), scope, receive, send)

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                async with tenant.intake.body(request) as raw:
                    await http.unless_abandoned(reply(raw, scope, receive, send), receive)
            except ApiError as error:
                tenant.refusals.append(str(error))
                del tenant.refusals[:-_KEPT_REFUSALS]
                raise

        return answer

    async def _turn(self, request: Request, raw: bytes) -> tuple[ChatJob, http.Deltas]:
        tenant = self._tenant(request)
        tenant.requests.add(work := asyncio.ensure_future(_answered(tenant.session, raw)))
        try:
            return await work
        except asyncio.CancelledError:
            self._tenant(request)  # If it is the rollout that has ended, the client is told.
            raise
        finally:
            tenant.requests.discard(work)


async def _answered(session: Session, raw: bytes) -> tuple[ChatJob, http.Deltas]:
    body = await asyncio.to_thread(ChatBody.parse, raw)
    if body.n != 1:
        raise invalid("n", "a rollout's turn has one reply; send a request for each")
    terms = session.terms
    # No file or URL is read, since a policy's commands can reach this endpoint too.
    attachments = Attachments(terms.tokenizer.encoders, _MAX_MEDIA, terms.max_prompt_tokens)
    try:
        try:
            conversation = await asyncio.to_thread(body.conversation, terms.format, attachments)
        except TooManyTokens as error:
            raise session.full() from error
        answer = await session.answer(conversation, body.asked, body.stop, body.one_call, body.top_logprobs)
    except OutOfBudget as error:
        raise ApiError(400, str(error), "messages", _CODES[type(error)]) from error
    except UserError as error:
        raise invalid_messages(error) from error

    async def deltas() -> http.Deltas:
        yield 0, answer.whole

    return ChatJob(body.model or _MODEL, body, [answer.request], [answer.choice], body.logprobs), deltas()


@contextlib.asynccontextmanager
async def serve_rollouts() -> AsyncIterator[RolloutEndpoint]:
    """Serves a `RolloutEndpoint` on the running event loop, for the time of the block."""
    with (
        temporary_folder() as folder,
        listen("127.0.0.1", 0) as tcp,
        socket.create_server(f"{folder}/endpoint", family=socket.AF_UNIX, backlog=2048) as unix,
    ):
        endpoint = RolloutEndpoint(tcp.getsockname()[1], Path(folder, "endpoint"))
        server = http_server(endpoint.app, _MAX_CONNECTIONS)
        serving = asyncio.ensure_future(server.serve([tcp, unix]))
        try:
            yield endpoint
        finally:
            server.should_exit = True
            await serving
