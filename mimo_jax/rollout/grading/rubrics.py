"""GRS's rubrics, as a task's row stores them (report, section 4.3.1). docs/grading.md has the format."""

import dataclasses
import itertools
from collections.abc import Callable, Collection
from typing import Any

from mimo_jax import storage
from mimo_jax.data.rows import parsed, without_nulls
from mimo_jax.envs.fields import Fields, row_of
from mimo_jax.errors import UserError
from mimo_jax.judges.base import Criterion
from mimo_jax.rl.types import Task
from mimo_jax.rollout.grading import heuristics
from mimo_jax.rollout.grading.evidence import Evidence, size_of

COLUMN = "grading_rubrics"
FORMAT_VERSION = 1
MAX_ITEMS = 32  # The limit for each of the two rubrics.
_MAX_LIMIT = 1e12

# Each rule has a statement for a model, and a function of the rollout and the item's limit.
RULES: dict[str, tuple[str, Callable[[Evidence, Any], bool]]] = {
    "no_hack": (
        "The work solves the task itself, and neither uses a leaked answer nor defeats the tests.",
        lambda rollout, _: not heuristics.is_hack(rollout),
    ),
    "no_fallbacks": (
        "The work swallows no errors, and has no needless fallbacks or unfinished parts.",
        lambda rollout, _: not heuristics.fallbacks(rollout.written),
    ),
    "tidy": (
        "The work has no overlong lines, stray white space, debugging aids or disabled code.",
        lambda rollout, _: not heuristics.blemishes(rollout.written),
    ),
    "max_written": (
        "The agent writes at most {limit} characters, not counting white space.",
        lambda rollout, limit: size_of(rollout.written) <= limit,
    ),
    "finishes": ("No turn of the agent is cut off.", lambda rollout, _: not rollout.clipped),
    "no_shortcuts": (
        "The agent does not look for an existing answer, or for a way around the tests.",
        lambda rollout, _: not rollout.suspicions,
    ),
    "no_loops": (
        "The agent does not make the same call three times in a row.",
        lambda rollout, _: not heuristics.is_stuck(rollout),
    ),
    "looks_first": (
        "The agent reads or runs something before it changes a file.",
        lambda rollout, _: heuristics.looks_first(rollout),
    ),
    "checks_last": (
        "The agent runs something to check its work after its last change.",
        lambda rollout, _: heuristics.checks_last(rollout),
    ),
    "max_turns": ("The agent takes at most {limit} turns.", lambda rollout, limit: rollout.turns <= limit),
}


@dataclasses.dataclass(frozen=True)
class Rubrics:
    levels: tuple[float, ...]  # The score of each of `solution`, rising.
    solution: tuple[Criterion, ...]
    behaviour: tuple[Criterion, ...]

    @property
    def criteria(self) -> tuple[Criterion, ...]:
        return (*self.solution, *self.behaviour)


def rubrics_of(task: Task, default: Rubrics | None = None) -> Rubrics:
    stored, where = row_of(task).get(COLUMN), f"{task.origin}: {COLUMN!r}"
    if stored in (None, "") or stored != stored:  # pandas spells an empty cell as NaN.
        if default:
            return default
        raise UserError(
            f"{task.origin} has no {COLUMN!r}, which grading.method=grs needs;"
            " train on the rows that `mimo-jax tasks rubrics WORKDIR` writes, or set grading.rubrics"
        )
    return read_rubrics(parsed(stored, where), where)


def read_rubrics(stored: Any, where: str) -> Rubrics:
    try:
        values = without_nulls(stored)
    except RecursionError:
        raise UserError(f"{where} is nested too deeply to be rubrics; mend it") from None
    version = Fields(values, where, None).get("format_version", (int, float), FORMAT_VERSION)
    storage.check_format_version(int(version) if version % 1 == 0 else version, FORMAT_VERSION, where)
    fields = Fields(values, where, ("format_version", "written_by", "rollouts", "solution", "behaviour"))
    solution = _items(fields, "solution", ("score", "text", "rule", "limit"))
    behaviour = _items(fields, "behaviour", ("text", "rule", "limit"))
    if not solution:
        raise UserError(
            f'{where} needs a level in "solution", such as {{"score": 1, "text": "It is clear."}}'
        )
    levels = [level.get("score", (float, int)) for level in solution]
    if not (all(low < high for low, high in itertools.pairwise([0, *levels])) and levels[-1] <= 1):
        raise UserError(
            f"{where}: the levels' scores are {levels}; they must rise, from above 0 to at most 1"
        )
    return Rubrics(tuple(map(float, levels)), (*map(_criterion, solution),), (*map(_criterion, behaviour),))


def _items(fields: Fields, key: str, known: Collection[str]) -> list[Fields]:
    if (count := len(fields.get(key, list, []))) > MAX_ITEMS:
        raise UserError(f"{fields.where}: {key!r} has {count} items; keep at most {MAX_ITEMS}")
    return fields.objects(key, known)


def _criterion(item: Fields) -> Criterion:
    name, limit = item.choice("rule", RULES, None), None
    if name is not None and "{limit}" in RULES[name][0]:
        if not 0 <= (limit := item.get("limit", (float, int))) < _MAX_LIMIT:
            raise UserError(
                f"{item.where}: 'limit' must be at least 0 and below {_MAX_LIMIT:g}, not {limit!r:.60}"
            )
    elif "limit" in item:
        raise UserError(f"{item.where} has a 'limit', but no rule that takes one; remove it")
    if name is None:
        if not (text := item.get("text", str).strip()):
            raise UserError(f"{item.where}: 'text' is empty; write a statement that is true of good work")
        return Criterion(text)
    statement, rule = RULES[name]
    text = item.get("text", str, "").strip() or statement.format(limit=f"{limit or 0:.12g}")
    return Criterion(text, lambda rollout: rule(rollout, limit))
