"""Agents on the official clients, which check every body and event against their own types."""

import json

import anthropic
import openai

STRICT = {"max_retries": 0, "timeout": 300, "_strict_response_validation": True}


def openai_client(base_url, api_key="none", **_):
    return openai.OpenAI(base_url=base_url, api_key=api_key, **STRICT)


def anthropic_client(base_url, api_key="none", **_):
    return anthropic.Anthropic(base_url=base_url, api_key=api_key, **STRICT)


def as_response_tool(tool):
    return {"type": "function", "strict": True, **tool["function"]}


def as_message_tool(tool):
    function = dict(tool["function"])
    return {"input_schema": function.pop("parameters"), **function}


def respond(client, stream=False, **request):
    if not stream:
        return client.responses.create(**request)
    with client.responses.stream(**request) as events:
        return events.get_final_response()


def message(client, stream=False, **request):
    if not stream:
        return client.messages.create(**request)
    with client.messages.stream(**request) as events:
        return events.get_final_message()


# Each agent plays until a reply has no call. `run(name, arguments)` gives a call's result, and `held`
# reshapes what the agent keeps of a reply.


def chat_agent(address, messages, tools, run):
    with openai_client(**address) as client:
        while True:
            reply = (
                client.chat.completions.create(model="any", messages=messages, tools=tools).choices[0].message
            )
            if not reply.tool_calls:
                return reply.content
            messages.append(reply)
            for call in reply.tool_calls:
                result = run(call.function.name, json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def responses_agent(address, messages, tools, run, stream=False, chained=False, held=lambda item: item):
    request = {"model": "any", "tools": [*map(as_response_tool, tools)], "input": messages}
    with openai_client(**address) as client:
        while True:
            response = respond(client, stream, include=["reasoning.encrypted_content"], **request)
            results = [
                {
                    "type": "function_call_output",
                    "call_id": x.call_id,
                    "output": run(x.name, json.loads(x.arguments)),
                }
                for x in response.output
                if x.type == "function_call"
            ]
            if not results:
                return response.output_text
            if chained:
                request |= {"previous_response_id": response.id, "input": results}
            else:
                request["input"] += [*map(held, response.output), *results]


def messages_agent(address, messages, tools, run, stream=False, held=lambda blocks: blocks):
    request = {"model": "any", "tools": [*map(as_message_tool, tools)], "max_tokens": 128_000}
    with anthropic_client(**address) as client:
        while True:
            reply = message(client, stream, messages=messages, **request)
            if reply.stop_reason != "tool_use":
                return reply.content[-1].text
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": run(block.name, block.input)}
                for block in reply.content
                if block.type == "tool_use"
            ]
            messages += [
                {"role": "assistant", "content": held(reply.content)},
                {"role": "user", "content": results},
            ]
