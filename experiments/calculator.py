"""How soon does the shipped `grpo` config teach SmolLM2-135M the calculator steps of GSM8K?

Each seed trains for the first steps of that config, and is then evaluated. The training time is the sum of
the steps' seconds, so it includes compiling. Leave the machine otherwise idle.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import mimo_jax
from experiments import harness

_NEW_TOKENS = 32
_REPORTED = ("tasks", "pass_rate", "pass_rate_low", "pass_rate_high", "mean_length", "clipped_ratio")


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        runs = [run_seed(seed, Path(flags.workdir or scratch, str(seed)), flags) for seed in flags.seeds]
    return {"train": harness.public_name(flags.train), "test": harness.public_name(flags.test), "runs": runs}


def run_seed(seed: int, workdir: Path, flags: argparse.Namespace) -> dict[str, Any]:
    keys = {
        "seed": seed,
        "steps": flags.steps,
        "data.train": flags.train,
        "rollout.max_new_tokens": _NEW_TOKENS,
    }
    seconds = harness.train(workdir, "--config=grpo", *(f"--config.{key}={x}" for key, x in keys.items()))
    rows, scores = mimo_jax.read_metrics(workdir), mimo_jax.evaluate(workdir, flags.test)
    return {
        "seed": seed,
        "steps": len(rows),
        "training_seconds": sum(row["seconds"] for row in rows),
        "command_seconds": seconds,
        "held_out": {key: scores[key] for key in _REPORTED},
        "training_pass_rate_by_step": [row["reward"] for row in rows],
    }


if __name__ == "__main__":
    parser = harness.make_parser("calculator", __doc__)
    parser.add_argument("--train", required=True, help='Tasks such as "What is 48/2?", with their answers.')
    parser.add_argument("--test", required=True, help="Held-out tasks of the same kind.")
    parser.add_argument("--steps", type=harness.count, default=30, help="Default: %(default)s")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="Default: 0 1 2")
    parser.add_argument("--workdir", help="Keeps the runs, and resumes those that it holds.")
    harness.run(parser, measure)
