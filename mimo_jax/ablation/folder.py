"""An ablation's folder: which of its cells have ended, and the keys that the others take from them."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from etils import epath

from mimo_jax import storage
from mimo_jax.ablation.cells import FREE_KEYS, Cell, tuned_keys
from mimo_jax.ablation.design import Ablation, Claim
from mimo_jax.ablation.results import figure_of
from mimo_jax.checkpoint import store
from mimo_jax.config.files import load_config
from mimo_jax.config.root import Config
from mimo_jax.config.run_references import reference
from mimo_jax.config.stored import changed_keys
from mimo_jax.data.held_rows import is_in_memory
from mimo_jax.errors import UserError, about
from mimo_jax.report.metrics import Row, read_metrics
from mimo_jax.report.page import may_replace
from mimo_jax.stages.table import STAGES
from mimo_jax.training.resume import has_ended

_STEPS = tuple(stage.key("steps") for stage in STAGES.values())
_DIVERGED, _DIVERGED_VERSION = "diverged.json", 1


def _is_noted_as_diverged(workdir: epath.Path) -> bool:
    if storage.read_optional(path := workdir / _DIVERGED) is None:
        return False
    storage.check_format_version(storage.read_json(path).get("format_version"), _DIVERGED_VERSION, path)
    return True


def _foreign_file(folder: epath.Path) -> str | None:
    """The name of a file that an ablation writes, if something else has written it here."""
    results = storage.read_optional(folder / "results.json")
    if results and not all(key in results for key in (b'"format_version"', b'"claims"', b'"cells"')):
        return "results.json"
    return None if may_replace(folder / "report.html") else "report.html"


class Folder:
    def __init__(self, ablation: Ablation, path: epath.Path) -> None:
        if store.is_workdir(str(path)):
            raise UserError(f"{path} holds a run; give the ablation a folder of its own")
        if taken := _foreign_file(path):
            raise UserError(
                f"{path} is no ablation's, and one would overwrite its {taken}; choose a new folder"
            )
        self._ablation, self.path = ablation, path
        self._ended: dict[Cell, list[Row]] = {}  # With their metrics.
        self._diverged: dict[Cell, Cell] = {}  # In which run: its own or an origin. These have no metrics.
        self._configs: dict[Cell, Config] = {}

    def rows(self, cell: Cell) -> list[Row] | None:
        """The cell's metrics, or None until it has ended."""
        if cell not in self._ended and not self.why_untuned(cell):
            with about(cell.name):
                self._read(cell)
        return self._ended.get(cell)

    def _read(self, cell: Cell) -> None:
        workdir, config = self.path / cell.name, self.config(cell)
        noted = cell.serves_tuning and _is_noted_as_diverged(workdir)
        if noted or store.list_checkpoints(workdir):
            self._check_current(cell, config, FREE_KEYS + _STEPS)
        if has_ended(workdir, config):
            self._check_current(cell, config, FREE_KEYS)
            rows = read_metrics(workdir)
            for claim in self._ablation.claims:
                if cell.arm in claim.arms:
                    figure_of(claim, rows)  # A mistyped metric costs one run, not all.
            self._ended[cell] = rows
        elif noted:
            self._ended[cell], self._diverged[cell] = [], cell
        elif origin := self._diverged_origin(cell):
            self._ended[cell], self._diverged[cell] = [], origin

    def _diverged_origin(self, cell: Cell) -> Cell | None:
        ended = filter(self.ended, cell.origins) if cell.serves_tuning else ()
        return next((self._diverged[origin] for origin in ended if origin in self._diverged), None)

    def note_divergence(self, cell: Cell, error: UserError) -> None:
        noted = {"format_version": _DIVERGED_VERSION, "error": str(error)}
        storage.write_whole(self.path / cell.name / _DIVERGED, json.dumps(noted) + "\n")

    def _check_current(self, cell: Cell, config: Config, free: Sequence[str]) -> None:
        """Refuses changed keys, even those that `train` allows, since the figures would not be theirs."""
        workdir = self.path / cell.name
        changed = changed_keys(storage.read_run(workdir)["config"], config, free)
        reasons = [f"with {key}={old!r}, not {new!r}" for key, (old, new) in changed.items()]
        reasons += [f"from {x.name}, which has to run on" for x in cell.named.values() if not self.ended(x)]
        if reasons:
            raise UserError(f"it was run {reasons[0]}; undo the change, or remove {workdir} to run it again")

    def ended(self, cell: Cell) -> bool:
        return self.rows(cell) is not None

    def why_untuned(self, cell: Cell) -> str | None:
        """Why some of its keys have no value yet, or None if all have one."""
        if not all(map(self.ended, cell.trials)):
            return "its trials have not ended"
        if not cell.trials or any(trial["chosen"] for trial in self.tuning(cell)):
            return None
        runs = dict.fromkeys(self._diverged.get(trial, trial) for trial in cell.trials)
        origins = [run.name for run in runs if run not in cell.trials]
        since = f", since {' and '.join(origins)} diverged" if origins else ""
        folders = [cell.arm] * (len(origins) < len(runs)) + origins
        remedy = f"choose other values, and remove {' and '.join(str(self.path / x) for x in folders)}"
        return f"no trial of {cell.arm} has a finite {self._tuned_by(cell).metric}{since}; {remedy}"

    def _tuned_by(self, cell: Cell) -> Claim:
        claim = self._ablation.first_claim(cell.arm)
        assert claim is not None
        return claim

    def tuning(self, cell: Cell) -> list[dict[str, Any]]:
        """Each trial's keys and figure, and whether it is the one chosen. Of equal ones, the first is."""
        claim = self._tuned_by(cell)
        figures = [None if x in self._diverged else figure_of(claim, self._ended[x]) for x in cell.trials]
        finite = [x for x in figures if x is not None]
        best = figures.index(min(finite) if claim.lower_is_better else max(finite)) if finite else None
        return [
            {
                "keys": {key: trial.keys[key] for key in tuned_keys(cell.keys)},
                "figure": x,
                "diverged": trial in self._diverged,
                "run": self._diverged.get(trial, trial).name,
                "chosen": at == best,
            }
            for at, (trial, x) in enumerate(zip(cell.trials, figures, strict=True))
        ]

    def keys(self, cell: Cell) -> dict[str, Any]:
        """The cell's keys as `train` takes them, with tuned values and `run:ARM` filled in."""
        if reason := self.why_untuned(cell):
            raise UserError(reason)
        keys = dict(cell.keys)
        if cell.trials:
            keys |= next(trial["keys"] for trial in self.tuning(cell) if trial["chosen"])
        for key, value in keys.items():
            if named := reference(value):
                keys[key] = f"{store.absolute(self.path / cell.named[named[1]].name)}{named[2] or ''}"
        return keys

    def config(self, cell: Cell) -> Config:
        if cell not in self._configs:
            self._configs[cell] = load_config(self._ablation.base, self.keys(cell))
        return self._configs[cell]

    def origin(self, cell: Cell) -> str | None:
        """Its `--from`. A run that began elsewhere, when the arms shared other stages, resumes with none."""
        if not cell.after:
            return None
        planned, workdir = f"{self.path / cell.after[0].name}@{cell.after[1]}", self.path / cell.name
        if not store.is_workdir(str(workdir)):
            return planned
        actual = storage.read_run(workdir).get("forked_from")
        return planned if actual and store.could_name(planned, actual) else None

    def why_no_command(self, cell: Cell) -> str | None:
        if is_in_memory(dict(cell.keys)):
            return "its rows are in memory, and a command needs a file"
        return self.why_untuned(cell)

    def command(self, cell: Cell) -> str | None:
        """The `train` command of the cell, if it has one."""
        if self.why_no_command(cell):
            return None
        keys = (
            f"--config.{key}={x if isinstance(x, str) else repr(x)}" for key, x in self.keys(cell).items()
        )
        fork = [f"--from={origin}"] if (origin := self.origin(cell)) else []
        workdir = f"--workdir={self.path / cell.name}"
        return shlex.join(["mimo-jax", "train", f"--config={self._ablation.base}", *keys, *fork, workdir])
