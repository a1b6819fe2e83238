"""Runs the `recipe` config as one command: its time, each stage's effect, and what MOPD2 recovers.

Pass rates are measured afterwards, on the held-out tasks, with other random numbers than the run's own.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import mimo_jax
from experiments import harness

_TASKS = ("sort", "reverse")
_RUNS = (*_TASKS, "merged", "small")
_LAST_STEPS = 20


def measure(flags: argparse.Namespace) -> dict[str, Any]:
    return {"text": harness.public_name(flags.text), "runs": [run(flags, seed) for seed in flags.seeds]}


def run(flags: argparse.Namespace, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        workdir = Path(flags.workdir or scratch, f"seed{seed}")
        keys = [f"--config.pretrain.text={flags.text}", f"--config.seed={seed}"]
        seconds = harness.train(workdir, f"--config={flags.config}", *keys)
        models = {"main": workdir} | {name: workdir / "then" / name for name in _RUNS}
        rates = {name: pass_rates(model, flags.config) for name, model in models.items()}
        rows = {name: mimo_jax.read_metrics(model) for name, model in models.items()}
    gains = {task: rates[task][task] - rates["main"][task] for task in _TASKS}
    return {
        "seed": seed,
        "seconds": seconds,
        "steps": {name: {row["stage"]: row["step"] for row in own} for name, own in rows.items()},
        **{stage: text_stage(rows["main"], stage) for stage in ("pretrain", "midtrain")},
        "pass_rates": rates,
        "recovered": {t: (rates["merged"][t] - rates["main"][t]) / x for t, x in gains.items() if x},
    }


def pass_rates(model: Path, config: str) -> dict[str, float]:
    options = {"n": 4, "seed": 1, "config": config}
    results = {task: mimo_jax.evaluate(model, f"generated:{task}", source=task, **options) for task in _TASKS}
    return {task: result["pass_rate"] for task, result in results.items()}


def text_stage(rows: list[dict[str, Any]], stage: str) -> dict[str, Any]:
    own = [row for row in rows if row["stage"] == stage]
    steps = [row for row in own if "cross_entropy" in row]
    losses = np.array([row["cross_entropy"] for row in steps])
    return {
        "held_out_loss": {row["step"]: row["eval/loss"] for row in own if "eval/loss" in row},
        "training_loss": {
            name: {"mean": float(part.mean()), "max": float(part.max())}
            for name, part in (("first_steps", losses[:_LAST_STEPS]), ("last_steps", losses[-_LAST_STEPS:]))
        },
        "least_load_in_last_steps": min(row["experts/least_load"] for row in steps[-_LAST_STEPS:]),
    }


if __name__ == "__main__":
    parser = harness.make_parser("recipe", __doc__)
    parser.add_argument("--text", required=True, help="What to pre-train on")
    parser.add_argument("--seeds", type=int, nargs="+", default=[5, 6, 7], help="Default: 5 6 7")
    parser.add_argument("--config", default="recipe", help="Default: %(default)s")
    parser.add_argument("--workdir", help="Keeps the runs. One that is resumed is not timed")
    harness.run(parser, measure)
