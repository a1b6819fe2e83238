"""The server under load, with clients that misbehave, and as a command."""

import asyncio
import collections
import contextlib
import http.client
import json
import random
import socket
import sys

import numpy as np
import openai
import pytest
from support import runs, servers
from support.processes import wait_for
from support.runs import project  # noqa: F401

import mimo_jax
from mimo_jax.checkpoint.sources import open_model
from mimo_jax.sampling.engine import Engine
from mimo_jax.serving import connections, start

pytestmark = servers.COMPLETIONS_ARE_DEPRECATED

LONG = {"model": "tiny", "prompt": "abc", "max_tokens": 500, "temperature": 0}


def post(body, length=None):
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n%s\r\n\r\n%s" % (
        b"Content-Length: %d" % (length or len(body)),
        body,
    )


@pytest.fixture
def stalled(monkeypatch):
    """While this list is not empty, the engine fills its slots but no sequence advances."""
    switch, decode = [], Engine._decode
    monkeypatch.setattr(Engine, "_decode", lambda self, steps: [] if switch else decode(self, steps))
    return switch


def test_200_requests_all_end_and_leave_nothing_behind(random_model, caplog):
    rng = random.Random(0)
    prompts = ["".join(rng.choices("abc", k=length)) for length in (1, 31, 33, 150, 330)]

    async def well_formed(client, prompt, **options):
        """Each answer is longer than a page, and so takes a new one from the pool on its way."""
        answer = await client.completions.create(**LONG | {"prompt": prompt, "max_tokens": 18} | options)
        return [choice.text for choice in answer.choices]

    async def patient(client):
        prompt, n = rng.choice(prompts), rng.choice([1, 1, 3])
        assert await well_formed(client, prompt, n=n) == alone[prompt] * n
        return "answered"

    async def stopping(client):
        stop = (text := alone[prompts[1]][0])[5:7]
        assert await well_formed(client, prompts[1], n=2, stop=stop) == [text.partition(stop)[0]] * 2
        return "answered"

    async def raw(data, seconds=None):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(data)
        if seconds is not None:
            await asyncio.sleep(seconds)
            writer.close()
            return "left"
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        writer.close()
        assert json.loads(body)["error"]["message"]
        return int(head.split()[1])

    async def malformed(_):
        return await raw(post(rng.choice([b"{", b"[]", b"\xff", b"[" * 5000, b'{"prompt": "\\ud83d"}'])))

    async def oversized(client):
        return await well_formed(client, "x" * rng.choice([600, 300_000]))

    async def abandoned(_):
        body = json.dumps(LONG | {"n": rng.choice([1, 4]), "stream": rng.random() < 0.5}).encode()
        return await raw(post(body, rng.choice([None, None, 5000])), rng.random())

    async def outcome(kind, client):
        try:
            return await kind(client)
        except openai.APIStatusError as error:
            assert error.body["message"]
            return error.status_code

    async def crowd():
        kinds = [patient] * 70 + [stopping] * 20 + [malformed] * 30 + [oversized] * 20 + [abandoned] * 60
        rng.shuffle(kinds)
        async with servers.client_for(server, openai.AsyncOpenAI) as client:
            for prompt in prompts:
                alone[prompt] = await well_formed(client, prompt)
            return await asyncio.gather(*(outcome(kind, client) for kind in kinds))

    alone = {}
    with servers.serving(random_model, max_queue=500, max_body_bytes=10**4) as (server, client):
        outcomes = collections.Counter(asyncio.run(crowd()))
        assert (outcomes["answered"], outcomes["left"], outcomes[400] + outcomes[413]) == (90, 60, 50)
        assert outcomes[413] > 0
        servers.wait_until_idle(client)
        assert not (server._driver._tickets or server._driver._orders)
        assert client.completions.create(**LONG).usage.completion_tokens == 500  # It needs most of the pool.
    assert not caplog.records


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_leaves(random_model, stalled, stream):
    with servers.serving(random_model, max_queue=3) as (server, client):
        stalled.append(True)
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(post(json.dumps(LONG | {"n": 5, "stream": stream}).encode()))
            wait_for(lambda: servers.health(client)["waiting"] == 3)
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                client.completions.create(**LONG)
        servers.wait_until_idle(client)
        stalled.clear()
        assert client.completions.create(**LONG | {"max_tokens": 2}).choices[0].finish_reason == "length"


def test_connections_are_limited_to_the_queue_and_some_to_spare(random_model, monkeypatch):
    monkeypatch.setattr(start, "_SPARE_CONNECTIONS", 1)
    monkeypatch.setattr(connections, "_GRACE_SECONDS", 600)
    with servers.serving(random_model, max_queue=1) as (server, client), contextlib.ExitStack() as held:
        for _ in range(2 + 1 + 1):
            held.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        with pytest.raises(openai.InternalServerError, match="all its 4 connections"):
            client.models.list()


def test_a_body_of_unstated_length_is_limited_too(random_model):
    with servers.serving(random_model, max_body_bytes=100) as (server, _):
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        connection.request("POST", "/v1/completions", iter([b" " * 60] * 2))
        assert json.load(connection.getresponse())["error"]["code"] == "request_too_large"
        connection.close()


@pytest.mark.slow
def test_a_workdir_is_served_with_its_drafter(project):  # noqa: F811
    settings = {"prompt": "12", "max_tokens": 20, "n": 3, "logprobs": 1, "seed": 0}
    with servers.serving(project.drafting(), draft=True, draft_fp8=True) as (server, client):
        choices = client.completions.create(model="tiny", **settings).choices
        servers.wait_until_idle(client)
        counts = server._driver._engine.counts
        assert counts.emitted > counts.steps  # Drafts were accepted.
    tokenizer = open_model("drafting").card.tokenizer
    ids = {tokenizer.token_bytes(id).decode(): id for id in range(16)}  # The last row has no text.
    rows = [{"tokens": [ids[token] for token in ["1", "2", *c.logprobs.tokens]]} for c in choices]
    for choice, scored in zip(choices, mimo_jax.score("drafting", rows), strict=True):
        np.testing.assert_allclose(choice.logprobs.token_logprobs, scored["logprobs"][1:], atol=1e-4)


def test_a_key_guards_the_api(random_model, monkeypatch):
    monkeypatch.setenv("MIMO_JAX_API_KEY", "secret\n")
    with servers.serving(random_model) as (server, client):
        assert server.url.startswith("http://127.0.0.1:")
        for call in (client.models.list, lambda: client.completions.create(**LONG)):
            with pytest.raises(openai.AuthenticationError):
                call()
        assert client.copy(api_key="secret").completions.create(**LONG | {"max_tokens": 1}).choices


def test_a_failed_engine_tells_its_clients_and_its_owner(random_model, monkeypatch):
    with servers.serving(random_model) as (server, client):
        monkeypatch.setattr(Engine, "tick", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="engine failed"):
            client.completions.create(**LONG)
        with pytest.raises(ZeroDivisionError):
            server.wait()


def test_closing_ends_a_stream_with_an_error(random_model, stalled):
    with servers.serving(random_model) as (server, client):
        stalled.append(True)
        stream = client.completions.create(**LONG, stream=True)
        server.close()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--port=70000", "a port from 0"),
        ("--port={taken}", "choose another --port"),
        ("--slots=0", "slots must be at least 1"),
        ("--slots=1000000000", "slots must be at most"),
        ("--max_queue=1000000000", "max_queue must be at most"),
        ("--max_media=1000000000", "max_media must be at most"),
        ("--cache_tokens=1000000000000", "cache_tokens must be at most"),
        ("--cache_tokens=60000000000", "of memory; lower --cache_tokens"),
        ("--api_key=", "not empty"),
        ("--context_tokens=513", "the model's 512 positions"),
        ("--context_tokens=1000000000", "context_tokens must be at most"),
        ("--cache_tokens=100", "raise it to"),
        ("--draft", "no drafter"),
    ],
)
def test_a_mistaken_flag_is_one_line(random_model, flag, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = runs.run(
            "serve", f"--model={random_model}", "--port=0", flag.format(taken=taken.getsockname()[1])
        )
    assert message in result.error and result.compiled == 0


def test_the_missing_extra_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn: run pip install 'mimo-jax[serve]'" in runs.run("serve", "--model=any").error
