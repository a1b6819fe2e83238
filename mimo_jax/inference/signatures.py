"""Lets a function pass options on, so that each is declared once and still shows in `help`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from mimo_jax.errors import suggest

Function = TypeVar("Function", bound=Callable[..., Any])


def options_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: each for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}


def with_options_of(*owners: Callable[..., Any]) -> Callable[[Function], Function]:
    """The function's `**options` become the keyword-only parameters of `owners`, and others are refused."""

    def decorate(function: Function) -> Any:
        own = inspect.signature(function)
        *named, _ = own.parameters.values()
        whole = own.replace(parameters=named + [x for owner in owners for x in options_of(owner).values()])

        @functools.wraps(function)
        def checked(*arguments: Any, **options: Any) -> Any:
            if unknown := [name for name in options if name not in whole.parameters]:
                remedy = suggest(unknown[0], list(options_of(checked)))
                raise TypeError(f"{function.__name__}() has no option {unknown[0]!r}; {remedy}")
            return function(*arguments, **options)

        checked.__signature__ = whole  # type: ignore[attr-defined]
        return checked

    return decorate
