"""The examples and the loss of RL and MOPD2, which learn from the policy's own rollouts."""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mimo_jax.data.packing import Batch, Example
from mimo_jax.errors import UserError
from mimo_jax.losses.forward import at_targets, rerouted
from mimo_jax.losses.head_walk import Walk
from mimo_jax.losses.logprobs import head_statistics, softmax_at
from mimo_jax.losses.supervised import before_generated
from mimo_jax.losses.targets import Stats
from mimo_jax.model.backbone import Backbone, Params
from mimo_jax.plugins import describe_error
from mimo_jax.rl.objectives import ClipBounds, Loss, LossInputs
from mimo_jax.rl.ppo import PpoConfig, kl_estimate
from mimo_jax.rl.types import CandidateSets, Sample

_CONTEXTS = 4096  # Between the `context_ids` of one rollout and of the next.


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
            advantages = [sequence.advantage_of(turn) for turn in turns]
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
        walk = Walk(self.temperature, self.model.execution, entropy_gradient=self.entropy_bonus is not None)
        inputs = (walk, hidden, head, batch.values["targets"], batch.candidates)
        statistics = head_statistics(*inputs) if self.head_statistics else {}
        softmax = softmax_at(*inputs)
        entropy = softmax.entropy if walk.entropy_gradient else None
        return softmax.logprobs.reshape(batch.mask.shape), entropy, statistics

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
