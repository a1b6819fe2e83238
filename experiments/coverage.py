"""Simulates how often the paired interval covers a known difference (docs/comparing.md).

Nothing is sampled from a model. Each world draws tasks with a true figure on both sides, and then rollouts.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special, stats

from experiments import harness
from mimo_jax.report.paired import paired_interval

# From a generator and a shape, each task's true figure under A and under B.
World = Callable[[np.random.Generator, tuple[int, ...]], tuple[np.ndarray, np.ndarray]]
TASKS = (5, 20, 100, 500)
ROLLOUTS = {"1": (1, 1), "4": (4, 4), "16": (16, 16), "2 and 8": (2, 8)}
_TRUTH_TASKS = 2_000_000  # So many give the true difference to within 0.0005.


def _logistic(centre: float, spread: float, correlation: float, gain: float) -> World:
    """The logit of a task's pass rate is normal on both sides."""

    def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        a, own = rng.normal(size=(2, *shape))
        b = correlation * a + np.sqrt(1 - correlation**2) * own
        return special.expit(centre + spread * a), special.expit(centre + gain + spread * b)

    return draw


def _rare_gains(rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """A task always passes or always fails, and B has learnt one task in twenty."""
    difficulty = rng.random(shape)
    return (difficulty < 0.5).astype(float), (difficulty < 0.55).astype(float)


def _rewards(rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    a = rng.lognormal(0, 0.5, shape)
    return a, a * rng.lognormal(0.1, 0.5, shape)


WORLDS: dict[str, World] = {
    "even": _logistic(0, 0, 0, 0.4),
    "uneven, correlated": _logistic(0, 2.5, 0.9, 0.5),
    "uneven, independent": _logistic(0, 2.5, 0, 0.5),
    "no difference": _logistic(0, 2.5, 0.9, 0),
    "nearly all pass": _logistic(3, 1.5, 0.9, 1),
    "rare gains": _rare_gains,
    "skewed rewards": _rewards,
}


def true_difference(world: str, tasks: int = _TRUTH_TASKS) -> float:
    a, b = WORLDS[world](np.random.default_rng(0), (tasks,))
    return float(np.mean(b - a))


def coverage(
    world: str, truth: float, tasks: int, rollouts: tuple[int, int], trials: int
) -> dict[str, float]:
    """The share of trials in which our interval holds `truth`, and in which Student's does."""
    rng = np.random.default_rng([list(WORLDS).index(world), tasks, *rollouts])
    sides = zip(WORLDS[world](rng, (trials, tasks)), rollouts, strict=True)
    if WORLDS[world] is _rewards:
        a, b = (rng.gamma(4, true[..., None] / 4, (trials, tasks, n)) for true, n in sides)
        differences, reaches = b.mean(-1) - a.mean(-1), np.ptp(np.concatenate([a, b], -1), axis=(1, 2))
    else:
        a, b = (rng.binomial(n, true) / n for true, n in sides)
        differences, reaches = b - a, np.ones(trials)
    low, high = np.array([*map(paired_interval, differences, reaches)]).T
    half = stats.t.ppf(0.975, tasks - 1) * stats.sem(differences, axis=1)
    return {
        "ours": float(np.mean((low <= truth) & (truth <= high))),
        "student": float(np.mean(np.abs(differences.mean(axis=1) - truth) <= half)),
    }


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    truths = {world: true_difference(world) for world in WORLDS}
    cells = [
        {"world": world, "tasks": tasks, "rollouts": rollouts}
        | coverage(world, truths[world], tasks, ROLLOUTS[rollouts], flags.trials)
        for world, tasks, rollouts in itertools.product(WORLDS, TASKS, ROLLOUTS)
    ]
    return {"simulated": True, "trials": flags.trials, "true_differences": truths, "cells": cells}


def table(result: dict[str, Any]) -> str:
    def row(tasks: int, rollouts: str) -> list[Any]:
        own = [cell for cell in result["cells"] if (cell["tasks"], cell["rollouts"]) == (tasks, rollouts)]
        shares = ([100 * cell[arm] for cell in own] for arm in ("ours", "student"))
        return [tasks, rollouts, *(f"{np.mean(x):.1f} ({min(x):.1f} to {max(x):.1f})" for x in shares)]

    header = ["tasks", "rollouts", "covered, %", "by Student's interval, %"]
    return harness.table(header, itertools.starmap(row, itertools.product(TASKS, ROLLOUTS)))


if __name__ == "__main__":
    parser = harness.make_parser("coverage", __doc__)
    parser.add_argument("--trials", type=harness.count, default=2000, help="For each cell. Default: 2000")
    harness.run(parser, measure, table)
