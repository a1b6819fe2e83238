"""Has a model write tasks for its workspaces, and keeps those whose rewards pass an audit."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from mimo_jax.agents.client import ChatClient
from mimo_jax.agents.tools import ToolError
from mimo_jax.data.rows import Row
from mimo_jax.envs import registry
from mimo_jax.envs.base import Environment, Solution
from mimo_jax.envs.fields import Fields
from mimo_jax.envs.general.assignment import read_assignment
from mimo_jax.envs.general.programs import installed
from mimo_jax.envs.general.software import Software
from mimo_jax.errors import UserError
from mimo_jax.limits import require_counts
from mimo_jax.tasks.check import reward_faults
from mimo_jax.tasks.reasons import LeftOut, Results, fatal
from mimo_jax.tasks.workspaces import prompts
from mimo_jax.tasks.workspaces.furnishing import Json, Workspace, ask, furnish

TASKS_PER_WORKSPACE = 4
_RERUNS = 2
_CLAIM = Solution("Done. I have completed the task as asked, and checked the result.")


def build(request: str, client: ChatClient, environment: Environment, count: int = 1) -> Results:
    """Yields a row of the `general` environment, or the reason for none, for each of `count` tasks."""
    if not request.strip():
        raise UserError('the request is empty; say what work the tasks are about, such as "a hotel\'s desk"')
    require_counts(1, count=count)
    rows: list[Json] = []
    scenarios: list[str] = []
    for first in range(1, count + 1, TASKS_PER_WORKSPACE):
        numbers = range(first, min(first + TASKS_PER_WORKSPACE, count + 1))
        try:
            workspace = furnish(request, client, scenarios[-20:])
        except LeftOut as error:
            yield from ({"id": f"task {number}", "reason": f"no workspace: {error}"} for number in numbers)
            continue
        scenarios.append(workspace.plan["scenario"])
        for number in numbers:
            try:
                rows.append(_write_task(request, workspace, rows, client, environment))
            except LeftOut as error:
                yield {"id": f"task {number}", "reason": str(error).removeprefix("the task: ")}
            else:
                yield {"id": rows[-1]["id"], "row": rows[-1]}


def _write_task(
    request: str, workspace: Workspace, kept: Sequence[Json], client: ChatClient, environment: Environment
) -> Json:
    columns = workspace.columns
    earlier = [row["prompt"] for row in kept if all(row.get(key) == columns[key] for key in columns)]

    def row_of(reply: Json) -> Json:
        digest = hashlib.sha256(json.dumps([reply["prompt"], columns], sort_keys=True).encode()).hexdigest()
        return registry.row_head("general", f"general-{digest[:12]}") | reply | columns

    def check(reply: Any) -> None:
        fields = Fields(reply, "the task", (*prompts.TASK_EXAMPLE, "invariants"))
        fields.get("reference", dict)
        if fields.get("prompt", str) in earlier:
            raise ValueError("an earlier task has this prompt; write another task")
        _validate(Row(row_of(reply), "the task"), environment)

    instruction = f"{prompts.JUDGED_ITEMS}\n{prompts.TASK}" if environment.judge.reads else prompts.TASK
    given = {"request": request, "workspace": columns, "earlier_tasks": earlier}
    return row_of(ask(client, "the task", instruction, given, check))


def _validate(row: Row, environment: Environment) -> None:
    task = registry.task_of(environment, row)
    assignment = read_assignment(row)
    assert assignment.reference is not None
    with installed(assignment.programs, row.origin) as database:
        software = Software(assignment.programs, database)
        for call in assignment.reference.calls:
            try:
                software.call(call.name, call.arguments)
            except ToolError as error:
                raise ValueError(f"the reference's call of {call.name} fails: {error}") from None
    with fatal():  # The row has been read, so a UserError is now the set-up's, such as having no sandbox.
        try:
            faults = reward_faults(environment, task, _RERUNS)
        except OSError as error:
            raise ValueError(f"the task's or the reference's files cannot be written: {error}") from None
        with environment.start(task) as episode:
            if episode.play(_CLAIM).reward > 0:
                faults.append("merely claiming success earns reward")
    if faults:
        raise ValueError("; ".join(faults))
