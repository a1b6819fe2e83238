"""Measures a design's layout from its screenshot. Each measure is from 0 to 1, and passes at 0.5."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from mimo_jax.envs.letters import normalized
from mimo_jax.envs.visual import pictures
from mimo_jax.envs.visual.briefs import Brief
from mimo_jax.envs.visual.browser import Box, Run, Screenshot
from mimo_jax.judges.base import Candidate

_SEEN_CONTRAST, _SEEN_HEIGHT = 1.5, 6  # With less, text counts as absent.
_GOOD_CONTRAST, _GOOD_HEIGHT = 4.5, 13  # WCAG's level AA; the line of a 12-pixel font.
_GOOD_HIERARCHY = 1.3  # The tallest line over the shortest.
_GOOD_MARGIN = 0.02  # Of the canvas's shorter side.
_MOST_OFF_CENTRE = 0.2  # How far off centre the drawing may be, as a share of the canvas.
_COLOUR_DISTANCE, _COLOUR_SHARE = 24, 0.002


@dataclasses.dataclass(frozen=True)
class Design(Candidate):
    errors: tuple[str, ...] = ()  # The errors that the browser reported.
    missing: tuple[str, ...] = ()  # What the brief requires and the design lacks.
    measures: Mapping[str, float] = dataclasses.field(default_factory=dict)


def measured(source: str, files: Mapping[str, bytes], shot: Screenshot, brief: Brief) -> Design:
    picture, bare = pictures.decode(shot.picture), pictures.decode(shot.without_text)
    canvas = (0, 0, brief.width, brief.height)
    ink = pictures.contrast(picture, bare)
    on_canvas = [run for run in shot.runs if _share_shown(run, canvas)]
    seen, legibility = [], []
    for run in on_canvas:
        contrast, height = _contrast(run, ink, canvas), _height(run)
        legibility.append(min(contrast / _GOOD_CONTRAST, height / _GOOD_HEIGHT))
        if contrast >= _SEEN_CONTRAST and height >= _SEEN_HEIGHT and _share_shown(run, canvas) > 0.5:
            seen.append(run)
    fits = not shot.overflows and all(_share_shown(run, canvas) > 0.85 for run in shot.runs)
    measures = {
        "fit": float(fits),
        "separation": float(not _overlap(on_canvas)),
        "legibility": _against_bar(min(legibility, default=2)),
        "hierarchy": _against_bar(_hierarchy(seen, brief)),
        "balance": _against_bar(min(_centring(picture), _margin(seen, brief) / _GOOD_MARGIN)),
    }
    missing = _missing(brief, picture, seen)
    return Design(source, (shot.picture,), files, shot.errors, missing, measures)


def _against_bar(ratio: float) -> float:
    """Scales a ratio to its threshold, so that meeting it scores 0.5 and doubling it scores 1."""
    return float(np.clip(ratio / 2, 0, 1))


def _missing(brief: Brief, picture: pictures.Pixels, seen: Sequence[Run]) -> tuple[str, ...]:
    if pictures.is_flat(picture):
        return ("the picture is blank",)
    shown = " ".join(_folded(" ".join(run.text for run in seen)).split())
    missing = [f"the text {text!r:.80} cannot be seen" for text in brief.texts if not _holds(shown, text)]
    for colour in brief.colors:
        near = np.square(picture - np.array(colour, np.float32)).sum(axis=-1) <= _COLOUR_DISTANCE**2
        if near.mean() < _COLOUR_SHARE:
            missing.append(f"the colour #{bytes(colour).hex()} is not used")
    return tuple(missing)


def _holds(shown: str, text: str) -> bool:
    """Searches for the text, which markup may have split anywhere. "4 July" is not in "14 July"."""
    letters = " ?".join(map(re.escape, "".join(_folded(text).split())))
    edge = r"(?:(?<![a-z0-9])|(?![a-z0-9]))"
    return bool(re.search(edge + letters + edge, shown))


def _folded(text: str) -> str:
    return normalized("NFKC", text).casefold().replace("’", "'")


def _meet(first: Box, second: Box) -> Box:
    return (*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:]))  # type: ignore[return-value]


def _area(box: Box) -> float:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def _height(run: Run) -> float:
    return min(box[3] - box[1] for box in run.boxes)


def _share_shown(run: Run, canvas: Box) -> float:
    return sum(_area(_meet(box, canvas)) for box in run.shown) / sum(map(_area, run.boxes))


def _contrast(run: Run, ink: np.ndarray, canvas: Box) -> float:
    """Returns the highest contrast of the letters with their background, since edges are blended."""
    boxes = (map(math.floor, box) for shown in run.shown if _area(box := _meet(shown, canvas)))
    return max((float(ink[y0:y1, x0:x1].max(initial=1)) for x0, y0, x1, y1 in boxes), default=1.0)


def _overlap(runs: Sequence[Run]) -> bool:
    """Returns whether two texts overlap. Tightly set lines share a little, which does not count."""
    lines = sorted((box[1], place, box) for place, run in enumerate(runs) for box in run.shown if _area(box))
    for index, (_, place, box) in enumerate(lines):
        below = itertools.takewhile(lambda line, end=box[3]: line[0] < end, lines[index + 1 :])  # type: ignore[misc]
        for _, other_place, other in below:
            if place != other_place and _area(_meet(box, other)) > 0.3 * min(_area(box), _area(other)):
                return True
    return False


def _hierarchy(runs: Sequence[Run], brief: Brief) -> float:
    """Returns the ratio of text sizes to its threshold. A design with one text just meets it."""
    if not runs or max(len(runs), len(brief.texts)) == 1:
        return 1.0
    heights = [_height(run) for run in runs]
    return max(heights) / min(heights) / _GOOD_HIERARCHY


def _margin(runs: Sequence[Run], brief: Brief) -> float:
    boxes = [box for run in runs for box in run.boxes]
    gaps = [min(box[0], box[1], brief.width - box[2], brief.height - box[3]) for box in boxes]
    return min(gaps, default=math.inf) / min(brief.width, brief.height)


def _centring(picture: pictures.Pixels) -> float:
    colours, shares = pictures.palette(picture)
    drawn = np.square(picture - colours[shares.argmax()]).sum(axis=-1) > _COLOUR_DISTANCE**2
    offsets = []
    for axis in (0, 1):
        if not (used := np.flatnonzero(drawn.any(axis=axis))).size:
            return 0.0
        offsets.append(abs((used[0] + used[-1] + 1) / 2 / drawn.shape[1 - axis] - 0.5))
    return 2 - max(offsets) / _MOST_OFF_CENTRE
