"""`run:NAME[@…]`: how one run of a recipe, or one arm of an ablation, names another's model."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from mimo_jax.errors import UserError, suggest


def reference(value: Any) -> re.Match[str] | None:
    """Matches `run:NAME[@…]`. The groups are the name, and the `@…` if there is one."""
    return re.fullmatch(r"run:([\w-]+)(@.+)?", value) if isinstance(value, str) else None


def named_runs(values: Iterable[Any]) -> list[str]:
    return [named[1] for named in map(reference, values) if named]


def in_order(needs: Mapping[str, Collection[str]], prefix: str, noun: str) -> list[str]:
    """Sorts runs so that each follows those that it needs. Errors put `prefix` before a name."""
    for name, named in needs.items():
        if unknown := set(named) - set(needs):
            remedy = suggest(f"run:{min(unknown)}", [f"run:{known}" for known in needs])
            raise UserError(f"{prefix}{name} names run:{min(unknown)}, which is no {noun}; {remedy}")
    waiting, ordered = dict(needs), []
    while ready := [name for name, named in waiting.items() if waiting.keys().isdisjoint(named)]:
        ordered.append(ready[0])
        del waiting[ready[0]]
    if waiting:
        raise UserError(f"{prefix}{min(waiting)} waits for {noun}s that need each other; break that circle")
    return ordered
