"""Chooses the charts of a stage's section, and their lines, from the metrics that the stage logged."""

import dataclasses
import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mimo_jax.report import plots
from mimo_jax.report.runs import PASS_RATE, Run, Series

MAX_CHARTS = 48  # The most charts in a stage's section, not counting its panels and sources.
MAX_LINES = 25  # The most lines in one chart, such as one for each source or penalty.
MAX_MARKS = 20  # The most restarts marked in a chart.

_CROWDED_POINTS = 80  # For each line, where a chart has one for each source or metric.
_MAX_SOURCE_CHARTS = 16
# The metrics that lead a stage's section, in this order. The others are folded away below them.
_LEADING = {
    "reward": "Mean over all rollouts, before any group is filtered out.",
    PASS_RATE: "On held-out tasks, with its interval.",
    "eval/loss": "Cross-entropy on held-out text; for the audio tokenizer, its error on held-out sounds.",
    "eval/reverse_kl": "From the teacher, on the student's held-out rollouts.",
    "reverse_kl": "log π − log π_teacher, over the trained tokens.",
    "accuracy": "",
    "entropy": "Per token, of the sampler, before top-k and top-p.",
    "completions/mean_length": "Generated tokens in a rollout.",
    "loss": "",
    "grad_norm": "Before clipping.",
}
_RL_LOSS_NOTE = (
    "A loss that wanders near 0 is normal in RL: advantages are centred in each group, so their terms "
    "largely cancel while the gradient does not. Judge progress by reward and pass rate."
)
# The charts that follow them: a title, a pattern for each of its lines, and a note.
_PANELS = (
    ("Staleness", ("staleness/mean", "staleness/max"), "The age of trained tokens, in steps."),
    (
        "Trainer against sampler",
        ("logprob_gap", "logprob_gap_stale"),
        "The mean difference of their log-probabilities.",
    ),
    ("Clip rates", ("clip_ratio/*",), "Tokens dropped, by their advantage's sign and the bound passed."),
    ("Expert load: CV", ("experts/load_cv",), "The loads' deviation over their mean."),
    ("Expert load: peak", ("experts/peak_load",), "The busiest expert's load, over the mean."),
    ("Cold experts", ("experts/cold_share",), "The share with under a tenth of the mean load."),
    ("Hack share", ("grading/hack_share",), "Rollouts whose pass a grader took away."),
    ("Grading fallback", ("grading/fallback",), "Judged groups that got no usable ruling."),
    ("Penalty hits", ("penalty/*/hit_rate",), "The share of rollouts on which each rule fired."),
    ("Lost actors", ("pool/restarts",), "Ray actors that were replaced in each step."),
    ("Time split", ("time/rollout", "time/reward", "time/train"), "Seconds; grading may overlap the others."),
)
_SET = re.compile(r"eval/set/(.+)/(pass_rate|reward)", re.DOTALL)
_SOURCE = re.compile(r"(eval/)?source/([^/]+)/(.+)", re.DOTALL)
_SOURCE_LEADING = {
    "share": ("Share", "Each source's part of the groups trained on."),
    "acceptance": ("Acceptance", "The share of finished groups that the filter kept."),
    "pass_rate": ("Pass rate", "Of training's rollouts, rejected groups included."),
    PASS_RATE: ("Held-out pass rate", ""),
}


class Line(NamedTuple):
    style: int
    label: str  # Empty where the style stands for a run or a source, which a table names.
    series: Series


@dataclasses.dataclass(frozen=True, eq=False)
class Chart:
    title: str
    note: str
    lines: list[Line]
    marks: Sequence[int]
    crowded: bool = False  # If so, it has no bands, which would hide the lines.

    @property
    def constant(self) -> bool:
        return all(line.series.constant for line in self.lines)

    @property
    def plot(self) -> plots.Plot:
        curves = [dataclasses.replace(line.series.curve, style=line.style) for line in self.lines]
        if self.crowded:
            curves = [
                dataclasses.replace(plots.thin(c, _CROWDED_POINTS), low=None, high=None) for c in curves
            ]
        return plots.Plot(curves, self.marks)


class Sources(NamedTuple):
    """The metrics and charts by data source, for one run and one stage."""

    run: str
    series: dict[str, dict[str, Series]]  # By source, then by the rest of the metric's name.
    leading: list[Chart]
    folded: list[Chart]
    omitted: int  # The number of sources that are not shown.

    def having(self, titles: Mapping[str, str]) -> dict[str, str]:
        """Those of a table's columns that some source can fill."""
        return {key: text for key, text in titles.items() if any(key in own for own in self.series.values())}


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    leading: list[Chart]
    sets: list[Chart]  # One for each named held-out set.
    sources: list[Sources]
    panels: list[Chart]  # Here and in `folded`, a constant one is listed and not drawn.
    timed: dict[int, dict[str, Series]]  # The metrics of each run that has timed its rollouts.
    folded: list[Chart]
    omitted: int

    @property
    def drawn(self) -> list[Chart]:
        of_sources = [chart for sources in self.sources for chart in sources.leading + sources.folded]
        changing = [chart for chart in self.panels + self.folded if not chart.constant]
        return self.leading + self.sets + of_sources + changing


def stage(name: str, runs: Sequence[Run]) -> Stage:
    """With several runs, a line's style stands for its run, so each metric has a chart of its own."""
    own, several = [run.series.get(name, {}) for run in runs], len(runs) > 1
    marks = () if several else _marks(runs[0], name)
    metrics = sorted({metric for series in own for metric in series if not _SOURCE.fullmatch(metric)})

    def overlaid(metric: str, note: str = "") -> Chart:
        lines = [Line(index, "", series[metric]) for index, series in enumerate(own) if metric in series]
        return Chart(metric, note, lines, marks)

    learns_from_rewards = "reward" in metrics and "reverse_kl" not in metrics
    notes = _LEADING | ({"loss": _RL_LOSS_NOTE} if learns_from_rewards else {})
    leading = [overlaid(metric, note) for metric, note in notes.items() if metric in metrics]
    of_sets = _of_sets(metrics)
    sets = [dataclasses.replace(overlaid(metric), title=title) for metric, title in of_sets.items()]
    placed, panels = {*_LEADING, *of_sets}, []
    for title, patterns, note in _PANELS:
        found = [m for pattern in patterns for m in metrics if fnmatch.fnmatchcase(m, pattern)][:MAX_LINES]
        placed.update(found)
        apart = [overlaid(metric, note if len(found) == 1 else "") for metric in found]
        if several or all(chart.constant for chart in apart):
            panels += apart
        else:
            lines = [Line(index, metric, own[0][metric]) for index, metric in enumerate(found)]
            panels.append(Chart(title, note, lines, marks, crowded=len(lines) > 4))
    rest = [metric for metric in metrics if metric not in placed]
    others = [overlaid(metric) for metric in rest[: MAX_CHARTS - len(leading)]]
    sources = [each for run in runs if (each := _sources(run, name, only_leading=several)).series]
    timed = {index: series for index, series in enumerate(own) if {"seconds", "time/rollout"} <= {*series}}
    return Stage(name, leading, sets, sources, panels, timed, others, omitted=len(rest) - len(others))


def _of_sets(metrics: Sequence[str]) -> dict[str, str]:
    """Each held-out set's pass rate, or else its reward, with the title of its chart."""
    chosen: dict[str, re.Match[str]] = {}
    for match in filter(None, map(_SET.fullmatch, sorted(metrics))):
        chosen.setdefault(match[1], match)
    return {m[0]: f"{m[1]}: held-out {m[2].replace('_', ' ')}" for m in [*chosen.values()][:MAX_LINES]}


def _marks(run: Run, stage: str) -> list[int]:
    return sorted({step for name, step in run.restarts if name == stage})[-MAX_MARKS:]


def _sources(run: Run, stage: str, only_leading: bool) -> Sources:
    found: dict[str, dict[str, Series]] = {}
    for metric, series in run.series.get(stage, {}).items():
        if match := _SOURCE.fullmatch(metric):
            found.setdefault(match[2], {})[(match[1] or "") + match[3]] = series
    shares = {name: own["share"].total if "share" in own else 0 for name, own in found.items()}
    largest = sorted(found, key=lambda name: -shares[name])[:MAX_LINES]
    shown = {name: found[name] for name in sorted(largest)}  # So that a live run's colours stay.

    def chart(key: str, title: str, note: str = "") -> Chart:
        lines = [Line(index, "", own[key]) for index, own in enumerate(shown.values()) if key in own]
        return Chart(title, note, lines, _marks(run, stage), crowded=True)

    keys = {key for own in shown.values() for key in own}
    leading = [chart(key, *texts) for key, texts in _SOURCE_LEADING.items() if key in keys]
    rest = [] if only_leading else [chart(key, key) for key in sorted(keys - _SOURCE_LEADING.keys())]
    folded = [each for each in rest if not each.constant][:_MAX_SOURCE_CHARTS]
    if len(shown) == 1:  # Its share says nothing, and the stage's own charts have the rest.
        leading, folded = [each for each in leading if not each.constant], []
    return Sources(run.name, shown, leading, folded, len(found) - len(shown))
