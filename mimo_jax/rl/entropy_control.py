"""Moves the four clip bounds to keep the policy's entropy in a band (report, section 5.1).

The report gives the direction: when entropy is too low, the positive band widens and the negative one
narrows; when too high, the reverse. It gives no law, so the one here is this project's. Its state is one
number, the shift u, which starts at 0.
"""

import dataclasses
import math

from mimo_jax.errors import require
from mimo_jax.rl.objectives import ClipBounds


@dataclasses.dataclass(frozen=True)
class ClipConfig:
    """The bands at u = 0, which default to the report's, and the controller's settings."""

    positive: tuple[float, float] = (0.2, 5.0)  # Limits on π/μ where the advantage is ≥ 0.
    negative: tuple[float, float] = (0.2, 5.0)
    entropy_band: tuple[float, float] = (0.3, 0.6)  # In nats a token.
    rate: float = 0.1  # How far u moves in a step; 0 turns the controller off.
    limit: float = 0.5  # The largest |u|.

    def __post_init__(self) -> None:
        for name, band in (("positive", self.positive), ("negative", self.negative)):
            wanted = "bounds on the ratio π/μ itself, (low, high) with 0 ≤ low ≤ 1 ≤ high"
            require(self, name, len(band) == 2 and 0 <= band[0] <= 1 <= band[1], wanted)
        band = self.entropy_band
        require(self, "entropy_band", len(band) == 2 and 0 <= band[0] <= band[1], "(low, high), from 0 up")
        require(self, "rate", 0 <= self.rate < math.inf, "above 0, or 0 for fixed bounds")
        require(self, "limit", 0 <= self.limit < 1, "from 0 to below 1")


def update_shift(u: float, entropy: float, config: ClipConfig) -> float:
    """u ← clip(u + rate·(1[H < low] − 1[H > high]), ±limit), once a step. A NaN entropy leaves u alone."""
    if config.rate == 0:
        return 0.0
    low, high = config.entropy_band
    direction = int(entropy < low) - int(entropy > high)
    return float(min(max(u + config.rate * direction, -config.limit), config.limit))


def excess(entropy: float, config: ClipConfig) -> float:
    """How far the entropy lies outside its band, in nats."""
    low, high = config.entropy_band
    return abs(entropy - min(max(entropy, low), high))


def clip_bounds(u: float, config: ClipConfig) -> ClipBounds:
    """Raises the positive bounds to the power 1 + u and the negative to 1 − u, so each band contains 1."""
    return ClipBounds(
        positive_low=config.positive[0] ** (1 + u),
        positive_high=config.positive[1] ** (1 + u),
        negative_low=config.negative[0] ** (1 - u),
        negative_high=config.negative[1] ** (1 - u),
    )
