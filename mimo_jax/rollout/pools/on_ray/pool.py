"""The Harness Pool: fixed pools of actors, each of which runs many rollouts (report, section 6.2)."""

import asyncio
import collections
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mimo_jax.agents.threads import Places, together
from mimo_jax.data.packing import Examples
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.plugins import describe_error
from mimo_jax.rl import types
from mimo_jax.rollout import statistics
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.host import Lot, Model
from mimo_jax.rollout.pools.base import MakeExamples, Pool
from mimo_jax.rollout.pools.config import PoolConfig
from mimo_jax.rollout.pools.on_ray import payloads
from mimo_jax.rollout.pools.on_ray.packers import StoredExamples
from mimo_jax.rollout.pools.on_ray.seat import Sampler, Seat
from mimo_jax.rollout.pools.transport import Depot
from mimo_jax.serving.driver import Driver

T = TypeVar("T")

_ROOM = 2  # Sequences in the driver for each of the engine's slots, so that a freed one never waits.


class RayPool(Pool):
    def __init__(
        self,
        config: PoolConfig,
        sources: Mapping[str, SourceConfig],
        model: Model,
        driver: Driver,
        slots: int,
    ) -> None:
        self._config, self._sources, self._model = config, sources, model
        self._sampler = Sampler(driver, Places(_ROOM * slots), Depot(), model.tokenizer.encoders)
        self._places = {name: Places(source.agent.concurrency) for name, source in sources.items()}
        self._pools: dict[str, list[Seat]] = {}

    @property
    def _seats(self) -> list[Seat]:
        return [seat for seats in self._pools.values() for seat in seats]

    async def open(self) -> None:
        for pool, size in self._config.sizes(source.pool for source in self._sources.values()).items():
            own = {name: source for name, source in self._sources.items() if source.pool == pool}
            arguments, silent = (os.getcwd(), _pickled(own), self._model), self._config.silent_seconds
            self._pools[pool] = [Seat(f"{pool}/{i}", arguments, self._sampler, silent) for i in range(size)]
        await together(seat.ready() for seat in self._seats)

    async def run(self, lot: Lot, on_group: Callable[[], None]) -> list[types.Sample]:
        source, rollouts = self._sources[lot.source], len(lot.prompts) * lot.n
        places = rollouts if source.has_agents else 0
        await self._places[lot.source].take(places)
        seat = min(self._pools[source.pool], key=lambda seat: (not seat.is_ready, seat.load))
        seat.load += rollouts
        self._sampler.depot.keep(inset.item.media for _, prompt in lot.prompts for inset in prompt.media)
        try:
            samples = await seat.run(lot)
        except InfrastructureError as error:
            lost = (types.Sequence((), "", failure=str(error)),) * lot.n
            samples = [types.Sample(index, p.task, "", lost, source=lot.source) for index, p in lot.prompts]
        finally:
            seat.load -= rollouts
            self._places[lot.source].give(places)
        for _ in samples:
            on_group()
        # The driver has each task already, and needs no copy.
        return [dataclasses.replace(s, task=p.task) for s, (_, p) in zip(samples, lot.prompts, strict=True)]

    async def usage(self) -> dict[str, float]:
        totals: Any = collections.Counter({"pool/restarts": sum(seat.restarts for seat in self._seats)})
        for usage in (usage for seat in self._seats for usage in seat.usage.values()):
            totals.update(usage)
        totals["time/reward"] /= len(self._seats)
        return dict(totals)

    async def close(self) -> None:
        await asyncio.gather(*(seat.close() for seat in self._seats))

    def whole(self, samples: Sequence[types.Sample]) -> list[types.Sample]:
        return payloads.whole(samples)

    def call(self, function: Callable[[list[types.Sample]], T], samples: Sequence[types.Sample]) -> T:
        # The task runs on this machine, since the function may write to the workdir.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        return payloads.fetch(payloads.call(function, samples, num_cpus=0, scheduling_strategy=here))

    def examples(self, make: MakeExamples, samples: Sequence[types.Sample], routes: bool = False) -> Examples:
        return StoredExamples(make, samples, routes)

    def expert_metrics(self, samples: Sequence[types.Sample], experts: int) -> dict[str, float]:
        def metrics(summaries: Sequence[payloads.Summary]) -> dict[str, float]:
            return statistics.expert_metrics((summary.loads for summary in summaries), experts)

        return payloads.from_summaries(metrics, samples)


def _pickled(sources: Mapping[str, SourceConfig]) -> bytes:
    try:
        return ray.cloudpickle.dumps(sources)
    except Exception as error:
        raise UserError(
            f"a function of the config cannot be sent to Ray's actors ({describe_error(error)});"
            " name it as file.py:name"
        ) from error
