"""Curves as inline SVG. A plot holds only numbers: titles and legends, being users' text, stay in HTML."""

import dataclasses
import io
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Distinct on a light and on a dark page.
COLORS = ("#2f7ed8", "#e8710a", "#1a9e77", "#d4478f", "#8e6bd8", "#b59a00", "#12a5b8", "#8a8f98", "#d63a3a")
DASHES = ("solid", "dashed", "dotted")
MAX_POINTS = 250

_LARGEST = 1e150  # Matplotlib's axes overflow near the end of float64's range.
_GREY = "#858c97"
_STYLE: dict[Any, Any] = {
    "axes.edgecolor": _GREY,
    "axes.formatter.limits": (-4, 6),
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.xmargin": 0.02,
    "font.size": 9,
    "grid.alpha": 0.25,
    "grid.color": _GREY,
    "svg.fonttype": "none",
    "svg.hashsalt": "mimo-jax",  # Otherwise ids are random.
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "ytick.left": False,
}


@dataclasses.dataclass(frozen=True)
class Curve:
    """The values of one metric, with an optional band around them. NaN is a missing value."""

    style: int  # Chooses the colour and the dashes.
    steps: Float[np.ndarray, "points"]
    values: Float[np.ndarray, "points"]
    low: Float[np.ndarray, "points"] | None = None
    high: Float[np.ndarray, "points"] | None = None


class Plot(NamedTuple):
    curves: Sequence[Curve]
    marks: Sequence[int] = ()  # Steps that get an upright line.


def line_style(style: int) -> tuple[str, str]:
    """A colour and dashes, in words that both CSS and Matplotlib know."""
    return COLORS[style % len(COLORS)], DASHES[style // len(COLORS) % len(DASHES)]


def thin(curve: Curve, points: int = MAX_POINTS) -> Curve:
    """At most `points` means of neighbouring points, in a band from their least to their greatest."""
    count = len(curve.steps)
    if count <= points:
        return curve
    starts = np.arange(points) * count // points
    sizes = np.diff(starts, append=count)
    return Curve(
        curve.style,
        np.add.reduceat(curve.steps, starts) / sizes,
        np.add.reduceat(curve.values / np.repeat(sizes, sizes), starts),
        np.fmin.reduceat(curve.values if curve.low is None else curve.low, starts),
        np.fmax.reduceat(curve.values if curve.high is None else curve.high, starts),
    )


def draw(plots: Sequence[Plot]) -> list[str]:
    """An `<svg>` for each that has curves. A curve's line has the classes `line` and `line-<style>`."""
    if not plots:
        return []
    # Matplotlib is slow to import, and most commands draw nothing.
    import matplotlib.style
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with matplotlib.style.context(["default", _STYLE]):  # A user's matplotlibrc may ask for LaTeX.
        # Making axes costs more than drawing them, so all plots share one pair.
        figure = Figure(figsize=(4.4, 2.3))
        axes = figure.add_axes((0.13, 0.11, 0.83, 0.81))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        return [_svg(axes, *plot) if plot.curves else "" for plot in plots]


def _svg(axes: "Axes", curves: Sequence[Curve], marks: Sequence[int]) -> str:
    for artist in [*axes.lines, *axes.collections]:
        artist.remove()
    axes.relim()
    for curve in map(thin, curves):
        color, dashes = line_style(curve.style)
        marker = "o" if len(curve.steps) <= 25 else None
        values = curve.values.clip(-_LARGEST, _LARGEST)
        (line,) = axes.plot(curve.steps, values, color=color, ls=dashes, linewidth=1.4, marker=marker, ms=3)
        line.set_gid(f"line-{curve.style}")
        if curve.low is not None and curve.high is not None:
            low, high = np.clip([curve.low, curve.high], -_LARGEST, _LARGEST)
            axes.fill_between(curve.steps, low, high, color=color, alpha=0.16, linewidth=0)
    for step in marks:
        axes.axvline(step, color=_GREY, linestyle="dashed", linewidth=0.8, gid="mark")

    buffer = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.figure.savefig(buffer, format="svg", transparent=True, metadata=metadata)
    svg = buffer.getvalue()
    svg = svg[svg.index("<svg") :]
    svg = svg.replace('<g id="line-', '<g class="line line-').replace('<g id="mark"', '<g class="mark"')
    # What would clash between plots or leak into the page, and what HTML does not need.
    svg = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"| xmlns(:\w+)?="[^"]*"', "", svg, flags=re.DOTALL)
    svg = re.sub(r'font(-family)?: [^;"]*;? ?', "", svg)
    svg = re.sub(r"(?<=[ML] )([\d.]+) ([\d.]+)", lambda m: f"{float(m[1]):.1f} {float(m[2]):.1f}", svg)
    return re.sub(r"\s+", " ", svg)
