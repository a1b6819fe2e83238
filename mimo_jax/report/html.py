"""report.html: a run, or several side by side, in one page that needs no network and no scripts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from etils import epath

from mimo_jax.errors import UserError
from mimo_jax.report import answers, charts, evals, groups, plots
from mimo_jax.report.comparison import Comparison, compare_evaluations, page_values
from mimo_jax.report.evaluation import Evaluation, Location, locate, read_evaluation, short_names
from mimo_jax.report.page import MAX_RUNS, check_out, printable, write_page
from mimo_jax.report.runs import load_run


class Report(NamedTuple):
    path: epath.Path
    comparisons: list[Comparison]  # Of each later operand with the first.
    unpaired: list[str]  # For each one that has no comparison, why not.

    @property
    def summary(self) -> str:
        """The comparisons as plain lines. A single run has none."""
        return "\n\n".join([*map(str, self.comparisons), *map(printable, self.unpaired)])


def write_report(workdirs: Sequence[epath.PathLike], out: epath.PathLike | None = None) -> epath.Path:
    """Writes the report of one run, or the comparison of several, and returns its path.

    Args:
      workdirs: The folders of 1 to 24 runs, which may still be training. Each later run's held-out answers
        are compared with the first's. `DIR@STEP`, `DIR@best` and files of answers are taken as by `compare`.
      out: Where to write. By default report.html in the first workdir, or comparison.html for several runs.

    Raises:
      UserError: If a folder is not a workdir, an evaluation that is named cannot be read or compared, or
        `out` exists and is not a report.
    """
    return make_report(workdirs, out).path


def make_report(operands: Sequence[epath.PathLike], out: epath.PathLike | None = None) -> Report:
    """As `write_report`, but returns the comparisons too."""
    if not 1 <= len(operands) <= MAX_RUNS:
        raise UserError(f"a report takes from 1 to {MAX_RUNS} workdirs, not {len(operands)}")
    locations = [locate(operand) for operand in operands]
    names, first = short_names([each.path for each in locations]), locations[0]
    default = "report.html" if len(locations) == 1 else "comparison.html"
    if out is None and not first.is_workdir:
        out = first.path.with_name(f"{first.path.stem}-{default}")
    path = first.path / default if out is None else check_out(out)
    baseline, comparisons, unpaired = _compared(locations, names)
    values = page_values(comparisons) | {"unpaired": unpaired}
    if baseline and len(locations) == 1:
        values["held_out"] = baseline.name, answers.sections(baseline)
    if all(each.is_workdir for each in locations):
        workdirs = {name: each.path for name, each in zip(names, locations, strict=True)}
        write_page("report.html.jinja", path, **values, **_of_runs(workdirs))
    else:
        write_page("comparison.html.jinja", path, **values)
    return Report(path, comparisons, unpaired)


def _compared(
    locations: Sequence[Location], names: Sequence[str]
) -> tuple[Evaluation | None, list[Comparison], list[str]]:
    """Plain workdirs have their curves to show, so it is no error if their answers cannot be paired."""
    optional = all(each.is_workdir and not each.place for each in locations)
    baseline, comparisons, unpaired = None, [], []
    for index, (location, name) in enumerate(zip(locations, names, strict=True)):
        if optional and not evals.stored_evals(location.path):
            unpaired += [f"Not compared task by task: {name} has no stored evaluation."] * (len(names) > 1)
        elif index == 0:
            baseline = read_evaluation(location, name)
        elif baseline:
            other = read_evaluation(location, name)
            try:
                comparisons.append(compare_evaluations(baseline, other))
            except UserError as error:
                if not optional:
                    raise
                unpaired.append(f"Not compared task by task: {error}.")
    return baseline, comparisons, unpaired


def _of_runs(workdirs: dict[str, epath.Path]) -> dict[str, Any]:
    runs = [load_run(path, name) for name, path in workdirs.items()]
    stages = [charts.stage(name, runs) for name in dict.fromkeys(name for run in runs for name in run.steps)]
    drawn = [chart for stage in stages for chart in stage.drawn]
    keys = sorted({key for run in runs for key in run.config})
    return {
        "runs": runs,
        "stages": stages,
        "examples": [groups.examples(path, only_last=len(runs) > 1) for path in workdirs.values()],
        "svgs": dict(zip(drawn, plots.draw([chart.plot for chart in drawn]), strict=True)),
        "differing": [key for key in keys if len({run.config.get(key) for run in runs}) > 1],
        "max_points": plots.MAX_POINTS,
    }
