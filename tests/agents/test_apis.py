"""The Responses and Messages APIs on a run's endpoint: the official clients, and a scripted engine."""

import concurrent.futures
import functools
import importlib.util
import json
import random
import sys

import anthropic
import openai
import pytest
from support import apis
from support.agents import roll_out, shared_tokenizer, source, trained_turns
from support.chats import tool

from mimo_jax import plugins
from mimo_jax.agents import endpoint
from mimo_jax.agents.config import AgentConfig
from mimo_jax.rl.types import ONLY_SOURCE
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.sources import Source
from mimo_jax.sandbox.load import SandboxConfig

GO = [{"role": "user", "content": "Go"}]
ASK = {"model": "any", "max_tokens": 999}
TOOLS = [tool("add", b="number", a="object", text="string"), tool("undo")]


def call(name, /, **arguments):
    written = "".join(f"<parameter={key}>{value}</parameter>" for key, value in arguments.items())
    return f"<tool_call><function={name}>{written}</function></tool_call>"


# The template would write each otherwise: with other spaces in JSON, text before calls, and empty reasoning.
REPLIES = [
    "<think>Hm \n</think>First " + call("add", b="2.0", a='{"z":1,"y":[1e2]}', text=" 007\n") + call("undo"),
    "<think>Again</think>" + call("add", text='"<&>"', b=1) + "and then",
    "\n" + call("undo"),
    "<think>So</think>Done",
]


@pytest.fixture
def play(tmp_path):
    """Runs `agent(address)` as one rollout, in which the policy gives these replies. Returns the sequence."""
    (tmp_path / "own.py").write_text("def function(base_url, api_key):\n    return agent(locals())\n")
    module = plugins.load_module(tmp_path / "own.py")

    def played(agent, replies, max_turns=20, **options):
        ended, left = concurrent.futures.Future(), iter(replies)

        def watched(address):  # The Agent Loop would take a failed assertion for the policy's fault.
            try:
                ended.set_result(agent(address))
            except BaseException as error:
                ended.set_exception(error)
            return 1

        module.agent, agents = watched, source(function=f"{tmp_path}/own.py:function", max_turns=max_turns)
        try:
            samples, engine = roll_out(agents, lambda *_: next(left), [{"prompt": "Go"}], **options)
        finally:
            ended.result(0)
        return samples[0].sequences[0], trained_turns(samples), sorted(engine.sampled)

    return played


def texts(sequence):
    return [shared_tokenizer().spell(context.tokens) for context in sequence.contexts]


def only_sealed(item):
    if item.type != "reasoning":
        return item
    return {"type": "reasoning", "id": item.id, "summary": [], "encrypted_content": item.encrypted_content}


def as_other_languages_hold(blocks):
    """With sorted keys, one type of number, and no blank text."""
    text = json.dumps([block.to_dict() for block in blocks], sort_keys=True)
    blocks = json.loads(text, parse_float=lambda number: int(float(number)))
    return [block for block in blocks if block.get("text", "x").strip()]


AGENTS = {
    "chat": apis.chat_agent,
    "responses": apis.responses_agent,
    "responses, streamed": functools.partial(apis.responses_agent, stream=True),
    "responses, chained": functools.partial(apis.responses_agent, stream=True, chained=True),
    "responses, sealed": functools.partial(apis.responses_agent, held=only_sealed),
    "responses, by reference": functools.partial(
        apis.responses_agent, held=lambda item: {"type": "item_reference", "id": item.id}
    ),
    "messages": apis.messages_agent,
    "messages, streamed": functools.partial(apis.messages_agent, stream=True),
    "messages, reshaped": functools.partial(apis.messages_agent, held=as_other_languages_hold),
}


@pytest.mark.parametrize("name", AGENTS)
def test_every_api_continues_one_context_of_exactly_the_sampled_tokens(play, name):
    calls = []

    def agent(address):
        assert AGENTS[name](address, [*GO], TOOLS, lambda *x: calls.append(x) or str(len(calls))) == "Done"

    sequence, trained, sampled = play(agent, REPLIES)
    assert trained == sampled and len(sampled) == 4
    first = {"b": 2.0, "a": {"z": 1, "y": [100.0]}, "text": " 007\n"}
    assert calls == [("add", first), ("undo", {}), ("add", {"text": '"<&>"', "b": 1}), ("undo", {})]
    results = [("1", "2"), ("3",), ("4",), ()]
    assert texts(sequence) == [
        f"<|system|><tools>{''.join(map(json.dumps, TOOLS))}</tools><|end|><|user|>user:Go<|end|>"
        + "".join(
            f"<|assistant|>{reply}<|end|>" + "".join(f"<|user|>tool:{x}<|end|>" for x in own)
            for reply, own in zip(REPLIES, results, strict=True)
        )
    ]


def test_random_replies_give_every_api_the_chats_contexts(play):
    rng = random.Random(0)
    bits = [
        "<think>",
        "</think>",
        "<tool_call>",
        " ",
        "\n",
        "a",
        '"',
        call("add", b=0.5),
        call("other", x="[1]"),
    ]
    replies = ["".join(rng.choices(bits, k=rng.randrange(6))) for _ in range(15)]
    replies = [f"<think>{x}</think>{y}{call('undo')}{x}" for x, y in zip(replies, replies[::-1], strict=True)]

    def contexts(name):
        return texts(play(lambda at: AGENTS[name](at, [*GO], TOOLS, lambda *_: "ok"), [*replies, "Done"])[0])

    (expected,) = contexts("chat")
    assert expected.count("<|assistant|>") > 10
    assert contexts("responses, sealed") == contexts("messages, streamed") == [expected]


@pytest.mark.parametrize(
    "held",
    [
        lambda blocks: blocks[1:],
        lambda blocks: [*blocks[:-1], blocks[-1].to_dict() | {"input": {"b": 3}}],
        lambda blocks: [blocks[0], {"type": "text", "text": "Other"}, blocks[-1]],
    ],
)
def test_a_reply_that_the_agent_changed_opens_a_new_context(play, held):
    sequence, trained, sampled = play(
        lambda address: apis.messages_agent(address, [*GO], TOOLS, lambda *_: "", held=held),
        ["<think>Hm</think>Text" + call("add", b=2), "Done"],
    )
    assert len(sequence.contexts) == 2 and trained == sampled


@pytest.mark.parametrize("stream", [False, True])
def test_custom_tools_and_namespaces_come_back_as_they_were_sampled(play, stream):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "PATTERN"}
    inner = {"type": "function", "name": "list", "parameters": {}}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "files", "description": "ABOUT", "tools": [inner]},
    ]

    def agent(address):
        with apis.openai_client(**address) as client:
            good, bad, listed = output = apis.respond(client, stream, model="m", input=GO, tools=tools).output
            assert (good.type, good.name, good.input) == ("custom_tool_call", "patch", '{"a":\n1}')
            assert (bad.type, bad.input) == ("custom_tool_call", '{"text": "x"}')
            assert (listed.type, listed.namespace, listed.name) == ("function_call", "files", "list")
            results = [{"type": f"{x.type}_output", "call_id": x.call_id, "output": "ok"} for x in output]
            apis.respond(client, stream, model="m", input=[*GO, *output, *results], tools=tools)

    reply = call("patch", input='{"a":\n1}') + call("patch", text="x") + call("files.list")
    (text,) = texts(play(agent, [reply, "Done"])[0])
    assert "PATTERN" in text and "ABOUT" in text


@pytest.mark.parametrize("stream", [False, True])
def test_a_prefill_a_stop_sequence_and_an_empty_reply_stay_in_one_context(play, stream):
    def agent(address):
        history = [*GO, {"role": "assistant", "content": "It is"}]
        with apis.anthropic_client(**address) as client:
            for expected in [(" 4", "stop_sequence", "!"), ("", "end_turn", None), ("Bye", "end_turn", None)]:
                reply = apis.message(client, stream, messages=history, stop_sequences=["!"], **ASK)
                assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == expected
                history += [{"role": "assistant", "content": reply.content}, *GO]

    sequence, *_ = play(agent, [" 4! Or 5", "", "Bye"])
    (text,) = texts(sequence)
    assert [shared_tokenizer().spell(x.tokens) for x in sequence.generated] == [
        " 4!",
        "<|end|>",
        "Bye<|end|>",
    ]
    turns = ["<think></think>It is 4!", "", "Bye"]
    assert text == "".join(f"<|user|>user:Go<|end|><|assistant|>{turn}<|end|>" for turn in turns)


def test_counting_takes_no_turn_and_agrees_with_the_usage(play):
    def agent(address):
        with apis.anthropic_client(**address) as claude, apis.openai_client(**address) as gpt:
            count = functools.partial(claude.messages.count_tokens, model="m")
            reply = claude.messages.create(messages=GO, **ASK)
            history = [*GO, {"role": "assistant", "content": reply.content[0].text}, *GO]
            counted = count(messages=history).input_tokens
            assert gpt.responses.input_tokens.count(input=history).input_tokens == counted
            assert gpt.responses.create(model="m", input=history).usage.input_tokens == counted
            assert count(messages=[{"role": "user", "content": "x" * 300}]).input_tokens == 308
            with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
                count(messages=[{"role": "user", "content": "x" * 3000}])

    sequence, *_ = play(agent, ["Hi", "Hi"], max_turns=2, limit=100)
    assert sequence.scores["agent/out_of_budget"] == 0


def test_budgets_and_keys_are_refused_in_each_apis_format(play):
    def agent(address):
        with apis.anthropic_client(**address) as claude, apis.openai_client(**address) as gpt:
            long = [{"role": "user", "content": "x" * 200}]
            with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
                claude.messages.create(messages=long, **ASK)
            with pytest.raises(openai.BadRequestError) as caught:
                gpt.responses.create(input=long)
            assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
            id = gpt.responses.create(input=GO).id
            with pytest.raises(anthropic.BadRequestError, match="has had its 1 turns"):
                claude.messages.create(messages=GO, **ASK)
            with pytest.raises(anthropic.AuthenticationError):
                claude.copy(api_key="other").messages.count_tokens(model="m", messages=GO)
            with pytest.raises(openai.AuthenticationError):
                gpt.copy(api_key="other").responses.retrieve(id)
            assert [model.id for model in claude.models.list()] == ["policy"]

    sequence, *_ = play(agent, ["Hi"], max_turns=1, limit=100)
    assert sequence.scores["agent/out_of_budget"] == 1


def test_a_rollouts_stored_responses_are_bounded_and_its_own(play, monkeypatch):
    ids = []

    def agent(address):
        with apis.openai_client(**address) as client:
            for anothers in ids:
                with pytest.raises(openai.NotFoundError):
                    client.responses.retrieve(anothers)
            ids.extend(client.responses.create(input="x" * 1000).id for _ in range(4))
            assert client.responses.retrieve(ids[-1]).output_text == "Hi"
            for gone in ids[:-2]:
                with pytest.raises(openai.BadRequestError, match=r"Previous response .* not found"):
                    client.responses.create(input=GO, previous_response_id=gone)

    monkeypatch.setattr(endpoint, "_STORED_BYTES", 5000)
    play(agent, ["Hi"] * 4)
    play(agent, ["Hi"] * 4)


@pytest.mark.slow
def test_both_clients_find_the_endpoint_from_the_sandbox_by_their_own_variables(sandboxes):
    program = """
import anthropic, json, openai
go = [{"role": "user", "content": "Go"}]
first = anthropic.Anthropic().messages.create(model="m", max_tokens=9, messages=go).content[0].text
print(json.dumps({"answer": first + openai.OpenAI().responses.create(input=go).output_text}))"""
    if sys.prefix == sys.base_prefix or not importlib.util.find_spec("anthropic").origin.startswith(
        sys.prefix
    ):
        pytest.skip("the clients are not in a virtual environment that the sandbox could mount")
    agent = AgentConfig(command=f"{sys.prefix}/bin/python -c '{program}'")
    config = SourceConfig(agent=agent, reward="exact", sandbox=SandboxConfig(mounts=(sys.prefix,)))
    (sample,), _ = roll_out(
        Source(ONLY_SOURCE, config), lambda *_: "Hi", [{"prompt": "Go", "answer": "HiHi"}]
    )
    assert sample.sequences[0].reward == 1
