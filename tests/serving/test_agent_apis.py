"""The Responses and Messages APIs of `serve`: the official clients, against a real server."""

import contextlib
import socket

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import ResponseErrorEvent, ResponseFailedEvent
from support import apis, servers
from support.chats import tool
from support.processes import wait_for

from mimo_jax.sampling.engine import Engine
from mimo_jax.serving import connections, start

GO = [{"role": "user", "content": "Go"}]
TOOLS = [tool("add", a="integer", b="string"), tool("undo")]
RESPONSE = {"model": "tiny", "input": GO, "tools": [*map(apis.as_response_tool, TOOLS)]}
MESSAGE = {"model": "tiny", "messages": GO, "tools": [*map(apis.as_message_tool, TOOLS)], "max_tokens": 64000}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return servers.write_scripted_model(tmp_path_factory.mktemp("scripted"))


@contextlib.contextmanager
def serving(model, **settings):
    with (
        servers.serving(model, api_key="none", max_body_bytes=4000, **settings) as (server, gpt),
        apis.anthropic_client(server.url.removesuffix("/v1")) as claude,
    ):
        yield server, gpt, claude


@pytest.fixture(scope="module")
def served(model):
    with serving(model) as (server, gpt, claude):
        yield server, gpt, claude
        servers.wait_until_idle(gpt)


def unknown_fields(value):
    """Those that the client's types do not have. Its validation lets them pass."""
    if isinstance(value, list):
        return {name for part in value for name in unknown_fields(part)}
    if not isinstance(value, pydantic.BaseModel):
        return set()
    return {*value.model_extra, *unknown_fields([*vars(value).values()])}


def test_a_response_is_the_same_whole_streamed_and_stored(served):
    def summary(response):
        return [item.model_dump(exclude={"id", "call_id"}) for item in response.output], response.usage

    gpt = served[1]
    whole, events = gpt.responses.create(**RESPONSE), [*gpt.responses.create(**RESPONSE, stream=True)]
    reasoning, text, add, undo = whole.output
    assert (reasoning.content[0].text, text.content[0].text, whole.status) == ("Hm.", "Sure ☺.", "completed")
    assert (add.name, add.arguments, undo.arguments) == ("add", '{"a": 7, "b": "007"}', "{}")
    assert (whole.usage.output_tokens, whole.usage.output_tokens_details.reasoning_tokens) == (8, 2)
    assert summary(events[-1].response) == summary(whole) and gpt.responses.retrieve(whole.id) == whole
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert unknown_fields([whole, *events]) == {"store"}  # The API sends it too.
    ids, grown = [item.id for item in events[-1].response.output], [""] * 4
    for event in events:
        if event.type.endswith(".delta"):
            assert event.item_id == ids[event.output_index]
            grown[event.output_index] += event.delta
    assert grown == ["Hm.", "Sure ☺.", add.arguments, "{}"]
    assert [x.item for x in events if x.type == "response.output_item.done"] == events[-1].response.output


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_goes_on_from_the_cache(served, stream):
    claude = served[2]
    first = apis.message(claude, stream, **MESSAGE)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Hm.", "Sure ☺.", "tool_use")
    assert thinking.signature and [(x.name, x.input) for x in calls] == [
        ("add", {"a": 7, "b": "007"}),
        ("undo", {}),
    ]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "14"} for call in calls]
    history = [*GO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    usage = apis.message(claude, stream, **MESSAGE | {"messages": history}).usage
    assert usage.cache_read_input_tokens == first.usage.input_tokens + first.usage.output_tokens - 1
    counted = claude.messages.count_tokens(model="tiny", messages=history, tools=MESSAGE["tools"])
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert not unknown_fields(
        [claude.messages.create(**MESSAGE), *claude.messages.create(**MESSAGE, stream=True)]
    )


def test_a_previous_response_goes_on_from_the_cache_without_its_instructions(served):
    gpt = served[1]
    first = gpt.responses.create(**RESPONSE)
    results = [
        {"type": "function_call_output", "call_id": x.call_id, "output": "14"} for x in first.output[2:]
    ]
    second = gpt.responses.create(**RESPONSE | {"input": results}, previous_response_id=first.id)
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1

    def count_after(**options):
        id = gpt.responses.create(**RESPONSE, **options).id
        return gpt.responses.input_tokens.count(input=results, previous_response_id=id).input_tokens

    assert count_after(instructions="Be brief") == count_after()
    with refused(openai.BadRequestError, "previous_response_not_found"):
        count_after(store=False)
    gpt.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        gpt.responses.retrieve(first.id)
    with pytest.raises(openai.BadRequestError, match=first.id):
        gpt.responses.create(input=GO, previous_response_id=second.id)


def test_what_a_request_names_counts_towards_its_size(served):
    gpt = served[1]
    named = [{"type": "item_reference", "id": gpt.responses.create(**RESPONSE).output[1].id}]
    gpt.responses.input_tokens.count(input=[*GO, *named])
    with refused(openai.APIStatusError, "request_too_large", "history"):
        gpt.responses.input_tokens.count(input=[*GO, *named * 30])


def test_the_caller_limits_the_reply(served):
    _, gpt, claude = served
    *_, last = gpt.responses.create(**RESPONSE, max_output_tokens=3, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert [item.status for item in last.response.output] == ["completed", "incomplete"]
    assert claude.messages.create(**MESSAGE | {"max_tokens": 3}).stop_reason == "max_tokens"
    for options in ({"parallel_tool_calls": False}, {"tool_choice": {"type": "function", "name": "add"}}):
        assert [x.name for x in gpt.responses.create(**RESPONSE | options).output if "call" in x.type] == [
            "add"
        ]
    for choice, names in (
        ({"type": "auto", "disable_parallel_tool_use": True}, ["add"]),
        ({"type": "tool", "name": "add"}, ["add"]),
        ({"type": "none"}, []),
    ):
        content = claude.messages.create(**MESSAGE, tool_choice=choice).content
        assert [block.name for block in content if block.type == "tool_use"] == names


def test_either_client_takes_the_base_url_with_or_without_v1(served):
    server, gpt, claude = served
    assert claude.copy(base_url=server.url).messages.create(**MESSAGE).content
    assert gpt.copy(base_url=claude.base_url).responses.create(**RESPONSE).output
    assert [model.id for model in claude.models.list()] == [claude.models.retrieve("tiny").id] == ["tiny"]
    with anthropic.Anthropic(base_url=claude.base_url, auth_token="none", **apis.STRICT) as bearer:
        assert bearer.messages.create(**MESSAGE).content


@contextlib.contextmanager
def refused(kind, type, words=""):
    """Expects this exception of a client's, from a body in that client's format."""
    with pytest.raises(kind, match=words or None) as caught:
        yield
    body = caught.value.body
    if issubclass(kind, anthropic.APIError):
        assert body.keys() == {"type", "error"} and body["type"] == "error"
        assert body["error"].keys() == {"type", "message"} and body["error"]["type"] == type
    else:
        assert body.keys() == {"message", "type", "param", "code"} and body["code"] == type


def test_errors_come_in_each_apis_format(served):
    _, gpt, claude = served
    long, large = ([{"role": "user", "content": "x" * length}] for length in (600, 5000))
    for change, kind, type, words in (
        ({"max_tokens": "many"}, anthropic.BadRequestError, "invalid_request_error", "max_tokens: "),
        ({"messages": long}, anthropic.BadRequestError, "invalid_request_error", "prompt is too long"),
        ({"messages": large}, anthropic.RequestTooLargeError, "request_too_large", "4000"),
        ({"model": "claude"}, anthropic.NotFoundError, "not_found_error", "'tiny' is"),
    ):
        with refused(kind, type, words):
            claude.messages.create(**MESSAGE | change, stream=True)
    for change, kind, code in (
        ({"temperature": 3}, openai.BadRequestError, "invalid_value"),
        ({"input": long}, openai.BadRequestError, "context_length_exceeded"),
        ({"input": large}, openai.APIStatusError, "request_too_large"),
        ({"model": "gpt"}, openai.NotFoundError, "model_not_found"),
    ):
        with refused(kind, code):
            gpt.responses.create(**RESPONSE | change, stream=True)
    with refused(anthropic.BadRequestError, "invalid_request_error", "not JSON"):
        claude.post("/v1/messages", content=b"{", cast_to=object)
    with refused(anthropic.NotFoundError, "not_found_error", "The routes are"):
        claude.get("/v1/files", cast_to=object)
    with refused(openai.NotFoundError, None, "The routes are"):
        gpt.responses.cancel("resp_0")

    gpt, claude = gpt.copy(api_key="wrong"), claude.copy(api_key="wrong")
    for ask in (lambda: claude.messages.create(**MESSAGE), claude.models.list):
        with refused(anthropic.AuthenticationError, "authentication_error"):
            ask()
    for ask in (gpt.responses.create, gpt.responses.input_tokens.count, lambda: gpt.responses.delete("x")):
        with refused(openai.AuthenticationError, "invalid_api_key"):
            ask()


def test_without_a_key_no_page_of_another_site_may_call(model, served):
    with servers.serving(model) as (server, gpt), apis.anthropic_client(server.url) as claude:
        for origin in ("https://site.example", "http://localhost.example:8000", "null"):
            headers = {"Origin": origin}
            with refused(openai.PermissionDeniedError, "origin_not_allowed"):
                gpt.responses.create(**RESPONSE, extra_headers=headers)
            with refused(anthropic.PermissionDeniedError, "permission_error"):
                claude.messages.create(**MESSAGE, extra_headers=headers)
            assert served[1].models.list(extra_headers=headers).data
        for origin in ("http://localhost:3000", "http://127.0.0.1", "http://[::1]:80", "app://editor"):
            assert gpt.models.list(extra_headers={"Origin": origin}).data


def test_a_client_that_leaves_frees_the_engine_and_stores_nothing(served, monkeypatch):
    server, gpt, claude = served
    monkeypatch.setattr(Engine, "_decode", lambda *_: [])
    with (
        gpt.responses.create(**RESPONSE, stream=True) as events,
        claude.messages.create(**MESSAGE, stream=True),
    ):
        id = next(events).response.id
        wait_for(lambda: server._driver.sequences == 2)
    servers.wait_until_idle(gpt)
    with refused(openai.NotFoundError, "response_not_found"):
        gpt.responses.retrieve(id)


def test_overload_and_an_end_in_mid_stream_raise_in_each_client(model, monkeypatch):
    monkeypatch.setattr(start, "_SPARE_CONNECTIONS", 4)
    monkeypatch.setattr(connections, "_GRACE_SECONDS", 600)
    with serving(model, max_queue=1) as (server, gpt, claude), contextlib.ExitStack() as held:
        monkeypatch.setattr(Engine, "_decode", lambda *_: [])
        response = gpt.responses.create(**RESPONSE, stream=True)
        unread = gpt.responses.create(**RESPONSE, stream=True).response
        message = claude.messages.create(**MESSAGE, stream=True)
        wait_for(lambda: server._driver.sequences == 3)
        with refused(anthropic.OverloadedError, "overloaded_error", "queue is full"):
            claude.messages.create(**MESSAGE)
        with refused(openai.RateLimitError, "queue_full"):
            gpt.responses.create(**RESPONSE)
        for _ in range(7):
            held.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        with (
            apis.anthropic_client(server.url) as late,
            refused(anthropic.OverloadedError, "overloaded_error", "connections"),
        ):
            late.messages.create(**MESSAGE)
        server.close()
        with refused(anthropic.APIStatusError, "api_error", "shutting down"):
            list(message)
        with refused(openai.APIError, "shutting_down"):
            list(response)
        *_, error, failed = (line[6:] for line in unread.iter_lines() if line.startswith("data: "))
        assert ResponseErrorEvent.model_validate_json(error).code == "shutting_down"
        assert ResponseFailedEvent.model_validate_json(failed).response.status == "failed"
