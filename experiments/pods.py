"""Compiles the shipped pod configs for their TPU slices, and tables memory and compile time.

It needs libtpu and no TPU. Each row is one `mimo-jax plan`, in a process of its own.
"""

import argparse
import json
import subprocess
import sys
import time
from typing import Any

from experiments import harness

PLANS = {
    "flash": ("--topology=v5p:4x8x8",),
    "flash:1m": ("--topology=v5p:8x8x8",),
    "pro": ("--topology=v5p:8x8x16",),
    "flash:decode": ("--topology=v6e:4x4", "--only=decode"),
    "qwen3": ("--topology=v5e:1x1",),
    "distill_9b": ("--topology=v5p:2x4x4",),
}


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    plans = {}
    for config in flags.configs:
        print(f"== {config}", file=sys.stderr, flush=True)
        command = [sys.executable, "-m", "mimo_jax", "plan", f"--config={config}", "--json", *PLANS[config]]
        start = time.perf_counter()
        output = subprocess.run(command, cwd=harness.ROOT, stdout=subprocess.PIPE, check=True).stdout
        plans[config] = {"seconds": time.perf_counter() - start, **json.loads(output)}
    return {"plans": plans}


def table(result: dict[str, Any]) -> str:
    return "\n".join(
        f"{config:14}{plan['topology']:12}fits={plan['fits']!s:7}{plan['memory_per_chip_gib']:5.1f} of"
        f" {plan['capacity_gib']:.1f} GiB in {plan['peak_phase']:12}{plan['seconds']:5.0f} s"
        for config, plan in result["plans"].items()
    )


if __name__ == "__main__":
    parser = harness.make_parser("pods", __doc__)
    parser.add_argument("--configs", nargs="+", choices=list(PLANS), default=list(PLANS), help="Default: all")
    harness.run(parser, measure, table)
