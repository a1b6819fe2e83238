"""What a back end offers, and the default one.

A rollout's *payload* is its tokens, the sampler's records and its text. The rest of a `Sample` is *metadata*.
A back end may keep payloads in another process, and then returns samples that hold metadata only, and
overrides the methods that read payloads.
"""

import abc
from collections.abc import Callable, Sequence
from typing import TypeVar

from mimo_jax.data.packing import Example, Examples, HeldExamples
from mimo_jax.rl.types import Sample
from mimo_jax.rollout import statistics
from mimo_jax.rollout.host import Host, Lot

T = TypeVar("T")
# From a group and its index in the batch, makes one example for each context with turns that take loss. The
# example holds all tokens of the context but the last. Sequences that come without contexts are skipped.
MakeExamples = Callable[[Sample, int], list[Example]]


class Pool(abc.ABC):
    """The coroutines run on the rollouts' event loop. The other methods block the training thread."""

    async def open(self) -> None:  # noqa: B027
        """Returns once the hosts are ready."""

    @abc.abstractmethod
    async def run(self, lot: Lot, on_group: Callable[[], None]) -> list[Sample]:
        """Calls `Host.run` on one of the hosts. If that host is lost, the rollouts come back as failures."""

    @abc.abstractmethod
    async def usage(self) -> dict[str, float]:
        """Returns the hosts' running totals, such as the judges' cost, by metric name."""

    @abc.abstractmethod
    async def close(self) -> None: ...

    def whole(self, samples: Sequence[Sample]) -> list[Sample]:
        """Returns the samples with their payloads, which this process must have the memory for."""
        return list(samples)

    def call(self, function: Callable[[list[Sample]], T], samples: Sequence[Sample]) -> T:
        """Calls `function` on the samples with their payloads, perhaps in another process of this machine."""
        return function(list(samples))

    def examples(self, make: MakeExamples, samples: Sequence[Sample], routes: bool = False) -> Examples:
        """Returns the samples' examples, ready to be packed. `routes` says whether `make` keeps routes."""
        return HeldExamples([each for place, sample in enumerate(samples) for each in make(sample, place)])

    def expert_metrics(self, samples: Sequence[Sample], experts: int) -> dict[str, float]:
        """Returns the balance of the experts' loads over these samples."""
        return statistics.expert_metrics(map(statistics.expert_loads, samples), experts)


class EmbeddedPool(Host, Pool):
    """One host in this process, whose payloads stay in the samples."""
