"""Packs a batch whose payloads lie in the object store. A packer fetches only what its window touches."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import ray

from mimo_jax.data import packing
from mimo_jax.data.packing import Batch, BatchShape, Example, Plan, Window
from mimo_jax.data.placement import Outline, Placed
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.pools.on_ray import payloads
from mimo_jax.rollout.pools.on_ray.cluster import worker_options

Make = Callable[[Sample, int], list[Example]]

_AHEAD = 2  # Micro-batches that are packed while the trainer works on one.


class _Origin(NamedTuple):
    group: int
    member: int
    number: int  # Among that sequence's examples.


class StoredExamples:
    """Examples are never stored: whoever needs one makes it from its sequence's payload."""

    def __init__(self, make: Make, samples: Sequence[Sample]) -> None:
        self._make, self._samples = make, samples
        found = [pair for group in payloads.fetch(self._for_each_group(_sizes)) for pair in group]
        self._origins, self._sizes = [origin for origin, _ in found], [size for _, size in found]
        self.lengths = np.array([size.length for size in self._sizes], int)
        self.targets = sum(size.targets for size in self._sizes)

    def pack(self, shape: BatchShape) -> Iterator[Batch]:
        started = collections.deque[dict[tuple[int, int], ray.ObjectRef]]()

        def joined() -> Batch:
            keys = started.popleft()
            return packing.join_windows(dict(zip(keys, payloads.fetch([*keys.values()]), strict=True)), shape)

        for plan in self._plans(shape):
            started.append({place: self._start(placed, place[1], shape) for place, placed in plan.items()})
            if len(started) > _AHEAD:
                yield joined()
        while started:
            yield joined()

    def _for_each_group(self, function: Callable[[Make, int, list[Sample]], object]) -> list[ray.ObjectRef]:
        return [
            payloads.call(functools.partial(function, self._make, group), [sample])
            for group, sample in enumerate(self._samples)
        ]

    def _plans(self, shape: BatchShape) -> list[Plan]:
        if not shape.share_prefixes:
            return list(packing.plan_batches(self._sizes, shape))
        return payloads.fetch(
            _plan.options(**worker_options()).remote(shape, *self._for_each_group(_outlines))
        )

    def _start(self, placed: list[Placed], window: int, shape: BatchShape) -> ray.ObjectRef:
        origins = [self._origins[each.example] for each in placed]
        touched = [payloads.only(self._samples[origin.group], origin.member) for origin in origins]
        return payloads.call(functools.partial(_window, self._make, origins, placed, window, shape), touched)


def _sizes(make: Make, group: int, samples: list[Sample]) -> list[tuple[_Origin, Outline]]:
    (sample,) = samples
    return [
        (_Origin(group, member, number), Outline(len(example.tokens), len(example.index)))
        for member in range(len(sample.sequences))
        for number, example in enumerate(make(payloads.only(sample, member), group))
    ]


def _outlines(make: Make, group: int, samples: list[Sample]) -> list[Outline]:
    return [example.outline._replace(routes=_digests(example.routes)) for example in make(samples[0], group)]


def _digests(routes: np.ndarray | None) -> np.ndarray | None:
    """64 bits for each token: the product of its experts with fixed random numbers."""
    if routes is None:
        return None
    flat = routes.reshape(len(routes), -1)
    factors = np.random.default_rng(0).integers(2**63, size=flat.shape[1]) | 1
    return np.einsum("te,e->t", flat, factors)


@ray.remote
def _plan(shape: BatchShape, *groups: list[Outline]) -> list[Plan]:
    return list(packing.plan_batches([outline for group in groups for outline in group], shape))


def _window(
    make: Make,
    origins: list[_Origin],
    placed: list[Placed],
    window: int,
    shape: BatchShape,
    samples: list[Sample],
) -> Window:
    examples = (make(sample, at.group)[at.number] for at, sample in zip(origins, samples, strict=True))
    return packing.pack_window(list(zip(placed, examples, strict=True)), window, shape)
