"""Checks that each task's reference earns 1, and that doing nothing earns 0 (report, section 4.2.1)."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from mimo_jax.agents.harness import load_harness
from mimo_jax.data.rows import Row
from mimo_jax.envs import registry
from mimo_jax.envs.base import Environment, Solution, Verdict
from mimo_jax.errors import require_at_least
from mimo_jax.limits import require_counts
from mimo_jax.rl.types import Task
from mimo_jax.tasks.reasons import as_reason
from mimo_jax.tasks.review import FULL, review_rollouts
from mimo_jax.tasks.workbench import Source, Workbench

RERUNS = 8
NO_REFERENCE = "not checkable: the task has no reference solution"
_REASONS_SHOWN = 3


def check_tasks(
    bench: Workbench,
    source: Source,
    *,
    reruns: int = RERUNS,
    rollouts: int = 4,
    harness: str = "bash",
    max_turns: int = 20,
    split: str = "train",
    limit: int | None = None,
) -> Iterator[dict[str, Any]]:
    """Checks whether each task's reward can be trusted (docs/tasks.md).

    Args:
      bench: The sandboxes, judge and optional model to work with.
      source: A file, a hub data set, `generated:NAME`, or the rows themselves.
      reruns: How often the reference and the untouched task are each graded.
      rollouts: How many attempts the workbench's model makes, if there is one. Each is reviewed.
      harness: The mini-harness for those attempts.
      max_turns: The most turns in one attempt.
      split: The split to read from a data set or a generator.
      limit: The most tasks to check.

    Returns:
      An iterator with a dict for each task, in order: `id`, `ok`, `reasons`, `status` and `origin`, and with
      a model also `rollouts`. A bad row is reported there, and does not raise.

    Raises:
      UserError: If an argument is not valid, the source cannot be read, or the workbench cannot work.
    """
    require_counts(1, reruns=reruns, rollouts=rollouts)
    require_at_least(1, max_turns=max_turns)
    agent, rows = load_harness(harness), bench.rows_to_audit(source, split, limit)
    first_with = {str(registry.task_id(row)): row for row in reversed(rows)}

    def check(row: Row) -> dict[str, Any]:
        reasons, reviewed = [], {}
        if (first := first_with[str(registry.task_id(row))]) is not row:
            reasons.append(f"duplicate id: {first.origin} has it too")
        try:
            environment, task = bench.open_task(row)
            reasons += reward_faults(environment, task, reruns)
            if bench.client:
                reviewed["rollouts"], faults = review_rollouts(
                    bench, environment, task, agent, rollouts, max_turns
                )
                reasons += faults
        except Exception as error:
            reasons.append(as_reason(error))
        return result_of(row, reasons) | reviewed

    return bench.each("check", check, rows)


def result_of(row: Row, reasons: list[str]) -> dict[str, Any]:
    status = "ok" if not reasons else "not checkable" if reasons == [NO_REFERENCE] else "failed"
    identity = registry.task_id(row)
    return {"id": identity, "ok": not reasons, "reasons": reasons, "status": status, "origin": row.origin}


def reward_faults(environment: Environment, task: Task, reruns: int = RERUNS) -> list[str]:
    def verdicts(solution: Solution) -> list[Verdict]:
        graded = []
        for _ in range(reruns):
            with environment.start(task) as episode:
                graded.append(episode.play(solution))
        return graded

    reference = environment.solution(task)
    faults = [NO_REFERENCE] if reference is None else _faults("the reference", verdicts(reference), 1)
    return [*faults, *_faults("the untouched task", verdicts(Solution()), 0), *environment.audit(task)]


def _faults(who: str, verdicts: Sequence[Verdict], due: int) -> list[str]:
    wrong = [verdict for verdict in verdicts if not abs(verdict.reward - due) <= 1 - FULL]  # NaN too.
    if not wrong:
        agrees = all(verdict.passes() == due for verdict in verdicts)
        return [] if agrees else [f"{who} earns {due}, but {'does not pass' if due else 'passes'}"]
    shown = wrong[0].reasons[:_REASONS_SHOWN] if due else ()
    cause = f": {'; '.join(shown)}" if shown else ""
    counts = collections.Counter(f"{verdict.reward:.6g}" for verdict in verdicts)
    if len(counts) == 1:
        return [f"{who} earns {wrong[0].reward:.6g}, not {due}{cause}"]
    earned = ", ".join(f"{reward} in {count}" for reward, count in counts.most_common())
    return [f"unstable: {who} earns {earned} of {len(verdicts)} runs{cause}"]
