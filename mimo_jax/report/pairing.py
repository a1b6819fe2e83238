"""Pairs two evaluations' tasks, and chooses a measure that means the same on both sides."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from mimo_jax.report.evals import Answer
from mimo_jax.report.evaluation import PASS_RATE, REWARD, UNNAMED_SET, Evaluation, values_of
from mimo_jax.report.graders import Graders

_SAMPLING_KEYS = ("eval.temperature", "rollout.top_p", "rollout.top_k", "rollout.max_new_tokens")
_MAX_NAMED = 5


class Measure(NamedTuple):
    name: str
    comparable: bool = True  # False if each side was graded in its own way.


class Pair(NamedTuple):
    """One task, with each side's rollouts and their mean."""

    task: str
    set: str
    measure: Measure
    a: float
    b: float
    answers_a: list[Answer]
    answers_b: list[Answer]

    @property
    def difference(self) -> float:
        return 0.0 if math.isclose(self.a, self.b, abs_tol=1e-12) else self.b - self.a


def _measures(a: Graders, b: Graders) -> list[Measure]:
    checked = a.checked and b.checked
    if checked and a.same_check(b):
        return [Measure(PASS_RATE)]
    if a.same_reward(b):
        return [Measure(REWARD)]
    shared = [Measure(f"score {name}") for name in a.shared_functions(b)]
    return shared or [Measure(PASS_RATE if checked else REWARD, comparable=False)]


def paired(a: Evaluation, b: Evaluation) -> tuple[list[Pair], list[Pair]]:
    """The pairs within each held-out set; and those over all sets, in which each task counts once."""
    measures, within, overall = functools.cache(_measures), list[Pair](), list[Pair]()
    for task, sets_a in a.tasks.items():
        sets_b, found = b.tasks.get(task, {}), dict[Measure, list[Pair]]()
        # The sides may have given the task's set different names.
        for names in [(x, x) for x in sets_a if x in sets_b] or itertools.product(sets_a, sets_b):
            of_a, of_b = sets_a[names[0]], sets_b[names[1]]
            name = " = ".join(dict.fromkeys(x for x in names if x != UNNAMED_SET)) or UNNAMED_SET
            for measure in measures(a.graders[of_a[0]["source"]], b.graders[of_b[0]["source"]]):
                x, y = values_of(of_a, measure.name), values_of(of_b, measure.name)
                if x and y:
                    within.append(Pair(task, name, measure, fmean(x), fmean(y), of_a, of_b))
                    found.setdefault(measure, []).append(within[-1])
        overall += map(_across_sets, found.values())
    return within, overall


def _across_sets(pairs: Sequence[Pair]) -> Pair:
    if len(pairs) == 1:
        return pairs[0]
    return pairs[0]._replace(
        set=", ".join(pair.set for pair in pairs),
        a=fmean(pair.a for pair in pairs),
        b=fmean(pair.b for pair in pairs),
        answers_a=[*{id(x): x for pair in pairs for x in pair.answers_a}.values()],
        answers_b=[*{id(x): x for pair in pairs for x in pair.answers_b}.values()],
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def notes(a: Evaluation, b: Evaluation, pairs: Sequence[Pair]) -> Iterator[str]:
    """What a reader must know to trust the figures."""
    yield from _on_graders(a, b, pairs)
    tasks = {pair.task: pair for pair in pairs}
    if ungraded := len(a.tasks.keys() & b.tasks.keys()) - len(tasks):
        yield f"Left out, since a side has no reward for them: {counted(ungraded, 'task')}."
    for letter, own, other in (("A", a, b), ("B", b, a)):
        if alone := [sets for task, sets in own.tasks.items() if task not in other.tasks]:
            names = collections.Counter(name for sets in alone for name in sets if name != UNNAMED_SET)
            where = ", ".join(f"{count:,} in {name}" for name, count in names.most_common(_MAX_NAMED))
            count = counted(len(alone), "task") + (where and f" ({where})")
            yield f"Left out, since only {letter} has them: {count}."
        yield from _on_side(letter, own, [own.tasks[task] for task in tasks])
    for key in _SAMPLING_KEYS if a.config and b.config else ():
        section, name = key.split(".")
        x, y = ((side.config or {}).get(section, {}).get(name) for side in (a, b))
        if x != y:
            yield f"The sides sampled differently: {key} is {x} in A and {y} in B."


def _on_side(letter: str, side: Evaluation, tasks: Sequence[Mapping[str, list[Answer]]]) -> Iterator[str]:
    rollouts = [[answer for own in sets.values() for answer in own] for sets in tasks]
    if repeated := sum([answer["member"] for answer in own].count(0) > 1 for own in rollouts):
        count = counted(repeated, "task")
        yield f"{letter} has {count} more than once. Each counts once, with all its rollouts."
    answers = [answer for own in rollouts for answer in own]
    failed = (x for x in answers if x["reward"] is None and (x["failure"] or x["passed"] is None))
    if causes := collections.Counter(answer["failure"] or "no reward was given" for answer in failed):
        commonest = " ".join(causes.most_common(1)[0][0].split())
        yield (
            f"{causes.total():,} of {letter}'s {counted(len(answers), 'rollout')} failed, most often with"
            f' "{commonest:.100}". They count as not passed, and have no reward.'
        )
    if cut := sum(answer["finish"] == "length" for answer in answers):
        yield f"{cut:,} of {letter}'s {counted(len(answers), 'rollout')} reached the token limit."
    if side.selected:
        yield f"{letter} was selected by its pass rate on these tasks, so that rate is optimistic."


def _on_graders(a: Evaluation, b: Evaluation, pairs: Sequence[Pair]) -> Iterator[str]:
    sources = dict.fromkeys((pair.answers_a[0]["source"], pair.answers_b[0]["source"]) for pair in pairs)
    said = []
    for x, y in ((a.graders[of_a], b.graders[of_b]) for of_a, of_b in sources):
        if not x.same_reward(y):
            said.append(f"The rewards differ: {x} in A, and {y} in B.")
        if x.checked != y.checked:
            said.append(f"Only {'A' if x.checked else 'B'} has a check, so pass rates are not compared.")
        elif x.checked and not x.same_check(y):
            said.append(f"The checks differ: {x.check or x} in A, and {y.check or y} in B.")
    yield from list(dict.fromkeys(said))[: 2 * _MAX_NAMED]
    if not all(pair.measure.comparable for pair in pairs):
        yield "Sides that share no grader get no verdict. Evaluate both models with one reward."
    if regraded := len({pair.task for pair in pairs if pair.measure.comparable and _is_regraded(pair)}):
        yield (
            f"On {counted(regraded, 'task')} both sides gave the same answer, and it was graded differently."
            " The grader is random, or has changed under the same name."
        )


def _is_regraded(pair: Pair) -> bool:
    """Only reward functions' answers count, since an environment grades more than the text."""

    def grades(answers: Sequence[Answer]) -> dict[str, list[float]]:
        plain = (x for x in answers if x["completion"] and any("/" not in name for name in x["scores"]))
        return {x["completion"]: values_of([x], pair.measure.name) for x in plain}

    if {x["completion"] for x in pair.answers_a}.isdisjoint(x["completion"] for x in pair.answers_b):
        return False
    of_a = grades(pair.answers_a)
    return any(of_a.get(text, values) != values for text, values in grades(pair.answers_b).items())
