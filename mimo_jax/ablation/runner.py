"""Runs an ablation's cells, each in a workdir of its own, and writes their comparison."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from mimo_jax import progress, storage
from mimo_jax.ablation.cells import Cell, cells_of, find_cell, with_needs
from mimo_jax.ablation.design import Ablation, read_ablation
from mimo_jax.ablation.edits import find_edits
from mimo_jax.ablation.folder import Folder
from mimo_jax.ablation.results import summarize
from mimo_jax.cluster.preemption import Terminated
from mimo_jax.errors import Diverged, UserError, about, is_caused_by
from mimo_jax.report.ablation import write_ablation_report
from mimo_jax.training.recipe import train


def ablate(
    config: Ablation | str | os.PathLike[str],
    workdir: str | os.PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    cell: int | str | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Runs the unfinished cells of an ablation, and writes its `report.html` and `results.json`.

    Args:
      config: An `Ablation`, the name of a shipped one, or a file whose `get_config` returns one.
      workdir: Where the runs and their comparison are kept.
      overrides: Config keys for every arm. An arm's own come after them; one that all set is refused.
      seeds: In place of the ablation's.
      cell: Runs only this one, by its name or its number, and the unfinished ones that it needs.
      dry_run: Runs and writes nothing, and returns only the `cells` with their commands.

    Returns:
      The content of `results.json`, which docs/ablations.md describes.

    Raises:
      UserError: If an arm's config is bad, a finished run's keys have changed, or a run fails.
    """
    ablation = config if isinstance(config, Ablation) else read_ablation(os.fspath(config))
    ablation = ablation if seeds is None else dataclasses.replace(ablation, seeds=seeds)
    cells = cells_of(ablation, overrides or {})
    folder = Folder(ablation, epath.Path(os.path.expanduser(workdir)))
    chosen = cells if cell is None else with_needs([find_cell(cells, cell)])
    # All are checked: running the chosen ones could hide that others were made from an earlier run of them.
    pending = [each for each in cells if not folder.ended(each) and each in chosen]
    if dry_run:
        return {"cells": _listed(cells, folder)}
    try:
        for number, each in enumerate(pending, 1):
            progress.say(f"== {each.name} ({number} of {len(pending)})")
            _run(each, folder)
            folder.rows(each)  # Refuses a mistyped metric now, before the other cells run.
    except (UserError, Terminated):
        with contextlib.suppress(UserError):  # The first error is the one to tell.
            _write(ablation, cells, folder)
        raise
    return _write(ablation, cells, folder)


def _run(cell: Cell, folder: Folder) -> None:
    if folder.ended(cell):  # One that waited for others has not been checked yet.
        return
    try:
        with about(cell.name):
            train(folder.config(cell), folder.path / cell.name, fork_from=folder.origin(cell))
    except UserError as error:
        if not (cell.serves_tuning and is_caused_by(error, Diverged)):
            raise
        progress.say(f"{error}. It drops out of the tuning.")
        folder.note_divergence(cell, error)


def _write(ablation: Ablation, cells: Sequence[Cell], folder: Folder) -> dict[str, Any]:
    compared = [cell for cell in cells if cell.seed in ablation.seeds]
    runs = {
        arm: {cell.seed: rows for cell in compared if cell.arm == arm and (rows := folder.rows(cell))}
        for arm in ablation.arms
    }
    tried = [cell for cell in compared if cell.trials and all(map(folder.ended, cell.trials))]
    tuning = {cell.arm: folder.tuning(cell) for cell in tried}
    edits = find_edits({x: storage.read_run(folder.path / x.name) for x in cells if folder.rows(x)})
    results = summarize(ablation, runs) | {"tuning": tuning, "edits": edits, "cells": _listed(cells, folder)}
    storage.write_whole(folder.path / "results.json", json.dumps(results, indent=1, default=repr))
    progress.say(f"Report: {write_ablation_report(results, folder.path / 'report.html')}")
    return results


def _listed(cells: Sequence[Cell], folder: Folder) -> list[dict[str, Any]]:
    return [
        {
            "name": cell.name,
            "wave": cell.wave,
            "finished": folder.ended(cell),
            "command": folder.command(cell),
            "why_no_command": folder.why_no_command(cell),
        }
        for cell in cells
    ]
