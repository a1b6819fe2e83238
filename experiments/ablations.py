"""Runs a shipped ablation at laptop size, and keeps its results with their commit.

`python -m experiments.reproductions` then redraws docs/reproductions.md from all that are kept.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import mimo_jax
from experiments import harness
from mimo_jax.cli.ablation_text import describe_results
from mimo_jax.training.versions import versions

SHIPPED = sorted(path.stem for path in (harness.ROOT / "configs" / "ablations").glob("*.py"))
RESULTS = harness.ROOT / "experiments" / "results" / "ablations"


def _check_versions(folder: Path) -> None:
    """The results name one commit, so all of their runs must be of its code."""
    present = versions()
    for record in folder.glob("**/config.json"):
        run = json.loads(record.read_bytes())
        if run.get("versions", present) != present or run.get("earlier_versions"):
            raise mimo_jax.UserError(f"{record.parent} was run by other code; give a new --workdir")


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = os.path.realpath(flags.workdir or scratch)
        _check_versions(Path(folder))
        results = mimo_jax.ablate(flags.config, folder)
    if not all(cell["finished"] for cell in results["cells"]):
        raise mimo_jax.UserError("it was stopped; with --workdir, the same command goes on")
    for cell in results["cells"]:
        cell["command"] = cell["command"].replace(folder, f"runs/{flags.config}")
    return {"config": flags.config, "results": results}


if __name__ == "__main__":
    parser = harness.make_parser("ablations", __doc__, result="ablations/CONFIG")
    parser.add_argument("config", choices=SHIPPED)
    parser.add_argument("--workdir", help="Keeps the runs, or resumes them")
    parser.set_defaults(out=RESULTS / f"{parser.parse_args().config}.json")
    harness.run(parser, measure, lambda kept: "\n".join(describe_results(kept["results"])))
