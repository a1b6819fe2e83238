"""A stage's held-out metrics: pass rates on tasks, and whatever else the stage measures."""

import dataclasses
import functools
import re
import zlib
from typing import Any

from etils import epath

from mimo_jax import progress
from mimo_jax.report.evals import answers_of, eval_path, write_answers
from mimo_jax.report.graders import with_graders
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.rewards import Progress
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.rollout.statistics import agent_metrics, pass_metrics
from mimo_jax.stages.base import Stage
from mimo_jax.stages.feed import Feed, Models, Purpose
from mimo_jax.stages.shared_config import SharedConfig

_HEADLINES = {"loss": "loss", "reverse_kl": "reverse KL"}


def evaluate(stage: Stage[Any], feed: Feed, models: Models, step: int, workdir: epath.Path) -> dict[str, Any]:
    """Stores the answers, prints the main figures, and returns the evaluation's row of `metrics.jsonl`."""
    samples = _played(stage, feed, models.sampler, step) if feed.plays_held_out else []
    by_set, labels = feed.run.by_set(samples), feed.run.set_labels
    metrics, answers = _pass_metrics(stage.config, samples), []
    for each, own in by_set.items():
        answers += models.sampler.pool.call(functools.partial(answers_of, held_out_set=each.name), own)
        if labels:
            apart = _pass_metrics(stage.config, own, by_source=False)
            metrics |= {f"set/{labels[each]}/{name}": x for name, x in apart.items()}
    if answers:
        write_answers(eval_path(workdir, stage.name, step), with_graders(answers, feed.run.sources))
    metrics |= feed.held_out_metrics(samples, models)
    if shown := _figures(metrics, ""):
        sets = (f"; {x}: {text}" for x in labels.values() if (text := _figures(metrics, f"set/{x}/")))
        progress.say(f"{stage.name} step {step}: held-out {shown}{''.join(sets)}")
    return {"stage": stage.name, "step": step, **{f"eval/{name}": x for name, x in metrics.items()}}


def _figures(metrics: dict[str, float], prefix: str) -> str:
    """The main figures among the metrics whose names have this prefix."""
    own = {name.removeprefix(prefix): x for name, x in metrics.items() if name.startswith(prefix)}
    shown = [f"{label} {own[name]:.4g}" for name, label in _HEADLINES.items() if name in own]
    if "pass_rate" in own:
        rate = f"pass rate {own['pass_rate']:.1%} ({own['pass_rate_low']:.1%} to {own['pass_rate_high']:.1%})"
        return ", ".join([rate, *shown])
    # Without a check, each reward function's mean is shown.
    means = filter(None, (re.fullmatch("rewards/([^/]+)/mean", name) for name in own))
    return ", ".join([*shown, *(f"mean {mean[1]} {own[mean[0]]:.4g}" for mean in means)])


def _played(stage: Stage[Any], feed: Feed, sampler: GroupSampler, step: int) -> list[Sample]:
    """Rolls out the held-out tasks under training's limits and filters, with the same seed every time."""
    config, held_out = stage.config, feed.run.held_out
    sampling = dataclasses.replace(config.rollout.sampling, temperature=config.eval.temperature)
    so_far, lots = Progress(step, stage.steps), []
    for (source, name), prompts in held_out.items():
        seed = Purpose.EVALUATION.seed(config.seed, source) + ((zlib.crc32(name.encode()),) if name else ())
        lots.append(Lot(source, [*enumerate(prompts)], config.eval.n, sampling, seed, "evaluation", so_far))
    with progress.bar("eval", sum(map(len, held_out.values())), transient=True) as advance:
        if config.has_agents or len(config.mixture) > 1:
            return sampler(lots, advance)
        # One at a time, or timing would decide which sets share a batch, and so their rounding.
        return [sample for lot in lots for sample in sampler([lot], advance)]


def _pass_metrics(config: SharedConfig, samples: list[Sample], by_source: bool = True) -> dict[str, float]:
    rewarded = {name for name, own in config.mixture.items() if own.has_reward or own.has_agents}
    if not (samples := [sample for sample in samples if sample.source in rewarded]):
        return {}
    metrics = pass_metrics(samples)
    if config.has_agents:
        metrics |= agent_metrics(samples)
    for name in dict.fromkeys(sample.source for sample in samples) if config.sources and by_source else ():
        own = pass_metrics([s for s in samples if s.source == name])
        metrics |= {f"source/{name}/{key}": own[key] for key in ("pass_rate", "reward") if key in own}
    return metrics
