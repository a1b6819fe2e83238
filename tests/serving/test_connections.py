"""Clients that crowd a server on loopback, or keep it waiting. No model is needed."""

import asyncio
import contextlib
import json
import resource
import socket
import types

import pytest
from starlette.responses import Response
from starlette.routing import Route

from mimo_jax.agents import endpoint
from mimo_jax.serving import connections, http
from mimo_jax.serving.errors import ApiError
from mimo_jax.serving.server import http_server, listen

SECONDS = 60  # Only a test that fails waits so long.


def post(path="/echo", body=b"hello", length=None, key=""):
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
    return f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body


async def until(holds):
    while not holds():
        await asyncio.sleep(0.005)


class Client:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def answer(self):
        """The status; and the error's code, or else the body."""
        head = (await self.reader.readuntil(b"\r\n\r\n")).decode().lower()
        body = await self.reader.readexactly(int(head.partition("content-length:")[2].split()[0]))
        status = int(head.split()[1])
        return status, body if status == 200 else json.loads(body)["error"]["code"]

    async def closed(self):
        with contextlib.suppress(ConnectionError):
            assert await self.reader.read() == b""

    async def trickle(self):
        with contextlib.suppress(ConnectionError):
            for _ in range(SECONDS * 50):
                self.writer.write(b"a")
                await self.writer.drain()
                await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def clients(port):
    made = []

    async def connect(data=b""):
        made.append(Client(*await asyncio.open_connection("127.0.0.1", port)))
        made[-1].writer.write(data)
        return made[-1]

    try:
        async with asyncio.timeout(SECONDS):
            yield connect
    finally:
        for client in made:
            client.writer.transport.abort()


class Served:
    """/echo answers at once, /held when `go` is set, and /long with more than the sockets can buffer."""

    def __init__(self, limit):
        self.go, self.held, self.intake = asyncio.Event(), 0, http.Intake(100, 150)
        routes = [Route("/{name}", self.answer, methods=["POST"])]
        self.server = http_server(http.application(routes, ""), limit)
        self.open = self.server.server_state.connections

    async def answer(self, request):
        async with self.intake.body(request) as body:
            if request.url.path == "/held":
                self.held += 1
                await self.go.wait()
            return Response(bytes(32 << 20) if request.url.path == "/long" else body)


def serve(scenario, limit=3):
    async def run():
        with listen("127.0.0.1", 0) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
            served = Served(limit)
            serving = asyncio.ensure_future(served.server.serve([listener]))
            try:
                async with clients(listener.getsockname()[1]) as connect:
                    await scenario(served, connect)
            finally:
                served.go.set()
                served.server.should_exit = True
                await serving

    asyncio.run(run())


def test_a_full_server_says_so_and_finishes_its_work(monkeypatch):
    monkeypatch.setattr(connections, "_BEING_REFUSED", 1)
    monkeypatch.setattr(connections, "_GRACE_SECONDS", SECONDS)

    async def scenario(served, connect):
        busy = [await connect(post("/held")) for _ in range(3)]
        await until(lambda: served.held == 3)
        late = await connect()
        for _ in range(20):
            await (await connect()).closed()
        late.writer.write(post())
        assert await late.answer() == (503, "too_many_connections")
        await late.closed()
        served.go.set()
        assert [await client.answer() for client in busy] == [(200, b"hello")] * 3

    serve(scenario)


@pytest.mark.parametrize("sent", [b"", b"POST /ec", post(length=50)], ids=["nothing", "head", "body"])
def test_clients_that_keep_it_waiting_make_way(sent, monkeypatch):
    monkeypatch.setattr(connections, "_GRACE_SECONDS", -1)

    async def scenario(served, connect):
        busy = await connect(post("/held"))
        await until(lambda: served.held)
        older = await connect(sent)
        await asyncio.sleep(0.02)
        newer = await connect(sent)
        assert await (await connect(post())).answer() == (200, b"hello")
        await older.closed()
        assert len(served.open) == 3 and not newer.reader.at_eof()
        served.go.set()
        assert await busy.answer() == (200, b"hello")

    serve(scenario)


def test_an_idle_or_slow_connection_is_closed_but_not_one_that_waits_for_its_answer(monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 1)

    async def scenario(served, connect):
        busy, reused = await connect(post("/held")), await connect(post())
        refused = await connect(post(length=10**9))
        assert (await reused.answer(), await refused.answer()) == (
            (200, b"hello"),
            (413, "request_too_large"),
        )
        silent, slow, deaf = await connect(), await connect(b"POST /"), await connect(post("/long"))
        await asyncio.gather(silent.closed(), *(each.trickle() for each in (slow, reused, refused)))
        await until(lambda: len(served.open) == 1)
        served.go.set()
        assert await busy.answer() == (200, b"hello")
        with pytest.raises((asyncio.IncompleteReadError, ConnectionError)):
            await deaf.answer()

    serve(scenario, limit=10)


def test_a_body_that_trickles_in_is_refused(monkeypatch):
    monkeypatch.setattr(http, "_BODY_SECONDS", 0.3)

    async def scenario(served, connect):
        client = await connect(post(length=100))
        trickling = asyncio.ensure_future(client.trickle())
        assert await client.answer() == (408, None)
        await trickling

    serve(scenario)


def test_the_bodies_under_way_are_limited_together():
    async def scenario(served, connect):
        first, second = await connect(post("/held", bytes(100))), await connect()
        await until(lambda: served.held)
        second.writer.write(post(body=bytes(51)))
        assert await second.answer() == (429, "too_many_requests")
        served.go.set()
        await first.answer()
        for _ in range(3):
            second.writer.write(post(body=bytes(100)))
            assert await second.answer() == (200, bytes(100))

    serve(scenario)


def test_connections_leave_some_files_for_other_work(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 4096))
    assert [*map(connections.within_open_files, (100, 800))] == [100, 768]


def test_a_rollout_has_only_so_many_requests_under_way(monkeypatch):
    held, go = [], asyncio.Event()
    session = types.SimpleNamespace(terms=types.SimpleNamespace(max_prompt_tokens=9, format=None))
    chat = b'{"messages": [{"role": "user", "content": ""}]}'

    async def turn(tenant, body):
        held.append(tenant)
        await go.wait()
        raise ApiError(400, "It was read", code="read")

    async def scenario():
        async with endpoint.serve_rollouts() as served, clients(served.port) as connect:
            with served.opened(session) as greedy, served.opened(session) as modest:

                def ask(address):
                    path = address.base_url.partition(str(served.port))[2]
                    return connect(post(f"{path}/chat/completions", chat, key=address.api_key))

                taken = [await ask(greedy) for _ in range(64)]
                await until(lambda: len(held) == 64)
                assert await (await ask(greedy)).answer() == (429, "too_many_requests")
                assert "64 requests are under way" in greedy.refusals[-1]
                taken.append(await ask(modest))
                await until(lambda: modest in held)
                go.set()
                assert [await client.answer() for client in taken] == [(400, "read")] * 65
                assert await (await ask(greedy)).answer() == (400, "read")

    monkeypatch.setattr(endpoint.Tenant, "_turn", turn)
    asyncio.run(scenario())
