"""Metrics of scored groups. Names follow TRL's where it has one."""

import collections
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from mimo_jax.rl.types import Sample
from mimo_jax.rollout.groups import rewards_of

_Z = 1.959964  # For 95%.


def _mean(values: Sequence[float] | np.ndarray) -> float:
    return float(np.mean(values)) if len(values) else math.nan


def rollout_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    """Over all groups, the rejected ones too."""
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    turns = [turn for sequence in sequences for turn in sequence.generated]
    groups = [rewards[~np.isnan(rewards)] for rewards in map(rewards_of, samples)]
    rewards = np.concatenate(groups)
    scores = collections.defaultdict(list)
    for sequence in sequences:
        for name, score in sequence.scores.items():
            scores[f"rewards/{name}/mean"].append(score)
    metrics = {
        "reward": _mean(rewards),
        "reward_std": float(np.std(rewards, ddof=1)) if len(rewards) > 1 else math.nan,
        "frac_reward_zero_std": _mean([len(set(group)) <= 1 for group in groups]),
        "entropy": _mean(np.concatenate([turn.entropy for turn in turns if turn.entropy is not None])),
        "completions/mean_length": _mean([sequence.length for sequence in sequences]),
        "completions/clipped_ratio": _mean([turn.finish == "length" for turn in turns]),
        "groups/sampled": len(samples),
        "groups/accepted": sum(sample.rejection is None for sample in samples),
        **{name: _mean(values) for name, values in scores.items()},
    }
    if sizes := [turn.candidates.sizes for turn in turns if turn.candidates is not None]:
        metrics["candidates/mean_size"] = _mean(np.concatenate(sizes))
    return metrics


def pass_interval(passed: Bool[np.ndarray, "tasks n"]) -> tuple[float, float]:
    """Wilson's 95% interval for the pass rate.

    Rollouts of one task are not independent, so the count is the effective one: tasks · p(1−p) over the
    variance across tasks. It lies between the number of tasks and that of rollouts. A few tasks tend to
    understate that variance, so two imagined ones with the largest possible are added.
    """
    rate, tasks = float(passed.mean()), len(passed)
    largest = rate * (1 - rate)
    variance = (tasks * float(passed.mean(axis=1).var()) + 2 * largest) / (tasks + 2)
    count = min(tasks * largest / variance, passed.size) if largest else tasks
    centre = rate + _Z**2 / (2 * count)
    margin = _Z * math.sqrt(rate * (1 - rate) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return max(0.0, min(rate, (centre - margin) / scale)), min(1.0, max(rate, (centre + margin) / scale))


def pass_metrics(samples: Sequence[Sample], pass_reward: float) -> dict[str, float]:
    """`pass_rate` is average@n. A rollout without a reward has not passed."""
    rewards = np.stack([rewards_of(sample) for sample in samples])
    passed = rewards >= pass_reward
    low, high = pass_interval(passed)
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    return {
        "pass_rate": float(passed.mean()),
        "pass_rate_low": low,
        "pass_rate_high": high,
        f"pass@{passed.shape[1]}": float(passed.any(axis=1).mean()),
        "reward": _mean(rewards[~np.isnan(rewards)]),
        "mean_length": _mean([sequence.length for sequence in sequences]),
        "clipped_ratio": _mean([sequence.generated[-1].finish == "length" for sequence in sequences]),
    }
