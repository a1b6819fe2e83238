"""Reads a row's constraints, and refuses those that no reply could be checked against."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

from mimo_jax.data.rows import Row
from mimo_jax.envs.fields import as_number, checked_choice
from mimo_jax.envs.following import text
from mimo_jax.envs.following.checks import CHECKS, NEED_LANGUAGE, RELATIONS
from mimo_jax.errors import UserError, suggest


@dataclasses.dataclass(frozen=True)
class Constraint:
    kind: str
    arguments: Mapping[str, Any]

    def holds(self, reply: str) -> bool:
        return CHECKS[self.kind](reply, **self.arguments)

    def __str__(self) -> str:
        return " ".join([self.kind, *(f"{name}={value!r:.80}" for name, value in self.arguments.items())])


def read_constraints(row: Row) -> list[Constraint]:
    kinds = _list(row.get("instruction_id_list"), f"{row.origin}: instruction_id_list")
    given = row.get("kwargs")
    kwargs = [None] * len(kinds) if given is None else _list(given, f"{row.origin}: kwargs")
    if len(kwargs) != len(kinds):
        raise UserError(
            f"{row.origin} has {len(kinds)} in instruction_id_list and {len(kwargs)} in kwargs; "
            "give each instruction its own object, {} if it takes nothing"
        )
    return [_constraint(kind, values, row.origin) for kind, values in zip(kinds, kwargs, strict=True)]


def read_count(value: Any, where: str) -> int:
    """Reads a whole number, which may arrive as 3.0 from a column with gaps, or as "3" from CSV."""
    if not ((count := as_number(value)).is_integer() and 0 <= count < 1e9):
        raise UserError(f"{where} is {value!r:.60}; it must be a whole number, 0 or more")
    return int(count)


def _constraint(kind: Any, values: Any, origin: str) -> Constraint:
    checked_choice(kind, CHECKS, "instruction", origin)
    where, types = f"{origin}: {kind}", _parameters(kind)
    if not isinstance(values, Mapping | None):
        raise UserError(f"{where} has the kwargs {values!r:.60}; they must be an object")
    # On the hub, every object has the keys of all the others, as nulls.
    values = {name: value for name, value in (values or {}).items() if value is not None}
    if values.keys() != types.keys():
        wanted, given = (", ".join(map(str, names)) or "nothing" for names in (types, values))
        raise UserError(f"{where} takes {wanted} in kwargs, but has {given:.200}")
    arguments = {name: _argument(name, types[name], values[name], f"{where}: {name}") for name in types}
    if "nth_paragraph" in arguments and not 1 <= arguments["nth_paragraph"] <= arguments["num_paragraphs"]:
        raise UserError(f"{where}: nth_paragraph must be from 1 to num_paragraphs")
    if kind in NEED_LANGUAGE:
        language, known = arguments.get("language", "en"), text.known_languages()
        if language not in known:
            raise UserError(f"{where}: cannot detect {language!r:.60}; {suggest(language, known)}")
    return Constraint(kind, arguments)


@functools.cache
def _parameters(kind: str) -> dict[str, Any]:
    _, *parameters = inspect.signature(CHECKS[kind]).parameters.values()
    return {parameter.name: parameter.annotation for parameter in parameters}


def _argument(name: str, kind: Any, value: Any, where: str) -> Any:
    if kind is int:
        return read_count(value, where)
    if kind is not str:
        return [_argument(name, str, item, where) for item in _list(value, where)]
    if not (isinstance(value, str) and (value := value.strip())):
        raise UserError(f"{where} holds {value!r:.60}; it must be text, and not blank")
    if name.endswith("relation") and value not in RELATIONS:
        raise UserError(f"{where} is {value!r:.60}; choose from {', '.join(RELATIONS)}")
    if name == "letter" and len(value) != 1:
        raise UserError(f"{where} is {value!r:.60}; it must be one character")
    return value


def _list(value: Any, where: str) -> list[Any]:
    if not (isinstance(value, list | tuple) and value):
        raise UserError(f"{where} is {value!r:.60}; it must be a list, and not empty")
    return list(value)
