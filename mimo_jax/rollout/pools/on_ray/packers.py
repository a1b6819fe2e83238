"""Packs a batch whose payloads lie in the object store. A packer fetches only what its window touches."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import ray

from mimo_jax.data import packing
from mimo_jax.data.packing import Batch, BatchShape, Plan, Window
from mimo_jax.data.placement import Outline, Placed
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.pools.base import MakeExamples
from mimo_jax.rollout.pools.on_ray import payloads

_AHEAD = 2  # Micro-batches that are packed while the trainer works on one.


class _Origin(NamedTuple):
    group: int
    member: int
    context: int
    number: int  # Among the examples of that sequence.


class StoredExamples:
    """Examples are placed in rows without their payloads. Each is then made by the packer that needs it."""

    def __init__(self, make: MakeExamples, samples: Sequence[Sample], routes: bool) -> None:
        self._make, self._samples, self._routes = make, samples, routes
        found = dict(_sizes(samples))
        self._origins, self._sizes = [*found], [*found.values()]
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

    def _plans(self, shape: BatchShape) -> list[Plan]:
        if not shape.share_prefixes:
            return list(packing.plan_batches(self._sizes, shape))
        pairs, routes = list(zip(self._origins, self._sizes, strict=True)), self._routes

        def plan(summaries: Sequence[payloads.Summary]) -> list[Plan]:
            outlines = []
            for at, size in pairs:
                own = summaries[at.group].outlines[at.member][at.context]
                outlines.append(own._replace(targets=size.targets, routes=own.routes if routes else None))
            return list(packing.plan_batches(outlines, shape))

        return payloads.from_summaries(plan, self._samples)

    def _start(self, placed: list[Placed], window: int, shape: BatchShape) -> ray.ObjectRef:
        make, routes, origins = self._make, self._routes, [self._origins[each.example] for each in placed]

        def pack_window(samples: list[Sample]) -> Window:
            examples = [
                make(sample, at.group)[at.number] for at, sample in zip(origins, samples, strict=True)
            ]
            pairs = list(zip(placed, examples, strict=True))
            for at, example in pairs:  # The plan was made without `make`, and must agree with it.
                assert len(example.tokens) == at.shared + at.stop - at.start
                assert routes or example.routes is None or not at.shared
            return packing.pack_window(pairs, window, shape)

        return payloads.call(
            pack_window, [payloads.only(self._samples[at.group], at.member) for at in origins]
        )


def _sizes(samples: Sequence[Sample]) -> Iterator[tuple[_Origin, Outline]]:
    """Yields the size of each example that `MakeExamples` promises, from metadata alone."""
    for group, sample in enumerate(samples):
        for member, sequence in enumerate(sample.sequences):
            lengths, targets = payloads.key_of(sequence).lengths, collections.Counter[int]()
            for turn in sequence.turns:
                if sequence.trains_on(turn):
                    targets[turn.context] += turn.length
            for number, (context, count) in enumerate(targets.items()):
                yield _Origin(group, member, context, number), Outline(lengths[context] - 1, count)
