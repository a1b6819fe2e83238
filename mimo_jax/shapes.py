"""Arithmetic on array sizes, and a type for arrays on either side of a jitted call."""

from typing import Any, TypeAlias

AnyArray: TypeAlias = Any  # NumPy on the host, JAX inside a program.


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit
