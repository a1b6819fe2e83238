"""A host in a process of its own. Its requests wait here until the driver's engine has room for them.

Requests and replies travel pickled: Ray's own arrays are views, which would pin the object store's memory.
"""

import asyncio
import contextlib
import itertools
import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mimo_jax.agents.threads import THREADS, cancel
from mimo_jax.errors import UserError
from mimo_jax.plugins import describe_error
from mimo_jax.rl.types import Context
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.host import Host, Lot, Model
from mimo_jax.rollout.pools import transport
from mimo_jax.rollout.pools.on_ray.payloads import split
from mimo_jax.rollout.sources import Source
from mimo_jax.serving.driver import Order

BEAT_SECONDS = 1.0  # A healthy actor answers `news` at least this often.


class News(NamedTuple):
    ordered: dict[int, int]  # How many sequences each new order asks for, by its number.
    cancelled: list[int]
    usage: dict[str, float]


class HostActor:
    """Runs a `Host`, and takes the place of its `Driver`: it holds orders until the `Seat` fetches them."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._orders: dict[int, Order] = {}
        self._ordered: dict[int, int] = {}
        self._cancelled: list[int] = []
        self._has_news = asyncio.Event()
        self._runs: set[asyncio.Task] = set()
        self._stack = contextlib.AsyncExitStack()

    async def start(self, folder: str, configs: bytes, model: Model) -> None:
        """Relative paths start at `folder`, if this machine has it."""
        asyncio.get_running_loop().set_default_executor(THREADS)
        with contextlib.suppress(OSError):
            os.chdir(folder)
        try:
            own: Mapping[str, SourceConfig] = pickle.loads(configs)
        except Exception as error:
            raise UserError(
                f"an actor cannot load a function of the config ({describe_error(error)});"
                " name it as file.py:name"
            ) from error
        sources = {name: Source(name, config) for name, config in own.items()}
        for source in sources.values():
            self._stack.callback(source.close)
        self._host = Host(sources, model, self)
        self._stack.push_async_callback(self._host.close)

    async def run(self, lot: Lot) -> tuple[Any, ...]:
        """Returns the samples' metadata with the usage so far, then the objects for Ray's store."""
        task: Any = asyncio.current_task()
        self._runs.add(task)
        try:
            samples, stored = await asyncio.to_thread(split, await self._host.run(lot))
        finally:
            self._runs.discard(task)
        return (samples, await self._host.usage()), *stored

    async def close(self) -> None:
        async with self._stack:
            await cancel(self._runs)

    async def news(self) -> News:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), BEAT_SECONDS)
        usage = await self._host.usage()
        news = News(self._ordered, self._cancelled, usage)
        self._ordered, self._cancelled = {}, []
        self._has_news.clear()
        return news

    async def requests(self, number: int) -> transport.Parcel:
        """Returns an order's requests, or an empty list if it has been cancelled."""
        order = self._orders.get(number)
        return transport.packed([*map(transport.without_records, order.requests)] if order else [])

    async def files(self, number: int, digests: Sequence[str]) -> transport.Files:
        """Returns the order's media files with these digests, or none if it has been cancelled."""
        order = self._orders.get(number)
        held = transport.files_in(order.requests if order else ())
        return {digest: held[digest] for digest in digests if digest in held}

    async def deliver(self, number: int, events: transport.Parcel) -> None:
        """Passes the updates of some finished completions on to the rollouts that wait for them."""
        if (order := self._orders.get(number)) is None:
            return
        for choice, update in transport.unpacked(events, transport.files_in(order.requests)):
            if (context := update.context) is not None:
                order.unfinished.remove(choice)
                if history := order.requests[choice // order.requests[0].n].history:
                    context = Context((*history.segments, *context.segments[1:]), context.routes)
            order.deliver((choice, update._replace(context=context)))
        if not order.unfinished:
            del self._orders[number]

    def submit(self, order: Order) -> None:
        order.tickets.append(number := next(self._numbers))
        order.unfinished.update(range(sum(request.n for request in order.requests)))
        self._orders[number], self._ordered[number] = order, len(order.unfinished)
        self._has_news.set()

    def cancel(self, order: Order) -> None:
        if self._orders.pop(order.tickets[0], None):
            self._cancelled.append(order.tickets[0])
            self._has_news.set()
