"""The part of a loaded model that every process holds: the compute weights and the sampler's caches."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from mimo_jax import hosts
from mimo_jax.data.packing import Batch
from mimo_jax.losses.forward import batch_shardings, embedded
from mimo_jax.losses.targets import target_logprobs
from mimo_jax.model.backbone import Backbone, Params
from mimo_jax.sampling.replica import Replica
from mimo_jax.sampling.state import Weights

# "backbone" or "drafter" → that part's compute weights, or None if the model has no such part.
MakeWeights = Callable[[str], Any]
# (the backbone's compute weights, a micro-batch) → a value for each target.
Score = Callable[[Params, Batch], Array]


class DeviceModel:
    """Its methods take and return host data, so that every process of a run can repeat a call.

    Args:
      backbone: The model, on the mesh where its weights are made and where it scores.
      make_weights: Is called for a part when it is first needed, and again after `drop`.
      replica: The sampler. A model that only scores has none.
      score: By default, the log-probability of each target.
      own_devices: Whether the replica runs on other devices than the backbone, with a copy of the weights.
    """

    def __init__(
        self,
        backbone: Backbone,
        make_weights: MakeWeights,
        replica: Replica | None = None,
        score: Score | None = None,
        own_devices: bool = False,
    ) -> None:
        self.backbone, self.replica = backbone, replica
        self._make_weights, self._own_devices = make_weights, own_devices
        self._score = jax.jit(score or functools.partial(target_logprobs, backbone))
        self._weights: dict[str, Any] = {}
        self._sampler_is_current = False

    @property
    def weights(self) -> Weights:
        for part in Weights._fields:
            if part not in self._weights:
                self._weights[part] = self._make_weights(part)
        return Weights(**self._weights)

    @jax.profiler.annotate_function
    def publish(self, to_sampler: bool) -> None:
        """Makes the compute weights that are missing. With `to_sampler`, the sampler gets them too."""
        weights = self.weights
        if to_sampler and self.replica and not self._sampler_is_current:
            self.replica.load(weights, copy=self._own_devices)
            self._sampler_is_current = True

    def drop(self, parts: Iterable[str] = Weights._fields) -> None:
        """Frees these parts' compute weights. The sampler keeps what it holds."""
        for part in parts:
            self._weights.pop(part, None)

    def unload_sampler(self) -> None:
        """Frees the sampler's weights and caches, unless it has its own devices and can go on sampling."""
        if self.replica and not self._own_devices:
            self.replica.load(None)
        self._sampler_is_current = False

    def release(self) -> None:
        """Frees the devices for another model."""
        vars(self).clear()

    def sample(self, call: str, *arguments: Any) -> Any:
        """Makes one of the engine's calls to the replica."""
        with jax.profiler.TraceAnnotation(f"sample.{call}"):
            return getattr(self.replica, call)(*arguments)

    @jax.profiler.annotate_function
    def score(self, batches: Iterable[Batch]) -> list[np.ndarray]:
        """Returns the scores [B N ...] of each micro-batch's targets."""
        weights, mesh = self.weights.backbone, self.backbone.execution.mesh
        assert mesh is not None
        placed = (hosts.place(batch, batch_shardings(mesh, batch)) for batch in batches)
        return [hosts.fetch(self._score(weights, embedded(self.backbone, weights, x))) for x in placed]
