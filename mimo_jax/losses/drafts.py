"""The drafter's examples and its loss, alone or as an auxiliary to SFT's."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mimo_jax.data.packing import Batch, Example
from mimo_jax.losses.forward import Read, at_drafts
from mimo_jax.losses.logprobs import token_logprobs
from mimo_jax.losses.pointing import pointer_loss
from mimo_jax.losses.supervised import before_generated, cross_entropy, supervised_examples
from mimo_jax.losses.targets import Stats, read_targets
from mimo_jax.model.backbone import Backbone, Params
from mimo_jax.model.drafter import Drafter, DrafterConfig
from mimo_jax.rl.types import Context
from mimo_jax.sampling.state import Weights


def _with_drafts(
    contexts: Sequence[Context], examples: Sequence[Example], drafter: DrafterConfig, decay: float
) -> list[Example]:
    """Adds each target's drafts. Draft r weighs exp(−(r−1)/decay), since early ones matter most.

    DFlash's are the r-th token after the target. The others' are all the next token, from an anchor
    r − 1 places before the target. A draft counts only if its block, so far, lies within one generated turn.
    """
    ranks, drafts, weights = np.arange(drafter.block - 1), [], []
    for context, example in zip(contexts, examples, strict=True):
        tokens, index = context.tokens, example.index[:, None]
        if drafter.in_turn:
            spanned, drafted = index - ranks, np.repeat(index + 1, len(ranks), axis=1)
        else:
            spanned, drafted = index + ranks, index + ranks + 1
        in_one_turn = np.cumprod(np.isin(spanned, before_generated(context)), axis=1)
        drafts.append(tokens[np.minimum(drafted, len(tokens) - 1)])
        weights.append(in_one_turn * np.exp(-ranks / decay))
    total = sum(each.sum() for each in weights)
    shares = [(each / total).astype(np.float32) for each in weights]
    return [
        dataclasses.replace(e, values={**e.values, "drafts": d, "draft_weights": w})
        for e, d, w in zip(examples, drafts, shares, strict=True)
    ]


def draft_examples(
    contexts: Sequence[Context], drafter: DrafterConfig, anchors: int, decay: float, rng: np.random.Generator
) -> list[Example]:
    """Up to `anchors` random targets a context."""
    examples = []
    for context in contexts:
        before = before_generated(context)
        index = np.sort(rng.choice(before, min(anchors, len(before)), replace=False))
        examples.append(Example(context.tokens[:-1], index, {}, media=context.media))
    return _with_drafts(contexts, examples, drafter, decay)


def next_token_examples(
    contexts: Sequence[Context], drafter: DrafterConfig | None, decay: float
) -> list[Example]:
    """SFT's examples; and if a `drafter` learns beside the backbone, drafts for every target."""
    examples = supervised_examples(contexts)
    return examples if drafter is None else _with_drafts(contexts, examples, drafter, decay)


def _draft_loss(
    model: Backbone,
    drafter: Drafter,
    weights: Weights,
    batch: Batch,
    read_backbone: Read | None = None,
    balance: bool = False,
) -> tuple[Array, Any]:
    """The drafts' cross-entropy, and what `read_backbone` gives. Tokens that it cannot draft add nothing."""
    drafts, shares = batch.values["drafts"], batch.values["draft_weights"]
    if (size := drafter.config.vocabulary) is not None:
        tokens = weights.drafter["tokens"].astype(jnp.int32)
        rows = jnp.full(model.config.vocab_size, -1).at[tokens].set(jnp.arange(size))[drafts]
        drafts, shares = jnp.maximum(rows, 0), jnp.where(rows < 0, 0, shares)

    def read(hidden: Array, head: Array, batch: Batch) -> Array:
        drafts = batch.values["drafts"]
        hidden = hidden.reshape(len(drafts), -1, hidden.shape[-1])
        flat = token_logprobs(hidden, head, drafts.reshape(len(drafts), -1), execution=model.execution)
        return flat.reshape(drafts.shape)

    batch = batch._replace(values={**batch.values, "drafts": drafts})
    logprobs, of_backbone = at_drafts(model, drafter, weights, batch, read, read_backbone, balance)
    return -jnp.sum(shares * logprobs), of_backbone


@dataclasses.dataclass(frozen=True)
class DraftLoss:
    """The drafts' cross-entropy, or a pointer's loss. The whole backbone is `fixed`."""

    model: Backbone
    drafter: Drafter

    def __call__(self, weights: Params, fixed: Params, batch: Batch) -> tuple[Array, Stats]:
        arguments = (self.model, self.drafter, Weights(fixed, weights), batch)
        if self.drafter.config.kind != "pointer":
            return _draft_loss(*arguments)[0], {}
        loss, accepted = pointer_loss(*arguments)
        return loss, {"draft/acceptance": accepted}


def joined(weights: Weights) -> Params:
    """The two models as one, for one gradient and one optimizer."""
    return {**weights.backbone, "drafter": weights.drafter}


def apart(params: Params) -> Weights:
    return Weights({name: x for name, x in params.items() if name != "drafter"}, params["drafter"])


@dataclasses.dataclass(frozen=True)
class JointLoss:
    """SFT's cross-entropy + `weight` × the drafts', on `joined` weights. Both terms train the backbone."""

    model: Backbone
    drafter: Drafter
    weight: float
    balance_weight: float | None = None

    def __call__(self, weights: Params, fixed: None, batch: Batch) -> tuple[Array, Stats]:
        read, balance = read_targets(self.model), self.balance_weight is not None
        auxiliary, found = _draft_loss(self.model, self.drafter, apart(weights), batch, read, balance)
        loss, stats = cross_entropy(found, batch, self.balance_weight)
        return loss + self.weight * auxiliary, stats | {"draft/loss": auxiliary}
