"""The keys under `grading`. docs/grading.md explains them."""

import dataclasses
import math
from typing import Any, Literal

from mimo_jax.errors import require
from mimo_jax.rl.length_penalty import LengthPenalty
from mimo_jax.rl.redistribution import CAP


@dataclasses.dataclass(frozen=True)
class GradingConfig:
    method: Literal["none", "grs", "gar"] = "none"
    cap: float = CAP  # The upper limit of GAR's λ.
    rescale: bool = True  # Whether GAR gives back the advantage that it takes from poor passes.
    rubrics: dict[str, Any] = dataclasses.field(default_factory=dict)  # GRS's default for all tasks.
    length_penalty: LengthPenalty = dataclasses.field(default_factory=LengthPenalty)

    def __post_init__(self) -> None:
        require(self, "cap", 1 <= self.cap < math.inf, "at least 1")
