"""Gives the rows of a task generator, so that they can be read, edited or saved."""

from typing import Any

from mimo_jax.data import generated
from mimo_jax.envs import registry
from mimo_jax.errors import UserError
from mimo_jax.tasks.workbench import rows_of


def generate_tasks(
    name: str, *, split: str = "train", limit: int | None = None, env: str | None = None
) -> list[dict[str, Any]]:
    """Generates the rows of `generated:NAME:SPLIT`.

    Args:
      name: The generator's name.
      split: "train" or "test".
      limit: The most rows to return.
      env: The environment that has the generator. Only your own needs to be named.

    Returns:
      The rows, as dicts.

    Raises:
      UserError: If the generator or the split is unknown.
    """
    kind = registry.environment_class(env) if env else None
    if kind and not kind.generators:
        raise UserError(f"the environment {env} has no generators; give its class a `generators` mapping")
    source = generated.PREFIX + name.removeprefix(generated.PREFIX)
    return [row.values for row in rows_of(source, split, limit, kind)]
