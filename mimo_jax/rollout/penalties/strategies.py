"""Changes the advantages of the turns that the rules have marked. It reads only metadata."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from mimo_jax.rl import types
from mimo_jax.rl.penalties import segment_penalty, shaped
from mimo_jax.rollout.penalties.config import Action, Effect, Penalties, RebalanceConfig, effects

ALL_MASKED = "penalties masked every rollout"


def shape_group(sample: types.Sample, penalties: Penalties) -> types.Sample:
    """Sets marked turns' advantages, and rejects a group whose turns are all masked (report, section 6.1).

    It starts from the sequences' advantages, so a stored group may go through it again.
    """
    turns = [turn for sequence in sample.sequences for turn in sequence.turns]
    if not any(turn.hits or turn.masked or turn.advantage is not None for turn in turns):
        return sample
    rejection, known = sample.rejection, effects(penalties)
    if rejection is None and not any(sequence.trained_tokens for sequence in sample.sequences):
        rejection = ALL_MASKED
    sequences = tuple(_shaped(s, known if rejection is None else {}) for s in sample.sequences)
    return dataclasses.replace(sample, sequences=sequences, rejection=rejection)


def _shaped(sequence: types.Sequence, known: Mapping[str, Effect]) -> types.Sequence:
    def advantage(turn: types.Turn) -> float | None:
        values = [_values(turn, known, action) for action in ("set", "scale", "subtract")]
        return shaped(sequence.advantage, *values) if any(values) and sequence.trains_on(turn) else None

    sequence = _with_advantages(sequence, map(advantage, sequence.turns))
    return sequence if sequence.trained_tokens else dataclasses.replace(sequence, advantage=0.0)


def rebalance(
    samples: Sequence[types.Sample],
    token_weights: Float[np.ndarray, "groups #rollouts"],
    penalties: Mapping[str, Penalties],
    config: RebalanceConfig,
) -> tuple[list[types.Sample], dict[str, float]]:
    """Applies Eq. 5 over the batch's accepted groups, and returns metrics too. `penalties` are by source."""
    known = {source: effects(own) for source, own in penalties.items()}
    if not any(effect.action == "segment_penalty" for own in known.values() for effect in own.values()):
        return list(samples), {}
    rows = [
        (
            sequence.advantage_of(turn),
            max(_values(turn, known[sample.source], "segment_penalty"), default=0),
            turn.length,
            weight if config.weighted else 1,
        )
        for sample, own in zip(samples, token_weights, strict=True)
        for sequence, weight in zip(sample.sequences, np.resize(own, len(sample.sequences)), strict=True)
        for turn in sequence.turns
        if sequence.trains_on(turn)
    ]
    before, kappas, tokens, weights = np.array(rows, float).reshape(-1, 4).T
    flagged = kappas > 0
    after, alpha, beta = segment_penalty(
        before, flagged, kappas, tokens * weights, config.max_alpha, config.min_beta
    )
    share = float(tokens[flagged].sum() / max(tokens.sum(), 1))
    metrics = {"penalty/alpha": alpha, "penalty/beta": beta, "penalty/flagged_tokens": share}
    if not flagged.any():
        return list(samples), metrics
    values = iter(after.tolist())

    def rebalanced(s: types.Sequence) -> types.Sequence:
        return _with_advantages(s, (next(values) if s.trains_on(turn) else None for turn in s.turns))

    return [dataclasses.replace(s, sequences=tuple(map(rebalanced, s.sequences))) for s in samples], metrics


def penalty_metrics(samples: Sequence[types.Sample], penalties: Mapping[str, Penalties]) -> dict[str, float]:
    """Returns what masking removed from a step. Each rule's hit rate is in the groups' scores instead."""
    if not any(config for own in penalties.values() for config in own.values()):
        return {}
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    turns = [turn for sequence in sequences for turn in sequence.turns]
    contexts = [
        ({t.context for t in s.turns}, {t.context for t in s.turns if not t.masked}) for s in sequences
    ]
    masked = sum(turn.length for turn in turns if turn.masked)
    return {
        "penalty/masked_tokens": masked / max(sum(turn.length for turn in turns), 1),
        "penalty/dropped_contexts": sum(len(every - kept) for every, kept in contexts),
        "penalty/dropped_sequences": sum(bool(every) and not kept for every, kept in contexts),
        "penalty/rejected_groups": sum(sample.rejection == ALL_MASKED for sample in samples),
    }


def _values(turn: types.Turn, known: Mapping[str, Effect], action: Action) -> list[float]:
    """Returns the values of the turn's hits with this action. Hits from another run's config are ignored."""
    return [known[hit].value for hit in turn.hits if hit in known and known[hit].action == action]


def _with_advantages(sequence: types.Sequence, advantages: Iterable[float | None]) -> types.Sequence:
    pairs = zip(sequence.turns, advantages, strict=True)
    return dataclasses.replace(sequence, turns=tuple(dataclasses.replace(t, advantage=a) for t, a in pairs))
