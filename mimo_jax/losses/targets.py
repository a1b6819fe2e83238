"""What all losses share: their signature, and the log-probabilities of a batch's targets."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Float

from mimo_jax.data.packing import Batch
from mimo_jax.losses.forward import Read, at_targets
from mimo_jax.losses.logprobs import token_logprobs
from mimo_jax.model import lora
from mimo_jax.model.backbone import Backbone, Params
from mimo_jax.model.execution import from_storage

Stats = dict[str, Float[Array, ""]]  # Summed over micro-batches; names ending in "_max" take the maximum.
# (compute weights, inputs that take no gradient, micro-batch) → (loss, statistics)
Objective = Callable[[Params, Any, Batch], tuple[Array, Stats]]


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


@dataclasses.dataclass(frozen=True)
class AdaptedLoss:
    """Another loss, as a function of a LoRA adapter. `fixed` is the published weights, and that loss's."""

    loss: Objective
    scale: float

    def __call__(self, adapter: Params, fixed: tuple[Params, Any], batch: Batch) -> tuple[Array, Stats]:
        return self.loss(lora.attached(from_storage(fixed[0]), adapter, self.scale), fixed[1], batch)
