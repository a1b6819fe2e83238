"""An environment with slow grading, for experiments on scheduling: `mimo_jax.envs.delayed:Delayed`."""

import collections
import contextlib
import functools
import itertools
import random
import time
from collections.abc import Iterator
from typing import Any

from mimo_jax.data.generated import generate_rows
from mimo_jax.envs.base import Environment, Episode, Solution
from mimo_jax.judges.base import Judge
from mimo_jax.rl.types import Task
from mimo_jax.sandbox.base import Sandboxes


def _rows(name: str, split: str) -> list[dict[str, Any]]:
    return [{**row.values, "delayed": split == "train"} for row in generate_rows(name, split)]


class Delayed(Environment):
    """Rewards an exact answer. Grading a row marked `delayed` first sleeps for a log-normal time.

    The n-th rollout of a task sleeps as long in every run, so that runs can be paired.
    """

    generators = {"sort": functools.partial(_rows, "sort")}  # noqa: RUF012

    def __init__(self, sandboxes: Sandboxes, judge: Judge, median_seconds: float, sigma: float) -> None:
        super().__init__(sandboxes, judge)
        self._median, self._sigma = float(median_seconds), float(sigma)  # A flag gives text.
        self._counts = collections.defaultdict[str, Iterator[int]](itertools.count)

    @contextlib.contextmanager
    def start(self, task: Task) -> Iterator[Episode]:
        rng = random.Random(f"{task.origin} {next(self._counts[task.origin])}")
        seconds = self._median * rng.lognormvariate(0, self._sigma) if task.columns.get("delayed") else 0

        def grade(answer: str) -> float:
            time.sleep(seconds)
            return float(answer == task.answer)

        yield Episode(grade)

    def solution(self, task: Task) -> Solution:
        return Solution(str(task.answer))
