"""The errors that commands print as one line: a user's mistakes, and failures of the infrastructure."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator


class UserError(Exception):
    """A mistake that the user can mend. Its message names the file, row or key, and the remedy."""


class Diverged(UserError):
    """The logits or the gradients are no longer finite."""


class HubUnreachable(UserError):
    """The hub gave no answer about a model, which may well exist."""


class InfrastructureError(Exception):
    """A failure that is not the policy's. The rollout gets no reward, and stays out of its group's mean."""


def is_caused_by(error: BaseException | None, kind: type[Exception]) -> bool:
    """Sees through `about`."""
    return error is not None and (isinstance(error, kind) or is_caused_by(error.__cause__, kind))


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the closest known one, or else all of them."""
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


def require(section: object, name: str, holds: bool, wanted: str) -> None:
    """Refuses a config unless what is `wanted` of its field `name` holds."""
    if not holds:
        raise UserError(f"{name} must be {wanted}; got {getattr(section, name)!r}")


def above_zero(section: object, *names: str, optional: bool = False) -> None:
    """Refuses a config whose fields of these names are not above 0. None passes only if they are optional."""
    for name in names:
        value = getattr(section, name)
        require(section, name, optional if value is None else value > 0, "above 0")


def at_least(section: object, least: int, *names: str) -> None:
    """Refuses a config whose fields of these names are below `least`. None passes."""
    require_at_least(least, **{name: getattr(section, name) for name in names})


def require_at_least(least: int, /, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value >= least:
            raise UserError(f"{name} must be at least {least}; got {value}")


def require_plain_names(key: str, names: Iterable[str]) -> None:
    """The names under a config's `key` become parts of metrics' names, and of paths."""
    for name in names:
        if not re.fullmatch(r"[\w-]{1,64}", str(name), re.ASCII):
            raise UserError(f"{key} has the name {name!r:.80}; use letters, digits, _ and -")


@contextlib.contextmanager
def about(subject: str | None) -> Iterator[None]:
    """Puts `subject`, if there is one, before the message of a `UserError`."""
    try:
        yield
    except UserError as error:
        if not subject:
            raise
        raise UserError(f"{subject}: {error}") from error
