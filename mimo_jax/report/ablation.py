"""An ablation's report.html, drawn from its results alone."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from etils import epath

from mimo_jax.report import plots
from mimo_jax.report.page import write_page

# An interval over a few seeds may reach values that its metric cannot have. Metrics are counts, sizes, times
# and shares, and so at least 0, except for these.
_SIGNED = re.compile(r"loss|(?<!time/)reward(?!_)|reverse_kl|logit|shift")
_SHARE = re.compile(r"(pass|hit)_rate|share$|_ratio\b|acceptance$|pass@|^frac_")


def curves_of(results: Mapping[str, Any], metric: str, arms: Collection[str]) -> list[plots.Curve]:
    """The curves of one metric for these arms. An arm has the same colour in all plots."""
    means = [point[1] for points in results["curves"][metric].values() for point in points]
    # A user's metric may have any name, so a bound holds only if all the means lie within it.
    least = -np.inf if _SIGNED.search(metric) or min(means, default=0) < 0 else 0
    most = 1 if _SHARE.search(metric) and max(means, default=0) <= 1 else np.inf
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
    svgs = plots.draw([plots.Plot(curves) for curves in wanted])
    return write_page(
        "ablation.html.jinja",
        path,
        results=results,
        title=path.parent.name or "Ablation",
        of_claims=svgs[: len(claims)],
        of_metrics={metric: svg for metric, svg in zip(metrics, svgs[len(claims) :], strict=True) if svg},
    )
