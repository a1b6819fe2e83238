"""One episode's running mock software. A policy's values reach SQL only as bound parameters."""

import dataclasses
import json
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from mimo_jax.agents.tools import Tool, ToolError
from mimo_jax.data.tool_calls import strict_json
from mimo_jax.envs.general.database import Database, SqlError, fetch
from mimo_jax.envs.general.programs import Operation, Program

_MAX_RESULT_BYTES = 64 << 10


class Toolbox:
    """Tools that take one call at a time, until they are stopped."""

    programs: Sequence[Program] = ()  # Those that can be run as commands.

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = tuple(map(self._in_turn, tools))
        self._lock, self._running = threading.Lock(), True

    def call(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Calls one of `tools` by name. Raises ToolError if the call is refused."""
        tool = next(tool for tool in self.tools if tool.name == name)
        tool.check(arguments)
        return tool.function(**arguments)

    def stop(self) -> None:
        """Waits for the call under way and refuses later ones, so that the state can be graded."""
        with self._lock:
            self._running = False

    def _in_turn(self, tool: Tool) -> Tool:
        def call(**arguments: Any) -> str:
            with self._lock:
                if not self._running:
                    raise ToolError("the task is over")
                return tool.function(**arguments)

        return dataclasses.replace(tool, function=call)


class Software(Toolbox):
    def __init__(self, programs: Sequence[Program], database: Database) -> None:
        super().__init__([_tool(each, database) for program in programs for each in program.operations])
        self.programs = programs


def _tool(operation: Operation, database: Database) -> Tool:
    def call(**arguments: Any) -> str:
        try:
            return _perform(operation, _bound(operation, arguments), database)
        except SqlError as error:
            raise ToolError(str(error)) from None

    return Tool(operation.name, operation.description, operation.parameters, call)


def _bound(operation: Operation, arguments: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, declared in operation.parameters["properties"].items():
        value = arguments.get(name, declared.get("default"))
        if name in arguments and value not in declared.get("enum", [value]):
            raise ToolError(f"{name} must be one of {', '.join(map(str, declared['enum']))}")
        try:
            encoded = strict_json(value).decode()
        except (ValueError, RecursionError):
            raise ToolError(f"{name} is not a valid {declared['type']}") from None
        values[name] = encoded if isinstance(value, list) else value  # For json_each.
    return values


def _perform(operation: Operation, values: Mapping[str, Any], database: Database) -> str:
    with database.transaction("write") as cursor:
        for refusal in operation.refusals:
            if (cursor.execute(refusal.query, values).fetchone() is not None) == refusal.if_found:
                raise ToolError(_filled(refusal.message, values))
        for statement in operation.statements:
            rows = fetch(cursor.execute(statement, values), _MAX_RESULT_BYTES)
        if cursor.description is None:
            return _filled("ok" if operation.reply is None else operation.reply, values)
        records = [dict(zip((column[0] for column in cursor.description), row, strict=True)) for row in rows]
        if not records and (operation.reply is not None or operation.result != "rows"):
            raise ToolError("not found")
        if operation.reply is not None:
            return _filled(operation.reply, {**values, **records[0]})
        if operation.result == "value":
            return as_text(rows[0][0])
        return as_text(records if operation.result == "rows" else records[0])


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=bytes.hex)


def _filled(template: str, values: Mapping[str, Any]) -> str:
    """Fills in `{name}`. `str.format` would let a task file reach the attributes of objects."""
    return re.sub(r"\{(\w+)\}", lambda name: as_text(values.get(name[1], name[0])), template)
