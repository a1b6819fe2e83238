"""A loaded model: its card, its weights and its sampling engine, behind one object."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mimo_jax.checkpoint.huggingface import ModelCard
from mimo_jax.cluster.roles import Stream
from mimo_jax.data.packing import Batch, BatchShape, Examples, HeldExamples
from mimo_jax.loaded.devices import DeviceModel
from mimo_jax.losses.forward import batch_shardings
from mimo_jax.losses.supervised import supervised_examples
from mimo_jax.rl.types import Context
from mimo_jax.sampling.capacity import Capacity
from mimo_jax.sampling.engine import Engine


class Scored(NamedTuple):
    """The targets of one micro-batch, without its padding."""

    values: dict[str, np.ndarray]  # The examples' own, by name.
    scores: np.ndarray


class LoadedModel:
    """Samples, scores, and takes new weights. Only the leading process has one.

    Args:
      card: The model's config, tokenizer and stop tokens.
      devices: Its weights and caches, or a proxy that repeats each call on the other processes.
      shape: The shape of the micro-batches that it scores by default.
      tune: Whether the engine times its draft blocks, and uses the fastest.
      before_sampling: Is called before each of the sampler's programs. It may raise, to stop sampling.
    """

    def __init__(
        self,
        card: ModelCard,
        devices: DeviceModel,
        shape: BatchShape | None = None,
        tune: bool = False,
        before_sampling: Callable[[], None] = lambda: None,
    ) -> None:
        self.card, self.shape = card, shape
        self._devices, self._tune, self._before_sampling = devices, tune, before_sampling

    @functools.cached_property
    def engine(self) -> Engine:
        """Takes requests, and generates their completions with the weights of the last `refresh`."""
        replica: Any = _ReplicaCalls(self._devices, self._before_sampling)
        return Engine(replica, self._tune)

    def refresh(self, version: int, to_sampler: bool = True) -> None:
        """Takes the newest weights. This is where a training step's weights reach the sampler.

        Sampled tokens record `version`. Requests under way keep their tokens, and are prefilled again.
        """
        self._devices.publish(to_sampler)
        if not (self.engine.busy and self.engine.version == version):
            self.engine.restart(version)

    def resize(self, capacity: Capacity) -> None:
        """Replaces the engine and its caches, in whatever state they are, by new ones of these sizes."""
        vars(self).pop("engine", None)
        self._devices.sample("resize", capacity)

    def release(self) -> None:
        """Frees the weights and the caches at once, whoever still refers to the model or its engine."""
        self._devices.release()

    def score(self, examples: Examples, shape: BatchShape | None = None) -> list[Scored]:
        """Packs the examples, and returns the scores of their targets: by default, log-probabilities."""
        shape, mesh, sent = shape or self.shape, self._devices.backbone.execution.mesh, []
        assert shape is not None and mesh is not None

        def batches() -> Iterator[Batch]:
            for batch in examples.pack(shape):
                sent.append((batch.mask, {k: np.asarray(x)[batch.mask] for k, x in batch.values.items()}))
                yield batch._replace(values={"targets": batch.values["targets"]})

        scores = self._devices.score(Stream(batches(), functools.partial(batch_shardings, mesh)))
        return [Scored(values, own[mask]) for (mask, values), own in zip(sent, scores, strict=True)]

    def weighted_score(self, examples: Examples) -> np.ndarray:
        """The sum of all targets' scores, each times its value "weights"."""
        return np.array([x.values["weights"] @ x.scores for x in self.score(examples)], np.float64).sum(0)

    def cross_entropy(self, contexts: Sequence[Context]) -> float:
        """The mean over the contexts' generated tokens."""
        return -float(self.weighted_score(HeldExamples(supervised_examples(contexts))))


class _ReplicaCalls:
    """Stands for the replica. Each call goes through `DeviceModel.sample`, and so reaches every process."""

    def __init__(self, devices: DeviceModel, before_call: Callable[[], None]) -> None:
        assert devices.replica is not None, "this model only scores"
        self.spec, self.capacity = devices.replica.spec, devices.replica.capacity
        self._devices, self._before_call = devices, before_call

    def __getattr__(self, call: str) -> Any:
        self._before_call()
        return functools.partial(self._devices.sample, call)
