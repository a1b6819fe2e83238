"""Dynamic sampling: replaces the groups that carry no signal, within a bound (report, section 4.1)."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mimo_jax.errors import UserError
from mimo_jax.plugins import describe_error
from mimo_jax.rl.advantages import Advantage, GroupFilter
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.groups import rewards_of


def _call(what: str, function: Callable[[np.ndarray], Any], sample: Sample) -> Any:
    try:
        return function(rewards_of(sample))
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{what} raised {describe_error(error)}, on {sample.task.origin}") from error


def judge(sample: Sample, group_filter: GroupFilter, advantage: Advantage) -> Sample:
    """The group with its advantages, or with the reason for rejecting it."""
    rejection = _call("rollout.filter", group_filter, sample)
    if rejection is not None:
        if not isinstance(rejection, str):
            raise UserError(
                f"rollout.filter returned {rejection!r}; return None to accept, or a reason as text"
            )
        return dataclasses.replace(sample, rejection=rejection)
    values = _call("advantage", lambda rewards: np.asarray(advantage(rewards), float), sample)
    rewarded = ~np.isnan(rewards_of(sample))
    if values.shape != rewarded.shape or not np.isfinite(values[rewarded]).all():
        raise UserError(
            f"advantage returned {values.tolist()} for {sample.task.origin};"
            " return a finite number for each rollout"
        )
    pairs = zip(sample.sequences, np.where(rewarded, values, 0).tolist(), strict=True)
    return dataclasses.replace(sample, sequences=tuple(dataclasses.replace(s, advantage=a) for s, a in pairs))


def collect(sample_groups: Callable[[int], list[Sample]], wanted: int, max_rounds: int) -> list[Sample]:
    """Every group sampled. Each round asks only for those still missing, so no accepted one goes unused."""
    samples: list[Sample] = []
    for _ in range(max_rounds):
        missing = wanted - sum(sample.rejection is None for sample in samples)
        if not missing:
            break
        samples += sample_groups(missing)
    return samples


def explain_no_signal(samples: Sequence[Sample]) -> str:
    """Why none of these groups was accepted, and what to try."""
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    rewards = [sequence.reward for sequence in sequences if sequence.reward is not None]
    cut = np.mean([sequence.generated[-1].finish == "length" for sequence in sequences])
    if not rewards:
        return "the reward returned None for every rollout; check that it applies to these rows"
    if min(rewards) == max(rewards) <= 0:
        room = f"raise rollout.max_new_tokens ({cut:.0%} were cut off), " if cut > 0.25 else ""
        return (
            f"all rewards are equal: every rollout earned {rewards[0]:g}; {room}check the reward with"
            " --dry_run, use easier tasks or a larger rollout.group_size, or start with sft.steps"
        )
    reasons = collections.Counter(sample.rejection for sample in samples)
    listed = ", ".join(f"{reason} ({count} groups)" for reason, count in reasons.most_common(3))
    return (
        f"{listed}, at a mean reward of {np.mean(rewards):.3g}; use harder tasks, a finer reward"
        " or a higher rollout.temperature"
    )
