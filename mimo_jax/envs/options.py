"""Reads `env.options`, which are text when they come from the command line."""

import contextlib
import math
from typing import Any

from mimo_jax.errors import UserError


def flag(value: object, name: str) -> bool:
    if (word := str(value).lower()) not in ("true", "false", "1", "0"):
        raise UserError(f"env.options.{name} is {value!r}; give true or false")
    return word in ("true", "1")


def number(value: Any, name: str, most: float = math.inf) -> float:
    """Returns the option as a number above 0 and up to `most`, or raises UserError."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and 0 < float(value) < math.inf and float(value) <= most:
            return float(value)
    bound = f" and up to {most:g}" if most < math.inf else ""
    raise UserError(f"env.options.{name} is {value!r}; give a number above 0{bound}")
