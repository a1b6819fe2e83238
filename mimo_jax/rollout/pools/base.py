"""The interface of back ends. Where payloads lie elsewhere, a group's sequences are `hollow`."""

import abc
from collections.abc import Callable, Sequence
from typing import TypeVar

from mimo_jax.data.packing import Example, Examples
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.host import Lot

T = TypeVar("T")


class Pool(abc.ABC):
    """The coroutines run on the rollouts' event loop. The other methods block, on the training thread."""

    async def open(self) -> None:  # noqa: B027
        """Returns once the hosts are ready."""

    @abc.abstractmethod
    async def run(self, lot: Lot, on_group: Callable[[], None]) -> list[Sample]:
        """`Host.run`, on some host. If that is lost, the lot's rollouts come back as failures."""

    @abc.abstractmethod
    async def usage(self) -> dict[str, float]:
        """Running totals, by the names of their metrics."""

    @abc.abstractmethod
    async def close(self) -> None:
        pass

    @abc.abstractmethod
    def whole(self, samples: Sequence[Sample]) -> list[Sample]:
        """Brings the payloads here, so it is for a few."""

    @abc.abstractmethod
    def call(self, function: Callable[[list[Sample]], T], samples: Sequence[Sample]) -> T:
        """`function` of the whole samples, where their payloads are. Its result must be small."""

    @abc.abstractmethod
    def examples(self, make: Callable[[Sample, int], list[Example]], samples: Sequence[Sample]) -> Examples:
        """To be packed. `make` is given a sample and its place, and must pass over hollow sequences."""
