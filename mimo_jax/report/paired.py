"""The interval of a paired difference, with the task as the unit (docs/comparing.md)."""

import numpy as np
from jaxtyping import Float

_Z2 = 1.959964**2  # For 95%.


def paired_interval(differences: Float[np.ndarray, " tasks"], reach: float = 1.0) -> tuple[float, float]:
    """The 95% score interval for the mean of differences that lie between −reach and reach.

    A mean δ is inside if (mean − δ)² ≤ z² · variance(δ) / tasks, where variance(δ) is that of the likeliest
    distribution on [−reach, reach] with the mean δ. That distribution may put weight on an end that no task
    has shown, so the interval keeps a width even if every task is tied. For differences of −1, 0 and 1, this
    is the interval of Tango (Statistics in Medicine 17, 1998).
    """
    scaled = np.clip(np.asarray(differences, float) / reach, -1, 1)
    return reach * _lower_limit(scaled), -reach * _lower_limit(-scaled)


def _lower_limit(differences: Float[np.ndarray, " tasks"]) -> float:
    """The likeliest distribution weighs a task by 1 / (1 + λ(d − δ)), and has the variance (mean − δ) / λ.

    At the limit, therefore, λ = z² / (tasks · (mean − δ)), which leaves one equation: its mean must be δ.
    """
    from scipy import optimize  # Slow to import, and a training run does not need it.

    tasks, mean = len(differences), float(differences.mean())

    def excess(limit: float) -> float:
        above = differences - limit
        return float(np.sum(above / (tasks * (mean - limit) + _Z2 * above)))

    # This is the limit if the distribution also needs weight at −1. A hair less keeps `excess` finite.
    highest = (tasks * mean - _Z2) / (tasks + _Z2) - 1e-12
    if highest <= -1 or excess(highest) >= 0:
        return max(highest, -1.0)
    return float(optimize.brentq(excess, -1, highest))
