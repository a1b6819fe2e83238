"""What LoRA saves: the GRPO step of `grpo_step`, with an adapter and with every weight trained.

The training part is all of a step but generation, so it includes merging and publishing the weights. Each
round runs both arms on the same prompts, in processes of their own. Leave the machine otherwise idle.
"""

import argparse
import operator
from typing import Any

from experiments import grpo_arms, harness, models
from experiments.grpo_arms import Job
from mimo_jax.errors import UserError


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    job = Job(str(models.folder(flags.model, flags.cache)), flags.data, flags.repeats + 1, 0, [])
    runs: dict[str, list[dict[str, Any]]] = {"adamw": [], "lora": []}
    for number in range(flags.rounds):
        for name in sorted(runs, reverse=bool(number % 2)):
            runs[name].append(harness.run_arm(grpo_arms.__name__, name, job, {}))
    full, lora = map(figures, runs.values())
    ratios = {name: map(operator.truediv, lora[name], full[name]) for name in full if name != "logprob_gap"}
    rows = {"full": full, "lora": lora, "ratio": ratios}
    return {
        "model": harness.public_name(flags.model),
        "data": harness.public_name(flags.data),
        "rank": grpo_arms.LORA_RANK,
        "rounds": flags.rounds,
        "repeats": flags.repeats,
        **{row: {name: harness.spread(x) for name, x in own.items()} for row, own in rows.items()},
    }


def figures(runs: list[dict[str, Any]]) -> dict[str, list[float]]:
    """The memory of each run, and the rest for each step after a run's first, which compiles."""
    steps = [step for run in runs for step in run["steps"][1:]]
    if not all(step["grad_norm"] > 0 for step in steps):
        raise UserError("a step had no gradient, so its time means nothing")
    return {
        "training_seconds": [step["seconds"] - step["generation_seconds"] for step in steps],
        "generation_seconds": [step["generation_seconds"] for step in steps],
        "peak_memory_gb": [run["peak_memory_gb"] for run in runs],
        "completion_tokens": [step["completion_tokens"] for step in steps],
        "logprob_gap": [step["logprob_gap"] for step in steps],
    }


def show(result: dict[str, Any]) -> str:
    header = ["", "Training part, s", "Generation, s", "Peak GB", "Tokens"]
    rows = [
        [row, *(harness.with_range(**result[row][name]) for name in result["ratio"])]
        for row in ("full", "lora", "ratio")
    ]
    title = f"A GRPO step of {result['model']}, with LoRA at rank {result['rank']}: median (range)"
    return f"{title}\n\n{harness.table(header, rows)}"


if __name__ == "__main__":
    parser = harness.make_parser("lora", __doc__)
    harness.add_cache_flag(parser)
    parser.add_argument(
        "--model", default=models.SMOLLM2, help="A hub id, a folder, moe or dense. Default: %(default)s"
    )
    parser.add_argument("--data", default="openai/gsm8k", help="A file or hub data set. Default: %(default)s")
    parser.add_argument("--repeats", type=harness.count, default=2, help="Steps after the first. Default: 2")
    parser.add_argument("--rounds", type=harness.count, default=2, help="Runs of each arm. Default: 2")
    harness.run(parser, measure, show)
