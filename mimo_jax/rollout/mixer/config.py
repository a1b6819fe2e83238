"""The keys under `mixer` (docs/mixer.md)."""

import dataclasses
import math
from typing import Literal

from mimo_jax.errors import require


@dataclasses.dataclass(frozen=True)
class MixerConfig:
    oversampling: float = 1.5  # How many steps ahead the sources work, on average.
    min_oversampling: float = 0.25
    max_oversampling: float = 3.0
    alpha: float = 0.5  # 0 schedules by this batch's deficits alone, 1 by the targets alone.
    min_acceptance: float = 0.1  # The floor on a source's estimated acceptance rate.
    kv_margin: float = 1.5
    concurrency: int | None = None  # Rollouts in flight, over all sources.
    starved: Literal["short", "stop"] = "short"
    replay: str | None = None
    recover: bool = True

    def __post_init__(self) -> None:
        low, high = self.min_oversampling, self.max_oversampling
        require(self, "min_oversampling", 0 <= low < math.inf, "at least 0")
        require(self, "max_oversampling", low <= high < math.inf, f"at least min_oversampling, {low}")
        between = f"from min_oversampling to max_oversampling, {low} to {high}"
        require(self, "oversampling", low <= self.oversampling <= high, between)
        require(self, "alpha", 0 <= self.alpha <= 1, "from 0 to 1")
        require(self, "min_acceptance", 0 < self.min_acceptance <= 1, "above 0 and at most 1")
        require(self, "kv_margin", 1 <= self.kv_margin < math.inf, "at least 1")
        require(self, "concurrency", self.concurrency is None or self.concurrency >= 1, "at least 1, or None")
        require(self, "starved", self.starved in ("short", "stop"), "'short' or 'stop'")
