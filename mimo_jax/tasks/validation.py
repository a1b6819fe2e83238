"""Makes a repair task's row by running its tests before and after the reference (report, section 4.2.1)."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mimo_jax import progress
from mimo_jax.envs import fields
from mimo_jax.envs.code.changes import graded_changes, is_test_module
from mimo_jax.envs.code.repair_grading import faults_before_repair, run_tests
from mimo_jax.envs.code.repair_rows import RUNNERS, RepairTask, repair_row
from mimo_jax.errors import InfrastructureError, UserError, require_at_least, suggest
from mimo_jax.sandbox.base import Sandboxes
from mimo_jax.tasks.reasons import LeftOut, Results, row_or_reason

MOST_BYTES = 32 << 20  # For a task's files, which every row repeats.


def validated_row(sandboxes: Sandboxes, identifier: str, task: RepairTask) -> dict[str, Any]:
    """Sorts a task's hidden tests into fail_to_pass and pass_to_pass, and returns its row.

    A test that fails with the reference is in neither list. Raises LeftOut if the task is not usable.
    """
    if wrong := [path for path in (*task.files, *task.tests, *task.reference) if not fields.is_path(path)]:
        raise LeftOut(f"{wrong[0]!r:.80} is not a path inside a workspace")
    if not any(map(is_test_module, task.tests)):
        raise LeftOut("it has no test module, such as tests/test_a.py")
    if not task.statement.strip():
        raise LeftOut("it has no statement")
    check_size(sum(map(len, (*task.files.values(), *task.tests.values()))))
    task = dataclasses.replace(task, reference=graded_changes(task, task.reference))
    if not task.reference:
        raise LeftOut("the reference changes only tests and settings")

    after = run_tests(sandboxes, task, task.reference)
    if not (passing := list(filter(after.passed, after.problems))):
        causes = after.reasons(list(after.problems)) or after.notes or ["none was found"]
        raise LeftOut(f"no test passes with the reference: {'; '.join(causes[:3])}")
    before = run_tests(sandboxes, task, {})
    if before.limit:  # Every rollout that failed would take as long.
        raise LeftOut(f"without the reference, {before.fault}")
    if not (failing := tuple(test for test in passing if not before.passed(test))):
        raise LeftOut("every test that passes with the reference passes without it")
    task = dataclasses.replace(task, fail_to_pass=failing, pass_to_pass=tuple(filter(before.passed, passing)))

    # Again, with only the named tests: one may be flaky, or lean on another that is now left out.
    faults = run_tests(sandboxes, task, task.reference).reasons(task.named)
    if faults := faults or faults_before_repair(sandboxes, task):
        raise LeftOut(f"the tests are unstable: {faults[0]}")
    return repair_row(identifier, task)


def check_runner(runner: str) -> None:
    if runner not in RUNNERS:
        raise UserError(f"unknown runner {runner!r:.60}; {suggest(runner, RUNNERS)}")


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise LeftOut(f"its files have {size >> 20} MiB, and a row holds up to {MOST_BYTES >> 20}")


def build_each(make: Callable[..., Any], candidates: Mapping[str, Sequence], limit: int | None) -> Results:
    """Calls `make` with each candidate's id and arguments, until it has made `limit` rows."""
    require_at_least(1, limit=limit)
    made = 0
    with progress.bar("build", len(candidates), transient=True) as advance:
        for identifier, arguments in candidates.items():
            row = functools.partial(make, identifier, *arguments)
            result = row_or_reason(identifier, row, own=(LeftOut, InfrastructureError))
            made += "row" in result
            advance()
            yield result
            if made == limit:
                break
