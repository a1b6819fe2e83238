"""Tasks that are generated rather than read, so that a first run needs no download."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from mimo_jax.data.media.generated import digit_rows, flash_rows
from mimo_jax.data.rows import Row
from mimo_jax.errors import UserError, suggest

PREFIX = "generated:"
_DIGITS = 10
SPLITS = {"test": slice(0, 256), "train": slice(256, None)}  # Of a generator's tasks, in a random order.


def _digit_rows(rearrange: Callable[[str], Iterable[str]], split: str) -> list[dict[str, str]]:
    """Ten digits, to be written in another order. No question occurs twice, in either split."""
    numbers = np.random.default_rng(0).choice(10**_DIGITS, 20_000, replace=False)[SPLITS[split]]
    questions = [f"{number:0{_DIGITS}d}" for number in numbers]
    return [{"question": question, "answer": "".join(rearrange(question))} for question in questions]


@functools.cache
def _workings() -> list[tuple[str, str]]:
    """Six to ten digits to sort. Before "=", an answer shows none to three passes of a merge sort."""
    rng, rows = np.random.default_rng(0), dict[str, str]()
    for size, shown in zip(rng.integers(6, _DIGITS + 1, 20_000), rng.integers(4, size=20_000), strict=True):
        question = "".join(map(str, rng.integers(1, 10, size)))
        runs = [[question[at : at + run] for at in range(0, size, run)] for run in (1, 2, 4)[3 - shown :]]
        passes = ["".join("".join(sorted(run)) for run in each) for each in runs]
        rows.setdefault(question, f"{' '.join(passes)}={''.join(sorted(question))}")
    return list(rows.items())


def _working_rows(split: str) -> list[dict[str, str]]:
    return [{"question": question, "answer": answer} for question, answer in _workings()[SPLITS[split]]]


# A place, what it holds, and how things come and go.
_STOCKS = (
    ("warehouse", "boxes", "delivered", "shipped"),
    ("library", "books", "returned", "borrowed"),
    ("bakery", "cakes", "baked", "sold"),
    ("shelter", "dogs", "rescued", "adopted"),
    ("hospital", "patients", "admitted", "discharged"),
    ("museum", "paintings", "bought", "lent"),
)
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday")
# Numbers and questions differ in length. Otherwise a drafter learns each word by its position, and fails
# on any text that is a token longer or shorter.
_STARTS, _CHANGES = range(5, 160), (*range(-17, -1), *range(2, 18))
_ASKINGS = (
    "How many {} are left?",
    "How many {} does it have now?",
    "What is the number of {} after these four days?",
    "Work out, day by day, how many {} there are in the end.",
)


def _stock_row(stock: int, asking: int, total: int, changes: list[int]) -> dict[str, str]:
    place, things, added, removed = _STOCKS[stock]
    question, answer = [f"A {place} has {total} {things}."], [f"The {place} starts with {total} {things}."]
    for day, change in zip(_DAYS, changes, strict=True):
        verb, sign = (added, "+") if change > 0 else (removed, "-")
        question.append(f"On {day}, {abs(change)} are {verb}.")
        equation = f"{total} {sign} {abs(change)} = {total + change}"
        answer.append(f"On {day}, {abs(change)} are {verb}, so it now has {equation} {things}.")
        total += change
    question.append(_ASKINGS[asking].format(things))
    return {"question": " ".join(question), "answer": "\n".join([*answer, f"#### {total}"])}


def _stock_rows(split: str) -> list[dict[str, str]]:
    """Word problems of four steps, with worked answers. No sequence of numbers occurs twice."""
    rng, sizes = np.random.default_rng(0), (len(_STARTS), *[len(_CHANGES)] * len(_DAYS))
    start, *changes = np.unravel_index(rng.choice(np.prod(sizes), 5_000, replace=False), sizes)
    numbers = np.stack([np.take(_STARTS, start), *np.take(_CHANGES, changes)], axis=1)
    numbers = numbers[numbers.cumsum(axis=1).min(axis=1) >= 2].tolist()
    stocks, askings = (rng.integers(len(words), size=len(numbers)) for words in (_STOCKS, _ASKINGS))
    problems = list(zip(stocks, askings, numbers, strict=True))[SPLITS[split]]
    return [_stock_row(stock, asking, n[0], n[1:]) for stock, asking, n in problems]


_GENERATORS: dict[str, Callable[[str], list[Any]]] = {
    "sort": functools.partial(_digit_rows, sorted),
    "reverse": functools.partial(_digit_rows, reversed),
    "working": _working_rows,
    "stock": _stock_rows,
    "digits": lambda split: digit_rows(SPLITS[split]),
    "flashes": lambda split: flash_rows(SPLITS[split]),
}


def generate_rows(
    source: str, split: str, generators: Mapping[str, Callable[[str], list[Any]]] | None = None
) -> list[Row]:
    """The rows of `generated:NAME` or `generated:NAME:SPLIT`. Environments have `generators` of their own."""
    generators = generators or _GENERATORS
    name, _, named_split = source.removeprefix(PREFIX).partition(":")
    split = named_split or split
    for what, value, known in (("task", name, generators), ("split", split, SPLITS)):
        if value not in known:
            raise UserError(f"{source}: there is no generated {what} {value!r}; {suggest(value, known)}")
    rows = generators[name](split)
    return [Row(values, f"{PREFIX}{name}:{split} row {number}") for number, values in enumerate(rows, 1)]
