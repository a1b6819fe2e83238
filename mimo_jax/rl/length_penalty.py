"""The group-relative length penalty (report, section 4.3.3). On the host, in float64."""

import dataclasses
import math

import numpy as np
from jaxtyping import Bool, Float, Int

from mimo_jax.errors import require


@dataclasses.dataclass(frozen=True)
class LengthPenalty:
    """The defaults are the reference profile of Xiaomi's released training code."""

    enabled: bool = False
    deduction: float = 0.2  # X
    tolerance: float = 0.0  # δ
    saturation: float = 1.0  # s
    exponent: float = 1.5  # γ
    percentile: float = 30.0  # B
    min_pass_rate: float = 0.5  # A

    def __post_init__(self) -> None:
        require(self, "deduction", 0 <= self.deduction < math.inf, "at least 0")
        require(self, "tolerance", 0 <= self.tolerance < math.inf, "at least 0")
        require(self, "saturation", self.tolerance < self.saturation < math.inf, "above tolerance")
        require(self, "exponent", 1 <= self.exponent < math.inf, "at least 1")
        require(self, "percentile", 0 < self.percentile < 100, "above 0 and below 100")
        require(self, "min_pass_rate", 0 <= self.min_pass_rate <= 1, "from 0 to 1")


def length_deductions(
    lengths: Int[np.ndarray, "rollouts"], passed: Bool[np.ndarray, "rollouts"], penalty: LengthPenalty
) -> Float[np.ndarray, "rollouts"]:
    """R − R̃ = 1[pass] · X · clip((ℓ/ℓ* − 1 − δ)/(s − δ), 0, 1)^γ (Eq. 4), over a group's valid rollouts.

    ℓ* is the B-th percentile of the passing lengths. Nothing is deducted unless the pass rate is above A.
    """
    if not passed.any() or passed.mean() <= penalty.min_pass_rate:
        return np.zeros(len(lengths))
    if (reference := np.percentile(lengths[passed], penalty.percentile)) <= 0:
        return np.zeros(len(lengths))
    excess = (lengths / reference - 1 - penalty.tolerance) / (penalty.saturation - penalty.tolerance)
    return passed * penalty.deduction * np.clip(excess, 0, 1) ** penalty.exponent
