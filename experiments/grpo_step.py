"""Times a GRPO step of mimo-jax, TRL and Tunix, side by side.

All take 4 x 8 rollouts of up to 64 tokens at top-p 0.97, on the same prompts in the same order, and
drop no group. Weights are float32. An arm computes in the type in its name; otherwise ours take the default,
trl bfloat16 and tunix float32. Each arm has a process of its own, and they run in turn. With
JAX_PLATFORMS=cuda, they use a GPU, and the peak memory is the GPU's. Leave the machine otherwise idle.
"""

import argparse
import json
import os
import statistics
from typing import Any

from experiments import grpo_arms, harness, models, peers
from experiments.grpo_arms import ARMS, Job
from mimo_jax import progress
from mimo_jax.data.stream import TaskStream
from mimo_jax.data.tasks import load_tasks
from mimo_jax.errors import UserError


def default_arms() -> list[str]:
    if harness.on_gpu():
        return ["adamw", "muown", "trl_32x1"]
    left_out = {"adamw_bfloat16", "adamw_float32", "lora", "trl_8x4", "trl_32x1"}
    if peers.torch_emulates_bfloat16():
        progress.say("PyTorch emulates bfloat16 on this processor, so TRL runs in float32 only.")
        left_out.add("trl")
    return [name for name in ARMS if name not in left_out]


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    flags.arms = flags.arms or default_arms()
    rivals = [name for name in flags.arms if ARMS[name].peer]
    needed = {ARMS[name].peer for name in rivals}
    if "tunix" in needed and harness.on_gpu():
        raise UserError("Tunix is installed for the CPU alone: on a GPU, leave it out of --arms")
    if "trl" in needed:
        peers.require("trl")
    tasks = load_tasks(flags.data, prompt_format="chat")
    steps = flags.repeats + 1
    chats = [
        tasks[row].prompt for _, row in TaskStream(len(tasks), flags.seed).take(steps * grpo_arms.PROMPTS)
    ]
    folder = models.folder(flags.model, flags.cache)
    job = Job(str(folder), flags.data, steps, flags.seed, chats)
    pythons = {}
    if "tunix" in needed:
        if json.loads((folder / "config.json").read_text())["model_type"] != "llama":
            raise UserError(
                f"the tunix arm takes only Llama models: leave it out of --arms for {flags.model}"
            )
        pythons["tunix"] = peers.tunix_python(flags.cache)

    os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")  # So that the first step is a cold one.
    arms, first_prompts = {}, None
    for name in flags.arms:
        arm = ARMS[name]
        outcome = harness.run_arm(grpo_arms.__name__, name, job, arm.environment, pythons.get(arm.peer))
        prompts = [step["prompts"] for step in outcome["steps"]]
        first_prompts = first_prompts or prompts
        if prompts != first_prompts:
            raise UserError(f"{name} and {flags.arms[0]} saw different prompt tokens, so they do not compare")
        if not all(step["grad_norm"] > 0 for step in outcome["steps"]):
            raise UserError(f"{name} had a step without a gradient, so its time means nothing")
        arms[name] = summarize(**outcome)
    for name in arms.keys() - rivals:
        arms[name]["against"] = {peer: compare(arms[name], arms[peer]) for peer in rivals}
    return {
        "model": harness.public_name(flags.model),
        "data": harness.public_name(flags.data),
        "seed": flags.seed,
        "arms": arms,
    }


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


def show(result: dict[str, Any]) -> str:
    ours = {name: arm["against"] for name, arm in result["arms"].items() if arm.get("against")}
    header = ["Arm", "Step, s", "Generation", "Tokens", "First step, s", "Peak GB"]
    rows = [
        [
            f"{name} ({arm['dtype']})" if "dtype" in arm and arm["dtype"] not in name else name,
            harness.with_range(arm["median_seconds"], arm["min_seconds"], arm["max_seconds"]),
            f"{arm['generation_share']:.0%}",
            f"{arm['completion_tokens_per_step']:.0f}",
            f"{arm['first_step_seconds']:.1f}",
            f"{arm['peak_memory_gb']:.1f}",
            *(f"{against[name]['speedup']:.2f}×" if name in against else "" for against in ours.values()),
        ]
        for name, arm in result["arms"].items()
    ]
    header += [f"{name} against it" for name in ours]
    return f"A GRPO step of {result['model']}: median (range)\n\n{harness.table(header, rows)}"


if __name__ == "__main__":
    parser = harness.make_parser("grpo_step", __doc__)
    harness.add_cache_flag(parser)
    parser.add_argument(
        "--model", default=models.SMOLLM2, help="A hub id, a folder, moe or dense. Default: %(default)s"
    )
    parser.add_argument("--data", default="openai/gsm8k", help="A file or hub data set. Default: %(default)s")
    parser.add_argument("--repeats", type=harness.count, default=3, help="Steps after the first. Default: 3")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--arms",
        nargs="+",
        choices=list(ARMS),
        help="trl is batch 4 x accumulation 8. Default: those that suit the device",
    )
    harness.run(parser, measure, show)
