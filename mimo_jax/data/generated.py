"""Tasks that are generated rather than read, so that a first run needs no download."""

import numpy as np

from mimo_jax.data.rows import Row
from mimo_jax.errors import UserError, suggest

PREFIX = "generated:"
_DIGITS = 10
_SPLITS = {"test": slice(0, 256), "train": slice(256, None)}


def _sort_rows(split: str) -> list[dict[str, str]]:
    """Ten digits, to be written in rising order. No question occurs twice, in either split."""
    numbers = np.random.default_rng(0).choice(10**_DIGITS, 20_000, replace=False)[_SPLITS[split]]
    questions = [f"{number:0{_DIGITS}d}" for number in numbers]
    return [{"question": question, "answer": "".join(sorted(question))} for question in questions]


_GENERATORS = {"sort": _sort_rows}


def generate_rows(source: str, split: str) -> list[Row]:
    """The rows of `generated:NAME` or `generated:NAME:SPLIT`."""
    name, _, named_split = source.removeprefix(PREFIX).partition(":")
    split = named_split or split
    for what, value, known in (("task", name, _GENERATORS), ("split", split, _SPLITS)):
        if value not in known:
            raise UserError(f"{source}: there is no generated {what} {value!r}; {suggest(value, known)}")
    rows = _GENERATORS[name](split)
    return [Row(values, f"{PREFIX}{name}:{split} row {number}") for number, values in enumerate(rows, 1)]
