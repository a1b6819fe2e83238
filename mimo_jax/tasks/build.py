"""Builds tasks with a model (report, sections 4.2.1 and 4.2.2)."""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mimo_jax import storage
from mimo_jax.data.rows import Row
from mimo_jax.envs import registry, xiaomi
from mimo_jax.envs.code.environment import read_code_task
from mimo_jax.envs.code.function_rows import FunctionTask
from mimo_jax.envs.code.repair_rows import RepairTask
from mimo_jax.envs.code.xiaomi import ImageTask
from mimo_jax.errors import UserError
from mimo_jax.limits import require_counts
from mimo_jax.tasks.authoring import prompts
from mimo_jax.tasks.authoring.drafts import Function, Repository
from mimo_jax.tasks.authoring.rounds import write_task
from mimo_jax.tasks.check import RERUNS
from mimo_jax.tasks.projects import read_folder
from mimo_jax.tasks.reasons import LeftOut, Results, row_or_reason
from mimo_jax.tasks.validation import check_runner
from mimo_jax.tasks.workbench import Source, Workbench
from mimo_jax.tasks.workspaces import writing

ROUNDS = 3
_DOCUMENTS = (".md", ".txt", ".rst")
_TEXT_COLUMNS = ("request", "specification", "spec", "prompt", "text")
_MOST_CHARACTERS = 100_000


def build_workspaces(bench: Workbench, request: str, *, count: int = 1) -> Results:
    """Has a model write tasks for the `general` environment, with their files and mock software.

    Args:
      bench: A workbench with a model.
      request: The kind of work, such as "a dental practice's front desk".
      count: The number of tasks to attempt.

    Returns:
      An iterator with a dict for each attempt: its `id`, and its `row` or the `reason` why it has none.

    Raises:
      UserError: If the workbench has no model, or the request is empty.
    """
    return writing.build(request, bench.model("building a workspace"), bench.environment("general"), count)


def build_from_requests(
    bench: Workbench,
    source: Source,
    *,
    specifications: bool = False,
    project: str | os.PathLike[str] | None = None,
    runner: str = "pytest",
    image: str | None = None,
    rounds: int = ROUNDS,
    reruns: int = RERUNS,
    limit: int | None = None,
) -> Results:
    """Has a model write a code task, with a statement, tests and a reference, for each request.

    Args:
      bench: A workbench with a model.
      source: A .md, .txt or .rst file that is one request, or rows with the column `request`.
      specifications: Whether to keep each request word for word, and add only what the tests need.
      project: The folder that the requests are about. Without one, each makes a function task.
      runner: "pytest" or "unittest", for a project's tests.
      image: A container image to run a project's tests in.
      rounds: The most drafts of each task.
      reruns: How often a draft's reference, and doing nothing, are each graded.
      limit: The most requests to read.

    Returns:
      An iterator with a dict for each request: its `id`, and its `row` or the `reason` why it has none.

    Raises:
      UserError: If the workbench has no model, an argument is not valid, or a file cannot be read.
    """
    require_counts(1, rounds=rounds, reruns=reruns)
    check_runner(runner)
    kind = "specification" if specifications else "request"
    bench.model(f"building from a {kind}")
    if project is None and (runner != "pytest" or image):
        raise UserError("a runner and an image are for a project's tests; give --project too")
    files = None if project is None else read_folder(Path(project).expanduser())
    rows = _texts(bench, source, limit)

    def identify(row: Row) -> str:
        own = registry.task_id(row)
        return f"{kind}-{_digest(row)}" if own == row.origin else str(own)

    def make(row: Row) -> dict[str, Any]:
        text = _text_of(row)
        kept, method = (text, prompts.SPECIFICATION) if specifications else ("", prompts.REQUEST)
        shape: Function | Repository = Function(FunctionTask(kept, (), ()))
        if files is not None:
            shape = Repository(RepairTask(kept, files, {}, runner=runner, image=image))
        return write_task(bench, identify(row), method, {kind: text}, shape, rounds, reruns)

    return _each(bench, rows, identify, make)


def extend_tasks(
    bench: Workbench,
    source: Source,
    *,
    rounds: int = ROUNDS,
    reruns: int = RERUNS,
    split: str = "train",
    limit: int | None = None,
) -> Results:
    """Has a model add requirements to each code task. The old tests stay, and the old reference must fail.

    Args:
      bench: A workbench with a model.
      source: The tasks: a file, a hub data set, `generated:NAME`, or the rows themselves.
      rounds: The most drafts of each task.
      reruns: How often a draft's reference, and doing nothing, are each graded.
      split: The split to read from a data set or a generator.
      limit: The most tasks to read.

    Returns:
      An iterator with a dict for each task: its `id`, and its new `row` or the `reason` why it has none.

    Raises:
      UserError: If the workbench has no model, an argument is not valid, or the source cannot be read.
    """
    require_counts(1, rounds=rounds, reruns=reruns)
    bench.model("extending a task")

    def identify(row: Row) -> str:
        return f"{registry.task_id(row)}-extended"

    def make(row: Row) -> dict[str, Any]:
        if registry.environment_of(row) != "code" or xiaomi.type_of(row):
            raise LeftOut("only function tasks, and repair tasks that hold their files, can be extended")
        bench.open_task(row)
        base = read_code_task(row)
        assert not isinstance(base, ImageTask)
        shape = Repository(base) if isinstance(base, RepairTask) else Function(base)
        statement = base.statement if isinstance(base, RepairTask) else base.prompt
        if not base.reference:
            raise LeftOut("it has no reference to build on")
        return write_task(
            bench, identify(row), prompts.EXTENSION, {"old_statement": statement}, shape, rounds, reruns
        )

    return _each(bench, bench.rows(source, split, limit), identify, make)


def _each(
    bench: Workbench,
    rows: Sequence[Row],
    identify: Callable[[Row], str],
    make: Callable[[Row], dict[str, Any]],
) -> Results:
    first_with = {identify(row): row for row in reversed(rows)}

    def make_once(row: Row) -> dict[str, Any]:
        if (first := first_with[identify(row)]) is not row:
            raise LeftOut(f"{row.origin} repeats {first.origin}, or its id")
        return make(row)

    return bench.each("build", lambda row: row_or_reason(identify(row), lambda: make_once(row)), rows)


def _texts(bench: Workbench, source: Source, limit: int | None) -> list[Row]:
    if not (isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(_DOCUMENTS)):
        return bench.rows(source, limit=limit)
    try:
        text = storage.read_bytes(os.path.expanduser(source)).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{source} is not UTF-8 text; save it as UTF-8") from None
    return [Row({"request": text.replace("\r\n", "\n")}, os.path.basename(source))]


def _text_of(row: Row) -> str:
    text = next((value for column in _TEXT_COLUMNS if (value := row.get(column)) is not None), None)
    if not (isinstance(text, str) and text.strip()):
        raise UserError(f"{row.origin} has no text; in rows, give it as `request` or `specification`")
    if len(text) > _MOST_CHARACTERS:
        raise UserError(f"{row.origin} has over {_MOST_CHARACTERS:,} characters; split it")
    return text


def _digest(row: Row) -> str:
    texts = [row.get(column) for column in _TEXT_COLUMNS]
    return hashlib.sha256(ascii([text for text in texts if text]).encode()).hexdigest()[:12]
