"""Whether B beats A: the paired difference on held-out tasks, and the tasks won and lost."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from mimo_jax.errors import UserError
from mimo_jax.report import answers, page
from mimo_jax.report.evaluation import (
    PASS_RATE,
    Evaluation,
    held_evaluation,
    locate,
    read_evaluation,
    short_names,
    values_of,
)
from mimo_jax.report.paired import paired_interval
from mimo_jax.report.pairing import Measure, Pair, counted, notes, paired

Side = str | os.PathLike[str] | Sequence[Mapping[str, Any]]
MAX_SETS = 40  # The most held-out sets that are printed or shown.
_NOTEBOOK_TASKS = 20  # Of those won, and of those lost. A notebook's file holds its output.


class Difference(NamedTuple):
    """B against A in one measure. Each figure is a mean over tasks of the mean of a task's rollouts."""

    set: str | None  # None: all sets together.
    measure: str
    tasks: int
    a: float
    b: float
    difference: float  # b − a, with its 95% interval.
    low: float
    high: float
    won: int  # By B.
    lost: int
    tied: int
    verdict: str

    def level(self, value: float) -> str:
        return f"{value:.1%}" if self.measure == PASS_RATE else f"{value:.4g}"

    def change(self, value: float) -> str:
        return f"{100 * value:+.1f}" if self.measure == PASS_RATE else f"{value:+.3g}"

    @property
    def unit(self) -> str:
        return " points" if self.measure == PASS_RATE else ""

    def __str__(self) -> str:
        difference, low, high = map(self.change, (self.difference, self.low, self.high))
        return (
            f"{self.measure} on {counted(self.tasks, 'task')}: A {self.level(self.a)},"
            f" B {self.level(self.b)}. B won {self.won:,}, lost {self.lost:,}, tied {self.tied:,}.\n"
            f"  Difference {difference}{self.unit} (95% interval {low} to {high}): {self.verdict}."
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` returns. It prints as a few lines, and a notebook shows its tasks too."""

    a: str
    b: str
    overall: list[Difference]  # One for each measure; mostly there is just the pass rate.
    sets: list[Difference]
    notes: list[str]
    won: list[Pair]  # By B, the largest difference first.
    lost: list[Pair]
    tied: list[Pair]

    @property
    def shown_sets(self) -> list[Difference]:
        """A lone set would only repeat the overall figure."""
        return self.sets[:MAX_SETS] if len({each.set for each in self.sets}) > 1 else []

    def as_dict(self) -> dict[str, Any]:
        """The names, figures and notes, for JSON."""
        overall, sets = ([each._asdict() for each in own] for own in (self.overall, self.sets))
        return {"a": self.a, "b": self.b, "overall": overall, "sets": sets, "notes": self.notes}

    def __repr__(self) -> str:
        lines = [f"A: {self.a}", f"B: {self.b}", *(f"Held-out {each}" for each in self.overall)]
        lines += [f"{each.set}: {each}" for each in self.shown_sets]
        return page.printable("\n".join([*lines, *self.notes]))

    def _repr_html_(self) -> str:
        values = page_values([self], _NOTEBOOK_TASKS)
        return page.Frame(
            page.render("comparison.html.jinja", **values, only_tasks=True), repr(self)
        )._repr_html_()


def compare(
    a: Side, b: Side, out: epath.PathLike | None = None, *, names: Sequence[str] | None = None
) -> Comparison:
    """Compares two evaluations task by task (docs/comparing.md).

    Args:
      a: The baseline: a workdir (its newest evaluation), `DIR@STEP`, `DIR@STAGE:STEP`, `DIR@best`, a file of
        answers, or a list of such a file's rows.
      b: Likewise. Differences are B's figure less A's.
      out: Where to write a page with both sides' answers. By default none is written.
      names: What to call the two sides. By default, the ends of their paths.

    Returns:
      For each held-out set and overall, the difference and its 95% interval; the tasks won, lost and tied.

    Raises:
      UserError: If a side cannot be read, no graded task is on both, or `out` exists and is not a report.
    """
    path = None if out is None else page.check_out(out)
    given: dict[str, Any] = {"A": a, "B": b}
    located = {key: locate(side) for key, side in given.items() if isinstance(side, str | os.PathLike)}
    own_names = dict(zip(located, short_names([each.path for each in located.values()]), strict=True))
    own_names |= dict(zip(given, names, strict=True)) if names else {}
    first, second = (
        read_evaluation(located[key], own_names[key])
        if key in located
        else held_evaluation(side, own_names.get(key, f"list {key}"))
        for key, side in given.items()
    )
    comparison = compare_evaluations(first, second)
    if path is not None:
        page.write_page("comparison.html.jinja", path, **page_values([comparison]))
    return comparison


def compare_evaluations(a: Evaluation, b: Evaluation) -> Comparison:
    if a.tasks.keys().isdisjoint(b.tasks):
        raise UserError(
            f"{a.name} ({counted(len(a.tasks), 'task')}) and {b.name} ({counted(len(b.tasks), 'task')}) have"
            " no task in common: tasks pair only if their rows are equal. Evaluate both on the same rows"
        )
    within, overall = paired(a, b)
    if not overall:
        raise UserError(
            f"no task has a reward in both {a.name} and {b.name}; evaluate both with a reward that works"
        )
    said, sets = [*notes(a, b, overall)], _differences(within, by_set=True)
    if len(sets) > MAX_SETS:
        said.append(f"{len(sets) - MAX_SETS} more sets are in as_dict().")
    ranked = sorted(overall, key=lambda pair: -abs(pair.difference))
    won, lost = [p for p in ranked if p.difference > 0], [p for p in ranked if p.difference < 0]
    tied = [pair for pair in overall if not pair.difference]
    return Comparison(a.name, b.name, _differences(overall, by_set=False), sets, said, won, lost, tied)


def page_values(comparisons: Sequence[Comparison], most: int = answers.MAX_TASKS) -> dict[str, Any]:
    """What the templates need. Several comparisons share the room for tasks."""
    most = max(most // max(len(comparisons), 1), 2)
    return {
        "comparisons": [
            (each, answers.outcomes(each.won, each.lost, each.tied, most)) for each in comparisons
        ]
    }


def _differences(pairs: Sequence[Pair], by_set: bool) -> list[Difference]:
    groups: dict[tuple[str | None, Measure], list[Pair]] = {}
    for pair in pairs:
        groups.setdefault((pair.set if by_set else None, pair.measure), []).append(pair)
    found = [_difference(name, measure, own) for (name, measure), own in groups.items()]
    return sorted(found, key=lambda each: (each.set or "", each.measure))


def _difference(name: str | None, measure: Measure, pairs: Sequence[Pair]) -> Difference:
    a, b, differences = np.array([(pair.a, pair.b, pair.difference) for pair in pairs]).T
    reach = 1.0
    if measure.name != PASS_RATE:  # A reward has no known bounds, so those seen stand in for them.
        seen = [x for pair in pairs for x in values_of(pair.answers_a + pair.answers_b, measure.name)]
        reach = max(seen) - min(seen) or 1.0
    low, high = paired_interval(differences, reach)
    verdict = "B is better" if low > 0 else "A is better" if high < 0 else "no clear difference"
    means = (float(values.mean()) for values in (a, b, differences))
    counts = (int(np.sum(np.sign(differences) == sign)) for sign in (1, -1, 0))
    figures: tuple[Any, ...] = (
        *means,
        low,
        high,
        *counts,
        verdict if measure.comparable else "not comparable",
    )
    return Difference(name, measure.name, len(pairs), *figures)
