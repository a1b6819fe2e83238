"""A stage's held-out metrics: pass rates on tasks, and whatever else the stage measures."""

import dataclasses
import re
from typing import Any

from etils import epath

from mimo_jax import progress
from mimo_jax.report.evals import answers_of, eval_path, write_answers
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.rewards import Progress
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.rollout.statistics import agent_metrics, pass_metrics
from mimo_jax.stages.base import Stage
from mimo_jax.stages.feed import Feed, Models, Purpose
from mimo_jax.stages.shared_config import SharedConfig

_HEADLINES = {"eval/pass_rate": "pass rate", "eval/loss": "loss", "eval/reverse_kl": "reverse KL"}


def evaluate(stage: Stage[Any], feed: Feed, models: Models, step: int, workdir: epath.Path) -> dict[str, Any]:
    """Stores the answers, prints the main figures, and returns the evaluation's row of `metrics.jsonl`."""
    samples = _played(stage, feed, models.sampler, step) if feed.plays_held_out else []
    if samples:
        write_answers(eval_path(workdir, stage.name, step), models.sampler.pool.call(answers_of, samples))
    metrics = _pass_metrics(stage.config, samples) | feed.held_out_metrics(samples, models)
    row = {"stage": stage.name, "step": step, **{f"eval/{name}": x for name, x in metrics.items()}}
    labels = dict(_HEADLINES)
    if "pass_rate" not in metrics:  # Without a check, each reward function's mean is shown.
        means = (re.fullmatch("eval/rewards/([^/]+)/mean", name) for name in row)
        labels |= {mean[0]: f"mean {mean[1]}" for mean in means if mean}
    if shown := [f"{label} {_figure(row, name)}" for name, label in labels.items() if name in row]:
        progress.say(f"{stage.name} step {step}: held-out {', '.join(shown)}")
    return row


def _figure(row: dict[str, Any], name: str) -> str:
    if name != "eval/pass_rate":
        return f"{row[name]:.4g}"
    return f"{row[name]:.1%} ({row[f'{name}_low']:.1%} to {row[f'{name}_high']:.1%})"


def _played(stage: Stage[Any], feed: Feed, sampler: GroupSampler, step: int) -> list[Sample]:
    """Rolls out the held-out tasks under training's limits and filters, with the same seed every time."""
    config, held_out = stage.config, feed.run.held_out
    sampling = dataclasses.replace(config.rollout.sampling, temperature=config.eval.temperature)
    so_far, lots = Progress(step, stage.steps), []
    for name, prompts in held_out.items():
        seed = Purpose.EVALUATION.seed(config.seed, name)
        lots.append(Lot(name, [*enumerate(prompts)], config.eval.n, sampling, seed, "evaluation", so_far))
    with progress.bar("eval", sum(map(len, held_out.values())), transient=True) as advance:
        return sampler(lots, advance)


def _pass_metrics(config: SharedConfig, samples: list[Sample]) -> dict[str, float]:
    rewarded = {name for name, own in config.mixture.items() if own.has_reward or own.has_agents}
    if not (samples := [sample for sample in samples if sample.source in rewarded]):
        return {}
    metrics = pass_metrics(samples)
    if config.has_agents:
        metrics |= agent_metrics(samples)
    for name in dict.fromkeys(sample.source for sample in samples) if config.sources else ():
        own = pass_metrics([s for s in samples if s.source == name])
        metrics |= {f"source/{name}/{key}": own[key] for key in ("pass_rate", "reward") if key in own}
    return metrics
