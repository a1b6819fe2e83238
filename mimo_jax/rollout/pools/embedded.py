"""The default back end: one host in this process, whose payloads stay in the samples."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from mimo_jax.data.packing import Examples, HeldExamples
from mimo_jax.rl.types import Sample
from mimo_jax.rollout import statistics
from mimo_jax.rollout.host import Host
from mimo_jax.rollout.pools.base import MakeExamples, Pool

T = TypeVar("T")


class EmbeddedPool(Host, Pool):
    def whole(self, samples: Sequence[Sample]) -> list[Sample]:
        return list(samples)

    def call(self, function: Callable[[list[Sample]], T], samples: Sequence[Sample]) -> T:
        return function(list(samples))

    def examples(self, make: MakeExamples, samples: Sequence[Sample], routes: bool = False) -> Examples:
        return HeldExamples([each for place, sample in enumerate(samples) for each in make(sample, place)])

    def expert_metrics(self, samples: Sequence[Sample], experts: int) -> dict[str, float]:
        return statistics.expert_metrics(map(statistics.expert_loads, samples), experts)
