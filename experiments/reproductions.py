"""Redraws docs/reproductions.md and its plots, from the results that `experiments.ablations` has kept."""

import argparse
import collections
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from experiments import harness
from experiments.ablations import RESULTS
from mimo_jax.ablation.design import read_ablation
from mimo_jax.report.ablation import curves_of
from mimo_jax.report.plots import COLORS

_ORDER = "grading router harnesses mixer drafters optimizers lengths segments consistency mxfp4 prefixes"
# By their two arms, the comparisons that test no claim of the report. They are shown, and not counted.
_CONTROLS = {"optimizers": [("muown_8", "adamw_8")], "mxfp4": [("unrounded", "afterwards")]}
_UNPUBLISHED = ("afca3c9", "de37be9")  # Commits that results name, and that the published history lacks.
_COLUMNS = 2
_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 8,
    "svg.fonttype": "none",
    "svg.hashsalt": "mimo-jax",  # Otherwise ids are random.
}


def read_kept() -> dict[str, dict[str, Any]]:
    kept = {path.stem: json.loads(path.read_text("utf-8")) for path in RESULTS.glob("*.json")}
    return {name: kept[name] for name in sorted(kept, key=_ORDER.split().index)}


def number(x: float | None, sign: str = "") -> str:
    if x is None:
        return "none"
    x = round(x, 12)
    return (f"{x:{sign},.0f}" if abs(x) >= 1000 else f"{x:{sign}.3g}").replace("-", "−", x < 0)


def _is_control(name: str, claim: Mapping[str, Any]) -> bool:
    return (claim["better"], claim["than"]) in _CONTROLS.get(name, ())


def _replay_effects(results: Mapping[str, Any]) -> dict[str, list[float]]:
    """For each α, the share of step 1's saving that step 2 loses, and the share of all waiting saved."""
    waits = {arm: [row[1] for row in curve] for arm, curve in results["curves"]["time/rollout"].items()}
    pairs = [(own, waits[f"{arm}_replay"]) for arm, own in waits.items() if f"{arm}_replay" in waits]
    return {
        "moved": [(replay[1] - plain[1]) / (plain[0] - replay[0]) for plain, replay in pairs],
        "saved": [1 - sum(replay) / sum(plain) for plain, replay in pairs],
    }


def _percent_range(shares: Sequence[float]) -> str:
    return f"{100 * min(shares):.0f} to {max(shares):.0%}".replace("-", "−")


def page(kept: Mapping[str, Mapping[str, Any]]) -> str:
    environment = jinja2.Environment(
        trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(number=number, percent_range=_percent_range)
    template = environment.from_string(Path(__file__).with_suffix(".md.jinja").read_text("utf-8"))
    verdicts = {
        name: collections.Counter(
            claim["verdict"] for claim in own["results"]["claims"] if not _is_control(name, claim)
        )
        for name, own in kept.items()
    }
    return template.render(
        kept=kept,
        verdicts=verdicts,
        total=sum(verdicts.values(), collections.Counter()),
        about={name: read_ablation(name).about for name in kept},
        is_control=_is_control,
        unpublished=[name for name, own in kept.items() if own["commit"] in _UNPUBLISHED],
        replay=_replay_effects(kept["mixer"]["results"]),
    )


def plot(results: Mapping[str, Any], path: Path) -> None:
    """For each claim, its two arms' curves, and beside them each seed's pair of figures."""
    claims = results["claims"]
    columns, rows = min(len(claims), _COLUMNS), math.ceil(len(claims) / _COLUMNS)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(4.6 * columns, 2.3 * rows), layout="constrained")
        panels = figure.subfigures(rows, columns, squeeze=False).flat
        for at, (claim, panel) in enumerate(zip(claims, panels, strict=False), 1):
            _panel(results, claim, panel, f"{at}. {claim['metric']}")
        figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = re.sub(r"(\d\.\d\d)\d+(?=[ \n\"])", r"\1", path.read_text("utf-8"))
    path.write_text(re.sub(r"\s+", " ", text) + "\n", "utf-8")


def _panel(results: Mapping[str, Any], claim: Mapping[str, Any], panel: SubFigure, title: str) -> None:
    by_step, by_seed = panel.subplots(1, 2, width_ratios=(3, 1))
    found = {arm: curves_of(results, claim["metric"], [arm]) for arm in claim["arms"]}
    longest = max((curve.steps[-1] for curves in found.values() for curve in curves), default=0)
    # The second line is thinner, so that it cannot hide the first.
    for (arm, curves), color, width in zip(found.items(), COLORS, (2.2, 1.1), strict=False):
        if not curves or curves[0].steps[-1] < longest / 10:  # It ended earlier, or was only evaluated.
            by_step.axhline(claim["arms"][arm]["mean"], color=color, linewidth=1, linestyle="--")
        else:
            (curve,) = curves
            marker = "o" if len(curve.steps) <= 12 else None
            by_step.plot(curve.steps, curve.values, color=color, lw=width, marker=marker, ms=2 * width)
            by_step.fill_between(curve.steps, curve.low, curve.high, color=color, alpha=0.12, linewidth=0)
        by_step.plot([], [], color=color, label=arm)
    by_step.set_title(title, loc="left", fontweight="bold", fontsize=9)
    by_step.set_xlabel("step")
    by_step.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    by_step.legend(frameon=False)
    _pairs(claim, by_seed)


def _pairs(claim: Mapping[str, Any], axes: Axes) -> None:
    better, than = (own["figures"] for own in claim["arms"].values())
    for seed in better:
        axes.plot((0, 1), (better[seed], than[seed]), color="#999", linewidth=0.8, zorder=1)
        axes.scatter((0, 1), (better[seed], than[seed]), c=COLORS[:2], s=14)
    axes.set(xticks=(), xlim=(-0.3, 1.3), xlabel="each seed")


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.reproductions", description=__doc__)
    parser.add_argument("--out", type=Path, default=harness.ROOT / "docs", help="Default: docs")
    folder, kept = parser.parse_args().out, read_kept()
    (folder / "plots").mkdir(parents=True, exist_ok=True)
    for name, own in kept.items():
        plot(own["results"], folder / "plots" / f"{name}.svg")
    (folder / "reproductions.md").write_text(page(kept), "utf-8")


if __name__ == "__main__":
    main()
