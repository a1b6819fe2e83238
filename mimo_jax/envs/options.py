"""Reads `env.options`, which are text when they come from the command line."""

import dataclasses
import math

from mimo_jax.envs.base import Environment
from mimo_jax.envs.fields import as_number
from mimo_jax.errors import UserError
from mimo_jax.judges.base import Judge
from mimo_jax.sandbox.base import Sandboxes


@dataclasses.dataclass(eq=False)
class WithOptions(Environment):
    """The fields that a subclass adds are its options. Those of type bool are read here."""

    sandboxes: Sandboxes
    judge: Judge

    def __post_init__(self) -> None:
        for name in (field.name for field in dataclasses.fields(self) if field.type is bool):
            if (word := str(getattr(self, name)).lower()) not in ("true", "false", "1", "0"):
                raise UserError(f"env.options.{name} is {getattr(self, name)!r}; give true or false")
            setattr(self, name, word in ("true", "1"))


def number(value: object, name: str, most: float = math.inf) -> float:
    """Returns the option as a number above 0 and up to `most`, or raises UserError."""
    if not (math.isfinite(found := as_number(value)) and 0 < found <= most):
        bound = f" and up to {most:g}" if most < math.inf else ""
        raise UserError(f"env.options.{name} is {value!r}; give a number above 0{bound}")
    return found
