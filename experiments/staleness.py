"""Staleness 4 against staleness 0, when the environment's delays have a long tail.

The task is nano's. Each training rollout sleeps for a log-normal time (σ = 1.5) before it is graded; the
median is that of an update, as measured first. Both arms start from the same SFT weights, meet the same
delays, and may have one batch of rollouts under way. No group is filtered out, so staleness 0 needs one round
a step. Leave the machine otherwise idle.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import mimo_jax
from experiments import harness

_SIGMA = 1.5
_GROUPS, _GROUP_SIZE = 8, 8
_WARM_STEPS = 2  # They compile.


def run_rl(start: Path, workdir: Path, seed: int, steps: int, staleness: int, median: float) -> list[dict]:
    keys = {
        "seed": seed,
        "steps": steps,
        "model.source": str(start),
        "sft.steps": 0,
        "draft.steps": 0,
        "reward": "number",
        "env.name": "mimo_jax.envs.delayed:Delayed",
        "env.options": {"median_seconds": median, "sigma": _SIGMA},
        "agent.concurrency": _GROUPS * _GROUP_SIZE,
        "agent.graders": _GROUPS * _GROUP_SIZE,
        "rollout.prompts": _GROUPS,
        "rollout.group_size": _GROUP_SIZE,
        "rollout.max_prompt_tokens": 16,
        "rollout.staleness": staleness,
        "rollout.filter": "none",
        "eval.every": 0,
        "eval.n": 4,
        "checkpoint.every": 0,
    }
    return mimo_jax.train(mimo_jax.load_config("nano", keys), workdir)


def summarize(rows: list[dict], workdir: Path) -> dict[str, Any]:
    """The time is the wall's, between the writing of two steps' rollouts."""
    steps = [row for row in rows if "seconds" in row]
    written = [path.stat().st_mtime for path in sorted(workdir.glob("rollouts/*.jsonl"))]
    trained = sum(row["groups/accepted"] for row in steps[_WARM_STEPS:])
    before, after = (row for row in rows if "eval/pass_rate" in row)
    ages = [
        row["step"] - 1 - int(turn.versions.min())
        for row in steps
        for sample in mimo_jax.read_rollouts(workdir, row["step"], replay=False)
        for sequence in (sample.sequences if sample.rejection is None else ())
        for turn in sequence.generated
        if turn.versions is not None
    ]
    return {
        "groups_per_minute": 60 * trained / (written[-1] - written[_WARM_STEPS - 1]),
        "pass_rate_before": before["eval/pass_rate"],
        "pass_rate_after": after["eval/pass_rate"],
        "interval_after": [after["eval/pass_rate_low"], after["eval/pass_rate_high"]],
        "mean_age": statistics.mean(row["staleness/mean"] for row in steps),
        "oldest_token": max(ages),
        "expired_share": sum(r["groups/expired"] for r in steps) / sum(r["groups/sampled"] for r in steps),
    }


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    if flags.steps <= _WARM_STEPS:
        raise mimo_jax.UserError(f"--steps must be above {_WARM_STEPS}, since the first are not timed")
    runs, median = [], None
    for seed in flags.seeds:
        with tempfile.TemporaryDirectory() as folder:
            start = Path(folder, "sft")
            mimo_jax.train(mimo_jax.load_config("nano", {"seed": seed, "steps": 0, "draft.steps": 0}), start)
            if median is None:
                rows = run_rl(start, Path(folder, "undelayed"), seed, 10, 0, 0.0)
                median = statistics.median(row["time/train"] for row in rows if "time/train" in row)
            for staleness in (0, 4):
                workdir = Path(folder, str(staleness))
                rows = run_rl(start, workdir, seed, flags.steps, staleness, median)
                runs.append({"seed": seed, "staleness": staleness, **summarize(rows, workdir)})
    speeds = [run["groups_per_minute"] for run in runs]
    ratios = [stale / fresh for fresh, stale in zip(speeds[::2], speeds[1::2], strict=True)]
    rates = [run["pass_rate_after"] for run in runs]
    gains = [stale - fresh for fresh, stale in zip(rates[::2], rates[1::2], strict=True)]
    error = statistics.stdev(gains) / len(gains) ** 0.5 if len(gains) > 1 else None
    return {
        "median_delay": median,
        "steps": flags.steps,
        "ratio": harness.spread(ratios),
        "pass_rate_difference": {"mean": statistics.mean(gains), "standard_error": error},
        "runs": runs,
    }


def show(result: dict[str, Any]) -> str:
    header = ("Seed", "Staleness", "Groups a minute", "Pass rate", "Mean age", "Oldest token", "Expired")
    rows = [
        [
            run["seed"],
            run["staleness"],
            f"{run['groups_per_minute']:.0f}",
            f"{run['pass_rate_before']:.1%} → {run['pass_rate_after']:.1%}",
            f"{run['mean_age']:.2f}",
            run["oldest_token"],
            f"{run['expired_share']:.1%}",
        ]
        for run in result["runs"]
    ]
    ratio, difference = harness.with_range(**result["ratio"]), result["pass_rate_difference"]
    return f"{harness.table(header, rows)}\n\nRatio: {ratio}. Difference in pass rate: {difference}"


if __name__ == "__main__":
    parser = harness.make_parser("staleness", __doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="Default: 0 1 2")
    parser.add_argument("--steps", type=harness.count, default=50, help="Of RL. Default: %(default)s")
    harness.run(parser, measure, show)
