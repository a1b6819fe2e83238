"""Sets a group's advantages, or rejects the group, as dynamic sampling does (report, section 4.1)."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from mimo_jax.errors import UserError
from mimo_jax.plugins import blaming
from mimo_jax.rl.advantages import Advantage, GroupFilter, informative
from mimo_jax.rl.length_penalty import length_deductions
from mimo_jax.rl.redistribution import hack_reward, redistribute
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.grading.config import GradingConfig

NO_ADVANTAGE = "all advantages zero"

_LAMBDA, _CAPPED, _DEDUCTION = "grading/lambda", "grading/capped", "grading/length_penalty"
_RERANKED = "grading/reranked"
_OWN_SCORES = (_LAMBDA, _CAPPED, _DEDUCTION, _RERANKED)
_ROUNDING = 1e-12


def assign_advantages(
    sample: Sample, group_filter: GroupFilter, advantage: Advantage, config: GradingConfig
) -> Sample:
    """Returns the graded group with its advantages, or with the reason for rejecting it.

    The filter comes first, then the length penalty, the advantage and GAR (report, section 6.2). Only
    metadata is read and no reward changes, so a stored group can go through this again.
    """
    sample = _unjudged(sample)
    with blaming(f"{sample.task.origin}: rollout.filter raised"):
        rejection = group_filter(sample.rewards)
    if rejection is not None:
        if not isinstance(rejection, str):
            raise UserError(
                f"rollout.filter returned {rejection!r}; return None to accept, or a reason as text"
            )
        return dataclasses.replace(sample, rejection=rejection)

    rewards, sequences, scores = sample.rewards.astype(float), list(sample.sequences), dict(sample.scores)
    valid = np.flatnonzero(~np.isnan(rewards))
    passed = np.array([sequences[place].passed for place in valid], bool)
    if config.length_penalty.enabled:
        lengths = np.array([sequences[place].length for place in valid])
        deductions = length_deductions(lengths, passed, config.length_penalty)
        rewards[valid] -= deductions
        for place, deduction in zip(valid, deductions.tolist(), strict=True):
            own = {**sequences[place].scores, _DEDUCTION: deduction}
            sequences[place] = dataclasses.replace(sequences[place], scores=own)
    values = _advantages(advantage, rewards, sample)
    quality = np.array([sequences[place].quality for place in valid], float)  # NaN if it was not ranked.
    if config.method == "gar" and not np.isnan(quality[passed]).any():
        # GAR raises a pass's negative advantage to 0, which must not undo an early stop's loss of the reward.
        earning = passed & (sample.rewards[valid] > hack_reward(sample.rewards))
        values[valid], scale, capped = redistribute(
            values[valid], earning, quality, config.cap, config.rescale
        )
        scores |= {} if scale is None else {_LAMBDA: scale, _CAPPED: float(capped)}
    shaped = config.method == "gar" or config.length_penalty.enabled
    if shaped or config.method == "grs":
        tested = [sequences[place].scores.get("grading/test", sequences[place].reward) for place in valid]
        scores[_RERANKED] = float(_breaks_a_tie(np.array(tested, float), values[valid]))
    # A group with equal rewards gets this far only if the user's filter accepts it, and then it is kept.
    if shaped and informative(sample.rewards) is None and np.abs(values).max() <= _ROUNDING:
        return dataclasses.replace(sample, sequences=tuple(sequences), rejection=NO_ADVANTAGE)
    judged = (dataclasses.replace(s, advantage=a) for s, a in zip(sequences, values.tolist(), strict=True))
    return dataclasses.replace(sample, sequences=tuple(judged), scores=scores)


def _breaks_a_tie(tested: np.ndarray, advantages: np.ndarray) -> bool:
    """Whether two rollouts that the tests rewarded alike have different advantages."""
    return any(np.ptp(advantages[tested == reward]) > _ROUNDING for reward in np.unique(tested))


def _unjudged(sample: Sample) -> Sample:
    """Removes the advantages and scores of an earlier call, which may have had another config."""

    def graded(scores: Mapping[str, float]) -> dict[str, float]:
        return {name: score for name, score in scores.items() if name not in _OWN_SCORES}

    sequences = (dataclasses.replace(s, advantage=0.0, scores=graded(s.scores)) for s in sample.sequences)
    return dataclasses.replace(sample, sequences=tuple(sequences), scores=graded(sample.scores))


def _advantages(advantage: Advantage, rewards: np.ndarray, sample: Sample) -> np.ndarray:
    rewarded = ~np.isnan(rewards)
    with blaming(f"{sample.task.origin}: advantage raised"):
        values = np.asarray(advantage(rewards), float)
    if values.shape != rewarded.shape or not np.isfinite(values[rewarded]).all():
        raise UserError(
            f"advantage returned {values.tolist()} for {sample.task.origin};"
            " return a finite number for each rollout"
        )
    return np.where(rewarded, values, 0.0)


def explain_no_signal(samples: Sequence[Sample]) -> str:
    """Explains to the user why none of these groups was accepted, and what to try."""
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    rewards = [sequence.reward for sequence in sequences if sequence.reward is not None]
    if not sequences:
        return "no group ended in time; raise rollout.staleness"
    cut = np.mean([sequence.clipped for sequence in sequences])
    failures = [sequence.failure for sequence in sequences if sequence.failure]
    unscored = [
        sample.scores["grading/unscored"] for sample in samples if "grading/unscored" in sample.scores
    ]
    # GRS asks only about passes, so a judge that is down may take them all, and yet fail few rollouts.
    if len(failures) > len(sequences) / 2 or (unscored and np.mean(unscored) > 0.5):
        return f"{len(failures)} of {len(sequences)} rollouts failed, the last with: {failures[-1]}"
    if not rewards:
        return "the reward returned None for every rollout; check that it applies to these rows"
    if min(rewards) == max(rewards) <= 0 and (hacks := sum(sequence.hacked for sequence in sequences)):
        return f"all {hacks} passes were confirmed as hacks; read their reasons in the stored rollouts"
    if min(rewards) == max(rewards) <= 0:
        room = f"raise rollout.max_new_tokens ({cut:.0%} were cut off), " if cut > 0.25 else ""
        return (
            f"all rewards are equal: every rollout earned {rewards[0]:g}; {room}check the reward with"
            " --dry_run, use easier tasks or a larger rollout.group_size, rollout.prompts or"
            " rollout.max_rounds, or start with sft.steps"
        )
    reasons = collections.Counter(sample.rejection for sample in samples)
    listed = ", ".join(f"{reason} ({count} groups)" for reason, count in reasons.most_common(3))
    return (
        f"{listed}, at a mean reward of {np.mean(rewards):.3g}; use harder tasks, a finer reward"
        " or a higher rollout.temperature"
    )
