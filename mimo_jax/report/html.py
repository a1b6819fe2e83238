"""report.html: a run, or several side by side, in one page that needs no network and no scripts."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

import jinja2
from etils import epath

from mimo_jax import storage
from mimo_jax.errors import UserError
from mimo_jax.report import charts, groups, plots
from mimo_jax.report.runs import load_run

MAX_RUNS = 24

_HEAD_BYTES, _END_OF_TITLE = 4096, " · mimo-jax</title>".encode()
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]")


def write_report(workdirs: Sequence[epath.PathLike], out: epath.PathLike | None = None) -> epath.Path:
    """Writes the report of one run, or the comparison of several, and returns its path.

    Args:
      workdirs: The folders of 1 to 24 runs, which may still be training.
      out: Where to write. By default report.html in the first workdir, or comparison.html for several runs.

    Raises:
      UserError: If a folder is not a workdir, or `out` exists and is not a report.
    """
    if not 1 <= len(workdirs) <= MAX_RUNS:
        raise UserError(f"a report takes from 1 to {MAX_RUNS} workdirs, not {len(workdirs)}")
    if out is not None and not may_replace(epath.Path(out)):
        raise UserError(f"{out} exists and is no report; choose another name")
    paths = [epath.Path(workdir) for workdir in workdirs]
    runs = [load_run(path, name) for path, name in zip(paths, _names(paths), strict=True)]
    stages = [charts.stage(name, runs) for name in dict.fromkeys(name for run in runs for name in run.steps)]
    drawn = [chart for stage in stages for chart in stage.drawn]
    keys = sorted({key for run in runs for key in run.config})
    default = paths[0] / ("report.html" if len(runs) == 1 else "comparison.html")
    return write_page(
        "report.html.jinja",
        default if out is None else epath.Path(out),
        runs=runs,
        stages=stages,
        examples=[groups.examples(path, only_last=len(paths) > 1) for path in paths],
        svgs=dict(zip(drawn, plots.draw([chart.plot for chart in drawn]), strict=True)),
        differing=[key for key in keys if len({run.config.get(key) for run in runs}) > 1],
        max_points=plots.MAX_POINTS,
    )


def may_replace(path: epath.Path) -> bool:
    """Whether the file is absent, empty, or a page that `write_page` wrote, so that no work would be lost."""
    with storage.explained("write", path):
        if not path.exists():
            return True
        if storage.is_local(path) and not os.path.isfile(path):
            return False
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    return not head or _END_OF_TITLE in head


def write_page(template: str, path: epath.Path, **values: Any) -> epath.Path:
    styles = [plots.line_style(index) for index in range(max(MAX_RUNS, charts.MAX_LINES))]
    page = _environment().get_template(template).render(styles=styles, **values)
    storage.write_whole(path, _UNPRINTABLE.sub("\ufffd", page))
    return path


@functools.cache  # It keeps the compiled templates.
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mimo_jax.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "signed": _signed, "percent": _percent, "duration": _duration}
    environment.filters["clip"] = groups.clip
    return environment


def _names(paths: Sequence[epath.Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    parts = [(path.resolve() if storage.is_local(path) else path).parts for path in paths]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(set(parts)):
        depth += 1
    return [os.path.join(*each[-depth:]) for each in parts]


def _number(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def _signed(value: float) -> str:
    return "+" * (value > 0) + _number(value or 0.0)  # No "-0".


def _percent(value: float) -> str:
    return f"{100 * value:.1f}%"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
