"""How steadily and evenly the sources filled one step's batch: what the report's Figure 16 compares."""

import math
from collections.abc import Sequence

from mimo_jax.rollout.mixer.lanes import AheadLane


class Occupancy:
    """Measures the sources that work ahead. docs/mixer.md defines the metrics."""

    def __init__(self, lanes: Sequence[AheadLane]) -> None:
        self._lanes = lanes
        self._seconds = 0.0
        # Each source's groups in flight, and their square, integrated over time.
        self._sums, self._squares = [0.0] * len(lanes), [0.0] * len(lanes)
        self._starts = self._changed = 0

    def advance(self, seconds: float) -> None:
        self._seconds += seconds
        for at, lane in enumerate(self._lanes):
            self._sums[at] += seconds * len(lane.flying)
            self._squares[at] += seconds * len(lane.flying) ** 2

    def count_start(self, changed_by_alpha: bool) -> None:
        self._starts += 1
        self._changed += changed_by_alpha

    def metrics(self) -> dict[str, float]:
        if len(self._lanes) < 2 or not any(self._sums):
            return {}
        deviations = (
            _deviation(total / self._seconds, squares / self._seconds)
            for total, squares in zip(self._sums, self._squares, strict=True)
        )
        filled = [len(lane.accepted) / lane.target for lane in self._lanes]
        mean, mean_square = (sum(x**power for x in filled) / len(filled) for power in (1, 2))
        return {
            "mixer/occupancy_swing": sum(deviations) * self._seconds / sum(self._sums),
            "mixer/imbalance": _deviation(mean, mean_square) / mean if mean else 0.0,
            "mixer/changed_by_alpha": self._changed / max(self._starts, 1),
        }


def _deviation(mean: float, mean_square: float) -> float:
    return math.sqrt(max(mean_square - mean**2, 0))
