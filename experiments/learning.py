"""Runs the nano recipe from scratch on several seeds: how long does it take, and what does RL add?

The time is that of the whole command, with start-up, compilation, evaluation and saving.
"""

import argparse
import tempfile
from typing import Any

import mimo_jax
from experiments import harness


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    options = [f"--config={flags.config}", *([f"--config.steps={flags.steps}"] if flags.steps else [])]
    runs = [run_seed(seed, options) for seed in flags.seeds]
    return {
        "config": harness.public_name(flags.config),
        "least_gain": min(run["gain"] for run in runs),
        "most_seconds": max(run["seconds"] for run in runs),
        "runs": runs,
    }


def run_seed(seed: int, options: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as workdir:
        seconds = harness.train(workdir, *options, f"--config.seed={seed}")
        rows = mimo_jax.read_metrics(workdir)
    rates = {
        row["step"]: row["eval/pass_rate"] for row in rows if row["stage"] == "rl" and "eval/pass_rate" in row
    }
    if not rates:
        raise mimo_jax.UserError("the config evaluates no RL stage: it needs steps and data.eval")
    before, after = rates[0], rates[max(rates)]
    return {
        "seed": seed,
        "seconds": seconds,
        "steps": {row["stage"]: row["step"] for row in rows},
        "pass_rate_before_rl": before,
        "pass_rate_after_rl": after,
        "gain": after - before,
        "pass_rate_by_rl_step": rates,
    }


if __name__ == "__main__":
    parser = harness.make_parser("learning", __doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="Default: 0 1 2")
    parser.add_argument("--config", default="nano", help="Default: %(default)s")
    parser.add_argument("--steps", type=int, help="Of RL. Default: the config's")
    harness.run(parser, measure)
