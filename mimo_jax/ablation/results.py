"""`results.json`: all that an ablation's page is drawn from. docs/ablations.md describes it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mimo_jax.ablation.design import Ablation, Claim
from mimo_jax.ablation.verdicts import NO_FIGURE, UNFINISHED, interval, verdict
from mimo_jax.errors import UserError, suggest
from mimo_jax.report.metrics import Row
from mimo_jax.stages.table import STAGES

FORMAT_VERSION = 1
_POINTS = 30  # Of a curve.
_DIGITS = 6  # Of a mechanism: a rounding error is no action.

Series = dict[int, float]  # By step.
Curve = list[list[float | None]]  # Rows of step, mean, low and high.
Runs = Mapping[int, Sequence[Row]]  # An arm's that have ended, by seed.


def series_of(rows: Sequence[Row], metric: str) -> Series:
    """The metric's finite values, by step."""
    return {step: x for step, x in _logged(rows, metric).items() if math.isfinite(x)}


def _logged(rows: Sequence[Row], metric: str) -> Series:
    """The metric's values in the last stage that has it. What was logged as null is NaN."""
    found = [row for row in rows if isinstance(row.get(metric, ""), int | float | None)]
    values = {row["step"]: row[metric] for row in found if row["stage"] == found[-1]["stage"]}
    return {step: math.nan if x is None else float(x) for step, x in values.items()}


def figure_of(claim: Claim, rows: Sequence[Row]) -> float | None:
    """None if its values are all null: no earlier one stands in for those of a run that has diverged."""
    if not (values := [*_logged(rows, claim.metric).values()]):
        known = {name for row in rows for name in row}
        raise UserError(f"the run has no value of the metric {claim.metric}; {suggest(claim.metric, known)}")
    chosen = values[: claim.first] if claim.first else values[-claim.last :]
    finite = [*filter(math.isfinite, chosen)]
    return float(np.mean(finite)) if finite else None


def summarize(ablation: Ablation, runs: Mapping[str, Runs]) -> dict[str, Any]:
    plotted = dict.fromkeys([*(claim.metric for claim in ablation.claims), *ablation.curves])
    compared = [arm for arm in ablation.arms if ablation.first_claim(arm)]
    return {
        "format_version": FORMAT_VERSION,
        "about": ablation.about,
        "seeds": [*ablation.seeds],
        "arms": compared,
        "claims": [_tested(claim, runs, len(ablation.seeds)) for claim in ablation.claims],
        "curves": {metric: _curves({arm: runs[arm] for arm in compared}, metric) for metric in plotted},
    }


def _tested(claim: Claim, runs: Mapping[str, Runs], seeds: int) -> dict[str, Any]:
    """Compares a claim's two arms, pairing the runs of each seed."""
    figures = {arm: {seed: figure_of(claim, rows) for seed, rows in runs[arm].items()} for arm in claim.arms}
    finite = {arm: {seed: x for seed, x in own.items() if x is not None} for arm, own in figures.items()}
    better, than = finite.values()
    differences = np.array([x - than[seed] for seed, x in better.items() if seed in than])
    acted = {
        f"{metric} − {idle:g}" if idle else metric: {x: _mean_size(runs[x], metric, idle) for x in claim.arms}
        for metric, idle in claim.idle_values.items()
    }
    leads = (-differences if claim.lower_is_better else differences) + claim.margin
    worked = all(any(by_arm.values()) for by_arm in acted.values())
    arms = {
        arm: {"figures": {str(seed): x for seed, x in figures[arm].items()}}
        | interval([*own.values()])._asdict()
        for arm, own in finite.items()
    }
    # A verdict that came with each seed would invite stopping at a pleasing one, and one without the runs
    # that diverged would flatter their arm.
    withheld = UNFINISHED if finite == figures else NO_FIGURE
    return dataclasses.asdict(claim) | {
        "statement": str(claim),
        "arms": arms,
        "difference": interval(differences)._asdict(),
        "mechanism": acted,
        "verdict": verdict([*leads], worked) if len(leads) == seeds else withheld,
    }


def _mean_size(runs: Runs, metric: str, idle: float) -> float | None:
    values = [abs(x - idle) for rows in runs.values() for x in series_of(rows, metric).values()]
    return round(float(np.mean(values)), _DIGITS) if values else None


def _curves(runs: Mapping[str, Runs], metric: str) -> dict[str, Curve]:
    """In the last stage in which any arm has the metric, since stages count their own steps."""
    stages = {row["stage"] for own in runs.values() for rows in own.values() for row in rows if metric in row}
    last = max(stages, key=[*STAGES].index, default=None)
    return {
        arm: _curve(
            [series_of([row for row in rows if row["stage"] == last], metric) for rows in own.values()]
        )
        for arm, own in runs.items()
    }


def _curve(each: Sequence[Series]) -> Curve:
    """The mean and its interval at the steps that all seeds have, after averaging neighbouring steps."""
    if not (steps := sorted(set.intersection(*map(set, each))) if each else []):
        return []
    return [
        [float(near.mean()), *interval(np.mean([[own[step] for step in near] for own in each], 1))]
        for near in np.array_split(steps, min(len(steps), _POINTS))
    ]
