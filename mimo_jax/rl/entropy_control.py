"""Moves the four clip bounds to keep the policy's entropy in a band (report, section 5.1).

The report gives the direction: when entropy is too low, the positive band widens and the negative one
narrows; when too high, the reverse. It gives no law, so the one here is this project's. Its state is one
number, the shift u, which starts at 0.
"""

import dataclasses
import math
import numbers
from typing import Any

from mimo_jax.errors import UserError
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
        for field in ("positive", "negative", "entropy_band"):
            pair = getattr(self, field)
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(_is_number, pair))):
                raise UserError(f"{field} is {pair!r}; give two numbers, (low, high)")
            low, high = pair
            if field != "entropy_band" and not 0 <= low <= 1 <= high:
                raise UserError(
                    f"{field} is {pair!r}; it limits the ratio π/μ itself, so give 0 ≤ low ≤ 1 ≤ high"
                )
            if not 0 <= low <= high:
                raise UserError(f"{field} is {pair!r}; give 0 ≤ low ≤ high")
            object.__setattr__(self, field, (float(low), float(high)))  # JSON gives lists.
        if not (_is_number(self.rate) and 0 <= self.rate < math.inf):
            raise UserError(f"rate is {self.rate!r}; give a number above 0, or 0 for fixed bounds")
        if not (_is_number(self.limit) and 0 <= self.limit < 1):
            raise UserError(f"limit is {self.limit!r}; give a number from 0 to below 1")


def update_shift(u: float, entropy: float, config: ClipConfig) -> float:
    """u ← clip(u + rate·(1[H < low] − 1[H > high]), ±limit), once a step. A NaN entropy leaves u alone."""
    if config.rate == 0:
        return 0.0
    low, high = config.entropy_band
    direction = int(entropy < low) - int(entropy > high)
    return float(min(max(u + config.rate * direction, -config.limit), config.limit))


def excess(entropy: float, config: ClipConfig) -> float:
    """How far H lies outside the band."""
    low, high = config.entropy_band
    return abs(entropy - min(max(entropy, low), high))


def clip_bounds(u: float, config: ClipConfig) -> ClipBounds:
    """The positive bounds to the power 1 + u, the negative ones to 1 − u. Both bands always hold 1."""
    return ClipBounds(
        positive_low=config.positive[0] ** (1 + u),
        positive_high=config.positive[1] ** (1 + u),
        negative_low=config.negative[0] ** (1 - u),
        negative_high=config.negative[1] ** (1 - u),
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
