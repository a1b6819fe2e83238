"""Mock programs, defined as data: tables, and operations in parameterised SQL."""

import contextlib
import dataclasses
import re
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mimo_jax.agents.tools import PYTHON_TYPES
from mimo_jax.envs.fields import Fields, checked_name
from mimo_jax.envs.general.database import Database, Record, blamed_on, checked_sql, quoted
from mimo_jax.errors import UserError

PROGRAM_KEYS = ("name", "description", "schema", "rows", "operations")
_OPERATION_KEYS = ("name", "description", "parameters", "errors", "sql", "result", "reply")
_PARAMETER_KEYS = ("type", "description", "enum", "default", "optional")
_TYPES = ("string", "integer", "number", "boolean", "array")


@dataclasses.dataclass(frozen=True)
class Refusal:
    """An error message, given if the query finds a row (`if_found`) or if it finds none (otherwise)."""

    query: str
    if_found: bool
    message: str


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str
    description: str
    parameters: Mapping[str, Any]  # A JSON Schema.
    refusals: tuple[Refusal, ...]
    statements: tuple[str, ...]
    result: str  # How the last statement's rows are shown: "rows", "row" or "value".
    reply: str | None  # A template that is shown instead of the rows.


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    description: str
    schema: tuple[str, ...]
    rows: Mapping[str, Sequence[Record]]
    operations: tuple[Operation, ...]


def read_program(fields: Fields) -> Program:
    tables = Fields(fields.get("rows", dict, {}), f"{fields.where}: rows", None)
    return Program(
        name=checked_name(fields.get("name", str), fields.where),
        description=fields.get("description", str, ""),
        schema=tuple(checked_sql(sql, fields.where) for sql in fields.texts("schema", ())),
        rows={table: [row.values for row in tables.objects(table, None)] for table in tables.values},
        operations=tuple(map(_operation, fields.objects("operations", _OPERATION_KEYS))),
    )


def _operation(fields: Fields) -> Operation:
    properties, required = {}, []
    for name, declared in fields.get("parameters", dict, {}).items():
        where = f"{fields.where}: parameter {checked_name(name, fields.where)}"
        declared = {"type": declared} if isinstance(declared, str) else declared
        parameter = Fields(declared, where, _PARAMETER_KEYS)
        properties[name] = _property(parameter)
        if "default" not in parameter and not parameter.get("optional", bool, False):
            required.append(name)
    refusals = []
    for error in fields.objects("errors", ("if", "unless", "message")):
        key = error.one_of("if", "unless")
        query = checked_sql(error.get(key, str), error.where)
        refusals.append(Refusal(query, key == "if", error.get("message", str)))
    if not (statements := tuple(checked_sql(sql, fields.where) for sql in fields.texts("sql"))):
        raise UserError(f"{fields.where}: 'sql' is empty; give a statement")
    return Operation(
        name=checked_name(fields.get("name", str), fields.where),
        description=fields.get("description", str),
        parameters={"type": "object", "properties": properties, "required": required},
        refusals=tuple(refusals),
        statements=statements,
        result=fields.choice("result", ("rows", "row", "value"), "rows"),
        reply=fields.get("reply", str, None),
    )


def _property(fields: Fields) -> dict[str, Any]:
    kind = fields.choice("type", _TYPES)
    for key, wanted in (("description", str), ("enum", list), ("default", PYTHON_TYPES[kind])):
        fields.get(key, wanted, None)
    items: dict[str, Any] = {"items": {}} if kind == "array" else {}  # OpenAI's API requires it.
    return {key: value for key, value in fields.values.items() if key != "optional"} | items


@contextlib.contextmanager
def installed(programs: Sequence[Program], where: str) -> Iterator[Database]:
    """Yields one database with the tables and rows of all the programs."""
    with contextlib.closing(Database()) as database:
        with blamed_on(f"{where}: software"), database.transaction("define") as cursor:
            for program in programs:
                for statement in (part for script in program.schema for part in _statements(script)):
                    _execute(cursor, statement, (), f"the schema of {program.name}")
            for program in programs:
                for table, rows in program.rows.items():
                    for number, row in enumerate(rows, 1):
                        columns, marks = ", ".join(map(quoted, row)), ", ".join("?" * len(row))
                        insert = f"INSERT INTO {quoted(table)} ({columns}) VALUES ({marks})"
                        _execute(cursor, insert, list(row.values()), f"row {number} of {table}")
        yield database


def _execute(cursor: sqlite3.Cursor, sql: str, values: Sequence[Any], what: str) -> None:
    try:
        cursor.execute(sql, values)
    except sqlite3.Error as error:
        error.args = (f"{what}: {error}",)
        raise


def _statements(script: str) -> Iterator[str]:
    """Splits a script into whole statements. `executescript` cannot be used: it ends the transaction."""
    start = 0
    for semicolon in re.finditer(";", script):
        if sqlite3.complete_statement(script[start : semicolon.end()]):
            yield script[start : semicolon.end()]
            start = semicolon.end()
    yield script[start:]


def check_operations(programs: Sequence[Program], database: Database, where: str) -> None:
    operations = [operation for program in programs for operation in program.operations]
    for kind, names in (("program", [p.name for p in programs]), ("operation", [o.name for o in operations])):
        if len(set(names)) < len(names):
            raise UserError(f"{where} has two of the {kind} {max(names, key=names.count)!r}; rename one")
    if any(program.name == "mcp" for program in programs):
        raise UserError(f"{where} has a program named 'mcp', as the MCP client is; rename it")
    for operation in operations:
        blank = dict.fromkeys(operation.parameters["properties"])
        with blamed_on(f"{where}: the operation {operation.name}"):
            for refusal in operation.refusals:
                database.compile(refusal.query, "read", blank)
            for statement in operation.statements:
                database.compile(statement, "write", blank)
