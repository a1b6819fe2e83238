"""Reads a run's stored rollouts, for the commands that study them."""

import os
from collections.abc import Iterator, Sequence

from mimo_jax import progress, storage
from mimo_jax.errors import UserError
from mimo_jax.report.rollouts import missing_step, read_steps, rollout_steps
from mimo_jax.rl.types import Sample


def stored_steps(
    workdir: str | os.PathLike[str], steps: Sequence[int] | None
) -> Iterator[tuple[int, list[Sample]]]:
    """Yields (step, groups) for these steps, or for all. Only one step is in memory at a time."""
    workdir = os.path.expanduser(workdir)
    storage.read_run(workdir)
    stored = rollout_steps(workdir)
    if not stored:
        raise UserError(f"{workdir} has no stored rollouts; name the workdir of a run that took an RL step")
    if missing := [step for step in steps or () if step not in stored]:
        raise missing_step(workdir, missing[0])
    if not steps and (gone := stored[-1] - stored[0] + 1 - len(stored)):
        progress.say(
            f"Reading {len(stored)} steps; {gone} more were pruned by log.keep_rollouts, or deleted."
        )
    return read_steps(workdir, dict.fromkeys(steps or stored))
