"""Whole-number rounding. It is apart from `shapes`, so that tokenizing and reading media need no JAX."""

from typing import Any, TypeVar

Size = TypeVar("Size", bound=Any)  # An integer, or an array of them.


def ceil_div(size: Size, unit: int) -> Size:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit
