"""The prompt that a request of the Responses or Messages API becomes, or the reason why it has none."""

import copy
import json
import random

import pytest
from anthropic.types import MessageCountTokensParams
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.responses.input_token_count_params import InputTokenCountParams
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from support.chats import tool
from support.templates import KINDS, card_of, tokenizer_of

from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.serving.access import Access
from mimo_jax.serving.bodies import ChatBody
from mimo_jax.serving.choices import Delta
from mimo_jax.serving.errors import ApiError
from mimo_jax.serving.jobs import ServedModel
from mimo_jax.serving.messages.bodies import MessagesBody
from mimo_jax.serving.messages.wire import MessageWriter
from mimo_jax.serving.responses.bodies import ResponsesBody

CACHED = {"cache_control": {"type": "ephemeral"}}
SCHEMA = tool("add", a="integer")["function"]["parameters"]
ID = "t0000c000"


def text(words, kind="text"):
    return {"type": kind, "text": words}


def user(*content):
    return {"role": "user", "content": [*content]}


# One dialogue, in the shapes that Claude Code and Codex send, and as a chat.
MESSAGES = {
    "max_tokens": 128_000,
    "system": [text("x-anthropic-billing-header: cch=1;"), text("Rules") | CACHED, text("More")],
    "messages": [
        user(text("Place"), text("Go") | CACHED),
        {
            "role": "assistant",
            "content": [
                {"type": "redacted_thinking", "data": "x"},
                {"type": "thinking", "thinking": "Hm", "signature": "s"},
                text("Su"),
                {"type": "tool_use", "id": ID, "name": "add", "input": {"a": 1}},
                text("re"),
            ],
        },
        user({"type": "tool_result", "tool_use_id": ID, "content": [text("No")], "is_error": True}),
    ],
    "tools": [{"name": "add", "description": "Adds", "input_schema": SCHEMA} | CACHED],
    "metadata": {"user_id": "u"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
}
RESPONSES = {
    "max_output_tokens": 128_000,
    "instructions": "Rules",
    "input": [
        {"type": "message", "role": "developer", "content": [text("More", "input_text")]},
        user(text("Place", "input_text")),
        {"role": "user", "content": "Go"},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "another model's"},
        {"type": "reasoning", "summary": [], "content": [text("Hm", "reasoning_text")]},
        {"type": "message", "role": "assistant", "content": [text("Su", "output_text")]},
        {"type": "function_call", "call_id": ID, "name": "add", "arguments": '{"a":1}'},
        {"role": "assistant", "content": "re"},
        {"type": "function_call_output", "call_id": ID, "output": "Error: No"},
    ],
    "tools": [
        {"type": "function", "name": "add", "description": "Adds", "parameters": SCHEMA, "strict": True}
    ],
    "tool_choice": "auto",
    "reasoning": {"summary": "auto"},
    "text": {"verbosity": "low"},
    "include": ["reasoning.encrypted_content"],
    "store": False,
    "client_metadata": {},
}
CHAT = {
    "messages": [
        {"role": "system", "content": "Rules\n\nMore"},
        {"role": "user", "content": "Place\n\nGo"},
        {
            "role": "assistant",
            "content": "Sure",
            "reasoning_content": "Hm",
            "tool_calls": [{"id": ID, "function": {"name": "add", "arguments": '{"a": 1}'}}],
        },
        {"role": "tool", "tool_call_id": ID, "content": "Error: No"},
    ],
    "tools": [{"type": "function", "function": {"name": "add", "description": "Adds", "parameters": SCHEMA}}],
}


def model_of(kind="mimo", template=None):
    return ServedModel("tiny", card_of(tokenizer_of(kind, template)), 9999, 1, 0, Access())


def prompt(model, body):
    raw = json.dumps(body).encode()
    if "input" in body:
        chat = ResponsesBody.parse(raw).translated([], model.format)
    else:
        chat = MessagesBody.parse(raw).translated(model.format)
    with chat.blamed():
        return model.card.tokenizer.spell(model.chat(chat.body).requests[0].prompt)


# That template refuses any system message.
@pytest.mark.parametrize("kind", [kind for kind in KINDS if getattr(kind, "values", ()) != ("mistral_v3",)])
def test_the_three_apis_give_one_prompt(kind):
    model = model_of(kind)
    (request,) = model.chat(ChatBody.parse(json.dumps(CHAT).encode())).requests
    assert prompt(model, MESSAGES) == prompt(model, RESPONSES) == model.card.tokenizer.spell(request.prompt)


@pytest.mark.parametrize("kind", KINDS)
def test_no_template_loses_or_refuses_a_later_system_message(kind):
    turns = [user(text("Go")), {"role": "assistant", "content": "Hi"}, user(text("Again"))]
    said = prompt(model_of(kind), {"input": [*turns, {"role": "developer", "content": "LATER"}]})
    assert said.index("Again") < said.index("LATER")
    assert kind != "mimo" or "system\nLATER" in said


def test_results_stand_in_the_order_of_their_calls_whichever_ended_first():
    def both(order):
        uses = [{"type": "tool_use", "id": id, "name": "add", "input": {}} for id in "ba"]
        results = [{"type": "tool_result", "tool_use_id": id, "content": f"OF-{id}"} for id in order]
        calls = [{"type": "function_call", "call_id": id, "name": "add", "arguments": "{}"} for id in "ba"]
        outputs = [{"type": "function_call_output", "call_id": id, "output": f"OF-{id}"} for id in order]
        turns = [{"role": "assistant", "content": uses}, user(*results)]
        said = prompt(model_of(), {"max_tokens": 9, "messages": [user(text("Go")), *turns * 2]})
        assert said == prompt(model_of(), {"input": [user(text("Go")), *(calls + outputs) * 2]})
        return "".join(rest[0] for rest in said.split("OF-")[1:])

    assert both("ab") == both("ba") == "baba"
    assert both("xab") == "baxbax"


def test_a_system_prompt_that_follows_the_billing_label_in_one_text_is_kept():
    joined = "x-anthropic-billing-header: cch=1;\n\nRules\n\nMore"
    assert prompt(model_of(), MESSAGES | {"system": joined}) == prompt(model_of(), MESSAGES)


def test_a_stream_has_the_whole_replys_parts_when_text_follows_a_call():
    job = model_of().chat(ChatBody.parse(json.dumps(CHAT).encode()))
    deltas = [Delta("Hm"), Delta(content="Su"), Delta(calls=[ToolCall("add", {}, ID)]), Delta(content="re")]
    streamed, whole = MessageWriter(job), Delta()
    for delta in [*deltas, Delta(finish="tool_calls")]:
        whole.extend(delta)
        list(streamed.events(0, delta))
    list(streamed.closing())
    assert streamed.parts == MessageWriter(job).whole([whole])["content"]
    assert [part["type"] for part in streamed.parts] == ["thinking", "text", "tool_use"]


@pytest.mark.parametrize(
    ("names", "param"), [(["n" * 50_000], "tools[0].name"), (["a", "b", "c"], "tools[1].tools[24]")]
)
def test_namespaces_cannot_multiply_a_requests_size(names, param):
    inner = [{"type": "function", "name": f"f{number}"} for number in range(1000)]
    tools = [{"type": "namespace", "name": name, "tools": inner} for name in names]
    with pytest.raises(ApiError) as caught:
        prompt(model_of(), {"input": "Go", "tools": tools})
    assert caught.value.param == param


def test_reasoning_is_switched_where_the_template_can():
    def both(model, effort, mode):
        found = prompt(model, RESPONSES | {"reasoning": {"effort": effort}})
        assert found == prompt(model, MESSAGES | {"thinking": {"type": mode}})
        return found

    assert both(model_of(), "none", "disabled") == both(model_of(), "high", "adaptive") + "<think></think>"
    assert both(model_of("llama2"), "none", "disabled") == both(model_of("llama2"), "high", "enabled")
    with pytest.raises(ApiError, match=r"^reasoning\.effort: .* no switch"):
        both(model_of("deepseek-like"), "none", "disabled")


def test_every_parameter_of_the_clients_is_known():
    for body, theirs in (
        (MessagesBody, (MessageCreateParamsStreaming, MessageCountTokensParams)),
        (ResponsesBody, (ResponseCreateParamsStreaming, InputTokenCountParams)),
    ):
        names = {name for params in theirs for name in params.__annotations__}
        assert names <= {*body.model_fields, *body.IGNORED, *body.NEUTRAL}


PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
RESULT = {"type": "tool_result", "tool_use_id": ID}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        (MESSAGES | {"max_tokens": None}, "max_tokens", "required"),
        (MESSAGES | {"stop_sequences": [""]}, "stop_sequences[0]", "at least 1"),
        (MESSAGES | {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0]", "bash_20250124"),
        (MESSAGES | {"tools": [{"name": "a b", "input_schema": {}}]}, "tools[0].name", "pattern"),
        (MESSAGES | {"tool_choice": {"type": "tool", "name": "sub"}}, "tool_choice", "not in tools"),
        (MESSAGES | {"output_config": {"format": {}}}, "output_config.format", "schema"),
        (MESSAGES | {"context_management": {"edits": [{}]}}, "context_management.edits", "never edits"),
        (MESSAGES | {"mcp_servers": [{}]}, "mcp_servers", "not supported"),
        (MESSAGES | {"messages": [user()]}, "messages[0].content", "at least one"),
        (MESSAGES | {"messages": [user(PDF)]}, "messages[0].content[0].source", "base64"),
        (
            MESSAGES | {"messages": [user(RESULT | {"content": [text("a"), PICTURE]})]},
            "messages[0].content[0].content[1]",
            "reads only text",
        ),
        (MESSAGES | {"messages": MESSAGES["messages"][:2]}, "messages", "add their results"),
        (RESPONSES | {"max_output_tokens": 0}, "max_output_tokens", "1"),
        (RESPONSES | {"tools": [{"type": "web_search"}]}, "tools[0]", "web_search"),
        (RESPONSES | {"tools": RESPONSES["tools"] * 2}, "tools[1]", "same name"),
        (RESPONSES | {"tool_choice": {"type": "allowed_tools"}}, "tool_choice", "allowed_tools"),
        (RESPONSES | {"text": {"format": {"type": "json_object"}}}, "text.format", "schema"),
        (RESPONSES | {"include": ["message.output_text.logprobs"]}, "include", "chat/completions"),
        (RESPONSES | {"truncation": "auto"}, "truncation", "disabled"),
        (RESPONSES | {"background": True}, "background", "false"),
        (RESPONSES | {"instrutions": ""}, "instrutions", "instructions"),
        ({"input": []}, "input", "at least 1"),
        ({"input": "x" * 10**6}, "input", "maximum context length"),
        ({"input": [{"type": "compaction"}]}, "input[0]", "compaction"),
        ({"input": [user({"type": "input_file"})]}, "input[0].content[0]", "input_file"),
        (
            {"input": [user(text("a")), user({"type": "input_image", "image_url": "data:;base64,"})]},
            "input[1].content[0]",
            "reads only text",
        ),
        (
            {"input": [user(text("a")), RESPONSES["input"][6] | {"arguments": "[]"}]},
            "input[1].arguments",
            "dict",
        ),
    ],
)
def test_a_refusal_names_the_place_in_the_apis_own_request(body, param, words):
    with pytest.raises(ApiError, match=words) as caught:
        prompt(model_of(), body)
    assert (caught.value.status, caught.value.param) == (400, param)


@pytest.mark.parametrize("body", [MESSAGES, RESPONSES])
def test_any_value_in_any_place_gives_a_prompt_or_a_400(body):
    def places(value):
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        return [place for key in keys for place in [(value, key), *places(value[key])]]

    rng, model, statuses = random.Random(0), model_of(), set()
    odd = [None, True, -1, 1.5, 10**30, "", "text", "mimo-jax:?", [], [[]], [None], {}, {"type": []}, PICTURE]
    for _ in range(600):
        changed = copy.deepcopy(body)
        holder, key = rng.choice(found := places(changed))
        other, its_key = rng.choice(found)
        holder[key] = copy.deepcopy(rng.choice([*odd, *[other[its_key]] * 5]))
        try:
            statuses.add(bool(prompt(model, changed)) and 200)
        except ApiError as error:
            statuses.add(error.status)
    assert statuses == {200, 400}
