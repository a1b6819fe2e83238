"""The examples and the cross-entropy loss of pre-training, SFT and distillation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mimo_jax.data.packing import Batch, Example
from mimo_jax.losses.forward import at_targets
from mimo_jax.losses.targets import Stats, read_targets
from mimo_jax.model.backbone import Backbone, Params
from mimo_jax.rl.types import Context


def before_generated(context: Context) -> np.ndarray:
    """The indices of the tokens that predict a generated one."""
    generated = np.concatenate([np.full(len(turn.tokens), turn.generated) for turn in context.segments])
    return np.flatnonzero(generated[1:])


def supervised_examples(contexts: Sequence[Context]) -> list[Example]:
    """Every generated token of the batch weighs the same."""
    indices = [before_generated(context) for context in contexts]
    weight = 1 / sum(map(len, indices))
    return [
        Example(
            tokens[:-1],
            index,
            {"targets": tokens[index + 1], "weights": np.full(len(index), weight, np.float32)},
            media=context.media,
        )
        for context, tokens, index in zip(contexts, (c.tokens for c in contexts), indices, strict=True)
    ]


def cross_entropy(found: Any, batch: Batch, balance_weight: float | None) -> tuple[Array, Stats]:
    """Of what `at_targets` has found. With a weight, also the terms that balance the experts."""
    weights = batch.values["weights"]
    if balance_weight is None:
        return (loss := -jnp.sum(weights * found)), {"cross_entropy": loss}
    logprobs, balance = found
    loss = -jnp.sum(weights * logprobs)
    crowding, tally = jnp.sum(weights * balance.crowding), jnp.where(batch.mask, balance.tally, 0).sum()
    return loss + balance_weight * crowding + tally, {"cross_entropy": loss, "experts/balance_loss": crowding}


@dataclasses.dataclass(frozen=True)
class SupervisedLoss:
    model: Backbone
    balance_weight: float | None = None

    def __call__(self, weights: Params, fixed: None, batch: Batch) -> tuple[Array, Stats]:
        found = at_targets(
            self.model, weights, batch, read_targets(self.model), self.balance_weight is not None
        )
        return cross_entropy(found, batch, self.balance_weight)
