"""Finds the environment for a name or a row, and reads its tasks."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

from mimo_jax.data import generated
from mimo_jax.data.in_memory import Data
from mimo_jax.data.readers import read_rows
from mimo_jax.data.rows import Row, check_version
from mimo_jax.envs import xiaomi
from mimo_jax.envs.base import Environment
from mimo_jax.errors import UserError, suggest
from mimo_jax.judges.base import Judge
from mimo_jax.plugins import blaming, load_plugin
from mimo_jax.rl.types import Task
from mimo_jax.sandbox.base import Sandboxes

FORMAT_VERSION = 1  # For the built-in environments' rows. A row without a version has version 1.
# Each class is in the module `mimo_jax.envs.NAME.environment`, which is imported only when it is needed.
BUILT_IN = {
    "code": "CodeEnvironment",
    "general": "General",
    "visual": "VisualEnvironment",
    "crash": "CrashEnvironment",
    "following": "FollowingEnvironment",
}
_ID_COLUMNS = ("id", "task_id", "instance_id", "key", "name", "extra_info.instance_id")


@dataclasses.dataclass(frozen=True)
class EnvConfig:
    name: str | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


def row_head(env: str, identifier: str) -> dict[str, Any]:
    """Returns the columns that every row which we generate begins with."""
    return {"env": env, "format_version": FORMAT_VERSION, "id": identifier}


def environment_class(name: str) -> type[Environment]:
    if name in BUILT_IN:
        return pkgutil.resolve_name(f"mimo_jax.envs.{name}.environment:{BUILT_IN[name]}")
    found: Any = load_plugin(name, dict.fromkeys(BUILT_IN), "environment")
    if not (inspect.isclass(found) and issubclass(found, Environment)):
        raise UserError(f"environment {name!r} must be a subclass of mimo_jax.Environment")
    return found


def load_environment(
    name: str, sandboxes: Sandboxes, judge: Judge, options: Mapping[str, Any] | None = None
) -> Environment:
    kind = environment_class(name)
    with blaming(f"environment {name!r} with env.options {options}:"):
        return kind(sandboxes, judge, **(options or {}))


def environment_of(row: Row) -> str:
    """Returns the name of a row's built-in environment. A file of tasks must never make code load."""
    if isinstance(name := row.get("env"), str) and name in BUILT_IN:
        return name
    if name := xiaomi.environment_of(row):
        return name
    for name in BUILT_IN:
        if environment_class(name).recognizes(row):
            return name
    if isinstance(named := row.get("env"), str) and named.strip():
        remedy = f"{suggest(named.strip().lower(), BUILT_IN)} (or name your own with --env)"
        raise UserError(f"{row.origin} has the unknown env {named!r:.60}; {remedy}")
    raise UserError(f"{row.origin} is not a task of {', '.join(BUILT_IN)}; name its environment with --env")


def read_task_rows(source: Data, split: str = "train", kind: type[Environment] | None = None) -> list[Row]:
    """As `read_rows`, with the generators of this environment, or else of the built-in ones."""
    if not (isinstance(source, str) and source.startswith(generated.PREFIX)):
        return read_rows(source, split=split)
    kinds = [kind] if kind else map(environment_class, BUILT_IN)
    generators = {name: rows for each in kinds for name, rows in each.generators.items()}
    return generated.generate_rows(source, split, generators or None)


def task_of(environment: Environment, row: Row) -> Task:
    check_version(row, FORMAT_VERSION)
    with blaming(f"{row.origin}: the environment raised"):
        return environment.task(row)


def task_id(row: Row) -> str | int:
    """Returns the row's id, or its file and line if it has none."""
    for value in map(row.get, _ID_COLUMNS):
        if isinstance(value, float) and value.is_integer():  # As pandas writes a column with a gap.
            return int(value)
        if value not in (None, "") and value == value:  # NaN is how pandas spells an empty cell.
            return value if type(value) is int else str(value)
    return row.origin
