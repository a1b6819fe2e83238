"""Offers the mock software as commands, `bin/PROGRAM OPERATION --name=value`, which the host parses."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from mimo_jax.agents.tools import ToolError
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs.general.programs import Operation, Program
from mimo_jax.envs.general.software import Toolbox, as_text
from mimo_jax.errors import suggest

_HELP = (["--help"], ["-h"], ["help"])


def run_command(software: Toolbox, words: Sequence[str]) -> tuple[int, str]:
    """Runs one command line, and returns its exit status and its output."""
    try:
        program = _named(software.programs, words[0], "program")
        if list(words[1:]) in ([], *_HELP):
            return 0, _program_help(program)
        operation = _named(program.operations, words[1], "operation")
        if list(words[2:]) in _HELP:
            return 0, _operation_help(program, operation)
        return 0, software.call(operation.name, _arguments(operation, words[2:]))
    except ToolError as error:
        return 1, f"Error: {error}"


def command_of(programs: Sequence[Program], call: ToolCall) -> str:
    [program] = [p.name for p in programs if any(operation.name == call.name for operation in p.operations)]
    flags = [f"--{name}={as_text(value)}" for name, value in call.arguments.items()]
    return shlex.join([f"bin/{program}", call.name, *flags])


def _named(things: Sequence[Any], name: str, kind: str) -> Any:
    by_name = {thing.name: thing for thing in things}
    if name not in by_name:
        raise ToolError(f"there is no {kind} {name:.60}; {suggest(name[:60], by_name)}")
    return by_name[name]


def _arguments(operation: Operation, words: Sequence[str]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    properties, rest = operation.parameters["properties"], iter(words)
    for word in rest:
        if not word.startswith("--"):
            raise ToolError(f"write each argument as --name=value, not as {word:.60}")
        name, equals, value = word[2:].partition("=")
        name, text = name.replace("-", "_"), value if equals else next(rest, None)
        if text is None or name in arguments:
            raise ToolError(f"--{name:.60} needs exactly one value")
        arguments[name] = _typed(text, properties.get(name, {"type": "string"}))
    return arguments


def _typed(text: str, declared: Mapping[str, Any]) -> Any:
    """A value that does not parse stays text, for the operation to refuse."""
    try:
        return text if declared["type"] == "string" else json.loads(text)
    except (ValueError, RecursionError):
        return text


def _program_help(program: Program) -> str:
    operations = [_operation_help(program, operation) for operation in program.operations]
    return "\n".join(filter(None, [program.description, *operations]))


def _operation_help(program: Program, operation: Operation) -> str:
    flags, notes = [], [operation.description]
    for name, declared in operation.parameters["properties"].items():
        kind = "JSON_ARRAY" if declared["type"] == "array" else declared["type"].upper()
        flag = f"--{name}={'|'.join(map(as_text, declared.get('enum', [kind])))}"
        flags.append(flag if name in operation.parameters["required"] else f"[{flag}]")
        default = f"(by default {as_text(declared['default'])})" if "default" in declared else ""
        if note := f"{declared.get('description', '')} {default}".strip():
            notes.append(f"--{name}: {note}")
    return "\n    ".join([" ".join([f"bin/{program.name}", operation.name, *flags]), *notes])
