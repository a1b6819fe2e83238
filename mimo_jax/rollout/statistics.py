"""Metrics of scored groups. Names follow TRL's where it has one."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from mimo_jax.rl.types import EXPIRED, Sample, Turn

_Z = 1.959964  # For 95%.
_COLD = 0.1  # An expert is cold below this share of the mean load.


def _mean(values: Sequence[float] | np.ndarray) -> float:
    return float(np.mean(values)) if len(values) else math.nan


def _per_token(turns: Sequence[Turn], name: str) -> float:
    known = [turn for turn in turns if getattr(turn, name) is not None]
    tokens = sum(turn.length for turn in known)
    return math.fsum(getattr(turn, name) for turn in known) / tokens if tokens else math.nan


def _rewards(samples: Sequence[Sample]) -> list[float]:
    return [s.reward for sample in samples for s in sample.sequences if s.reward is not None]


def _means(scores: Iterable[Mapping[str, float]], key: str = "{}") -> dict[str, float]:
    """Averages each name over the mappings that have it. `key` formats the names."""
    found = collections.defaultdict(list)
    for own in scores:
        for name, score in own.items():
            found[name].append(score)
    return {key.format(name): _mean(values) for name, values in found.items()}


def rollout_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    """Returns a step's metrics over all finished groups, including the rejected ones."""
    ended = [sample for sample in samples if sample.sequences]
    sequences = [sequence for sample in ended for sequence in sample.sequences]
    turns, rewards = [turn for sequence in sequences for turn in sequence.turns], _rewards(ended)
    metrics = {
        "reward": _mean(rewards),
        "reward_std": float(np.std(rewards, ddof=1)) if len(rewards) > 1 else math.nan,
        "frac_reward_zero_std": _mean([len(set(_rewards([sample]))) <= 1 for sample in ended]),
        "entropy": _per_token(turns, "entropy"),
        "completions/mean_length": _mean([sequence.length for sequence in sequences]),
        "completions/clipped_ratio": _mean([turn.finish == "length" for turn in turns]),
        "groups/sampled": len(samples),
        "groups/accepted": sum(sample.rejection is None for sample in samples),
        "groups/expired": sum(sample.rejection == EXPIRED for sample in samples),
        "failure_ratio": _mean([sequence.failure is not None for sequence in sequences]),
        **_means(sample.scores for sample in ended),
        **_means((s.scores for s in sequences), "rewards/{}/mean"),
    }
    if any(turn.candidates is not None for turn in turns):
        metrics["candidates/mean_size"] = _per_token(turns, "candidates")
    return metrics


def commonest_failure(samples: Iterable[Sample]) -> str | None:
    causes = collections.Counter(s.failure for sample in samples for s in sample.sequences if s.failure)
    return causes.most_common(1)[0][0] if causes else None


def staleness_metrics(trained: Sequence[Sample], version: int) -> dict[str, float]:
    """Returns how many steps old the weights were that sampled the trained tokens."""
    counts = [
        (version - sampled, tokens)
        for sample in trained
        for sequence in sample.sequences
        for turn in sequence.turns
        if sequence.trains_on(turn)
        for sampled, tokens in turn.versions
    ]
    if not counts:
        return {}
    ages, tokens = np.array(counts).T
    return {"staleness/mean": float(np.average(ages, weights=tokens)), "staleness/max": int(ages.max())}


def source_metrics(samples: Sequence[Sample], name: str, version: int) -> dict[str, float]:
    """Returns the metrics of one source's groups in a step."""
    own = [sample for sample in samples if sample.source == name]
    trained, expired = ([s for s in own if s.rejection == why] for why in (None, EXPIRED))
    sequences = [sequence for sample in own for sequence in sample.sequences]
    metrics = {
        "share": len(trained) / max(sum(sample.rejection is None for sample in samples), 1),
        "acceptance": _mean([sample.rejection is None for sample in own if sample.rejection != EXPIRED]),
        "expired": len(expired),
        "pass_rate": _mean([s.passed for s in sequences if s.reward is not None and s.passed is not None]),
        "reward": _mean(_rewards(own)),
        "failure_ratio": _mean([sequence.failure is not None for sequence in sequences]),
        "mean_length": _mean([sequence.length for sequence in sequences]),
        "staleness": staleness_metrics(trained, version).get("staleness/mean", math.nan),
    }
    return {f"source/{name}/{key}": value for key, value in metrics.items()}


def expert_loads(sample: Sample) -> Int[np.ndarray, "layers experts"] | None:
    """Counts the group's tokens that the sampler routed to each expert, up to the highest expert in use."""
    routes = [c.routes[:-1] for s in sample.sequences for c in s.contexts if c.routes is not None]
    if not routes:
        return None
    by_layer = np.concatenate(routes).swapaxes(0, 1)
    width = int(by_layer.max(initial=0)) + 1
    return np.stack([np.bincount(layer.ravel(), minlength=width) for layer in by_layer])


def expert_metrics(groups: Iterable[np.ndarray | None], experts: int) -> dict[str, float]:
    """Returns the balance of the experts (report, section 5.4), from each group's `expert_loads`."""
    loads: Any = sum(np.pad(x, [(0, 0), (0, experts - x.shape[1])]) for x in groups if x is not None)
    if not np.any(loads):
        return {}
    return {f"experts/{name}": x for name, x in load_statistics(loads).items()}


def load_statistics(loads: Int[np.ndarray, "layers experts"]) -> dict[str, float]:
    relative = loads / loads.mean(axis=1, keepdims=True)
    return {
        "load_cv": float(relative.std(axis=1).mean()),
        "peak_load": float(relative.max(axis=1).mean()),
        "least_load": float(relative.min()),
        "cold_share": float(np.mean(relative < _COLD)),
    }


def agent_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    by_harness: dict[str | None, list[float]] = collections.defaultdict(list)
    for sample in filter(lambda sample: sample.harness, samples):
        by_harness[sample.harness] += _rewards([sample])
    groups = sorted(collections.Counter(sample.harness for sample in samples).values())
    return {
        "agent/other_harnesses": sum(groups[:-1]) / max(len(samples), 1),
        "agent/turns": _mean([len(sequence.turns) for sequence in sequences]),
        "agent/contexts": _mean([len({turn.context for turn in s.turns}) for s in sequences]),
        **{f"harness/{name}/reward": _mean(rewards) for name, rewards in by_harness.items()},
    }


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


def pass_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    """Takes groups of equal size. `pass_rate` is average@n, and a rollout without a reward has not passed.

    The pass rates leave out the sources that have no check, and are absent if none has one.
    """
    sequences, metrics = [sequence for sample in samples for sequence in sample.sequences], {}
    unchecked = {sample.source for sample in samples if any(s.passed is None for s in sample.sequences)}
    if checked := [sample for sample in samples if sample.source not in unchecked]:
        passed = np.array([[sequence.passed for sequence in sample.sequences] for sample in checked], bool)
        low, high = pass_interval(passed)
        metrics = {
            "pass_rate": float(passed.mean()),
            "pass_rate_low": low,
            "pass_rate_high": high,
            f"pass@{passed.shape[1]}": float(passed.any(axis=1).mean()),
        }
    return metrics | {
        "reward": _mean(_rewards(samples)),
        **_means((s.scores for s in sequences), "rewards/{}/mean"),
        "mean_length": _mean([sequence.length for sequence in sequences]),
        "clipped_ratio": _mean([sequence.clipped for sequence in sequences]),
        "failure_ratio": _mean([sequence.failure is not None for sequence in sequences]),
    }
