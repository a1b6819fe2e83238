"""Advantage shaping, and the segment penalty (report, sections 4.3.3 and 6.1). On the host, in float64."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

PerTurn = Float[np.ndarray, "turns"]


def shaped(
    advantage: float, sets: Sequence[float], scales: Sequence[float], deductions: Sequence[float]
) -> float:
    """Applies the lowest of `sets`, then `scales`, then `deductions`, in whatever order they were listed."""
    return min(sets, default=advantage) * math.prod(scales) - math.fsum(deductions)


def segment_penalty(
    advantages: PerTurn,
    flagged: Bool[np.ndarray, "turns"],
    kappas: PerTurn,
    weights: PerTurn,
    max_alpha: float,
    min_beta: float,
) -> tuple[PerTurn, float, float]:
    """Eq. 5, over a whole batch: Ã = α(1−h)·A if A > 0, and (β(1−h) + κh)·A otherwise. Returns Ã, α and β.

    α and β keep each sign's Σ weight·A as it was, unless one hits its bound or has only flagged turns.
    h is `flagged`, and a turn's weight is the sum of the loss weights of its trained tokens.
    """
    mass, positive, negative = weights * np.abs(advantages), advantages > 0, advantages < 0
    removed, added = mass[positive & flagged].sum(), ((kappas - 1) * mass)[negative & flagged].sum()
    clean_positive, clean_negative = mass[positive & ~flagged].sum(), mass[negative & ~flagged].sum()
    alpha = min(max_alpha, 1 + removed / clean_positive) if clean_positive else 1.0
    beta = max(min_beta, 1 - added / clean_negative) if clean_negative else 1.0
    scales = np.where(positive, np.where(flagged, 0, alpha), np.where(flagged, kappas, beta))
    return scales * advantages, float(alpha), float(beta)


def repeated_share(tokens: Int[np.ndarray, "tokens"], window: int) -> float:
    """The share of tokens that end an n-gram of length `window` that already occurred earlier."""
    data, size = tokens.tobytes(), tokens.itemsize
    starts = range(0, len(data) - size * (window - 1), size)
    distinct = {hash(data[start : start + size * window]) for start in starts}
    return (len(starts) - len(distinct)) / max(len(tokens), 1)
