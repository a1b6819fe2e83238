"""Times a GRPO step of mimo-jax and of TRL, side by side on the CPU.

Both take 4 x 8 rollouts of up to 64 tokens at top-p 0.97, on the same prompts in the same order,
with bfloat16 compute on float32 weights, and drop no group. Each arm has a process of its own, and
they run in turn. Leave the machine otherwise idle.
"""

import argparse
import dataclasses
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from experiments import grpo_arms, harness
from experiments.grpo_arms import Job
from mimo_jax.data.stream import TaskStream
from mimo_jax.data.tasks import load_tasks
from mimo_jax.errors import UserError


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    peers = [name for name in flags.arms if name.startswith("trl")]
    if flags.steps < 2:
        raise UserError("--steps must be at least 2, since the first is reported apart")
    if peers and importlib.util.find_spec("trl") is None:
        raise UserError("TRL is not installed: run `make oracle-venv`, and use .venv-oracle/bin/python")
    tasks = load_tasks(flags.data, prompt_format="chat")
    order = TaskStream(len(tasks), flags.seed).take(flags.steps * grpo_arms.PROMPTS)
    chats = [tasks[row].prompt for _, row in order]
    job = Job(flags.model, flags.data, flags.steps, flags.seed, chats)

    arms, first_prompts = {}, None
    for name in flags.arms:
        outcome = run_arm(name, job)
        prompts = [step["prompts"] for step in outcome["steps"]]
        first_prompts = first_prompts or prompts
        if prompts != first_prompts:
            raise UserError(f"{name} and {flags.arms[0]} saw different prompt tokens, so they do not compare")
        if not all(step["grad_norm"] > 0 for step in outcome["steps"]):
            raise UserError(f"{name} had a step without a gradient, so its time means nothing")
        arms[name] = summarize(**outcome)
    for name in arms.keys() - peers:
        arms[name]["against"] = {peer: compare(arms[name], arms[peer]) for peer in peers}
    return {
        "model": harness.public_name(flags.model),
        "data": harness.public_name(flags.data),
        "seed": flags.seed,
        "arms": arms,
    }


def run_arm(name: str, job: Job) -> dict[str, Any]:
    print(f"== {name}", file=sys.stderr, flush=True)
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    search_path = os.pathsep.join(filter(None, [str(harness.ROOT), os.environ.get("PYTHONPATH")]))
    environment = inherited | {"PYTHONPATH": search_path} | grpo_arms.ARMS[name].environment
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(dataclasses.asdict(job)))
        command = [sys.executable, "-m", grpo_arms.__name__, name, folder]
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        return json.loads(Path(folder, "outcome.json").read_text())


def summarize(steps: list[dict[str, Any]], **rest: Any) -> dict[str, Any]:
    """All figures but `first_step_seconds` and the peak memory are of the steps after the first."""
    first, *later = steps
    seconds = [step["seconds"] for step in later]
    return {
        "first_step_seconds": first["seconds"],
        "median_seconds": statistics.median(seconds),
        "min_seconds": min(seconds),
        "max_seconds": max(seconds),
        "later_steps": len(later),
        "generation_share": sum(step["generation_seconds"] for step in later) / sum(seconds),
        "completion_tokens_per_step": statistics.fmean(step["completion_tokens"] for step in later),
        **rest,
    }


def compare(ours: dict[str, Any], peer: dict[str, Any]) -> dict[str, float]:
    return {
        "speedup": peer["median_seconds"] / ours["median_seconds"],
        "memory_ratio": ours["peak_memory_gb"] / peer["peak_memory_gb"],
        "token_ratio": ours["completion_tokens_per_step"] / peer["completion_tokens_per_step"],
    }


if __name__ == "__main__":
    parser = harness.make_parser("grpo_step", __doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Default: %(default)s")
    parser.add_argument("--data", default="openai/gsm8k", help="A file or hub data set. Default: %(default)s")
    parser.add_argument("--steps", type=int, default=6, help="With the first. Default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--arms",
        nargs="+",
        choices=list(grpo_arms.ARMS),
        default=["adamw", "muown", "trl"],
        help="trl is batch 4 x accumulation 8. Default: adamw muown trl",
    )
    harness.run(parser, measure)
