"""What differs between the stages: the examples that they pack, and the loss on a packed batch.

Each target's weight comes from the whole batch, so a loss only sums, and no split of the batch over
micro-batches or devices can change its gradient.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mimo_jax.data.packing import Batch, Example
from mimo_jax.errors import UserError
from mimo_jax.model import lora
from mimo_jax.model.backbone import Backbone, Params
from mimo_jax.model.execution import from_storage
from mimo_jax.plugins import describe_error
from mimo_jax.rl.objectives import ClipBounds, Loss, LossInputs
from mimo_jax.rl.ppo import PpoConfig, kl_estimate
from mimo_jax.rl.types import CandidateSets, Context, Sample
from mimo_jax.training.forward import Read, at_targets, rerouted
from mimo_jax.training.logprobs import head_statistics, logprobs_and_entropy, token_logprobs

Stats = dict[str, Float[Array, ""]]  # Summed over micro-batches; names ending in "_max" take the maximum.
_CONTEXTS = 4096  # Between the `context_ids` of one rollout and of the next.


def read_targets(model: Backbone, temperature: float = 1.0) -> Read:
    """Logits are taken only where the loss looks."""

    def read(hidden: Array, head: Array, batch: Batch) -> Array:
        targets = batch.values["targets"]
        return token_logprobs(hidden, head, targets, temperature, batch.candidates, model.execution)

    return read


def target_logprobs(
    model: Backbone, weights: Params, batch: Batch, temperature: float = 1.0
) -> Float[Array, "B N"]:
    return at_targets(model, weights, batch, read_targets(model, temperature))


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


def policy_examples(
    sample: Sample,
    group: int,
    token_weights: np.ndarray,
    version: int,
    routes: bool = True,
    candidates: bool = True,
) -> list[Example]:
    """The rollouts of the batch's `group`-th group, with the sampler's records."""
    examples, size = [], len(sample.sequences)
    weights = np.resize(token_weights[group], size)
    for member, sequence in enumerate(sample.sequences, group * size):
        done = 0
        for place, context in enumerate(() if sequence.failure else sequence.contexts):
            turns = [turn for turn in sequence.turns if turn.context == place]
            kept: Any = [s for s, turn in zip(context.generated, turns, strict=True) if not turn.masked]
            if not kept:
                continue
            lengths = [turn.length for turn in turns]
            takes_loss = np.repeat([not turn.masked for turn in turns], lengths)
            advantages = [sequence.advantage if turn.advantage is None else turn.advantage for turn in turns]
            tokens, index = context.tokens, before_generated(context)[takes_loss]
            sets = None if kept[0].candidates is None else CandidateSets.join([s.candidates for s in kept])
            # A set of one has log-probability 0 on both sides, and would flatter the gap.
            chosen = True if sets is None else sets.sizes > 1
            fresh = np.concatenate([segment.versions for segment in kept]) == version
            values = {
                "targets": tokens[index + 1],
                "weights": np.full(len(index), weights[member % size], np.float32),
                "advantages": np.repeat(np.array(advantages, np.float32), lengths)[takes_loss],
                "sampler_logprobs": np.concatenate([segment.logprobs for segment in kept]),
                "context_ids": np.full(len(index), (member * _CONTEXTS + place) % 2**31, np.int32),
                "sequence_ids": np.full(len(index), member, np.int32),
                "group_ids": np.full(len(index), group, np.int32),
                "compared": fresh & chosen,
                "stale": ~fresh & chosen,
            }
            if sequence.reference_logprobs is not None:
                values["reference_logprobs"] = sequence.reference_logprobs[done : done + len(index)]
            done += len(index)
            replayed = context.routes[:-1] if routes and context.routes is not None else None
            sets = sets if candidates else None
            examples.append(Example(tokens[:-1], index, values, replayed, sets, context.media))
    return examples


def scoring_examples(sample: Sample, group: int, candidates: bool) -> list[Example]:
    """The same targets for another model, which routes for itself; with their places in their rollouts."""
    examples, done = [], collections.Counter[int]()
    for example in policy_examples(sample, group, np.zeros(group + 1), 0, False, candidates):
        member, count = int(example.values["sequence_ids"][0]), len(example.index)
        values = {name: example.values[name] for name in ("targets", "sequence_ids")}
        values["places"] = np.arange(done[member], done[member] + count, dtype=np.int32)
        done[member] += count
        examples.append(dataclasses.replace(example, values=values))
    return examples


@dataclasses.dataclass(frozen=True)
class PolicyLoss:
    """Eq. 1, or another loss for each token, under the sampler's routes and candidate sets."""

    model: Backbone
    loss: Loss
    temperature: float
    head_statistics: bool = False  # Whether to report those of the softmax over the whole vocabulary.
    ppo: PpoConfig = dataclasses.field(default_factory=PpoConfig)
    kl_weight: float = 0.0
    entropy_bonus: float | None = None  # With None, the loss is not given the entropy.
    expert_statistics: bool = False  # Whether to count the routes that replay changes: a second forward pass.

    def __call__(self, weights: Params, fixed: ClipBounds, batch: Batch) -> tuple[Array, Stats]:
        logprobs, entropy, of_head = at_targets(self.model, weights, batch, self._read)
        loss, stats = self._total(jnp.where(batch.mask, logprobs, 0), entropy, fixed, batch)
        reported = {f"head/{name}": x for name, x in of_head.items()}
        if self.expert_statistics and batch.routes is not None:
            reported["experts/rerouted"] = rerouted(self.model, weights, batch)
        return loss, stats | _sums(reported, batch)

    def _read(self, hidden: Array, head: Array, batch: Batch) -> tuple[Array, Array | None, dict[str, Array]]:
        targets, execution = batch.values["targets"], self.model.execution
        inputs = (hidden, head, targets, self.temperature, batch.candidates, execution)
        statistics = head_statistics(*inputs) if self.head_statistics else {}
        if self.entropy_bonus is None:
            return token_logprobs(*inputs), None, statistics
        return *logprobs_and_entropy(*inputs), statistics

    @jax.named_scope("loss")
    def _total(self, logprobs: Array, entropy: Any, bounds: ClipBounds, batch: Batch) -> tuple[Array, Stats]:
        values = batch.values
        given: Any = {name: x for name, x in values.items() if name in LossInputs._fields}
        inputs = LossInputs(logprobs, mask=batch.mask, bounds=bounds, ppo=self.ppo, entropy=entropy, **given)
        losses, per_token = checked_loss(self.loss, inputs)
        if self.kl_weight:
            kl = kl_estimate(logprobs, given["sampler_logprobs"], given["reference_logprobs"])
            losses, per_token = losses + self.kl_weight * kl, per_token | {"kl": kl}
        if self.entropy_bonus:
            losses -= self.entropy_bonus * entropy
        distance = jnp.abs(logprobs - values["sampler_logprobs"])
        gap, stale_gap = (jnp.where(values[name], distance, 0) for name in ("compared", "stale"))
        stats = _sums(per_token, batch)
        stats |= {"gap": gap.sum(), "gap_max": gap.max(), "compared": values["compared"].sum()}
        stats |= {"stale_gap": stale_gap.sum(), "stale": values["stale"].sum()}
        return jnp.sum(jnp.where(batch.mask, losses, 0) * values["weights"]), stats


@dataclasses.dataclass(frozen=True)
class AdaptedLoss:
    """Another loss, as a function of a LoRA adapter. `fixed` is the published weights, and that loss's."""

    loss: Callable[[Params, Any, Batch], tuple[Array, Stats]]
    scale: float

    def __call__(self, adapter: Params, fixed: tuple[Params, Any], batch: Batch) -> tuple[Array, Stats]:
        return self.loss(lora.attached(from_storage(fixed[0]), adapter, self.scale), fixed[1], batch)


def _sums(per_token: dict[str, Array], batch: Batch) -> Stats:
    """The stage reports these as means over the step's tokens."""
    return {f"{name}/sum": jnp.where(batch.mask, x, 0).sum() for name, x in per_token.items()}


def checked_loss(loss: Loss, inputs: LossInputs) -> tuple[Array, dict[str, Array]]:
    try:
        result = loss(inputs)
    except Exception as error:
        raise UserError(f"loss raised {describe_error(error)}") from error
    paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
    if not paired or any(jnp.shape(x) != inputs.logprobs.shape for x in jax.tree.leaves(result)):
        raise UserError("loss must return (losses, a dict of statistics), each with one value for each token")
    return result
