"""The `code` environment: writing functions, repairing repositories, and Xiaomi's published tasks."""

import contextlib
import dataclasses
import difflib
import functools
from collections.abc import Iterator
from typing import ClassVar

from mimo_jax.data.rows import Row
from mimo_jax.envs import xiaomi
from mimo_jax.envs.base import Episode, Solution, Verdict, all_or_nothing
from mimo_jax.envs.code import generators, repair_grading
from mimo_jax.envs.code.changes import changes_between, diff, is_product
from mimo_jax.envs.code.function_grading import first_failure
from mimo_jax.envs.code.function_rows import FunctionTask, function_reader, read_function_task
from mimo_jax.envs.code.repair_rows import RepairTask, is_repair, read_repair_task
from mimo_jax.envs.code.replies import code_of
from mimo_jax.envs.code.xiaomi import ImageTask, controls_of, image_episode, read_image_task
from mimo_jax.envs.fields import MOST_SECONDS, row_of
from mimo_jax.envs.options import WithOptions, number
from mimo_jax.judges.base import Candidate
from mimo_jax.rl.types import Task
from mimo_jax.sandbox.base import Sandbox, Spec

SOLUTION_FILE = "solution.py"
_COMMIT = (
    "git init -q --template= && git add -A && git -c user.name=task -c user.email=task@localhost "
    "-c gc.auto=0 -c maintenance.auto=false commit -q --allow-empty -m Start"
)
_DATES = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2000-01-01T00:00:00Z")
_SHORTEST_SECRET = 40  # Characters. Shorter pieces of code occur by chance.


@dataclasses.dataclass(eq=False)
class CodeEnvironment(WithOptions):
    """Grades code by running hidden tests in a fresh sandbox (docs/environments/code.md)."""

    workspace: bool = False  # Whether the policy writes a function to a file, instead of in its reply.
    seconds: float = 10  # The CPU time of each test of a function, for rows that set none.

    generators: ClassVar = {
        "functions": generators.functions,
        "tiny_functions": generators.tiny_functions,
        "repairs": generators.repairs,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.seconds = number(self.seconds, "seconds", MOST_SECONDS)
        # Making them takes a container, which a task's later rollouts are spared.
        self._controls = functools.lru_cache(256)(functools.partial(controls_of, self.sandboxes))

    @classmethod
    def recognizes(cls, row: Row) -> bool:
        return function_reader(row) is not None

    def task(self, row: Row) -> Task:
        read = read_code_task(row)
        prompt = read.prompt if isinstance(read, FunctionTask) else read.statement
        if isinstance(read, FunctionTask) and self.workspace:
            prompt += f"\n\nPut your code in {SOLUTION_FILE}."
        chat = super().task(Row({"prompt": prompt}, row.origin)).prompt
        return Task(prompt=chat, answer=None, columns=row.values, origin=row.origin)

    @contextlib.contextmanager
    def start(self, task: Task) -> Iterator[Episode]:
        match _of(task):
            case ImageTask() as published:
                with image_episode(self.sandboxes, published, self._controls(published)) as episode:
                    yield episode
            case RepairTask() as repair:
                with repair_grading.open_workspace(self.sandboxes, repair) as sandbox:
                    sandbox.run(_COMMIT, variables=_DATES)  # If Git is missing, this fails harmlessly.
                    yield Episode(lambda answer: self._grade_repair(repair, sandbox), workspace=sandbox)
            case FunctionTask() as function if self.workspace:
                spec = Spec(files={SOLUTION_FILE: function.starter or function.preamble})
                with self.sandboxes(spec) as sandbox:
                    yield Episode(lambda answer: self._grade(function, _written(sandbox)), workspace=sandbox)
            case FunctionTask() as function:
                yield Episode(lambda answer: self._grade(function, code_of(answer, function.names)))

    def solution(self, task: Task) -> Solution | None:
        match _of(task):
            case RepairTask(reference=reference) if reference:
                return Solution(answer="Done.", files=reference)
            case FunctionTask(reference=code) if code and self.workspace:
                return Solution(answer="Done.", files={SOLUTION_FILE: code})
            case FunctionTask(reference=code) if code:
                code = code.replace("\r\n", "\n").strip()
                fence = "````" if "```" in code else "```"
                return Solution(answer=f"{fence}python\n{code}\n{fence}" if "\n" in code else code)
        return None

    def audit(self, task: Task) -> list[str]:
        match _of(task):
            case FunctionTask(starter=starter) as function if starter:
                if self._grade(function, starter).reward > 0:
                    return ["the buggy program passes every test"]
            case RepairTask() as repair:
                return repair_grading.faults_before_repair(self.sandboxes, repair)
        return []

    def secrets(self, task: Task) -> list[str]:
        match _of(task):
            case FunctionTask() as function:
                shown = "\n".join((function.prompt, function.starter, function.preamble))
                pieces = _new_pieces(function.starter or function.preamble, function.reference)
                pieces += function.tests
            case RepairTask() as repair:
                old = {path: content.decode(errors="replace") for path, content in repair.files.items()}
                shown = "\n".join((repair.statement, *old.values()))
                new = {**repair.reference, **repair.tests}
                texts = {path: (content or b"").decode(errors="replace") for path, content in new.items()}
                pieces = [piece for path in new for piece in _new_pieces(old.get(path, ""), texts[path])]
            case ImageTask():  # No fix is published.
                return []
        return [piece for piece in pieces if len(piece) >= _SHORTEST_SECRET and piece not in shown]

    def _grade(self, task: FunctionTask, code: str) -> Verdict:
        failure = first_failure(self.sandboxes, task, code, task.seconds or self.seconds)
        return all_or_nothing([failure] if failure else [], work=Candidate(code))

    def _grade_repair(self, task: RepairTask, workspace: Sandbox) -> Verdict:
        try:
            files = {path: content for path, content in workspace.files().items() if not is_product(path)}
        except OSError as error:
            return all_or_nothing([f"the workspace cannot be read: {error}"])
        before = {path: content for path, content in task.files.items() if not is_product(path)}
        changes = changes_between(before, files)
        if fault := repair_grading.oversize(changes):
            return all_or_nothing([fault])
        results = repair_grading.run_tests(self.sandboxes, task, changes)
        lists = {"fail_to_pass": task.fail_to_pass, "pass_to_pass": task.pass_to_pass}
        scores = {
            name: sum(map(results.passed, tests)) / len(tests) for name, tests in lists.items() if tests
        }
        if not (reasons := results.reasons(task.named)):
            scores["apart"], reasons = repair_grading.unconfirmed(self.sandboxes, task, changes)
        work = Candidate(diff(task.files, changes), files=files, is_patch=True)
        return all_or_nothing(reasons, work, **scores)


def read_code_task(row: Row) -> FunctionTask | RepairTask | ImageTask:
    if instance := xiaomi.instance_of(row, "code"):
        return read_image_task(instance)
    return read_repair_task(row) if is_repair(row) and not function_reader(row) else read_function_task(row)


def _of(task: Task) -> FunctionTask | RepairTask | ImageTask:
    return read_code_task(row_of(task))


def _written(workspace: Sandbox) -> str:
    try:
        return workspace.read(SOLUTION_FILE).decode("utf-8-sig", errors="replace")
    except OSError:
        return ""


def _new_pieces(before: str, after: str) -> list[str]:
    """Returns each run of new lines in `after`. A short run comes with the line on either side."""
    old, new = before.split("\n"), after.split("\n")
    pieces = []
    for kind, _, _, start, end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if kind in ("insert", "replace"):
            run = "\n".join(new[start:end]).strip()
            around = "\n".join(new[max(start - 1, 0) : end + 1]).strip()
            pieces.append(run if len(run) >= _SHORTEST_SECRET else around)
    return pieces
