"""From each run's figure to intervals over seeds, and to a verdict."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

LEAST_SEEDS = 3
REPRODUCED, NOT_REPRODUCED = "reproduced", "not reproduced"
INCONCLUSIVE, FAULTY = "inconclusive at this scale", "faulty: its mechanism never acted"
UNFINISHED, NO_FIGURE = "unfinished", "no verdict: a run has no finite value"


class Interval(NamedTuple):
    mean: float | None
    low: float | None  # None if there is only one value.
    high: float | None


def interval(values: Sequence[float] | np.ndarray) -> Interval:
    """Student's 95% interval of the mean."""
    if not len(values):
        return Interval(None, None, None)
    mean, count = float(np.mean(values)), len(values)
    if count < 2:
        return Interval(mean, None, None)
    half = float(stats.t.ppf(0.975, count - 1) * np.std(values, ddof=1) / math.sqrt(count))
    return Interval(mean, mean - half, mean + half)


def verdict(leads: Sequence[float], acted: bool) -> str:
    """Judges the claim that one arm is better, from its lead on each seed."""
    if not acted:
        return FAULTY
    _, low, high = interval(leads)
    if len(leads) < LEAST_SEEDS or low is None or high is None or low <= 0 <= high:
        return INCONCLUSIVE
    return REPRODUCED if low > 0 else NOT_REPRODUCED
