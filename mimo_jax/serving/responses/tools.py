"""The tools of the Responses API, as the plain functions that chat templates know."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import Field

from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.serving.bodies import MAX_TOOLS
from mimo_jax.serving.translation import Item, each
from mimo_jax.serving.wire import Json, arguments_of, id_of

# A custom tool takes free text, which the model gives as the function's one argument.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
# It ends the id of a custom tool's call that had other arguments. Their JSON then stands as the text.
_AS_JSON = "-json"


class _Function(Item):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Format(Item):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class _Custom(Item):
    name: str
    description: str = ""
    format: _Format = _Format(type="text")


class _Namespace(Item):
    name: str = Field(max_length=128)  # Each of its tools repeats it.
    description: str = ""
    tools: list[Any] = Field(max_length=MAX_TOOLS)


_CALLABLE: dict[str, type[Item]] = {"function": _Function, "custom": _Custom}


class Offered(NamedTuple):
    name: str
    namespace: str | None
    is_custom: bool
    description: str | None
    parameters: Json | None
    place: str


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def offered_tools(tools: Sequence[Any], place: str, within: _Namespace | None = None) -> Iterator[Offered]:
    """Built-in tools are refused, since their definitions and their code are OpenAI's."""
    namespace, about = (within.name, within.description) if within else (None, "")
    for number, (tool, at) in enumerate(
        each(tools, place, _CALLABLE if within else _CALLABLE | {"namespace": _Namespace})
    ):
        shared = "" if number else about  # A namespace's description stands once, with its first tool.
        match tool:
            case _Namespace():
                yield from offered_tools(tool.tools, f"{at}.tools", tool)
            case _Function():
                yield Offered(
                    tool.name, namespace, False, _joined(shared, tool.description), tool.parameters, at
                )
            case _Custom(format=form):
                grammar = (
                    form.definition
                    and f"The input must follow this {form.syntax} grammar:\n{form.definition}"
                )
                yield Offered(
                    tool.name, namespace, True, _joined(shared, tool.description, grammar), _FREE_TEXT, at
                )


def _joined(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None


def call_item(call: ToolCall, tool: Offered | None) -> Json:
    """A call as an output item, without its `id`. A tool that was not offered counts as a function."""
    item: Json = {"call_id": id_of(call), "name": tool.name if tool else call.name}
    if tool and tool.namespace:
        item["namespace"] = tool.namespace
    if not (tool and tool.is_custom):
        return item | {"type": "function_call", "arguments": arguments_of(call)}
    if call.arguments.keys() == {"input"} and isinstance(call.arguments["input"], str):
        return item | {"type": "custom_tool_call", "input": call.arguments["input"]}
    return item | {
        "type": "custom_tool_call",
        "input": arguments_of(call),
        "call_id": item["call_id"] + _AS_JSON,
    }


def custom_arguments(call_id: str, text: str) -> str:
    """The inverse of `call_item`, for a custom tool."""
    return text if call_id.endswith(_AS_JSON) else json.dumps({"input": text})


def own_id(call_id: str) -> str:
    return call_id.removesuffix(_AS_JSON)
