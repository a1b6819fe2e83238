"""Summarises a workdir for the report. The summary's size does not grow with the run's length."""

import collections
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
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
    seconds: float
    skipped: int
    restarts: list[tuple[str | None, int]]  # The stage and step that each went on from; None: the start.
    lost_actors: int
    evaluations: list[Row]  # The first and the last of the last stage that has any.
    series: dict[str, dict[str, Series]]  # By stage, then by metric.


def load_run(workdir: epath.Path, name: str) -> Run:
    stored, rows = storage.read_run(workdir), read_metrics(workdir)
    by_stage = collections.defaultdict(list)
    for row in rows:
        by_stage[row["stage"]].append(row)
    evaluations = [row for row in rows if _is_number(row.get(PASS_RATE))]
    # Only the last stage's count, so that it is not credited with an earlier stage's gain.
    evaluations = [row for row in evaluations if row["stage"] == evaluations[-1]["stage"]]

    def total(metric: str) -> float:
        return sum(row[metric] for row in rows if _is_number(row.get(metric)))

    return Run(
        name=name,
        devices=str(stored.get("devices", "")),
        config=dict(_flatten(stored["config"])),
        provenance=dict(_flatten({key: stored[key] for key in ("versions", "hashes") if stored.get(key)})),
        steps={stage: max(row["step"] for row in own) for stage, own in by_stage.items()},
        seconds=total("seconds"),
        skipped=sum(bool(row.get("skipped")) for row in rows),
        restarts=[(restart["stage"], restart["step"]) for restart in stored.get("restarts", ())],
        lost_actors=int(total("pool/restarts")),
        evaluations=evaluations[:1] + evaluations[1:][-1:],
        series={stage: {m: _series(c) for m, c in _curves(own).items()} for stage, own in by_stage.items()},
    )


def _series(curve: plots.Curve) -> Series:
    return Series(plots.thin(curve), float(curve.values[-1]), sum(curve.values.tolist()))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _curves(rows: Sequence[Row]) -> dict[str, plots.Curve]:
    points: dict[str, tuple[list[int], list[float]]] = {}
    for row in rows:
        for metric, value in row.items():
            if metric != "step" and _is_number(value):
                steps, values = points.get(metric) or points.setdefault(metric, ([], []))
                steps.append(row["step"])
                values.append(value)

    def bound(metric: str, steps: list[int]) -> np.ndarray | None:
        if metric not in points:
            return None
        by_step = dict(zip(*points.pop(metric), strict=True))
        return np.array([by_step.get(step, math.nan) for step in steps], float)

    curves = {}
    if PASS_RATE in points:
        steps, values = points.pop(PASS_RATE)
        low, high = bound(f"{PASS_RATE}_low", steps), bound(f"{PASS_RATE}_high", steps)
        curves[PASS_RATE] = plots.Curve(0, np.array(steps, float), np.array(values, float), low, high)
    for metric, (steps, values) in points.items():
        curves[metric] = plots.Curve(0, np.array(steps, float), np.array(values, float))
    return curves


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False)
