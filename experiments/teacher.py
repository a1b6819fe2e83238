"""A larger model teaches a smaller one by MOPD2: does the reverse KL fall on held-out prompts?

Rollouts are sampled without a filter, so that the held-out figure estimates the KL itself.
"""

import argparse
import tempfile
from typing import Any

import mimo_jax
from experiments import harness


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    keys = {
        "steps": 0,
        "reward": "none",
        "rollout.top_p": 1,
        "rollout.max_new_tokens": 48,
        "mopd.steps": flags.steps,
        "mopd.prompts": 8,
        "mopd.rollouts": 4,
        "mopd.eval_every": 0,
        "mopd.optimizer.name": "adamw",
        "mopd.optimizer.learning_rate": 2e-5,
        "mopd.optimizer.schedule": "linear",
        "eval.limit": 192,
        "eval.n": 1,
        "checkpoint.every": 0,
    }
    named = {"model.source": flags.student, "teacher.model": flags.teacher}
    files = {"data.train": flags.train, "data.eval": flags.test}
    with tempfile.TemporaryDirectory() as workdir:
        rows = mimo_jax.train(mimo_jax.load_config("grpo", keys | named | files), workdir)
    return {
        **{key: harness.public_name(name) for key, name in (named | files).items()},
        "keys": keys,
        "held_out_reverse_kl": {
            row["step"]: {"mean": row["eval/reverse_kl"], "standard_error": row["eval/reverse_kl_error"]}
            for row in rows
            if "loss" not in row
        },
        **{name: [row[name] for row in rows if "loss" in row] for name in ("reverse_kl", "entropy")},
    }


if __name__ == "__main__":
    parser = harness.make_parser("teacher", __doc__)
    parser.add_argument("--train", required=True, help="Prompts, such as GSM8K's")
    parser.add_argument("--test", required=True)
    parser.add_argument(
        "--student", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Default: %(default)s"
    )
    parser.add_argument(
        "--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="Default: %(default)s"
    )
    parser.add_argument("--steps", type=harness.count, default=60, help="Default: %(default)s")
    harness.run(parser, measure)
