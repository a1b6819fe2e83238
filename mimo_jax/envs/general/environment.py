"""The `general` environment: sets up a task's files and software, and grades their final state."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import ClassVar

from mimo_jax.agents.chat import messages_of, statement_of
from mimo_jax.data.rows import Row
from mimo_jax.envs import xiaomi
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
from mimo_jax.envs.general.sidecar import Sidecar, spec_of
from mimo_jax.envs.general.software import Software, Toolbox
from mimo_jax.envs.general.task_folder import TaskFolder, contents
from mimo_jax.envs.general.verifier import NoScore, verify
from mimo_jax.envs.general.xiaomi import FolderTask, Needs
from mimo_jax.envs.options import WithOptions
from mimo_jax.errors import UserError
from mimo_jax.judges.base import Candidate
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
    root: str | None = None  # Where Xiaomi's task folders are. By default, beside the rows.

    generators: ClassVar = {"records": records_rows, "office": office_rows}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.interface is not None:
            checked_choice(self.interface, INTERFACES, "value", "env.options.interface")
        if not isinstance(self.root, str | os.PathLike | None):
            raise UserError(f"env.options.root is {self.root!r}; give a folder")
        self._needs = Needs(self.sandboxes, self.judge)

    @classmethod
    def recognizes(cls, row: Row) -> bool:
        return row.get("rubric") is not None and row.get("software") is not None

    def task(self, row: Row) -> Task:
        if instance := xiaomi.instance_of(row, "general"):
            if self.interface == "cli":
                raise UserError(f"{row.origin} has no commands; use the interface functions or mcp")
            published, folder = self._needs.checked(row, instance, self.root)
            return _with_note(published, "mcp", self._commands_of(folder))
        task, assignment = super().task(row), checked_assignment(row, self.interface)
        for item in (*assignment.rubric, *assignment.invariants):
            if item.judged and not (item.conditions or self.judge.reads):
                raise UserError(
                    f"{row.origin}: the item {item.text!r:.60} needs a judge that reads;"
                    " set judge.name to endpoint or local, or give the item a condition"
                )
        if not assignment.has_workspace:
            return task
        return _with_note(task, assignment.interface, assignment.commands)

    def start(self, task: Task) -> contextlib.AbstractContextManager[Episode]:
        return self._from_folder(task.read()) if isinstance(task, FolderTask) else self._from_row(task)

    @contextlib.contextmanager
    def _from_row(self, task: Task) -> Iterator[Episode]:
        assignment = self._assignment(task)
        with contextlib.ExitStack() as stack:
            grader = stack.enter_context(self._grader(task, assignment))
            database = stack.enter_context(contextlib.closing(grader.before.database.copy()))
            software = Software(assignment.programs, database)
            stack.callback(software.stop)
            spec, commands = Spec(files=assignment.files), assignment.commands
            workspace = self._workspace(spec, commands, software, stack) if assignment.has_workspace else None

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

            yield Episode(grade, () if commands else software.tools, workspace, _variables(software, stack))

    @contextlib.contextmanager
    def _from_folder(self, task: TaskFolder) -> Iterator[Episode]:
        with contextlib.ExitStack() as stack:
            sidecar, commands = Sidecar(self.sandboxes, task, stack), self._commands_of(task)
            spec = spec_of(task, contents(task.agent_files), task.workspace, limits=None)
            workspace = sidecar.workspace = self._workspace(spec, commands, sidecar, stack)

            def ending_with_episode(spec: Spec) -> Sandbox:  # Grading may be given up before it is over.
                return stack.enter_context(self.sandboxes(spec))

            def grade(answer: str) -> Verdict:
                try:
                    state, files = sidecar.state(), workspace.files()
                except OSError as error:
                    raise NoScore(f"the workspace or the state cannot be read: {error.strerror}") from None
                work = Candidate(answer, files={path: x for path, x in files.items() if path not in commands})
                verdict = verify(ending_with_episode, self.judge, task, state, work, self.partial_credit)
                scores = {**verdict.scores, "servers_failed": float(bool(sidecar.failure))}
                reasons = (*verdict.reasons, sidecar.failure) if sidecar.failure else verdict.reasons
                return dataclasses.replace(verdict, scores=scores, reasons=reasons)

            yield Episode(grade, () if commands else sidecar.tools, workspace, _variables(sidecar, stack))

    def solution(self, task: Task) -> Solution | None:
        if isinstance(task, FolderTask):  # None is published.
            return None
        assignment = self._assignment(task)
        if (reference := assignment.reference) is None or not assignment.commands:
            return reference
        as_command = functools.partial(command_of, assignment.programs)
        commands = map(as_command if assignment.interface == "cli" else mcp_command_of, reference.calls)
        return dataclasses.replace(reference, calls=(), commands=tuple(commands))

    def audit(self, task: Task) -> list[str]:
        if isinstance(task, FolderTask):
            return []
        with self._grader(task, self._assignment(task)) as grader:
            return grader.flaws()

    def secrets(self, task: Task) -> list[str]:
        if isinstance(task, FolderTask):
            anchors = (str(item.get("pass_anchor")) for item in task.read().rubric)
            return [text for text in anchors if len(text) >= _SHORTEST_SECRET]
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

    def _commands_of(self, task: TaskFolder) -> list[str]:
        return ["bin/mcp"] if self.interface == "mcp" and task.servers else []

    def _workspace(
        self, spec: Spec, commands: Sequence[str], software: Toolbox, stack: contextlib.ExitStack
    ) -> Sandbox:
        if commands:
            spec = dataclasses.replace(
                spec,
                files={**spec.files, **dict.fromkeys(commands, _CLIENT)},
                executables=spec.executables.union(commands),
                variables={MCP_VARIABLE: f"http://127.0.0.1:{client.PORT}/mcp"},
                ports={client.PORT: stack.enter_context(server.on_socket(server.route_to(software)))},
            )
        return stack.enter_context(self.sandboxes(spec))


def _with_note(task: Task, interface: str, commands: Sequence[str]) -> Task:
    note = _INTERFACE_NOTES[interface].format(commands=", ".join(commands)) if commands else ""
    *earlier, last = messages_of(task)
    last = {**last, "content": f"{last['content']}\n\n{_WORKSPACE_NOTE} {note}".rstrip()}
    return dataclasses.replace(task, prompt=(*earlier, last))


def _variables(software: Toolbox, stack: contextlib.ExitStack) -> Callable[[], dict[str, str]]:
    @functools.cache
    def variables() -> dict[str, str]:
        if not software.tools:
            return {}
        return {MCP_VARIABLE: stack.enter_context(server.on_loopback(server.route_to(software)))}

    return variables
