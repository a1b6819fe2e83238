"""Runs the speed benchmarks one after another, ours beside the peers, and prints their tables.

Each part is also `python -m experiments.PART`, with more flags. What the peers need is installed and built
on first use. Leave the machine otherwise idle.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from experiments import avx2, harness

# Each part, and those of this command's flags that it takes. Every part takes --out.
PARTS = {
    "grpo_step": ("cache", "repeats", "data"),
    "decoding": ("cache", "repeats"),
    "utilization": ("cache", "repeats"),
    "rollouts": ("cache", "repeats"),
    "speculation": ("cache", "repeats", "data", "held_out"),
}
# The flags that a part has another name for. Speculation must not be timed on the rows that it trains on.
_RENAMED = {"speculation": {"data": "train", "held_out": "data"}}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m experiments.race", description=__doc__)
    harness.add_cache_flag(parser)
    avx2.add_flag(parser)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS), help="Default: all")
    parser.add_argument("--repeats", type=harness.count, help="Of each timing. Default: each part's own")
    parser.add_argument("--data", help="GSM8K's training split, as a file. Default: from the hub")
    parser.add_argument("--held_out", help="Its test split, likewise")
    results = harness.ROOT / "experiments" / "results"
    parser.add_argument("--out", type=Path, default=results, help="A folder. Default: experiments/results")
    return parser


def command(part: str, flags: argparse.Namespace) -> list[str]:
    values = {_RENAMED.get(part, {}).get(name, name): getattr(flags, name) for name in PARTS[part]}
    given = [f"--{name}={value}" for name, value in values.items() if value is not None]
    return [sys.executable, "-m", f"experiments.{part}", f"--out={flags.out / part}.json", *given]


def race(flags: argparse.Namespace) -> bool:
    """Whether every part succeeded. One that fails does not stop the others."""
    tables, rows = [], []
    for part in flags.parts:
        start = time.perf_counter()
        done = subprocess.run(command(part, flags), stdout=subprocess.PIPE, text=True)
        tables.append(done.stdout.strip())
        minutes = (time.perf_counter() - start) / 60
        rows.append([part, f"{minutes:.1f}", "failed" if done.returncode else f"{part}.json"])
    print(*filter(None, tables), harness.table(["Part", "Minutes", "Result"], rows), sep="\n\n")
    return all(result != "failed" for *_, result in rows)


if __name__ == "__main__":
    sys.exit(not race(make_parser().parse_args()))
