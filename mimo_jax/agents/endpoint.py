"""The HTTP endpoint of rollouts: each has a base URL and a key of its own, while it lasts."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from starlette.requests import Request

from mimo_jax.agents.chat import ContextFull, Halted, OutOfBudget
from mimo_jax.agents.session import Session
from mimo_jax.data.chat_format import Conversation
from mimo_jax.errors import UserError
from mimo_jax.sandbox.children import temporary_folder
from mimo_jax.serving import http, routes
from mimo_jax.serving.attachments import Attachments, TooManyTokens
from mimo_jax.serving.bodies import ChatBody
from mimo_jax.serving.errors import ApiError, invalid, invalid_messages
from mimo_jax.serving.responses.store import Store
from mimo_jax.serving.server import http_server, listen
from mimo_jax.serving.wire import ChatJob

_MODEL = "policy"  # Any name will do.
_MAX_BODY_BYTES = 32 << 20
_MAX_REQUESTS, _MAX_HELD_BYTES = 64, 128 << 20  # One rollout's open requests, and their bytes.
_STORED_BYTES = 2 * _MAX_BODY_BYTES
_COUNTED_CONTEXTS = 16  # A prompt's tokens are counted until it is this many times too long.
_MAX_CONNECTIONS = 1 << 16
_MAX_MEDIA = 1024
_KEPT_REFUSALS = 16  # Only a rollout's latest errors are kept, since it may cause any number.
_CODES = {
    OutOfBudget: "turn_limit_exceeded",
    ContextFull: "context_length_exceeded",
    Halted: "rollout_halted",
}


class Tenant(routes.Service):
    """Where one rollout's agent finds the policy. The same URL holds inside its sandbox.

    Attributes:
      refusals: The latest error messages that it got.
    """

    def __init__(self, session: Session, base_url: str, api_key: str) -> None:
        intake, terms = http.Intake(_MAX_BODY_BYTES, _MAX_HELD_BYTES, _MAX_REQUESTS), session.terms
        super().__init__(_MODEL, terms.max_prompt_tokens, terms.format, intake, Store(_STORED_BYTES))
        self._session, self.base_url, self.api_key = session, base_url, api_key
        self.refusals: list[str] = []
        self._turns: set[asyncio.Task] = set()
        self._ended = False

    def end(self) -> None:
        self._ended = True
        for turn in self._turns:
            turn.cancel()

    def refused(self, error: ApiError) -> None:
        self.refusals.append(str(error))
        del self.refusals[:-_KEPT_REFUSALS]

    async def count(self, body: ChatBody) -> int:
        limit = _COUNTED_CONTEXTS * self.max_tokens
        with _refusing(), contextlib.suppress(TooManyTokens):
            conversation = await self._conversation(body, limit)
            if turn := await asyncio.to_thread(self._session.open, conversation, limit):
                return turn.length
        raise ApiError(400, f"The prompt has over {limit} tokens", "messages", _CODES[ContextFull])

    async def answer(self, body: ChatBody, writing: routes.Writing, client: routes.Client) -> None:
        async def reply() -> None:
            job, deltas = await self._unless_ended(body)
            await http.respond(job, writing(job), deltas, *client)

        await http.unless_abandoned(reply(), client.receive)

    async def _unless_ended(self, body: ChatBody) -> tuple[ChatJob, http.Deltas]:
        if self._ended:
            raise _rollout_ended()
        self._turns.add(turn := asyncio.ensure_future(self._turn(body)))
        try:
            return await turn
        except asyncio.CancelledError:
            if self._ended:
                raise _rollout_ended() from None
            raise
        finally:
            self._turns.discard(turn)

    async def _turn(self, body: ChatBody) -> tuple[ChatJob, http.Deltas]:
        if body.n != 1:
            raise invalid("n", "a rollout's turn has one reply; send a request for each")
        session = self._session
        with _refusing():
            try:
                conversation = await self._conversation(body, self.max_tokens)
            except TooManyTokens as error:
                raise session.full() from error
            answer = await session.answer(
                conversation, body.asked, body.stop, body.one_call, body.top_logprobs
            )

        async def deltas() -> http.Deltas:
            yield 0, answer.whole

        return ChatJob(body.model or _MODEL, body, [answer.request], [answer.choice], body.logprobs), deltas()

    async def _conversation(self, body: ChatBody, max_tokens: int) -> Conversation:
        # No file or URL is read, since a policy's commands can reach this endpoint too.
        attachments = Attachments(self._session.terms.tokenizer.encoders, _MAX_MEDIA, max_tokens)
        return await asyncio.to_thread(body.conversation, self.format, attachments)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except OutOfBudget as error:
        raise ApiError(400, str(error), "messages", _CODES[type(error)]) from error
    except UserError as error:
        raise invalid_messages(error) from error


def _rollout_ended() -> ApiError:
    return ApiError(401, "This rollout has ended", code="rollout_ended")


class RolloutEndpoint:
    """It listens on loopback, and on a Unix socket for sandboxes. Made by `serve_rollouts`."""

    def __init__(self, port: int, unix_socket: Path) -> None:
        self.port, self.unix_socket = port, unix_socket
        self._tenants: dict[str, Tenant] = {}
        served = routes.mounted("/rollouts/{rollout}", routes.SHARED, self._admit)
        self.app = http.application(served, f"{', '.join(routes.SHARED)}, under the base URL")

    @contextlib.contextmanager
    def opened(self, session: Session) -> Iterator[Tenant]:
        """Gives a rollout its URL and key. After the block, both are void, and open requests are dropped."""
        id, key = secrets.token_hex(8), f"sk-{secrets.token_hex(24)}"
        tenant = self._tenants[id] = Tenant(session, f"http://127.0.0.1:{self.port}/rollouts/{id}/v1", key)
        try:
            yield tenant
        finally:
            del self._tenants[id]
            tenant.end()

    def _admit(self, request: Request) -> Tenant:
        if (tenant := self._tenants.get(request.path_params["rollout"])) is None:
            raise _rollout_ended()
        http.check_key(request, tenant.api_key)
        return tenant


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
