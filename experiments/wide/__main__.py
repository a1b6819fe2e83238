"""Times each feature through each interface, beside a peer or a limit, and ranks the gaps.

A small input gives the time to the first result, and a large one the rate. docs/development.md has the
method. Leave the machine otherwise idle.
"""

import argparse
import dataclasses
import math
import os
import subprocess
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from experiments import avx2, harness
from experiments.wide import inputs
from experiments.wide.cases import CASES, Case
from experiments.wide.jobs import Job

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# How far a peer's result may lie from ours. Rounding makes greedy completions part ways, and end elsewhere.
_TOLERANCES = {"amount": 0.1, "value": 0.02}
Outcome = dict[str, Any]


class Runner:
    """Runs arms. It stays small, since a process's peak memory starts from its parent's."""

    def __init__(self, flags: argparse.Namespace) -> None:
        # Named after what they are made from, so that a change is never served from the cache.
        made_from = zlib.crc32(Path(inputs.__file__).read_bytes() + flags.model.encode())
        made_from += avx2.is_capped()  # The peer's type is among the inputs, and depends on it.
        self._job, self._warm = Job(flags.model, str(flags.cache / f"wide-{made_from:08x}")), flags.warm
        self._compiled = Path(os.environ.get("JAX_COMPILATION_CACHE_DIR") or flags.cache / "compiled")
        self._rivals: dict[Any, Outcome] = {}

    def _arm(self, role: str, name: str) -> Outcome:
        environment = {"JAX_COMPILATION_CACHE_DIR": str(self._compiled)}
        environment |= harness.KEEP_FREED_MEMORY | harness.HUGE_PAGES if role == "peer" else {}
        before, job = {*self._compiled.glob("*")}, dataclasses.replace(self._job, started=time.time())
        try:
            outcome = harness.run_arm("experiments.wide.arms", f"{role}:{name}", job, environment)
        except subprocess.CalledProcessError as error:
            return {"failed": f"its process for {role} ended with status {error.returncode}"}
        return outcome | {"compiled": len({*self._compiled.glob("*")} - before)}

    def case(self, name: str) -> Outcome:
        case = CASES[name]
        made = [dataclasses.replace(self._job, large=True).input(x) for x in case.needs + case.rival.needs]
        is_made = all((folder / ".complete").exists() for folder in made)
        if not is_made and "failed" in (outcome := self._arm("inputs", name)):
            return outcome
        if (ours := self._arm("ours", name)).get("compiled") and self._warm:
            ours = self._arm("ours", name) | {"cold": ours}
        if case.rival.arm and case.rival not in self._rivals:
            self._rivals[case.rival] = self._arm("peer" if case.rival.is_peer else "limit", name)
        return compare(case, ours, self._rivals.get(case.rival, {}))


def compare(case: Case, ours: Outcome, rival: Outcome) -> Outcome:
    """A case's result. Each gap is how many times worse we are, so one under 1 is a lead."""
    if failure := ours.get("failed") or rival.get("failed") or next(_faults(case, ours, rival), None):
        return {"failed": failure}
    own = ours["large"]
    other = rival["large"] if rival else own | {"seconds": own["least_seconds"]}
    rates = [done["amount"] / done["seconds"] for done in (own, other)]
    gaps = {"rate": rates[1] / rates[0]}
    if case.rival.is_peer:
        gaps["first"] = ours["small"]["seconds"] / rival["small"]["seconds"]
        gaps["memory"] = ours["peak_gb"] / rival["peak_gb"]
    named = {"unit": case.unit, "against": case.rival.name}
    return named | {"gaps": gaps, "ours": ours | {"rate": rates[0]}, "rival": rival | {"rate": rates[1]}}


def _faults(case: Case, ours: Outcome, rival: Outcome) -> Iterator[str]:
    for size in ("small", "large"):
        if not all(0 < arm[size]["amount"] < math.inf for arm in (ours, rival) if arm):
            yield f"an arm did no work on the {size} input"
        for key, tolerance in _TOLERANCES.items() if case.rival.is_peer else ():
            own, other = ours[size][key], rival[size][key]
            if own is not None and not math.isclose(own, other, rel_tol=tolerance):
                yield f"on the {size} input our {key} is {own:.4g}, and the peer's {other:.4g}"


def measure(flags: argparse.Namespace) -> Iterator[dict[str, Any]]:
    runner, start, cases = Runner(flags), time.perf_counter(), {}
    for name in CASES:
        if not flags.only or name.startswith(tuple(flags.only)):
            cases[name] = runner.case(name)
            seconds = time.perf_counter() - start
            yield {"model": harness.public_name(flags.model), "seconds": seconds, "cases": cases}


def _figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.{1 if value >= 10 else 2}f}"


def _row(name: str, case: Outcome) -> list[str]:
    if "failed" in case:
        return [name, f"Failed: {case['failed']}", *[""] * 5]
    ours, gaps = case["ours"], case["gaps"]
    arms = [ours, case["rival"]] if "first" in gaps else [ours]
    return [
        name + " †" * bool(ours["compiled"]),
        case["against"],
        f"{_figure(ours['rate'])} / {_figure(case['rival']['rate'])} {case['unit']}",
        f"{gaps['rate']:.2f}×",
        " / ".join(_figure(arm["small"]["seconds"]) for arm in arms),
        f"{gaps['first']:.2f}×" if "first" in gaps else "",
        " / ".join(f"{arm['peak_gb']:.2f}" for arm in arms),
    ]


def show(result: dict[str, Any]) -> str:
    """Failures come first, and then the widest gaps in rate."""
    cases = sorted(result["cases"].items(), key=lambda x: -x[1].get("gaps", {"rate": math.inf})["rate"])
    header = ["Case", "Against", "A second, ours / theirs", "Gap", "First result, s", "Gap", "Peak, GB"]
    compiled = any(case["ours"]["compiled"] for _, case in cases if "ours" in case)
    note = "† It compiled programs; all others were cached." if compiled else "All programs were cached."
    return f"{harness.table(header, [_row(*case) for case in cases])}\n\n{note}"


def _prefix(text: str) -> str:
    if not any(name.startswith(text) for name in CASES):
        raise argparse.ArgumentTypeError(f"no case begins with {text!r}; there are: {'; '.join(CASES)}")
    return text


if __name__ == "__main__":
    parser = harness.make_parser("wide", __doc__)
    harness.add_cache_flag(parser)
    parser.add_argument("--model", default=_MODEL, help="A hub id or a folder. Default: %(default)s")
    parser.add_argument("--only", nargs="+", type=_prefix, help="The cases whose names begin with these")
    parser.add_argument("--warm", action="store_true", help="Run a case again if it compiled anything")
    sys.exit(any("failed" in case for case in harness.run(parser, measure, show)["cases"].values()))
