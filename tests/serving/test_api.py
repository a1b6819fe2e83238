"""The official client, against a real server."""

import json

import numpy as np
import openai
import pytest
from openai.types import completion_create_params
from openai.types.chat import ChatCompletion
from openai.types.chat import completion_create_params as chat_create_params
from support import servers
from support.chats import chat_ids, tool
from support.models import logits, random_params

from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.serving import bodies

pytestmark = servers.COMPLETIONS_ARE_DEPRECATED

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "tiny", "messages": HELLO, "max_tokens": 12}
TOOLS = [tool("add", a="integer", b="string"), tool("undo")]
ADD = ("add", {"a": 7, "b": "007"})


@pytest.fixture(scope="module")
def client(random_model):
    with servers.serving(random_model) as (_, client):
        yield client
        servers.wait_until_idle(client)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with servers.serving(servers.write_scripted_model(tmp_path_factory.mktemp("scripted"))) as (_, client):
        yield client
        servers.wait_until_idle(client)


def whole(client, **options):
    return client.chat.completions.create(**CHAT | options)


def streamed(client, **options):
    """As the client's own helper puts the chunks together."""
    with client.chat.completions.stream(**CHAT | options, stream_options={"include_usage": True}) as stream:
        return stream.until_done().current_completion_snapshot


def calls(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls or ()]


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


def test_every_parameter_of_the_client_is_known():
    for body, theirs in (
        (bodies.ChatBody, chat_create_params),
        (bodies.CompletionBody, completion_create_params),
    ):
        names = theirs.CompletionCreateParamsStreaming.__annotations__
        assert set(names) <= {*body.model_fields, *bodies._IGNORED, *bodies._NEUTRAL}


def test_logprobs_are_those_of_the_plain_forward_pass(client, random_model):
    answer = whole(client, temperature=0, logprobs=True, top_logprobs=3)
    (choice,), tokenizer, params = answer.choices, Tokenizer.load(random_model), random_params(servers.MODEL)
    params["head"][:5] = params["head"][tokenizer.vocab_size :] = 0
    prompt, reply = chat_ids(tokenizer, HELLO), tokenizer.encode(choice.message.content)
    scores = np.asarray(logits(servers.MODEL, params, np.array([prompt + reply])))[0, len(prompt) - 1 : -1]
    expected = np.sort(scores - np.log(np.exp(scores).sum(-1, keepdims=True)))[:, :-4:-1]
    entries = choice.logprobs.content
    assert scores.argmax(-1).tolist() == reply and choice.finish_reason == "length"
    np.testing.assert_allclose(
        [[top.logprob for top in e.top_logprobs] for e in entries], expected, atol=1e-4
    )
    np.testing.assert_allclose([entry.logprob for entry in entries], expected[:, 0], atol=1e-4)
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 12)

    (same,) = client.completions.create(
        model="tiny", prompt=prompt, max_tokens=12, temperature=0, logprobs=1
    ).choices
    assert same.text == choice.message.content and same.logprobs.text_offset == list(range(12))
    np.testing.assert_allclose(same.logprobs.token_logprobs, expected[:, 0], atol=1e-4)


def test_bfloat16_answers_as_float32_does_but_for_rounding(client, random_model):
    def entries(client):
        answer = whole(client, n=3, temperature=0, logprobs=True, top_logprobs=3)
        return [entry for choice in answer.choices for entry in choice.logprobs.content]

    with servers.serving(random_model, dtype="bfloat16") as (_, rounded):
        found, exact = entries(rounded), entries(client)
        servers.wait_until_idle(rounded)
    assert [entry.token for entry in found] == [entry.token for entry in exact]
    ours, wanted = ([top.logprob for entry in x for top in entry.top_logprobs] for x in (found, exact))
    assert 1e-4 < np.abs(np.subtract(ours, wanted)).max() < 0.1


def test_a_seed_gives_the_same_choices_whole_or_streamed(client):
    def summary(answer):
        choices = [
            (c.index, c.message.content, [e.token for e in c.logprobs.content]) for c in answer.choices
        ]
        return choices, [c.finish_reason for c in answer.choices], answer.usage.total_tokens

    options = {"n": 5, "top_p": 0.9, "logprobs": True}
    first = summary(whole(client, seed=-1, **options))
    assert len({content for _, content, _ in first[0]}) == 5
    assert summary(streamed(client, seed=-1, **options)) == first != summary(whole(client, seed=2, **options))
    assert summary(whole(client, **options)) != summary(whole(client, **options))


def test_each_prompt_of_a_list_gets_n_choices_in_order(client):
    def texts(prompt, **options):
        answer = client.completions.create(model="tiny", prompt=prompt, temperature=0, **options)
        return [choice.text for choice in answer.choices]

    first, second = texts("abc") + texts("xy")
    assert texts(["abc", "xy"], n=2) == [first, first, second, second] and first != second
    assert len(first) == 16  # The API's default.
    lenient, pieces = client.copy(_extra_kwargs={"_strict_response_validation": False}), ["", ""]
    # The client's type has no null finish_reason, which the API's own chunks hold.
    for chunk in lenient.completions.create(model="tiny", prompt=["abc", "xy"], temperature=0, stream=True):
        pieces[chunk.choices[0].index] += chunk.choices[0].text
    assert pieces == [first, second]


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_stop_string_ends_the_text_before_it(client, ask):
    options = {"seed": 3, "max_tokens": 30, "logprobs": True, "extra_body": {"top_k": 20}}
    text = whole(client, **options).choices[0].message.content
    for start in (0, 3, 6, 26):  # Some span two ticks.
        stop = text[start : start + 4]
        (choice,) = ask(client, stop=["never", stop], **options).choices
        assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")
        assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    (choice,) = ask(client, stop=text[-2:] + "never", **options).choices
    assert (choice.message.content, choice.finish_reason) == (text, "length")


@pytest.mark.parametrize(
    "options", [{"top_p": 0}, {"top_p": 1e-300}, {"temperature": 1e-300}, {"temperature": 1e-6}]
)
def test_extreme_settings_are_greedy(client, options):
    assert whole(client, **options).choices[0].message == whole(client, temperature=0).choices[0].message


def test_a_body_as_an_editor_saves_it_is_read(client):
    text = json.dumps(CHAT | {"max_tokens": 12.0, "temperature": 0, "stop": None}, indent="\t")
    answer = client.post(
        "/chat/completions", content=text.replace("\n", "\r\n").encode("utf-8-sig"), cast_to=ChatCompletion
    )
    assert answer.choices == whole(client, temperature=0).choices


def test_a_dialogue_prefills_only_what_is_new_and_answers_as_without_the_cache(client):
    def talk(client, messages):
        return whole(client, messages=messages, temperature=0)

    messages, held = [], 0
    for turn in range(5):
        messages.append({"role": "user", "content": [{"type": "text", "text": f"Turn {turn}"}]})
        answer = talk(client, messages)
        assert answer.usage.prompt_tokens_details.cached_tokens == held
        held = answer.usage.total_tokens - 1  # The last token was never fed.
        messages.append(answer.choices[0].message)
    afresh = talk(client, messages[:-1])
    assert afresh.usage.prompt_tokens_details.cached_tokens == 0
    assert afresh.choices[0].message == messages[-1]


def test_tool_calls_arrive_typed_and_their_results_go_on_from_the_cache(scripted):
    answer = whole(scripted, tools=TOOLS)
    (choice,) = answer.choices
    assert (calls(choice), choice.finish_reason) == ([ADD, ("undo", {})], "tool_calls")
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "Sure ☺.")
    results = [{"role": "tool", "tool_call_id": c.id, "content": "14"} for c in choice.message.tool_calls]
    after = whole(scripted, tools=TOOLS, messages=[*HELLO, choice.message, *results])
    assert after.usage.prompt_tokens_details.cached_tokens == answer.usage.total_tokens - 1


def test_streamed_tool_calls_add_up_and_can_be_sent_back(scripted):
    for choice in streamed(scripted, tools=TOOLS, n=2).choices:
        assert (calls(choice), choice.finish_reason) == ([ADD, ("undo", {})], "tool_calls")
        assert len({call.id for call in choice.message.tool_calls}) == 2
    assert whole(scripted, messages=[*HELLO, choice.message, *HELLO]).choices[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("options", "expected", "finish"),
    [
        ({"parallel_tool_calls": False}, [ADD], "tool_calls"),
        ({"tool_choice": {"type": "function", "function": {"name": "add"}}}, [ADD], "tool_calls"),
        ({"tool_choice": "required", "tools": TOOLS[:1]}, [ADD, ("undo", {})], "tool_calls"),
        ({"tool_choice": "none"}, [], "stop"),
        ({"max_tokens": 5}, [], "length"),
    ],
)
def test_the_caller_limits_the_calls(scripted, options, expected, finish):
    (choice,) = whole(scripted, **{"tools": TOOLS} | options).choices
    assert (calls(choice), choice.finish_reason) == (expected, finish)
    assert ("<tool_call><function=add>" in (choice.message.content or "")) == (not expected)


@pytest.mark.parametrize(
    ("options", "param", "code"),
    [
        ({"messages": []}, "messages", "invalid_value"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role", "invalid_value"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content",
            "invalid_value",
        ),
        ({"messages": [{"role": "user", "content": "x" * 501}]}, "messages", "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "x" * 10**5}]}, "messages", "context_length_exceeded"),
        ({"messages": HELLO * 16385}, "messages", "invalid_value"),
        ({"max_tokens": 2.5}, "max_tokens", "invalid_value"),
        ({"temperature": "hot"}, "temperature", "invalid_value"),
        ({"n": 10**6}, "n", "invalid_value"),
        ({"stop": ""}, "stop[0]", "invalid_value"),
        ({"top_logprobs": 2}, "top_logprobs", "invalid_value"),
        ({"tool_choice": "required"}, "tool_choice", "invalid_value"),
        ({"frequency_penalty": 1}, "frequency_penalty", "unsupported_parameter"),
        ({"temprature": 1}, "temprature", "unknown_parameter"),
    ],
)
def test_a_mistake_names_its_parameter(client, options, param, code):
    with pytest.raises(openai.BadRequestError) as caught:
        whole(client, stream=True, extra_body=options)
    error = caught.value
    assert (error.param, error.code, error.type) == (param, code, "invalid_request_error")


@pytest.mark.parametrize("prompt", ["", [], [-1], [[1], [120]], [1.5], None])
def test_a_prompt_must_be_text_or_the_models_tokens(client, prompt):
    with pytest.raises(openai.BadRequestError, match="prompt: "):
        client.completions.create(model="tiny", prompt=prompt)


def test_other_models_and_routes_are_not_found(client):
    with pytest.raises(openai.NotFoundError, match="'tiny' is"):
        whole(client, model="gpt-4")
    with pytest.raises(openai.NotFoundError, match="The routes are"):
        client.embeddings.create(model="tiny", input="a")
