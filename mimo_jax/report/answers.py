"""The viewer of held-out answers: which tasks a page shows, and which of their rollouts."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from mimo_jax.report.evals import Answer
from mimo_jax.report.evaluation import PASS_RATE, REWARD, UNNAMED_SET, Evaluation, values_of
from mimo_jax.report.pairing import Pair, counted

MAX_TASKS = 50  # Shown under each heading.


class Column(NamedTuple):
    """One side's rollouts of a task."""

    summary: str
    shown: list[Answer]  # The best, and the worst if that is worse.


class Card(NamedTuple):
    set: str  # Empty if the set has no name.
    columns: list[Column]


class Section(NamedTuple):
    title: str
    tasks: int
    cards: list[Card]


class _Task(NamedTuple):
    set: str
    measure: str
    sides: list[list[Answer]]


def outcomes(won: Sequence[Pair], lost: Sequence[Pair], tied: Sequence[Pair], most: int) -> list[Section]:
    """The sections of a comparison."""

    def tasks(pairs: Sequence[Pair]) -> list[_Task]:
        return [_Task(pair.set, pair.measure.name, [pair.answers_a, pair.answers_b]) for pair in pairs]

    parts = (("Won by B", won, most), ("Lost by B", lost, most), ("Tied", tied, max(most // 5, 1)))
    return [_section(title, tasks(pairs), limit) for title, pairs, limit in parts if pairs]


def sections(evaluation: Evaluation) -> list[Section]:
    """The sections of one evaluation, each in the order of the tasks' file."""
    titles = ("Not passed", "Passed in some rollouts", "Passed", "Without a check")
    found: dict[str, list[_Task]] = {title: [] for title in titles}
    for sets in evaluation.tasks.values():
        for name, rollouts in sets.items():
            checked, passed = (
                evaluation.graders[rollouts[0]["source"]].checked,
                values_of(rollouts, PASS_RATE),
            )
            title = titles[any(passed) + all(passed)] if checked else titles[-1]
            found[title].append(_Task(name, PASS_RATE if checked else REWARD, [rollouts]))
    return [_section(title, tasks, MAX_TASKS) for title, tasks in found.items() if tasks]


def _section(title: str, tasks: Sequence[_Task], most: int) -> Section:
    """The sets take turns, so that a small one is seen beside a large one."""
    by_set: dict[str, list[_Task]] = {}
    for task in tasks:
        by_set.setdefault(task.set, []).append(task)
    turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_set.values())))
    cards = [
        Card("" if task.set == UNNAMED_SET else task.set, [_column(own, task.measure) for own in task.sides])
        for task in itertools.islice(turns, most)
    ]
    return Section(title, len(tasks), cards)


def _column(rollouts: list[Answer], measure: str) -> Column:
    def value(answer: Answer) -> list[float]:
        return values_of([answer], measure)

    best, worst, values = max(rollouts, key=value), min(rollouts, key=value), values_of(rollouts, measure)
    if len(rollouts) == 1 or not values:
        summary = ""
    elif measure == PASS_RATE:
        summary = f"{sum(values):,.0f} of {len(values):,} passed"
    else:
        summary = f"mean {measure} {sum(values) / len(values):.4g} over {counted(len(values), 'rollout')}"
    return Column(summary, [best] if best is worst else [best, worst])
