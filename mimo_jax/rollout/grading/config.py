"""The keys under `grading`. docs/grading.md explains them."""

import dataclasses
import math
from typing import Any, Literal

from mimo_jax.errors import UserError
from mimo_jax.rl.length_penalty import LengthPenalty
from mimo_jax.rl.redistribution import CAP


@dataclasses.dataclass(frozen=True)
class GradingConfig:
    method: Literal["none", "grs", "gar"] = "none"
    pass_reward: float = 0.5  # From this test reward up, a rollout has passed.
    cap: float = CAP  # Of GAR's λ.
    rescale: bool = True  # Whether GAR gives back the advantage that it takes from poor passes.
    rubrics: dict[str, Any] = dataclasses.field(default_factory=dict)  # GRS's, for tasks that have none.
    length_penalty: LengthPenalty = dataclasses.field(default_factory=LengthPenalty)

    def __post_init__(self) -> None:
        if not math.isfinite(self.pass_reward):
            raise UserError(f"pass_reward must be finite; got {self.pass_reward}")
        if self.method == "gar" and self.pass_reward <= 0:
            raise UserError(f"pass_reward must be above 0, which GAR gives a hack; got {self.pass_reward}")
        if not 1 <= self.cap < math.inf:
            raise UserError(f"cap must be at least 1; got {self.cap}")
