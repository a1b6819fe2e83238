import asyncio
import concurrent.futures
import itertools
import json
import random
import socket
import sys
import threading
import time

import pytest
from support.endpoints import Refusal, scripted_endpoint

from mimo_jax.agents import client as client_module
from mimo_jax.agents.chat import ContextFull
from mimo_jax.agents.client import ChatClient, EndpointConfig, last_json
from mimo_jax.errors import InfrastructureError, UserError

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(client_module, "_FIRST_WAIT_SECONDS", 0.001)


def client(endpoint, **settings):
    return ChatClient(EndpointConfig(endpoint.url, "m", **settings))


def in_turn(*replies):
    remaining = iter(replies)
    return lambda _: next(remaining)


def call(arguments):
    return {"id": "c1", "type": "function", "function": {"name": "add", "arguments": arguments}}


def test_arguments_are_objects_here_and_json_on_the_wire():
    tools = [{"type": "function", "function": {"name": "add"}}]
    with scripted_endpoint(in_turn({"tool_calls": [call({"a": " 007\n"})]}, "Done")) as endpoint:
        chat = client(endpoint, max_tokens=9).chat
        reply = asyncio.run(chat(HELLO, tools))
        result = {"role": "tool", "tool_call_id": "c1", "content": "half \ud83d"}
        assert asyncio.run(chat([*HELLO, reply, result], [])) == {"role": "assistant", "content": "Done"}
    assert reply == {"role": "assistant", "content": "", "tool_calls": [call({"a": " 007\n"})]}
    first, second = endpoint.requests
    assert first == {"model": "m", "messages": HELLO, "tools": tools, "max_completion_tokens": 9}
    assert second["messages"][1]["tool_calls"] == [call('{"a": " 007\\n"}')]
    assert second["messages"][2]["content"] == "half ?" and "tools" not in second


@pytest.mark.parametrize("arguments", ['{"a": ', "[1]", ""])
def test_unreadable_arguments_are_left_for_the_tool_to_refuse(arguments):
    with scripted_endpoint(lambda _: {"tool_calls": [call(arguments)]}) as endpoint:
        assert client(endpoint).reply(HELLO)["tool_calls"] == [call({})]


def test_only_the_named_key_is_sent_and_no_message_shows_it(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-someone-else")
    monkeypatch.setenv("MY_KEY", "made-up-key\n")
    with scripted_endpoint(in_turn("a", Refusal(401, "bad key made-up-key"))) as endpoint:
        client(endpoint).reply(HELLO)
        with pytest.raises(UserError, match=r"bad key \[key\]"):
            client(endpoint, key_variable="MY_KEY").reply(HELLO)
        with pytest.raises(UserError, match="set the environment variable UNSET_KEY"):
            client(endpoint, key_variable="UNSET_KEY")
    assert [headers["Authorization"] for headers in endpoint.headers] == ["Bearer none", "Bearer made-up-key"]


@pytest.mark.parametrize(
    "fault",
    [Refusal(500), Refusal(429), Refusal(503, retry_after="soon"), b"<html>", b'{"choices": []}', b"[]"],
)
def test_faults_are_tried_again_within_the_bound(fault):
    with scripted_endpoint(in_turn(fault, fault, "ok", fault, fault, fault)) as endpoint:
        model = client(endpoint, prompt_price=3, completion_price=15)
        assert model.reply(HELLO)["content"] == "ok"
        with pytest.raises(InfrastructureError, match="3 attempts"):
            model.reply(HELLO)
    usage = model.usage()
    assert usage.pop("seconds") > 0
    assert usage == {
        "calls": 6,
        "failed_calls": 5,
        "prompt_tokens": 100,
        "completion_tokens": 10,
        "cost": 450e-6,
    }


def test_refusals_are_final_and_a_wrong_name_is_the_users_only_at_first():
    too_long = Refusal(400, "This model's maximum context length is 8 tokens")
    with scripted_endpoint(in_turn(Refusal(404), "ok", Refusal(404), Refusal(400), too_long)) as endpoint:
        model = client(endpoint)
        with pytest.raises(UserError, match="check the URL"):
            model.reply(HELLO)
        model.reply(HELLO)
        for error in InfrastructureError, InfrastructureError, ContextFull:
            with pytest.raises(error, match="refused the request"):
                asyncio.run(model.chat(HELLO))
    assert len(endpoint.requests) == 5


def test_an_endpoint_that_is_down_silent_dripping_or_flooding_is_given_up():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config = EndpointConfig(f"http://127.0.0.1:{closed.getsockname()[1]}/v1", "m")
        with pytest.raises(InfrastructureError, match="Connection"):
            ChatClient(config).reply(HELLO)
    over = threading.Event()
    for script, seconds, cause in [
        (lambda _: over.wait(60) and "late", 0.1, "(?i)timeout"),
        (lambda _: (time.sleep(0.005) or b" " for _ in itertools.count()), 0.3, "(?i)timeout"),
        (lambda _: itertools.repeat(b" " * 2**20), 60, "over 16 MiB"),
    ]:
        with scripted_endpoint(script) as endpoint:
            with pytest.raises(InfrastructureError, match=cause):
                client(endpoint, seconds=seconds, retries=0).reply(HELLO)
            over.set()


def test_concurrency_is_reached_and_not_passed():
    together, inside, most = threading.Barrier(3, timeout=60), [], []

    def script(_):
        inside.append(1)
        together.wait()
        time.sleep(0.05)
        most.append(len(inside))
        together.wait()
        inside.pop()
        return "ok"

    with scripted_endpoint(script) as endpoint, concurrent.futures.ThreadPoolExecutor(9) as pool:
        list(pool.map(client(endpoint, concurrency=3).reply, [HELLO] * 9))
    assert max(most) == 3


def test_unusable_json_is_asked_for_again_with_the_reason():
    def check(parsed):
        if parsed["n"] != 3:
            raise ValueError("n must be 3")

    with scripted_endpoint(in_turn("[1]", '{"n": 2}', '{"n": 3}', "no", "no", "no")) as endpoint:
        model = client(endpoint)
        assert model.reply_json(HELLO, check) == {"n": 3}
        with pytest.raises(InfrastructureError, match="no usable JSON"):
            model.reply_json(HELLO, check)
    third = [message["content"] for message in endpoint.requests[2]["messages"]]
    assert third[:2] == ["Hello", '{"n": 2}'] and "n must be 3" in third[2]
    assert model.usage()["failed_calls"] == 5


def test_the_last_json_is_found_in_any_prose():
    rng = random.Random(0)
    before = ["Sure! ", "```json\n", '{"draft": 1} ', "see [1] ", "a {b} [c] ", "f(x) {} ", '{"a" is odd} ']
    after = ["\n```", " Done.", " :-}", " [sic]", " [note]", " [true to form]", " [2nd try]"]

    def value(depth):
        leaves = [1.5, None, True, '}"{[', "\n"]
        items = [value(depth - 1) if depth and rng.random() < 0.5 else rng.choice(leaves) for _ in range(2)]
        return rng.choice([items, dict(zip("ab", items, strict=True))])

    for _ in range(300):
        expected = value(2)
        pieces = [
            *rng.sample(before, 3),
            json.dumps(expected, indent=rng.choice([None, 2])),
            rng.choice(after),
        ]
        assert last_json("".join(pieces)) == expected


@pytest.mark.parametrize(
    "text", ["", '{"a": [1, 2], "b": {"c": 1}, "d', '{"a": 1} or {"a": [2], ', '{"a": "[1]', "[" * 10**5]
)
def test_no_part_of_broken_json_passes_for_the_whole(text):
    with pytest.raises(ValueError, match="JSON"):
        last_json(text)


@pytest.mark.parametrize(
    "settings",
    [
        {"url": ""},
        {"url": "localhost:8000"},
        {"url": "http://localhost:port"},
        {"url": "http://me:hunter2@localhost/v1"},
        {"url": "http://localhost/v1?key=hunter2"},
        {"key_variable": "sk-hunter2"},
        {"model": ""},
        {"seconds": 0},
        {"retries": -1},
        {"concurrency": 0},
        {"prompt_price": float("nan")},
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is_repeated(settings):
    with pytest.raises(UserError, match=f"^{next(iter(settings))} ") as refusal:
        EndpointConfig(**{"url": "http://localhost/v1", "model": "m"} | settings)
    assert "hunter2" not in str(refusal.value)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(UserError, match=r"mimo-jax\[judge\]"):
        ChatClient(EndpointConfig("http://localhost/v1", "m"))
