"""Reads what a model writes between `<tool_call>` and `</tool_call>`: MiMo's XML, or Qwen's JSON.

A string argument arrives exactly as it was written: nothing is trimmed, unescaped or retyped.
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from mimo_jax.data.rows import check_value
from mimo_jax.errors import UserError

OPEN, CLOSE = "<tool_call>", "</tool_call>"
Schemas = Mapping[str, Mapping[str, Any]]  # The JSON Schema of each function's parameters, by its name.

_FUNCTION = re.compile(r"\s*<function=([^<>\s]+)>(\s*)")
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>")
# Only what follows tells the tag from the same letters in a value.
_VALUE_END = re.compile(r"</parameter>\s*(?=<parameter=[^<>\n]+>|</function>\s*\Z)")
_MAX_DEPTH = 63  # Of arguments. Clients, templates and the stored rollouts all recurse through them.
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """One call of a tool: its `name`, its `arguments` by parameter, and an `id` that equality ignores."""

    name: str
    arguments: dict[str, Any]
    id: str | None = dataclasses.field(default=None, compare=False)


class Unfinished(ValueError):
    """The text ends inside an argument, so a `</tool_call>` there is part of that argument."""


def parse_calls(text: str, schemas: Schemas, padded: bool = True) -> list[ToolCall]:
    """The calls in the text between the tags: one, unless it is a JSON list. Raises ValueError.

    Args:
      schemas: XML does not say which values are strings; these do.
      padded: Whether XML that has a line for each tag also puts each value on lines of its own.
    """
    if function := _FUNCTION.match(text):
        return [_xml_call(text, function, schemas.get(function[1], {}), padded and "\n" in function[2])]
    try:
        parsed = _loads(text)
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string"):
            raise Unfinished from error
        raise
    return [_json_call(call) for call in (parsed if isinstance(parsed, list) and parsed else [parsed])]


def _xml_call(text: str, function: re.Match[str], schema: Mapping[str, Any], padded: bool) -> ToolCall:
    arguments, place = {}, function.end()
    properties = schema.get("properties")
    while parameter := _PARAMETER.match(text, place):
        if not (end := _VALUE_END.search(text, parameter.end())):
            raise Unfinished
        name, value, place = parameter[1], text[parameter.end() : end.start()], end.end()
        if padded and len(value) > 1 and value[0] == value[-1] == "\n":
            value = value[1:-1]
        declared = isinstance(properties, Mapping) and name in properties
        arguments[name] = _typed(value, _types(properties[name], schema)) if declared else value  # type: ignore[index]
    if text[place:].rstrip() != "</function>":
        raise ValueError("the function is not closed")
    return ToolCall(function[1], arguments)


def _json_call(call: Any) -> ToolCall:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        raise ValueError("the call has no name")
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = _loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return ToolCall(call["name"], arguments)


def strict_json(value: Any) -> bytes:
    """JSON in UTF-8. Raises ValueError for NaN, an infinity or half a surrogate pair."""
    return json.dumps(value, allow_nan=False, ensure_ascii=False).encode()


def _loads(text: str) -> Any:
    try:
        value = json.loads(text, strict=False)  # Models write real newlines in strings.
        strict_json(value)
        return check_value(value, "a call", _MAX_DEPTH)
    except (RecursionError, UserError) as error:
        raise ValueError("nested too deeply") from error


def _types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema admits; none if it does not say. A user's schema may loop."""
    found: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        if not isinstance(schema := pending.pop(), Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        found |= {name for name in _listed(schema.get("type", [])) if isinstance(name, str)}
        values = [schema["const"]] if "const" in schema else _listed(schema.get("enum", []))
        found |= {_JSON_TYPES.get(type(value), "object") for value in values}
        pending += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(key, []))]
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
            _, section, name = schema["$ref"].split("/")
            pending.append(root[section][name])
    return found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _typed(text: str, types: set[str]) -> Any:
    """A value that does not parse stays text, for the tool to refuse."""
    if "string" in types:
        return None if text == "null" and "null" in types else text
    try:
        return _loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except ValueError:
        return text
