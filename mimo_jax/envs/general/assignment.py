"""Reads and validates a row of the `general` environment."""

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from mimo_jax.data.rows import Row, parsed, without_nulls
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs.base import Solution
from mimo_jax.envs.fields import Fields, check_text, checked_path
from mimo_jax.envs.general.changes import ALLOWANCE_KEYS, Allowance, check_allowances, read_allowance
from mimo_jax.envs.general.database import blamed_on
from mimo_jax.envs.general.programs import PROGRAM_KEYS, Program, check_operations, installed, read_program
from mimo_jax.envs.general.rubric import ITEM_KEYS, Item, read_item
from mimo_jax.errors import UserError, suggest

INTERFACES = ("functions", "cli", "mcp")
_NESTED_COLUMNS = ("files", "software", "rubric", "invariants", "may_change", "reference")


@dataclasses.dataclass(frozen=True)
class Assignment:
    files: Mapping[str, bytes]
    programs: tuple[Program, ...]
    interface: str
    rubric: tuple[Item, ...]
    invariants: tuple[Item, ...]
    allowances: tuple[Allowance, ...]
    file_patterns: tuple[str, ...]  # Files that may change, besides those that the rubric names.
    reference: Solution | None

    @property
    def graded_files(self) -> set[str]:
        return {item.source for item in self.rubric if item.kind == "file"}

    @property
    def commands(self) -> list[str]:
        """The paths in the workspace of the commands that run the mock software."""
        names = [program.name for program in self.programs if program.operations]
        if not names or self.interface == "functions":
            return []
        return [f"bin/{name}" for name in (names if self.interface == "cli" else ["mcp"])]

    @property
    def has_workspace(self) -> bool:
        return bool(self.files or self.graded_files or self.file_patterns or self.commands)


def _columns(row: Row) -> dict[str, Any]:
    return {key: parsed(row.get(key), f"{row.origin}: column {key!r}") for key in _NESTED_COLUMNS}


def read_assignment(row: Row, interface: str | None = None) -> Assignment:
    """Parses a row. If `interface` is given, it overrides the row's own."""
    fields = Fields(without_nulls(_columns(row) | {"interface": row.get("interface")}), row.origin, None)
    allowed = [read_allowance(entry) for entry in fields.objects("may_change", ALLOWANCE_KEYS)]
    own_interface = fields.choice("interface", INTERFACES, "functions")
    assignment = Assignment(
        files={path: text.encode() for path, text in read_files(fields).items()},
        programs=tuple(map(read_program, fields.objects("software", PROGRAM_KEYS))),
        interface=interface or own_interface,
        rubric=tuple(map(read_item, fields.objects("rubric", ITEM_KEYS))),
        invariants=tuple(map(read_item, fields.objects("invariants", ITEM_KEYS))),
        allowances=tuple(entry for entry in allowed if isinstance(entry, Allowance)),
        file_patterns=tuple(entry for entry in allowed if isinstance(entry, str)),
        reference=_reference(fields) if "reference" in fields else None,
    )
    if not assignment.rubric:
        raise UserError(f"{row.origin} has no rubric; give it at least one item")
    return assignment


def read_files(fields: Fields) -> dict[str, str]:
    files = Fields(fields.get("files", dict, {}), f"{fields.where}: files", None)
    for path in files.values:
        for folder in map(str, PurePosixPath(checked_path(path, files.where)).parents):
            if folder in files:
                raise UserError(f"{files.where}: {folder!r} is both a file and a folder; rename one")
    return {path: files.get(path, str) for path in files.values}


def _reference(row: Fields) -> Solution:
    fields = Fields(
        row.values["reference"], f"{row.where}: reference", ("calls", "files", "delete", "answer")
    )
    calls = fields.objects("calls", ("name", "arguments"))
    deleted = dict.fromkeys(checked_path(path, fields.where) for path in fields.texts("delete", ()))
    return Solution(
        answer=fields.get("answer", str, ""),
        calls=tuple(ToolCall(call.get("name", str), call.get("arguments", dict, {})) for call in calls),
        files=deleted | read_files(fields),
    )


def checked_assignment(row: Row, interface: str | None = None) -> Assignment:
    """Parses a row, and also refuses SQL that cannot run and names that refer to nothing."""
    check_text(_columns(row), row.origin)
    assignment, origin = read_assignment(row, interface), row.origin
    paths = *assignment.files, *assignment.graded_files
    for path, command in itertools.product(paths, assignment.commands):
        if f"{command}/".startswith(f"{path}/") or path.startswith(f"{command}/"):
            raise UserError(f"{origin}: the file {path!r} is in the way of the command {command}; rename it")
    with installed(assignment.programs, origin) as database:
        check_operations(assignment.programs, database, origin)
        check_allowances(assignment.allowances, database, origin)
        for item in (*assignment.rubric, *assignment.invariants):
            if item.kind == "sql":
                with blamed_on(f"{origin}: the item {item.text!r:.60}"):
                    database.query(item.source)
    if reference := assignment.reference:
        known = [operation.name for program in assignment.programs for operation in program.operations]
        for name in (call.name for call in reference.calls if call.name not in known):
            remedy = suggest(name, known) if known else "add it under 'software'"
            raise UserError(f"{origin}: the reference calls the unknown operation {name!r:.60}; {remedy}")
        if reference.files and not assignment.has_workspace:
            raise UserError(f"{origin}: the reference writes files; name them in the rubric or in may_change")
    return assignment
