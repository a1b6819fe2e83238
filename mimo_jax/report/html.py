"""report.html: a run, or several side by side, in one page that needs no network and no scripts."""

import dataclasses
import importlib.resources
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
from etils import epath

from mimo_jax import storage
from mimo_jax.errors import UserError
from mimo_jax.report import plots
from mimo_jax.report.metrics import Row, read_metrics
from mimo_jax.report.rollouts import read_rollouts, rollout_steps
from mimo_jax.rl import types

MAX_RUNS = len(plots.COLORS) * len(plots.DASHES)
MAX_CHARTS = 48  # For each stage.
MAX_MEMBERS = 8  # For each example group.
MAX_CHARACTERS = 1500  # For each text.

_PASS_RATE = "eval/pass_rate"
# The metrics that lead a stage's section, in this order. The others are folded away below them.
_LEADING = {
    "reward": "Mean over all rollouts, before any group is filtered out.",
    _PASS_RATE: "On held-out tasks, with its interval.",
    "accuracy": "",
    "grad_norm": "Before clipping.",
    "entropy": "The sampler's, before top-k and top-p.",
    "completions/mean_length": "Generated tokens in a rollout.",
    "loss": "",
}
_RL_LOSS_NOTE = (
    "A loss that wanders near 0 is normal in RL: advantages are centred in each group, so their terms "
    "largely cancel while the gradient does not. Judge progress by reward and pass rate."
)
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]")


@dataclasses.dataclass(frozen=True)
class _Run:
    """What the page shows of a workdir. Its size does not grow with the run's length."""

    name: str
    devices: str
    config: dict[str, str]  # Dotted key → the value as JSON.
    provenance: dict[str, str]
    steps: dict[str, int]  # Stage → its last step.
    seconds: float
    skipped: int
    evaluations: list[Row]  # The first and the last of the last stage that has any.
    curves: dict[str, dict[str, plots.Curve]]  # Stage → metric → curve.
    latest: dict[tuple[str, str], float]  # (stage, metric) → its last value.
    examples: list["_Examples"]


@dataclasses.dataclass(frozen=True)
class _Examples:
    step: int
    accepted: int
    sampled: int
    groups: list[tuple[types.Sample, int]]  # With the number of members left out.


@dataclasses.dataclass(frozen=True)
class _Chart:
    metric: str
    note: str
    curves: list[plots.Curve]
    latest: list[tuple[int, float]]  # Each run's last value.


@dataclasses.dataclass(frozen=True)
class _Stage:
    name: str
    leading: list[_Chart]
    folded: list[_Chart]
    constant: list[_Chart]  # Listed, not drawn.
    omitted: int


def write_report(workdirs: Sequence[epath.PathLike], out: epath.PathLike | None = None) -> epath.Path:
    """Writes the report of one run, or the comparison of several, and returns its path.

    By default that is report.html in the first workdir, or comparison.html there for several runs.
    The runs may be live.
    """
    if not 1 <= len(workdirs) <= MAX_RUNS:
        raise UserError(f"a report takes from 1 to {MAX_RUNS} workdirs, not {len(workdirs)}")
    paths = [epath.Path(workdir) for workdir in workdirs]
    runs = [
        _load(path, name, index) for index, (path, name) in enumerate(zip(paths, _names(paths), strict=True))
    ]
    stages = [_stage(name, runs) for name in dict.fromkeys(name for run in runs for name in run.steps)]
    drawn = {(stage.name, c.metric): c.curves for stage in stages for c in stage.leading + stage.folded}
    keys = sorted({key for run in runs for key in run.config})

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"clip": _clip, "number": _number, "percent": _percent, "duration": _duration}
    template = importlib.resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    page = environment.from_string(template).render(
        runs=runs,
        stages=stages,
        svgs=dict(zip(drawn, plots.draw(list(drawn.values())), strict=True)),
        styles=[plots.line_style(index) for index in range(len(runs))],
        differing=[key for key in keys if len({run.config.get(key) for run in runs}) > 1],
        max_points=plots.MAX_POINTS,
    )
    default = paths[0] / ("report.html" if len(runs) == 1 else "comparison.html")
    path = default if out is None else epath.Path(out)
    storage.write_whole(path, _UNPRINTABLE.sub("\ufffd", page))
    return path


def _names(paths: Sequence[epath.Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    parts = [(path.resolve() if storage.is_local(path) else path).parts for path in paths]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(set(parts)):
        depth += 1
    return [os.path.join(*each[-depth:]) for each in parts]


def _load(workdir: epath.Path, name: str, index: int) -> _Run:
    stored = storage.read_run(workdir)
    rows = read_metrics(workdir)
    by_stage: dict[str, list[Row]] = {}
    for row in rows:
        by_stage.setdefault(row["stage"], []).append(row)
    curves = {stage: _curves(stage_rows, index) for stage, stage_rows in by_stage.items()}
    evaluations = [row for row in rows if _is_number(row.get(_PASS_RATE))]
    # Of one stage, so that RL is not credited with what SFT gained.
    evaluations = [row for row in evaluations if row["stage"] == evaluations[-1]["stage"]]
    steps = rollout_steps(workdir)
    example_steps = sorted({steps[0], steps[len(steps) // 2], steps[-1]}) if steps else []
    return _Run(
        name=name,
        devices=str(stored.get("devices", "")),
        config=dict(_flatten(stored["config"])),
        provenance=dict(_flatten({key: stored[key] for key in ("versions", "hashes") if stored.get(key)})),
        steps={stage: max(row["step"] for row in stage_rows) for stage, stage_rows in by_stage.items()},
        seconds=sum(row["seconds"] for row in rows if _is_number(row.get("seconds"))),
        skipped=sum(bool(row.get("skipped")) for row in rows),
        evaluations=evaluations[:1] + evaluations[1:][-1:],
        curves={stage: {m: plots.thin(c) for m, c in each.items()} for stage, each in curves.items()},
        latest={(stage, m): float(c.values[-1]) for stage, each in curves.items() for m, c in each.items()},
        examples=[_examples(workdir, step) for step in example_steps],
    )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _curves(rows: Sequence[Row], run: int) -> dict[str, plots.Curve]:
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
    if _PASS_RATE in points:
        steps, values = points.pop(_PASS_RATE)
        low, high = bound(f"{_PASS_RATE}_low", steps), bound(f"{_PASS_RATE}_high", steps)
        curves[_PASS_RATE] = plots.Curve(run, np.array(steps, float), np.array(values, float), low, high)
    for metric, (steps, values) in points.items():
        curves[metric] = plots.Curve(run, np.array(steps, float), np.array(values, float))
    return curves


def _stage(name: str, runs: Sequence[_Run]) -> _Stage:
    curves: dict[str, list[plots.Curve]] = {}
    for run in runs:
        for metric, curve in run.curves.get(name, {}).items():
            curves.setdefault(metric, []).append(curve)
    metrics = [metric for metric in _LEADING if metric in curves] + sorted(curves.keys() - _LEADING.keys())
    stage = _Stage(name, [], [], [], omitted=max(0, len(metrics) - MAX_CHARTS))
    for metric in metrics[:MAX_CHARTS]:
        note = _RL_LOSS_NOTE if (name, metric) == ("rl", "loss") else _LEADING.get(metric, "")
        latest = [(curve.run, runs[curve.run].latest[name, metric]) for curve in curves[metric]]
        chart = _Chart(metric, note, curves[metric], latest)
        if metric in _LEADING:
            stage.leading.append(chart)
        elif all(_is_constant(curve) for curve in chart.curves):
            stage.constant.append(chart)
        else:
            stage.folded.append(chart)
    return stage


def _is_constant(curve: plots.Curve) -> bool:
    if curve.low is not None and curve.high is not None:
        return bool(curve.low.min() == curve.high.max())
    return bool(curve.values.min() == curve.values.max())


def _examples(workdir: epath.Path, step: int) -> _Examples:
    """Two accepted groups, and a rejected one for each of up to two reasons."""
    samples = read_rollouts(workdir, step, replay=False)
    accepted = [sample for sample in samples if sample.rejection is None]
    rejected: dict[str, types.Sample] = {}
    for sample in samples:
        if sample.rejection is not None:
            rejected.setdefault(sample.rejection, sample)
    shown = accepted[:2] + list(rejected.values())[:2]
    return _Examples(step, len(accepted), len(samples), [_best_and_worst(sample) for sample in shown])


def _best_and_worst(sample: types.Sample) -> tuple[types.Sample, int]:
    ranked = sorted(sample.sequences, key=lambda s: math.inf if s.reward is None else -s.reward)
    left_out = max(0, len(ranked) - MAX_MEMBERS)
    del ranked[MAX_MEMBERS // 2 : MAX_MEMBERS // 2 + left_out]
    return dataclasses.replace(sample, sequences=tuple(ranked)), left_out


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False)


def _clip(value: object) -> str:
    """Keeps both ends of a long text: a question starts it, and an answer ends it."""
    text, half = str(value), MAX_CHARACTERS // 2
    if len(text) <= MAX_CHARACTERS:
        return text
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


def _number(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def _percent(value: float) -> str:
    return f"{100 * value:.1f}%"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
