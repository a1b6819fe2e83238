"""A family of small functions on lists, each with a description: filter, transform, then reduce."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any

from mimo_jax.data.generated import SPLITS

_TRAIN_ROWS = 2_048

# Each part is (its name, its description, its Python expression).
_CHOICES = (
    ("even", "even numbers", "x % 2 == 0"),
    ("odd", "odd numbers", "x % 2 == 1"),
    *((f"above_{n}", f"numbers above {n}", f"x > {n}") for n in range(1, 10)),
    *((f"below_{n}", f"numbers below {n}", f"x < {n}") for n in range(6, 15)),
    *((f"multiples_of_{n}", f"multiples of {n}", f"x % {n} == 0") for n in (3, 4, 5)),
)
_STEPS = (
    ("squared", "squares each", "x * x"),
    ("negated", "negates each", "-x"),
    *((f"plus_{n}", f"adds {n} to each", f"x + {n}") for n in range(1, 6)),
    *((f"times_{n}", f"multiplies each by {n}", f"x * {n}") for n in range(2, 6)),
    *((f"over_{n}", f"divides each by {n}, rounding down", f"x // {n}") for n in (2, 3)),
)
_ENDS = (
    ("sum", "their sum", "sum(kept)"),
    ("max", "the largest, or None if there is none", "max(kept, default=None)"),
    ("min", "the smallest, or None if there is none", "min(kept, default=None)"),
    ("list", "them as a list, in their order", "kept"),
    ("sorted", "them as a list, in rising order", "sorted(kept)"),
    ("reversed", "them as a list, last first", "kept[::-1]"),
    ("distinct", "the distinct ones as a list, in rising order", "sorted(set(kept))"),
    ("joined", "them as one string, with commas between", "','.join(map(str, kept))"),
)

Part = tuple[str, str, str]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    choice: Part
    step: Part
    end: Part

    @property
    def name(self) -> str:
        return f"{self.end[0]}_{self.choice[0]}_{self.step[0]}"

    @property
    def words(self) -> str:
        return f"takes the {self.choice[1]} in a list of integers, {self.step[1]}, and returns {self.end[1]}"

    @property
    def body(self) -> str:
        return f"    kept = [{self.step[2]} for x in numbers if {self.choice[2]}]\n    return {self.end[2]}\n"

    def __call__(self, numbers: Sequence[int]) -> Any:
        choose, step = _function("x", self.choice[2]), _function("x", self.step[2])
        return _function("kept", self.end[2])([step(x) for x in numbers if choose(x)])

    def mistaken(self, rng: random.Random) -> "Pipeline":
        """Returns a copy with one of its three parts drawn again at random."""
        field, parts = rng.choice((("choice", _CHOICES), ("step", _STEPS), ("end", _ENDS)))
        return dataclasses.replace(self, **{field: rng.choice(parts)})

    def inputs(self, rng: random.Random) -> list[list[int]]:
        """Returns test inputs with varied results: random lists, one that meets every threshold, and []."""
        while True:
            lists = [rng.choices(range(-5, 21), k=size) for size in (5, 3, 7, 9)]
            if len({repr(self(numbers)) for numbers in lists}) > 2:
                return [*lists, [*range(15, -1, -1), 4, 5, 12], []]


@functools.cache
def _function(argument: str, expression: str) -> Callable[[Any], Any]:
    return eval(f"lambda {argument}: {expression}")  # It only ever sees the tables above.


def split_of(items: Sequence[Any], split: str, train_rows: int = _TRAIN_ROWS) -> list[Any]:
    return random.Random(0).sample(items, len(items))[SPLITS[split]][:train_rows]


def pipelines(split: str) -> list[Pipeline]:
    return split_of([Pipeline(*parts) for parts in itertools.product(_CHOICES, _STEPS, _ENDS)], split)
