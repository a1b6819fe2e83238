"""The sampler, as coroutines see it. Another thread drives the engine."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from mimo_jax.rl.types import Context
from mimo_jax.sampling.requests import Request, Update
from mimo_jax.serving.driver import Event, Order
from mimo_jax.serving.errors import ApiError

_GATHER_SECONDS = 0.003  # Requests that come this close together start in one tick.


class Orders(Protocol):
    """A `Driver`, or what stands in for one in another process."""

    def submit(self, order: Order) -> None: ...
    def cancel(self, order: Order) -> None: ...


@dataclasses.dataclass(eq=False)
class _Wish:
    request: Request
    member: int
    done: asyncio.Future[list[Update]]
    updates: list[Update] = dataclasses.field(default_factory=list)

    def grant(self) -> None:
        if not self.done.done():
            self.done.set_result(self.updates)


class Policy:
    def __init__(self, driver: Orders, lane: int | None = None) -> None:
        self._driver, self._lane = driver, lane
        self.seconds = 0.0  # That completions have taken, summed.
        self._gathered: dict[Hashable, list[_Wish]] = {}

    async def generate(self, request: Request, member: int) -> list[Update]:
        """One completion, with this member's randomness. The last update holds its Context."""
        loop = asyncio.get_running_loop()
        if not self._gathered:
            loop.call_later(_GATHER_SECONDS, self._submit_gathered)
        wish = _Wish(request, member, loop.create_future())
        # A group's first turns are usually equal, and then share a prefill and its pages.
        prompt = (np.asarray(request.prompt).tobytes(), request.media)
        alike = (prompt, request.sampling, request.seed, request.alternatives)
        self._gathered.setdefault(wish if request.history else alike, []).append(wish)
        start = time.perf_counter()
        updates = await wish.done
        self.seconds += time.perf_counter() - start
        return updates

    async def complete(
        self, requests: Sequence[Request], on_group: Callable[[], None]
    ) -> list[list[Context]]:
        """Each request's completions. All have the same `n`, and start in the same tick."""
        loop, n, start = asyncio.get_running_loop(), requests[0].n, time.perf_counter()
        groups: list[list[Any]] = [[None] * n for _ in requests]
        ended = asyncio.Queue[None]()

        def deliver(event: Event) -> None:
            if isinstance(event, ApiError):  # The driver has stopped, and whoever ran it cancels this.
                return
            choice, update = event
            if update.context is not None:
                group = groups[choice // n]
                group[choice % n] = update.context
                self.seconds += time.perf_counter() - start
                if all(group):
                    loop.call_soon_threadsafe(ended.put_nowait, None)

        order = self._order(requests, deliver)
        try:
            for _ in requests:
                await ended.get()
                on_group()
        except asyncio.CancelledError:
            self._driver.cancel(order)
            raise
        return groups

    def _order(self, requests: Sequence[Request], deliver: Callable[[Event], None]) -> Order:
        order = Order([dataclasses.replace(request, lane=self._lane) for request in requests], deliver)
        with contextlib.suppress(ApiError):  # The driver has stopped, and whoever ran it cancels this.
            self._driver.submit(order)
        return order

    def _submit_gathered(self) -> None:
        gathered, self._gathered = self._gathered, {}
        for wishes in gathered.values():
            self._submit(wishes)

    def _submit(self, wishes: list[_Wish]) -> None:
        loop, members = asyncio.get_running_loop(), tuple(wish.member for wish in wishes)

        def deliver(event: Event) -> None:
            if isinstance(event, ApiError):  # The driver has stopped, and whoever ran it cancels these.
                return
            wish, update = wishes[event[0]], event[1]
            wish.updates.append(update)
            if update.context is not None:
                loop.call_soon_threadsafe(wish.grant)

        def free_if_abandoned(done: asyncio.Future[list[Update]]) -> None:
            if all(wish.done.done() for wish in wishes) and any(wish.done.cancelled() for wish in wishes):
                self._driver.cancel(order)

        request = dataclasses.replace(wishes[0].request, n=len(members), members=members)
        order = self._order([request], deliver)
        for wish in wishes:
            wish.done.add_done_callback(free_if_abandoned)
