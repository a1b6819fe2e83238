"""An ablation's cells and results, for a terminal."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any


def describe_cells(results: Mapping[str, Any]) -> Iterator[str]:
    for wave, numbered in itertools.groupby(enumerate(results["cells"]), lambda pair: pair[1]["wave"]):
        cells = dict(numbered)
        yield f"## Wave {wave}: cells {min(cells)} to {max(cells)}"
        for number, cell in cells.items():
            yield f"# {number} {cell['name']}" + (" (finished)" if cell["finished"] else "")
            yield cell["command"] or f"# No command yet: {cell['why_no_command']}."


def describe_results(results: Mapping[str, Any]) -> Iterator[str]:
    for claim in results["claims"]:
        yield f"{claim['statement']}: {claim['verdict']}"
        arms = claim["arms"].items()
        figures = [f"{arm} {_figure(own, '.3g')}" for arm, own in arms if own["mean"] is not None]
        figures += [
            f"{arm}/seed{seed} has none"
            for arm, own in arms
            for seed, x in own["figures"].items()
            if x is None
        ]
        if claim["difference"]["mean"] is not None:
            figures.append(f"difference {_figure(claim['difference'], '+.3g')}")
        if figures:
            yield f"  {'; '.join(figures)}"
    yield from (f"Warning: {edit}." for edit in results["edits"])
    if left := [cell["name"] for cell in results["cells"] if not cell["finished"]]:
        yield f"{len(left)} of {len(results['cells'])} runs are unfinished."


def _figure(found: Mapping[str, Any], form: str) -> str:
    within = "" if found["low"] is None else f" ({found['low']:{form}} to {found['high']:{form}})"
    return f"{found['mean']:{form}}{within}"
