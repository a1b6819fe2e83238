"""Finds the data and the user's files that were edited between two runs of an ablation."""

import json
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import jax
from flax.traverse_util import flatten_dict

from mimo_jax.ablation.cells import Cell
from mimo_jax.data.row_options import RowOptions
from mimo_jax.stages.shared_config import unsourced

# The keys, apart from the one that names a file, that decide what is read from it.
_OF_TASKS = (*(f"data.{option}" for option in vars(RowOptions())), "env.", "agent.function", "agent.command")
_OF_TEXT = ("model.source", "model.tokenizer", "model.alphabet", "model.merges", "model.architecture")


def find_edits(runs: Mapping[Cell, Mapping[str, Any]]) -> list[str]:
    """Returns a warning for each edit. Arms whose configs name different data are not compared."""
    first: dict[tuple[str, str], tuple[Cell, str]] = {}
    found: dict[str, str] = {}
    for cell, run in runs.items():
        config = flatten_dict(run["config"], sep=".")
        for name, digest in run.get("hashes", {}).items():
            for alike in (cell.name.removesuffix(f"seed{cell.seed}"), _asked_for(name, config)):
                other, earlier = first.setdefault((name, alike), (cell, digest))
                if digest != earlier:
                    found.setdefault(name, f"{name} differs between {other.name} and {cell.name}")
    return [*found.values()]


def _asked_for(name: str, config: Mapping[str, Any]) -> str:
    """Runs that agree in this have the same hash under `name`, unless something was edited."""
    if name not in config:  # A Python file or a teacher: where the config says that it lies.
        stem = PurePath(name).stem
        naming = (x for x in jax.tree.leaves(config) if isinstance(x, str) and stem in x)
        return json.dumps(sorted({text.rpartition(":")[0] for text in naming}))
    section = name.rpartition(".")[0]
    deciding = _OF_TASKS if section.endswith(("data", "data.eval")) else (*_OF_TEXT, f"{section}.column")
    return json.dumps(
        {key: x for key, x in config.items() if key == name or unsourced(key).startswith(deciding)},
        sort_keys=True,
    )
