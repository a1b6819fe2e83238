"""Keeps JAX from tracing a function again, since tracing is much of the time before a first step."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

Function = TypeVar("Function", bound=Callable[..., Any])


def traced_once(*static: str) -> Callable[[Function], Function]:
    """Calls with equal shapes and `static` arguments share a trace. It is inlined, so no program changes."""
    jit: Any = jax.jit
    return lambda function: jit(function, static_argnames=static, inline=True)
