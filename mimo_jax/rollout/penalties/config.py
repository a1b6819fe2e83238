"""The keys under `penalties.NAME` and `rebalance`. docs/penalties.md explains them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from mimo_jax.errors import UserError, at_least, require

LEVELS = ("segment", "context", "sequence", "sample")
# Suffixes of an early stop's name, which mark the turns before its trigger, and those of other contexts.
EARLIER, SIBLING = ":earlier", ":sibling"
MAX_WINDOW = 1024

Action = Literal["monitor", "mask", "set", "scale", "subtract", "segment_penalty"]
_WITH_VALUE = ("set", "scale", "subtract")


class Effect(NamedTuple):
    action: Action
    value: float  # κ, for the segment penalty.


@dataclasses.dataclass(frozen=True)
class PenaltyConfig:
    rule: str | None = None  # By default, the penalty's name.
    scope: Literal["segment", "context", "sequence"] = "segment"  # What the rule judges.
    criterion: str | None = None  # For the rule `judge`.
    limit: float | None = None  # What `garbled` and `repetition` tolerate.
    window: int = 32  # For `repetition`, in tokens.
    action: Literal[Action, "early_stop"] = "monitor"
    level: Literal["segment", "context", "sequence", "sample"] | None = None  # By default, the scope.
    value: float | None = None
    kappa: float = 2.0
    trigger: Action = "monitor"  # An early stop's action on the turn that fired it. It uses `value`.
    earlier: Action = "mask"  # Its action on the earlier turns of that context.
    earlier_value: float | None = None  # The value of `earlier`.

    def __post_init__(self) -> None:
        if LEVELS.index(self.level or self.scope) < LEVELS.index(self.scope):
            raise UserError(f"level is {self.level}, but the rule judges a whole {self.scope}; raise it")
        if self.stops and self.level:
            raise UserError("level means nothing to early_stop, which has trigger and earlier; drop it")
        for name in ("trigger", "earlier"):
            if not self.stops and getattr(self, name) != getattr(PenaltyConfig, name):
                raise UserError(f"{name} needs the action early_stop; set that, or drop it")
        _check_value("value", self.value, self.trigger if self.stops else self.action)
        _check_value("earlier_value", self.earlier_value, self.earlier)
        require(self, "kappa", 1 <= self.kappa < math.inf, "at least 1, and finite")
        require(self, "window", 1 <= self.window <= MAX_WINDOW, f"from 1 to {MAX_WINDOW}")
        at_least(self, 0, "limit")

    @property
    def stops(self) -> bool:
        return self.action == "early_stop"


def _check_value(name: str, value: float | None, action: str) -> None:
    if value is None:
        if action in _WITH_VALUE:
            raise UserError(f"{name} is missing; the action {action} needs a number")
    elif action not in _WITH_VALUE:
        raise UserError(f"{name} means nothing to the action {action}; set it to None, or change the action")
    elif not math.isfinite(value):
        raise UserError(f"{name} must be finite; got {value}")
    elif value < 0 and action != "set":
        raise UserError(f"{name} must be at least 0 to {action}; got {value}")


@dataclasses.dataclass(frozen=True)
class RebalanceConfig:
    max_alpha: float = 2.0
    min_beta: float = 0.5
    weighted: bool = False  # Whether Eq. 5's sums weigh each token as the loss does.

    def __post_init__(self) -> None:
        at_least(self, 1, "max_alpha")
        require(self, "min_beta", 0 < self.min_beta <= 1, "above 0 and at most 1")


Penalties = Mapping[str, PenaltyConfig | None]


def effects(penalties: Penalties) -> dict[str, Effect]:
    """Returns the effect of each hit that a turn can carry, by the hit's name."""
    found: dict[str, Effect] = {}
    for name, config in penalties.items():
        if config is None:
            continue
        own: dict[str, tuple[Action, float | None]]
        if config.action == "early_stop":
            own = {
                name: (config.trigger, config.value),
                name + EARLIER: (config.earlier, config.earlier_value),
                name + SIBLING: ("mask", None),
            }
        else:
            own = {name: (config.action, config.value)}
        found |= {hit: Effect(action, config.kappa if x is None else x) for hit, (action, x) in own.items()}
    return found
