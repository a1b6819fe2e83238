"""Tells the errors that are one task's reason from those that end the command."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.plugins import describe_error

# One for each candidate: its `id`, and either its `row` or the `reason` why it has none.
Results = Iterator[dict[str, Any]]


class Unusable(UserError):
    """A mistake in the set-up, which every task would meet: it ends the command, and is no task's finding."""


class LeftOut(ValueError):
    """A candidate makes no task. As a ValueError, it also makes a client send a reply back to its model."""


@contextlib.contextmanager
def fatal() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise Unusable(str(error)) from error


@contextlib.contextmanager
def as_feedback() -> Iterator[None]:
    """Blames a model for what the readers of users' rows refuse."""
    try:
        yield
    except UserError as error:
        raise LeftOut(as_reason(error)) from error


def as_reason(error: Exception) -> str:
    """Describes one task's error as a finding. A mistake in the set-up is raised again instead."""
    if isinstance(error, Unusable):
        raise error
    if isinstance(error, UserError | LeftOut):
        return str(error)
    if isinstance(error, InfrastructureError):
        return f"infrastructure failure: {error}"
    return f"the environment raised {describe_error(error)}"


def row_or_reason(
    identifier: str | int, make: Callable[[], Any], own: tuple[type[Exception], ...] = (Exception,)
) -> dict[str, Any]:
    """Returns one of the `Results`. Only the errors in `own` count as the candidate's."""
    try:
        return {"id": identifier, "row": make()}
    except own as error:
        return {"id": identifier, "reason": as_reason(error)}
