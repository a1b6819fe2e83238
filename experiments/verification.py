"""Function-task verifications a second: MBPP's reference solutions, graded as a policy's answers are.

The peer is what many reward functions do: one `python -c` process for each task's code and assertions, with
no sandbox, and exit status 0 for a pass. It runs the file's code on this machine, so give it only MBPP.
The two take turns. Leave the machine otherwise idle.
"""

import argparse
import concurrent.futures
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import mimo_jax
from experiments import harness
from mimo_jax.data.rows import Row
from mimo_jax.errors import UserError

_PEER_SECONDS = 30


def sandboxed(row: Row, bench: "mimo_jax.Workbench") -> bool:
    environment, task = bench.open_task(row)
    with environment.start(task) as episode:
        return episode.play(environment.solution(task)).reward == 1


def unsandboxed(row: Row, folder: str) -> bool:
    program = "\n".join([row.get("code"), row.get("test_setup_code") or "", *row.get("test_list")])
    command = [sys.executable, "-I", "-S", "-c", program]  # Without `site`, Python starts at its quickest.
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, timeout=_PEER_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def timed(verify: Callable[[Row], bool], rows: Sequence[Row], workers: int) -> tuple[float, int]:
    """Verifications a second, and how many passed."""
    start = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        passed = sum(pool.map(verify, rows))
    return len(rows) / (time.perf_counter() - start), passed


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    if not flags.data:
        raise UserError("give --data=mbpp.jsonl, or set MIMO_TEST_DATA")
    with mimo_jax.Workbench("code") as bench, tempfile.TemporaryDirectory() as folder:
        rows = bench.rows(flags.data, limit=flags.limit)
        if not all(row.get("code") and row.get("test_list") for row in rows):
            raise UserError(f"{flags.data} is not MBPP: its rows need `code` and `test_list`")
        arms = {
            "mimo-jax": lambda row: sandboxed(row, bench),
            "python -c": lambda row: unsandboxed(row, folder),
        }
        rounds: dict[str, list[tuple[float, int]]] = {name: [] for name in arms}
        for verify in arms.values():
            timed(verify, rows[:8], flags.workers)  # Warms the file cache.
        for repeat in range(flags.repeats):
            for name in sorted(arms, reverse=repeat % 2 == 1):
                print(f"== {name}, round {repeat + 1}", file=sys.stderr, flush=True)
                rounds[name].append(timed(arms[name], rows, flags.workers))
    return {
        "tasks": len(rows),
        "workers": flags.workers,
        "repeats": flags.repeats,
        "arms": {
            name: {"per_second": harness.spread(rate for rate, _ in runs), "passed": min(n for _, n in runs)}
            for name, runs in rounds.items()
        },
    }


def show(result: dict[str, Any]) -> str:
    rows = [
        [name, harness.with_range(**arm["per_second"]), f"{arm['passed']} of {result['tasks']}"]
        for name, arm in result["arms"].items()
    ]
    return harness.table(("Verifier", "Verifications a second", "References that pass"), rows)


if __name__ == "__main__":
    parser = harness.make_parser("verification", __doc__)
    data = os.environ.get("MIMO_TEST_DATA")
    parser.add_argument(
        "--data", default=data and f"{data}/mbpp/mbpp.jsonl", help="Default: $MIMO_TEST_DATA/mbpp/mbpp.jsonl"
    )
    parser.add_argument("--limit", type=harness.count, help="Use only the first rows. Default: all")
    parser.add_argument("--workers", type=harness.count, default=2, help="Default: %(default)s")
    parser.add_argument("--repeats", type=harness.count, default=5, help="Default: %(default)s")
    harness.run(parser, measure, show)
