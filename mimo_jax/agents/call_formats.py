"""How a harness offers tools, reads calls and gives results: through the API, or in the turns' text."""

import abc
import ast
import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mimo_jax.agents.chat import assistant_message
from mimo_jax.agents.results import Result, pieces
from mimo_jax.agents.tools import Tool, ToolError, check_arguments
from mimo_jax.data.media.parts import marked
from mimo_jax.data.replies import Markup, ReplyParser
from mimo_jax.data.tool_calls import CLOSE, OPEN, Schemas, ToolCall, strict_json
from mimo_jax.rl.types import Message


class Attempt(NamedTuple):
    """What a reply did with the tools that it was offered."""

    calls: Sequence[ToolCall] = ()  # The calls that could be parsed.
    unknown: bool = False  # Whether one names a tool that was not offered.
    malformed: bool = False  # Whether one could not be read, or has arguments that its tool does not take.


Reader = Callable[[Message], Attempt]


class CallFormat:
    """The native format: the API's `tools` and `tool_calls`, which the model's chat template renders."""

    def offer(self, tools: Sequence[Tool]) -> tuple[str, list[dict[str, Any]]]:
        """Returns the text to add to the system prompt, and the request's `tools`."""
        return "", [tool.schema for tool in tools]

    def attempt(self, reply: Message, schemas: Schemas) -> Attempt:
        """Classifies the reply's calls for the penalties. If no tool is offered, nothing counts as a call."""
        calls, unreadable = self.parse(reply, schemas) if schemas else ([], False)
        known = [call for call in calls if call.name in schemas]
        misfit = not all(_fits(call, schemas[call.name]) for call in known)
        return Attempt(calls, len(known) < len(calls), unreadable or misfit)

    def parse(self, reply: Message, schemas: Schemas) -> tuple[list[ToolCall], bool]:
        """Returns the reply's calls, and whether it also attempts one that cannot be parsed."""
        listed = reply.get("tool_calls") or ()
        calls = [ToolCall(c["function"]["name"], c["function"]["arguments"], c.get("id")) for c in listed]
        return calls, OPEN in (reply.get("content") or "")

    def write(self, call: ToolCall) -> Message:
        return assistant_message(calls=[dataclasses.replace(call, id=call.id or "call00000")])

    def results(self, calls: Sequence[ToolCall], results: Sequence[Result]) -> list[Message]:
        pairs = zip(calls, results, strict=True)
        return [{"role": "tool", "tool_call_id": call.id, **marked(pieces(result))} for call, result in pairs]


def _fits(call: ToolCall, parameters: Mapping[str, Any]) -> bool:
    try:
        check_arguments(call.name, parameters, call.arguments)
    except ToolError:
        return False
    return True


class _InText(CallFormat, abc.ABC):
    @abc.abstractmethod
    def spell(self, call: ToolCall) -> str: ...

    def offer(self, tools: Sequence[Tool]) -> tuple[str, list[dict[str, Any]]]:
        listing = "\n".join(f"{_signature(tool)}: {tool.description}" for tool in tools)
        return f"Tools:\n{listing}\nCall one like this:\n{self.spell(ToolCall('NAME', {'KEY': 'VALUE'}))}", []

    def parse(self, reply: Message, schemas: Schemas) -> tuple[list[ToolCall], bool]:
        parsed = ReplyParser(Markup(), schemas).feed(reply.get("content") or "", final=True)
        return parsed.calls, OPEN in parsed.content

    def write(self, call: ToolCall) -> Message:
        return assistant_message(self.spell(call))

    def results(self, calls: Sequence[ToolCall], results: Sequence[Result]) -> list[Message]:
        tagged = [piece for result in results for piece in ("\n", "<result>", *pieces(result), "</result>")]
        return [{"role": "user", **marked(tagged[1:])}]


def _signature(tool: Tool) -> str:
    required = tool.parameters.get("required", ())
    parameters = (
        f"{name}{'' if name in required else '?'}: {schema.get('type', 'any')}"
        + (f" ({schema['description']})" if "description" in schema else "")
        for name, schema in tool.parameters.get("properties", {}).items()
    )
    return f"{tool.name}({', '.join(parameters)})"


class _Xml(_InText):
    """MiMo's format, with a tag for the function and one for each parameter."""

    def spell(self, call: ToolCall) -> str:
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in call.arguments.items()}
        parameters = "".join(f"<parameter={key}>{value}</parameter>" for key, value in values.items())
        return f"{OPEN}<function={call.name}>{parameters}</function>{CLOSE}"


class _Json(_InText):
    """Qwen's format, a JSON object between the tags of a call."""

    def spell(self, call: ToolCall) -> str:
        text = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        return f"{OPEN}\n{text}\n{CLOSE}"


class _Fenced(_InText):
    """A Python call with literal arguments, in a code block. It is parsed, never run."""

    _BLOCK = re.compile(r"^```call\n(.*?)(?:\n```$|\Z)", re.DOTALL | re.MULTILINE)

    def spell(self, call: ToolCall) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in call.arguments.items())
        return f"```call\n{call.name}({arguments})\n```"

    def parse(self, reply: Message, schemas: Schemas) -> tuple[list[ToolCall], bool]:
        try:
            return [self._call(text) for text in self._BLOCK.findall(reply.get("content") or "")], False
        except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
            return [], True

    def _call(self, text: str) -> ToolCall:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Call(ast.Name(name), [], keywords) if all(keyword.arg for keyword in keywords):
                arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
                return ToolCall(name, json.loads(strict_json(arguments)))  # A tool takes only JSON's values.
        raise ValueError("not a call with named arguments")


CALL_FORMATS = {"native": CallFormat(), "xml": _Xml(), "json": _Json(), "fenced": _Fenced()}
