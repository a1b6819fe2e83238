"""The rewards of open design: pointwise rubrics, then a comparison within the group (report, 4.2.3)."""

import dataclasses
import statistics
from collections.abc import Sequence

from mimo_jax.envs.base import Verdict, all_or_nothing
from mimo_jax.envs.visual.briefs import Brief
from mimo_jax.envs.visual.looks import Design
from mimo_jax.errors import InfrastructureError
from mimo_jax.judges.base import Criterion, Judge

_CLEAR_MARGIN = 0.1  # A design this far from the median score is clearly stronger or weaker.
_STEP = 0.25  # The share of its reward that a design loses for each tier below the group's best.


def _measured(text: str, measure: str) -> Criterion:
    return Criterion(text, lambda work: work.measures[measure] if isinstance(work, Design) else 0.0)


# Its rule always passes, since code has already checked the brief's texts and colours by then.
_FOLLOWS = Criterion("The design shows what the task asks for.", lambda _: 1.0)
_LAYOUT = (
    _measured("Nothing is cut off, or runs over the edge of the canvas.", "fit"),
    _measured("No text overlaps other text.", "separation"),
)
_AESTHETICS = (
    _measured("All text is large enough to read, and stands out from what is behind it.", "legibility"),
    _measured("Sizes show what matters most: a heading is clearly larger than the rest.", "hierarchy"),
    _measured("The composition is balanced, and its text keeps a margin from the edges.", "balance"),
)
_HOLISTIC = Criterion("The design as a whole is attractive, coherent and finished.")


def grade(task: str, brief: Brief, design: Design, judge: Judge) -> Verdict:
    """Returns adherence × (1 + runtime + layout + aesthetics) / 4, each the share of its criteria met."""
    scores = {"rendered": 1.0, "runtime": float(not design.errors)}
    if design.missing:
        return all_or_nothing(design.missing, design, **scores, adherence=0.0)
    rubrics = {"adherence": (_FOLLOWS, *map(Criterion, brief.criteria))}
    rubrics |= {"layout": _LAYOUT, "aesthetics": _AESTHETICS}
    criteria = [criterion for items in rubrics.values() for criterion in items]
    holds = dict(zip(criteria, judge.check(task, design, criteria), strict=True))
    scores |= {name: statistics.fmean(holds[item] for item in items) for name, items in rubrics.items()}
    reward = scores["adherence"] * (1 + scores["runtime"] + scores["layout"] + scores["aesthetics"]) / 4
    reasons = [f"not so: {criterion.text}" for criterion in criteria if not holds[criterion]]
    return Verdict(reward, scores, (*design.errors, *reasons), design, scores["adherence"] == 1)


def compare(task: str, brief: Brief, verdicts: Sequence[Verdict], judge: Judge) -> list[Verdict]:
    """Sorts the designs with any reward into three tiers, and lowers the rewards below the best tier."""
    works = {place: verdict.work for place, verdict in enumerate(verdicts) if verdict.reward and verdict.work}
    if len(works) < 2:
        return list(verdicts)
    criteria = [*_LAYOUT, *_AESTHETICS]
    criteria += [_FOLLOWS, *map(Criterion, brief.criteria), _HOLISTIC] if judge.reads else []
    try:
        standings = judge.compare(task, list(works.values()), criteria)
    except InfrastructureError:
        return [_amended(verdict, {"comparison_failed": 1.0}) for verdict in verdicts]
    median = statistics.median(standings)
    tiers = {place: _tier(standing - median) for place, standing in zip(works, standings, strict=True)}
    best, compared = max(tiers.values()), []
    for place, verdict in enumerate(verdicts):
        tier = tiers.get(place)
        scores = {"comparison_failed": 0.0, "stronger": float(tier == 1), "weaker": float(tier == -1)}
        compared.append(_amended(verdict, scores, steps=0 if tier is None else best - tier))
    return compared


def _tier(lead: float) -> int:
    """1 for clearly stronger, -1 for clearly weaker, and else 0."""
    if abs(round(lead, 6)) >= _CLEAR_MARGIN:
        return 1 if lead > 0 else -1
    return 0


def _amended(verdict: Verdict, scores: dict[str, float], steps: int = 0) -> Verdict:
    return dataclasses.replace(
        verdict,
        reward=verdict.reward * (1 - _STEP * steps),
        scores={**verdict.scores, **scores},
        reasons=(*verdict.reasons, "others in its group are clearly stronger") if steps else verdict.reasons,
    )
