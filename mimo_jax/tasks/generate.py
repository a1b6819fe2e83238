"""A generator's rows, to read, edit or keep."""

from typing import Any

from mimo_jax.data import generated
from mimo_jax.envs import registry
from mimo_jax.errors import UserError
from mimo_jax.tasks.workbench import rows_of


def generate_tasks(
    name: str, *, split: str = "train", limit: int | None = None, env: str | None = None
) -> list[dict[str, Any]]:
    """The rows of `generated:NAME:SPLIT`. `env` is needed only for an environment of the user's own."""
    kind = registry.environment_class(env) if env else None
    if kind and not kind.generators:
        raise UserError(f"the environment {env} has no generators; give its class a `generators` mapping")
    source = generated.PREFIX + name.removeprefix(generated.PREFIX)
    return [row.values for row in rows_of(source, split, limit, kind)]
