"""What differs between the stages: the examples that they pack, and the loss on a packed batch.

Each target's weight comes from the whole batch, so a loss only sums, and no split of the batch over
micro-batches or devices can change its gradient.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mimo_jax.data.packing import Batch, Candidates, Example
from mimo_jax.errors import UserError
from mimo_jax.model.backbone import Backbone, Output, Params, head_matrix
from mimo_jax.model.drafter import Drafter
from mimo_jax.plugins import describe_error
from mimo_jax.rl.objectives import ClipBounds, Loss, LossInputs
from mimo_jax.rl.types import CandidateSets, Context, Sample
from mimo_jax.training.logprobs import token_logprobs

Stats = dict[str, Float[Array, ""]]  # Summed over micro-batches; names ending in "_max" take the maximum.


def _forward(model: Backbone, weights: Params, batch: Batch, **options: Any) -> Output:
    out: Any = model.apply({"params": weights}, batch.tokens, batch.layout, routes=batch.routes, **options)
    return out


def _head_logprobs(
    model: Backbone,
    weights: Params,
    hidden: Float[Array, "B N D"],
    targets: Int[Array, "B N"],
    temperature: float = 1.0,
    candidates: Candidates | None = None,
) -> Float[Array, "B N"]:
    """Each device takes its own rows through the head, for as many chunks as their sets need."""

    def run(rows: tuple[Array, Array, Candidates | None], head: Array) -> Array:
        return token_logprobs(rows[0], head, rows[1], temperature, rows[2])

    return model.execution.per_shard(run, "batch")((hidden, targets, candidates), head_matrix(weights))


def target_logprobs(
    model: Backbone, weights: Params, batch: Batch, temperature: float = 1.0
) -> Float[Array, "B N"]:
    """Logits are taken only where the loss looks."""
    hidden = jnp.take_along_axis(_forward(model, weights, batch).hidden, batch.index[..., None], axis=1)
    return _head_logprobs(model, weights, hidden, batch.values["targets"], temperature, batch.candidates)


def _before_generated(context: Context) -> np.ndarray:
    """The indices of the tokens that predict a generated one."""
    generated = np.concatenate([np.full(len(turn.tokens), turn.generated) for turn in context.segments])
    return np.flatnonzero(generated[1:])


def supervised_examples(contexts: Sequence[Context]) -> list[Example]:
    """Every generated token of the batch weighs the same."""
    indices = [_before_generated(context) for context in contexts]
    weight = 1 / sum(map(len, indices))
    return [
        Example(
            tokens[:-1],
            index,
            {"targets": tokens[index + 1], "weights": np.full(len(index), weight, np.float32)},
        )
        for tokens, index in zip((context.tokens for context in contexts), indices, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class SupervisedLoss:
    """Cross-entropy."""

    model: Backbone

    def __call__(self, weights: Params, fixed: None, batch: Batch) -> tuple[Array, Stats]:
        return -jnp.sum(batch.values["weights"] * target_logprobs(self.model, weights, batch)), {}


def draft_examples(
    contexts: Sequence[Context], block: int, anchors: int, decay: float, rng: np.random.Generator
) -> list[Example]:
    """Up to `anchors` random blocks a context. Draft r weighs exp(−(r−1)/decay): early ones matter most."""
    examples = []
    for context in contexts:
        tokens, before = context.tokens, _before_generated(context)
        index = np.sort(rng.choice(before, min(anchors, len(before)), replace=False))
        ahead = index[:, None] + np.arange(block - 1)
        weights = np.cumprod(np.isin(ahead, before), axis=1) * np.exp(-np.arange(block - 1) / decay)
        values = {
            "targets": tokens[np.minimum(ahead + 1, len(tokens) - 1)],
            "weights": weights.astype(np.float32),
        }
        examples.append(Example(tokens[:-1], index, values))
    total = sum(example.values["weights"].sum() for example in examples)
    return [
        dataclasses.replace(e, values={**e.values, "weights": e.values["weights"] / total}) for e in examples
    ]


@dataclasses.dataclass(frozen=True)
class DraftLoss:
    """Cross-entropy of the drafts. The backbone, with its embedding and head, is `fixed`."""

    model: Backbone
    drafter: Drafter

    def __call__(self, weights: Params, fixed: Params, batch: Batch) -> tuple[Array, Stats]:
        taps = _forward(self.model, fixed, batch, taps=self.drafter.config.tapped(self.model.config)).taps
        embedded = fixed["embedding"][jnp.take_along_axis(batch.tokens, batch.index, axis=1)]
        hidden: Any = self.drafter.apply(
            {"params": weights}, embedded, batch.index, taps, batch.layout, method=Drafter.over_packed_rows
        )
        rows, width = len(hidden), hidden.shape[-1]
        targets = batch.values["targets"]
        logprobs = _head_logprobs(
            self.model, fixed, hidden.reshape(rows, -1, width), targets.reshape(rows, -1)
        )
        return -jnp.sum(batch.values["weights"] * logprobs.reshape(targets.shape)), {}


def policy_examples(
    samples: Sequence[Sample],
    token_weights: np.ndarray,
    version: int,
    routes: bool = True,
    candidates: bool = True,
) -> list[Example]:
    """The rollouts of accepted groups, with the sampler's records. `token_weights` has one for each group."""
    examples = []
    members = ((group, sequence) for group, sample in enumerate(samples) for sequence in sample.sequences)
    for member, (group, sequence) in enumerate(members):
        for context in sequence.contexts:
            tokens, index = context.tokens, _before_generated(context)
            turns: Any = context.generated
            sets = (
                None
                if turns[0].candidates is None
                else CandidateSets.join([turn.candidates for turn in turns])
            )
            fresh = np.concatenate([turn.versions for turn in turns]) == version
            values = {
                "targets": tokens[index + 1],
                "weights": np.full(len(index), token_weights[group], np.float32),
                "advantages": np.full(len(index), sequence.advantage, np.float32),
                "sampler_logprobs": np.concatenate([turn.logprobs for turn in turns]),
                "sequence_ids": np.full(len(index), member, np.int32),
                "group_ids": np.full(len(index), group, np.int32),
                # A set of one has log-probability 0 on both sides, and would flatter the gap.
                "compared": fresh if sets is None else fresh & (sets.sizes > 1),
            }
            replayed = context.routes[:-1] if routes and context.routes is not None else None
            examples.append(Example(tokens[:-1], index, values, replayed, sets if candidates else None))
    return examples


@dataclasses.dataclass(frozen=True)
class PolicyLoss:
    """Eq. 1, or the user's loss for each token, under the sampler's routes and candidate sets."""

    model: Backbone
    loss: Loss
    temperature: float

    def __call__(self, weights: Params, fixed: ClipBounds, batch: Batch) -> tuple[Array, Stats]:
        values = batch.values
        logprobs = jnp.where(batch.mask, target_logprobs(self.model, weights, batch, self.temperature), 0)
        inputs = LossInputs(
            logprobs=logprobs,
            sampler_logprobs=values["sampler_logprobs"],
            advantages=values["advantages"],
            mask=batch.mask,
            sequence_ids=values["sequence_ids"],
            group_ids=values["group_ids"],
            bounds=fixed,
        )
        losses, per_token = checked_loss(self.loss, inputs)
        gap = jnp.where(values["compared"], jnp.abs(logprobs - values["sampler_logprobs"]), 0)
        stats = {f"{name}/sum": jnp.where(batch.mask, x, 0).sum() for name, x in per_token.items()}
        stats |= {"gap": gap.sum(), "gap_max": gap.max(), "compared": values["compared"].sum()}
        return jnp.sum(jnp.where(batch.mask, losses, 0) * values["weights"]), stats


def checked_loss(loss: Loss, inputs: LossInputs) -> tuple[Array, dict[str, Array]]:
    try:
        result = loss(inputs)
    except Exception as error:
        raise UserError(f"loss raised {describe_error(error)}") from error
    paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
    if not paired or any(jnp.shape(x) != inputs.logprobs.shape for x in jax.tree.leaves(result)):
        raise UserError("loss must return (losses, a dict of statistics), each with one value for each token")
    return result
