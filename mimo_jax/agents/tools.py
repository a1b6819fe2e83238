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
PYTHON_TYPES = {name: (kind,) for kind, name in _JSON_TYPES.items()} | {"number": (int, float)}


class ToolError(Exception):
    """Raise it in a tool when the model has made a mistake. The model reads the message as the result."""


@dataclasses.dataclass(frozen=True)
class Tool:
    """A function that the model may call. `tool` builds one from an annotated function.

    Args:
      name: The name by which the model calls it.
      description: What the model is told that it does.
      parameters: A JSON Schema of the object that holds its arguments.
      function: Takes the arguments by name, and may block. It returns text or OpenAI content parts (any
        other value is passed to `str`), and raises `ToolError` for the model's mistakes.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    function: Callable[..., Any]

    @property
    def schema(self) -> dict[str, Any]:
        """The tool's entry for `tools` in a request to the OpenAI API."""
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
        if isinstance(kind, str) and type(value) not in PYTHON_TYPES.get(kind, (type(value),)):
            raise ToolError(f"{name} must be of type {kind}")


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def tool(function: Callable[..., Any]) -> Tool:
    """Makes a tool of a function.

    Args:
      function: The model sees its name, docstring and parameters. A parameter without an annotation is a
        string, and one with a default is optional.

    Returns:
      The tool, for an `Episode`.

    Raises:
      UserError: If a parameter's type is not str, int, float, bool, list or dict, or one of those or None.
    """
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
    """Runs a call, and returns what the model reads. Any exception but ToolError is passed on."""
    try:
        if (found := next((tool for tool in tools if tool.name == call.name), None)) is None:
            raise ToolError(f"there is no tool {call.name:.60}")
        found.check(call.arguments)
        return result_of(found.function(**call.arguments), found.name)
    except ToolError as error:
        return f"Error: {error}"
