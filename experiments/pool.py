"""Many scripted rollouts at once, on Ray and embedded: how the driver's memory grows with their payloads.

Each rollout has two turns with a tool call between them, which returns only once all rollouts have had their
first turn. A scripted engine gives each token routes of Flash's size, and a candidate set. The whole batch is
then packed for four context-parallel windows. Each arm has a process of its own. Its memory is the peak of
the pages that it alone holds (Linux's RssAnon), without the object store's that it has touched.
"""

import argparse
from typing import Any

import mimo_jax
from experiments import harness
from experiments.pool_arms import GROUP_SIZE, Job


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    if flags.rollouts % GROUP_SIZE:
        raise mimo_jax.UserError(f"--rollouts must be a multiple of {GROUP_SIZE}")
    arms = [
        harness.run_arm("experiments.pool_arms", f"{backend} × {scale}", job, {})
        for backend in ("ray", "embedded")
        for scale in (1, 10)
        for job in [Job(backend, flags.rollouts, flags.actors, scale * flags.tokens)]
    ]
    growth = {
        small["backend"]: large["driver_mb"] / small["driver_mb"] for small, large in (arms[:2], arms[2:])
    }
    same = all(
        ours["batch_sha256"] == theirs["batch_sha256"] for ours, theirs in zip(arms, arms[2:], strict=False)
    )
    return {"driver_growth": growth, "same_batches": same, "arms": arms}


def show(result: dict[str, Any]) -> str:
    header = (
        "Back end",
        "At once",
        "Failed",
        "By process",
        "Payload, MB",
        "Driver, MB",
        "With shared",
        "Seconds",
    )
    figures = ("payload_mb", "driver_mb", "driver_with_shared_mb", "rollout_seconds")
    rows = [
        [
            *(arm[key] for key in ("backend", "at_once", "failed", "by_process")),
            *(f"{arm[k]:.0f}" for k in figures),
        ]
        for arm in result["arms"]
    ]
    growth = ", ".join(f"{name} {ratio:.2f}×" for name, ratio in result["driver_growth"].items())
    return (
        f"{harness.table(header, rows)}\n\nThe driver grows: {growth}. Same batches: {result['same_batches']}"
    )


if __name__ == "__main__":
    parser = harness.make_parser("pool", __doc__)
    parser.add_argument("--rollouts", type=harness.count, default=2000, help="Default: %(default)s")
    parser.add_argument("--actors", type=harness.count, default=4, help="Default: %(default)s")
    parser.add_argument("--tokens", type=harness.count, default=64, help="Of a small rollout. Default: 64")
    harness.run(parser, measure, show)
