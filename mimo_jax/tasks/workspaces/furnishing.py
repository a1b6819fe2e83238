"""Plans a workspace, fills its parts in parallel, and has it reviewed and repaired."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from mimo_jax.agents.client import ChatClient
from mimo_jax.data.rows import without_nulls
from mimo_jax.envs.fields import Fields, check_text, checked_name
from mimo_jax.envs.general.assignment import read_files
from mimo_jax.envs.general.programs import PROGRAM_KEYS, check_operations, installed, read_program
from mimo_jax.errors import InfrastructureError, UserError, suggest
from mimo_jax.tasks.reasons import LeftOut, as_feedback
from mimo_jax.tasks.workspaces import prompts

MAX_REPAIRS = 2
Json = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Workspace:
    plan: Json
    parts: Mapping[str, Any]  # A file's text by its path, and a program by its name.

    @property
    def columns(self) -> Json:
        files = {path: part for path, part in self.parts.items() if isinstance(part, str)}
        software = [part for part in self.parts.values() if not isinstance(part, str)]
        return ({"files": files} if files else {}) | {"software": software}


def ask(client: ChatClient, what: str, instruction: str, given: Json, check: Callable[[Any], object]) -> Any:
    """Returns the model's checked JSON reply. `given` goes in as JSON, apart from the instruction."""
    material = json.dumps(given, ensure_ascii=False)
    messages = [{"role": "system", "content": instruction}, {"role": "user", "content": material}]

    def checked(reply: Any) -> None:
        with as_feedback():
            check_text(reply, "the reply")
            check(without_nulls(reply))

    try:
        return without_nulls(client.reply_json(messages, checked))
    except InfrastructureError as error:
        raise LeftOut(f"{what}: {error}") from error


def furnish(request: str, client: ChatClient, earlier: Sequence[str]) -> Workspace:
    """Builds a consistent workspace that differs from the `earlier` scenarios. Raises LeftOut."""
    given = {"request": request, "earlier_scenarios": earlier}
    plan = ask(client, "the plan", prompts.PLAN, given, _check_plan)
    names = [file["path"] for file in plan.get("files", ())] + [each["name"] for each in plan["software"]]
    workspace = _fill(client, Workspace(plan, {}), {name: [] for name in names})
    for repairs in range(MAX_REPAIRS + 1):
        if not (problems := _clashes(workspace) or _review(client, workspace)):
            return workspace
        if repairs < MAX_REPAIRS:
            workspace = _fill(client, workspace, problems)
    part, (problem, *_) = next(iter(problems.items()))
    raise LeftOut(f"still inconsistent after {MAX_REPAIRS} repairs: {part}: {' '.join(problem.split()):.300}")


def _check_plan(reply: Any) -> None:
    plan = Fields(reply, "the plan", prompts.PLAN_EXAMPLE)
    plan.get("scenario", str)
    plan.texts("facts")
    files = plan.objects("files", ("path", "contents"))
    programs = plan.objects("software", ("name", "description", "tables", "contents"))
    if len(files) > prompts.MAX_FILES or not 1 <= len(programs) <= prompts.MAX_PROGRAMS:
        raise ValueError(f"plan up to {prompts.MAX_FILES} files, and 1 to {prompts.MAX_PROGRAMS} programs")
    paths = [file.get("path", str) for file in files]
    read_files(Fields({"files": dict.fromkeys(paths, "")}, "the plan", None))
    names = paths + [checked_name(program.get("name", str), program.where) for program in programs]
    tables = [checked_name(table, each.where).lower() for each in programs for table in each.texts("tables")]
    if len(set(names)) < len(names) or len(set(tables)) < len(tables):
        raise ValueError("two files, programs or tables have the same name; rename one")
    if "mcp" in names or any(path.partition("/")[0] == "bin" for path in paths):
        raise ValueError("the name mcp and the folder bin are taken; choose others")


def _fill(client: ChatClient, workspace: Workspace, problems: Mapping[str, Sequence[str]]) -> Workspace:
    """Writes the parts that `problems` names, or writes them again."""
    planned = {each["name"]: Fields(each, "", None).texts("tables") for each in workspace.plan["software"]}

    def write(name: str) -> Any:
        given = {"plan": workspace.plan, "part": name}
        given |= {"workspace": workspace.columns, "problems": problems[name]} if problems[name] else {}
        if name not in planned:
            return ask(client, f"the file {name}", prompts.FILE, given, _check_file)["text"]
        program = ask(
            client, name, prompts.PROGRAM, given, lambda got: _check_program(got, name, planned[name])
        )
        return program | {"name": name}

    with ThreadPool(len(problems)) as pool:  # The client limits how many ask at once.
        written = dict(zip(problems, pool.map(write, problems), strict=True))
    return Workspace(workspace.plan, {**workspace.parts, **written})


def _check_file(reply: Any) -> None:
    if not Fields(reply, "the reply", ("text",)).get("text", str).strip():
        raise ValueError("the text is empty")


def _check_program(reply: Any, name: str, tables: Sequence[str]) -> None:
    values = Fields(reply, name, PROGRAM_KEYS).values | {"name": name}
    program = read_program(Fields(values, name, None))
    with installed([program], name) as database:
        check_operations([program], database, name)
        if {table.lower() for table in database.columns()} != {table.lower() for table in tables}:
            raise ValueError(f"create exactly these tables: {', '.join(tables)}")
    if not program.operations:
        raise ValueError("the program has no operations")


def _clashes(workspace: Workspace) -> dict[str, list[str]]:
    """Finds names of operations, indexes or views that separately written programs both use."""
    together = []
    for values in workspace.columns["software"]:
        together.append(read_program(Fields(values, values["name"], None)))
        try:
            with installed(together, "the workspace") as database:
                check_operations(together, database, "the workspace")
        except UserError as error:
            return {values["name"]: [str(error)]}
    return {}


def _review(client: ChatClient, workspace: Workspace) -> dict[str, list[str]]:
    def problems_of(reply: Any) -> dict[str, list[str]]:
        review = Fields(reply, "the review", ("problems",))
        review.get("problems", list)  # Saying nothing is no approval.
        found: dict[str, list[str]] = {}
        for entry in review.objects("problems", ("part", "problem")):
            if (part := entry.get("part", str)) not in workspace.parts:
                raise ValueError(f"there is no part {part!r:.60}; {suggest(part, workspace.parts)}")
            found.setdefault(part, []).append(entry.get("problem", str))
        return found

    given = {"plan": workspace.plan, "workspace": workspace.columns}
    return problems_of(ask(client, "the review", prompts.REVIEW, given, problems_of))
