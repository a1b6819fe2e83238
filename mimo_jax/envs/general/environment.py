"""The `general` environment: sets up a task's files and software, and grades their final state."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from importlib import resources
from typing import ClassVar

from mimo_jax.agents.chat import messages_of, statement_of
from mimo_jax.data.rows import Row
from mimo_jax.envs.base import Episode, Solution, Verdict, all_or_nothing
from mimo_jax.envs.fields import checked_choice, row_of
from mimo_jax.envs.general import client, server
from mimo_jax.envs.general.assignment import INTERFACES, Assignment, checked_assignment, read_assignment
from mimo_jax.envs.general.changes import is_bytecode
from mimo_jax.envs.general.command_line import command_of
from mimo_jax.envs.general.grading import Grader
from mimo_jax.envs.general.office import office_rows
from mimo_jax.envs.general.programs import installed
from mimo_jax.envs.general.protocol import mcp_command_of
from mimo_jax.envs.general.records import records_rows
from mimo_jax.envs.general.rubric import State
from mimo_jax.envs.general.software import Software
from mimo_jax.envs.options import WithOptions
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Task
from mimo_jax.sandbox.base import Sandbox, Spec

MCP_VARIABLE = "MIMO_MCP_URL"
_CLIENT = resources.files(__package__).joinpath("client.py").read_bytes()
_WORKSPACE_NOTE = (
    "Work in the current folder. Change only what the task asks for; keep scratch files in /tmp."
)
_INTERFACE_NOTES = {
    "cli": "These commands run the software, and each explains itself with --help: {commands}.",
    "mcp": "The software is an MCP server at $MIMO_MCP_URL. `bin/mcp list` shows its tools, and"
    " `bin/mcp call TOOL 'JSON'` calls one.",
}
_SHORTEST_SECRET = 40  # Shorter text would be found by chance.


@dataclasses.dataclass(eq=False)
class General(WithOptions):
    """Tasks on files and mock software, graded by a rubric (docs/environments/general.md)."""

    interface: str | None = None  # How the agent reaches the software. By default, as the row says.
    partial_credit: bool = False  # The reward is the share of the rubric that is met, not all or nothing.

    generators: ClassVar = {"records": records_rows, "office": office_rows}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.interface is not None:
            checked_choice(self.interface, INTERFACES, "value", "env.options.interface")

    @classmethod
    def recognizes(cls, row: Row) -> bool:
        return row.get("rubric") is not None and row.get("software") is not None

    def task(self, row: Row) -> Task:
        task, assignment = super().task(row), checked_assignment(row, self.interface)
        for item in (*assignment.rubric, *assignment.invariants):
            if item.judged and not (item.conditions or self.judge.reads):
                raise UserError(
                    f"{row.origin}: the item {item.text!r:.60} needs a judge that reads;"
                    " set judge.name to endpoint or local, or give the item a condition"
                )
        if not assignment.has_workspace:
            return task
        note = _INTERFACE_NOTES[assignment.interface] if assignment.commands else ""
        note = f"{_WORKSPACE_NOTE} {note.format(commands=', '.join(assignment.commands))}".strip()
        *earlier, last = messages_of(task)
        last = {**last, "content": f"{last['content']}\n\n{note}"}
        return dataclasses.replace(task, prompt=(*earlier, last))

    @contextlib.contextmanager
    def start(self, task: Task) -> Iterator[Episode]:
        assignment = self._assignment(task)
        with contextlib.ExitStack() as stack:
            grader = stack.enter_context(self._grader(task, assignment))
            database = stack.enter_context(contextlib.closing(grader.before.database.copy()))
            software = Software(assignment.programs, database)
            stack.callback(software.stop)
            workspace = self._workspace(assignment, software, stack) if assignment.has_workspace else None

            def grade(answer: str) -> Verdict:
                software.stop()
                try:
                    files = workspace.files() if workspace else {}
                except OSError as error:
                    return all_or_nothing([f"the workspace cannot be read: {error.strerror}"])
                files = {
                    path: data
                    for path, data in files.items()
                    if path in assignment.files or not (path in assignment.commands or is_bytecode(path))
                }
                return grader.verdict(State(database, files, answer), self.partial_credit)

            @functools.cache
            def variables() -> dict[str, str]:
                if not software.tools:
                    return {}
                return {MCP_VARIABLE: stack.enter_context(server.on_loopback(software))}

            yield Episode(grade, () if assignment.commands else software.tools, workspace, variables)

    def solution(self, task: Task) -> Solution | None:
        assignment = self._assignment(task)
        if (reference := assignment.reference) is None or not assignment.commands:
            return reference
        as_command = functools.partial(command_of, assignment.programs)
        commands = map(as_command if assignment.interface == "cli" else mcp_command_of, reference.calls)
        return dataclasses.replace(reference, calls=(), commands=tuple(commands))

    def audit(self, task: Task) -> list[str]:
        with self._grader(task, self._assignment(task)) as grader:
            return grader.flaws()

    def secrets(self, task: Task) -> list[str]:
        assignment = self._assignment(task)
        written = assignment.reference.files if assignment.reference else {}
        texts = [text for path, text in written.items() if path not in assignment.files]
        texts += [item.source for item in assignment.rubric if item.kind in ("sql", "script")]
        return [text for text in texts if isinstance(text, str) and len(text) >= _SHORTEST_SECRET]

    def _assignment(self, task: Task) -> Assignment:
        return read_assignment(row_of(task), self.interface)

    @contextlib.contextmanager
    def _grader(self, task: Task, assignment: Assignment) -> Iterator[Grader]:
        with installed(assignment.programs, task.origin) as database:
            before = State(database, assignment.files)
            yield Grader(assignment, statement_of(task), before, self.sandboxes, self.judge)

    def _workspace(self, assignment: Assignment, software: Software, stack: contextlib.ExitStack) -> Sandbox:
        spec = Spec(files=assignment.files)
        if assignment.commands:
            spec = Spec(
                files={**assignment.files, **dict.fromkeys(assignment.commands, _CLIENT)},
                executables=frozenset(assignment.commands),
                variables={MCP_VARIABLE: f"http://127.0.0.1:{client.PORT}/mcp"},
                ports={client.PORT: stack.enter_context(server.on_socket(software))},
            )
        return stack.enter_context(self.sandboxes(spec))
