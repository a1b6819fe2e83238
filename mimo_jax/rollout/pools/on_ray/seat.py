"""The driver's side of one actor: feeds its requests to the engine, and replaces it if it is lost."""

import asyncio
import collections
import contextlib
import functools
import math
from typing import Any, NamedTuple

import ray

from mimo_jax import progress
from mimo_jax.agents.policy import submit
from mimo_jax.agents.threads import Places, cancel
from mimo_jax.data.media.items import Encoders
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.pools import transport
from mimo_jax.rollout.pools.on_ray import payloads
from mimo_jax.rollout.pools.on_ray.actor import BEAT_SECONDS, HostActor
from mimo_jax.rollout.pools.on_ray.cluster import worker_options
from mimo_jax.sampling.requests import Request, Update
from mimo_jax.serving.decoding import prepare
from mimo_jax.serving.driver import Driver, Event

_STARTS = 3  # The run ends if an actor dies this many times in a row as it starts.
_START_SECONDS = 600.0
_CLOSE_SECONDS = 30.0
_CALLS = 2**20  # Concurrent calls. At Ray's limit, running calls could wait for queued ones forever.
_LOST = ray.exceptions.RayError  # Such as a crash, or a kill for memory. `_result` unwraps what it raised.


class Sampler(NamedTuple):
    driver: Driver
    room: Places  # Limits the sequences in the driver, and so the records that it holds.
    depot: transport.Depot
    encoders: Encoders


class Seat:
    """Attributes:
    load: The rollouts under way.
    restarts: The actors lost so far.
    usage: The running totals of each actor that it has had.
    """

    def __init__(
        self, name: str, arguments: tuple[Any, ...], sampler: Sampler, silent_seconds: float
    ) -> None:
        """`arguments` are those of `HostActor.start`."""
        self._name, self._arguments, self._sampler, self._silent = name, arguments, sampler, silent_seconds
        self.load = self.restarts = 0
        self._actor: Any = None
        self.usage: dict[Any, dict[str, float]] = {}
        self._ready: asyncio.Future[Any] = asyncio.Future()
        self._keeper = asyncio.ensure_future(self._keep())

    @property
    def is_ready(self) -> bool:
        return self._ready.done()

    async def ready(self) -> Any:
        """Returns the actor once it has started."""
        return await asyncio.shield(self._ready)

    async def run(self, lot: Lot) -> list[Sample]:
        """Raises InfrastructureError if the actor is lost meanwhile."""
        actor = await self.ready()
        # What a call returns belongs to the caller, so the payloads outlive the actor.
        result, *keys = actor.run.options(num_returns=1 + len(lot.prompts) * (1 + lot.n)).remote(lot)
        try:
            samples, usage = await _result(result)
        except asyncio.CancelledError:
            ray.cancel(result)
            raise
        except _LOST as error:
            raise InfrastructureError(f"the actor {self._name} was lost") from error
        self._note(actor, usage)
        return payloads.with_keys(samples, keys)

    async def close(self) -> None:
        await cancel([self._keeper])
        if self._actor is not None:
            try:
                with contextlib.suppress(_LOST, TimeoutError):
                    await _within(_CLOSE_SECONDS if self.is_ready else 0, self._actor.close.remote())
            finally:
                ray.kill(self._actor)

    def _note(self, actor: Any, usage: dict[str, float]) -> None:
        known = self.usage.setdefault(actor, {})  # Reports may overtake one another.
        known |= {name: max(total, known.get(name, 0)) for name, total in usage.items()}

    async def _keep(self) -> None:
        try:
            while True:
                self._ready.set_result(await self._start())
                try:
                    await self._listen(self._actor)
                except (_LOST, TimeoutError) as error:
                    silent = f"has been silent for pool.silent_seconds={self._silent:g}"
                    cause = silent if isinstance(error, TimeoutError) else "has died"
                    progress.say(f"The actor {self._name} {cause}; another takes its place.")
                self._ready, self.restarts = asyncio.Future(), self.restarts + 1
                ray.kill(self._actor)
        except Exception as error:
            if self._ready.done():
                self._ready = asyncio.Future()
            self._ready.set_exception(error)
            self._ready.exception()  # It is not logged if nobody asks.
            if self._actor is not None:
                ray.kill(self._actor)  # Its running lots fail, and the next one raises the error.

    async def _start(self) -> Any:
        options = {"num_cpus": 0, "max_concurrency": _CALLS, "scheduling_strategy": "SPREAD"}
        for _ in range(_STARTS):
            self._actor = ray.remote(HostActor).options(**options, **worker_options()).remote()
            try:
                await _within(_START_SECONDS, self._actor.start.remote(*self._arguments))
                return self._actor
            except (_LOST, TimeoutError) as error:
                cause = " ".join(str(error).split())[-300:] or f"it took over {_START_SECONDS:g} seconds"
                ray.kill(self._actor)
        raise UserError(f"the actor {self._name} did not start in {_STARTS} tries: {cause}")

    async def _listen(self, actor: Any) -> None:
        orders: dict[int, asyncio.Future] = {}
        errors: list[BaseException] = []

        def forget(number: int, order: asyncio.Future) -> None:
            del orders[number]
            if not order.cancelled() and (error := order.exception()):
                errors.append(error)

        try:
            while not errors:
                news = await _within(self._silent + BEAT_SECONDS, actor.news.remote())
                self._note(actor, news.usage)
                for number, count in news.ordered.items():
                    orders[number] = asyncio.ensure_future(self._serve(actor, number, count))
                    orders[number].add_done_callback(functools.partial(forget, number))
                for number in orders.keys() & news.cancelled:
                    orders[number].cancel()
            raise errors[0]
        finally:
            await cancel(orders.values())

    async def _requests(self, actor: Any, number: int) -> list[Request]:
        """Fetches an order's requests with their media files, or none if it has been cancelled."""
        parcel, depot = await _result(actor.requests.remote(number)), self._sampler.depot
        opened = await depot.open(parcel, lambda digests: _result(actor.files.remote(number, digests)))
        requests = opened or []
        if new := [inset for request in requests for inset in request.media]:
            await asyncio.to_thread(prepare, new, self._sampler.encoders)  # Or the engine would wait for it.
        return requests

    async def _serve(self, actor: Any, number: int, left: int) -> None:
        """Has the engine sample an order, and sends the actor each completion as it finishes."""
        driver, room, loop = self._sampler.driver, self._sampler.room, asyncio.get_running_loop()
        unsent, ended = collections.defaultdict[int, list[Event]](list), asyncio.Queue[list[Event]]()

        def deliver(choice: int, update: Update) -> None:
            unsent[choice].append((choice, update))
            if update.context is not None:
                loop.call_soon_threadsafe(ended.put_nowait, unsent.pop(choice))

        await room.take(left)
        order = None
        try:
            if not (requests := await self._requests(actor, number)):
                return
            order = submit(driver, requests, deliver)
            while left:
                choices = [await ended.get(), *(ended.get_nowait() for _ in range(ended.qsize()))]
                events = transport.packed([event for choice in choices for event in choice])
                await _result(actor.deliver.remote(number, events))
                room.give(len(choices))
                left -= len(choices)
        finally:
            room.give(left)
            if order and left:
                driver.cancel(order)


async def _result(key: ray.ObjectRef) -> Any:
    try:
        return await asyncio.wrap_future(key.future())
    except ray.exceptions.RayTaskError as error:
        raise payloads.plain(error) from None


async def _within(seconds: float, key: ray.ObjectRef) -> Any:
    """Waits for a result. It counts short waits, so that a pause of this process is no time-out."""
    result = asyncio.ensure_future(_result(key))
    try:
        for _ in range(math.ceil(seconds / BEAT_SECONDS)):
            if (await asyncio.wait([result], timeout=BEAT_SECONDS))[0]:
                return result.result()
        raise TimeoutError
    finally:
        result.cancel()
