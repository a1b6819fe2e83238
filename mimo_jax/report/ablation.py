"""An ablation's report.html, drawn from its results alone."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from etils import epath

from mimo_jax.report import plots
from mimo_jax.report.html import write_page


def curves_of(results: Mapping[str, Any], metric: str, arms: Collection[str]) -> list[plots.Curve]:
    """The curves of one metric for these arms. An arm has the same colour in all plots."""
    # An interval over a few seeds may reach values that the metric cannot have.
    least = 0 if re.search(r"^(time|speed)/|(pass_rate|hit_rate|length|entropy)$", metric) else -np.inf
    most = 1 if metric.endswith(("pass_rate", "hit_rate")) else np.inf
    curves = []
    for style, (arm, points) in enumerate(results["curves"][metric].items()):
        if points and arm in arms:
            steps, mean, *band = np.array(points, float).T
            curves.append(plots.Curve(style, steps, mean, *np.clip(band, least, most)))
    return curves


def write_ablation_report(results: Mapping[str, Any], path: epath.Path) -> epath.Path:
    claims, metrics = results["claims"], [*results["curves"]]
    wanted = [curves_of(results, claim["metric"], claim["arms"]) for claim in claims]
    wanted += [curves_of(results, metric, results["arms"]) for metric in metrics]
    drawn = iter(plots.draw([plots.Plot(curves) for curves in wanted if curves]))
    svgs = [next(drawn) if curves else None for curves in wanted]
    return write_page(
        "ablation.html.jinja",
        path,
        results=results,
        title=path.parent.name or "Ablation",
        of_claims=svgs[: len(claims)],
        of_metrics={metric: svg for metric, svg in zip(metrics, svgs[len(claims) :], strict=True) if svg},
    )
