"""Summarises a workdir for the report. The summary's size does not grow with the run's length."""

import collections
import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from mimo_jax import storage
from mimo_jax.report import plots
from mimo_jax.report.metrics import Row, read_metrics

PASS_RATE = "eval/pass_rate"


class Series(NamedTuple):
    """One metric in one stage."""

    curve: plots.Curve
    last: float
    total: float

    @property
    def constant(self) -> bool:
        curve = self.curve
        if curve.low is not None and curve.high is not None:
            return bool(curve.low.min() == curve.high.max())
        return bool(curve.values.min() == curve.values.max())


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    devices: str
    config: dict[str, str]  # Dotted key → the value as JSON.
    provenance: dict[str, str]
    steps: dict[str, int]  # Stage → its last step.
    skipped: int
    restarts: list[tuple[str | None, int]]  # The stage and step that each went on from; None: the start.
    evaluations: list[Row]  # The first and the last of the last stage that has any.
    series: dict[str, dict[str, Series]]  # By stage, then by metric.

    def total(self, metric: str) -> float:
        return sum(own[metric].total for own in self.series.values() if metric in own)


def load_run(workdir: epath.Path, name: str) -> Run:
    stored, rows = storage.read_run(workdir), read_metrics(workdir)
    by_stage = collections.defaultdict(list)
    for row in rows:
        by_stage[row["stage"]].append(row)
    evaluations = [row for row in rows if _is_number(row.get(PASS_RATE))]
    # Only the last stage's count, so that it is not credited with an earlier stage's gain.
    evaluations = [row for row in evaluations if row["stage"] == evaluations[-1]["stage"]]
    return Run(
        name=name,
        devices=str(stored.get("devices", "")),
        config=_flat(stored["config"]),
        provenance=_flat({key: stored[key] for key in ("versions", "hashes") if stored.get(key)}),
        steps={stage: max(row["step"] for row in own) for stage, own in by_stage.items()},
        skipped=sum(bool(row.get("skipped")) for row in rows),
        restarts=[(restart["stage"], restart["step"]) for restart in stored.get("restarts", ())],
        evaluations=evaluations[:1] + evaluations[1:][-1:],
        series={stage: _series(own) for stage, own in by_stage.items()},
    )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _series(rows: Sequence[Row]) -> dict[str, Series]:
    points: dict[str, dict[int, float]] = collections.defaultdict(dict)  # By metric, then by step.
    for row in rows:
        for metric, value in row.items():
            if metric != "step" and _is_number(value):
                points[metric][row["step"]] = value
    bands = {
        metric: [points.pop(name) for name in (f"{metric}_low", f"{metric}_high") if name in points]
        for metric in [*points]
        if metric.startswith("eval/") and metric.endswith("/pass_rate")
    }
    found = {}
    for metric, own in points.items():
        steps, values = np.array([*own], float), np.array([*own.values()], float)
        ends = [np.array([end.get(step, math.nan) for step in own]) for end in bands.get(metric, ())]
        curve = plots.thin(plots.Curve(0, steps, values, *ends))
        found[metric] = Series(curve, float(values[-1]), sum(own.values()))
    return found


def _flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Flax has such a function, but importing it takes longer than making most reports."""
    leaves: dict[str, str] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            leaves |= _flat(value, f"{prefix}{key}.")
        else:
            leaves[f"{prefix}{key}"] = json.dumps(value, ensure_ascii=False)
    return leaves
