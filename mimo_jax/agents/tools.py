"""A tool: a function that a model may call, and its schema."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mimo_jax.agents.results import Result, result_of
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.errors import UserError

_JSON_TYPES: dict[Any, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
}
_PYTHON_TYPES = {name: (kind,) for kind, name in _JSON_TYPES.items()} | {"number": (int, float)}


class ToolError(Exception):
    """The model's mistake. It reads the message as the tool's result."""


@dataclasses.dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]  # A JSON Schema.
    function: Callable[..., Any]  # Of the arguments by name. It may block, and may return content parts.

    @property
    def schema(self) -> dict[str, Any]:
        """As the OpenAI API has it."""
        function = {"name": self.name, "description": self.description, "parameters": dict(self.parameters)}
        return {"type": "function", "function": function}

    def check(self, arguments: Mapping[str, Any]) -> None:
        check_arguments(self.name, self.parameters, arguments)


def check_arguments(tool: str, parameters: Any, arguments: Mapping[str, Any]) -> None:
    """Raises ToolError for a missing or unknown argument, or one of the wrong type.

    The schema may be an agent's own, so what is not understood of it is passed over.
    """
    parameters = _mapping(parameters)
    properties, required = _mapping(parameters.get("properties")), parameters.get("required")
    for name in required if isinstance(required, list | tuple) else ():
        if isinstance(name, str) and name not in arguments:
            raise ToolError(f"{tool} needs the argument {name}")
    for name, value in arguments.items():
        if name not in properties and parameters.get("additionalProperties", False) is False:
            raise ToolError(f"{tool} has no argument {name:.60}")
        kind = _mapping(properties.get(name)).get("type")
        if isinstance(kind, str) and type(value) not in _PYTHON_TYPES.get(kind, (type(value),)):
            raise ToolError(f"{name} must be of type {kind}")


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def tool(function: Callable[..., Any]) -> Tool:
    """From a function's name, docstring and annotations. Parameters without one are strings."""
    hints, properties, required = typing.get_type_hints(function), {}, []
    for name, parameter in inspect.signature(function).parameters.items():
        hint = hints.get(name, str)
        if type(None) in typing.get_args(hint):
            hint = typing.get_args(hint)[0]
        if (kind := _JSON_TYPES.get(typing.get_origin(hint) or hint)) is None:
            known = ", ".join(kind.__name__ for kind in _JSON_TYPES)
            raise UserError(f"the tool {function.__name__} takes {name} as {hint}; use one of {known}")
        properties[name] = {"type": kind}
        if parameter.default is parameter.empty:
            required.append(name)
    parameters = {"type": "object", "properties": properties, "required": required}
    return Tool(function.__name__, inspect.getdoc(function) or "", parameters, function)


def call_tool(tools: Sequence[Tool], call: ToolCall) -> Result:
    """What the model reads. Any exception but ToolError is the environment's fault, and is passed on."""
    try:
        if (found := next((tool for tool in tools if tool.name == call.name), None)) is None:
            raise ToolError(f"there is no tool {call.name:.60}")
        found.check(call.arguments)
        return result_of(found.function(**call.arguments), found.name)
    except ToolError as error:
        return f"Error: {error}"
