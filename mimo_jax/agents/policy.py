"""An async interface to the sampler, whose engine another thread drives."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from mimo_jax.rl.types import Context
from mimo_jax.sampling.requests import Request, Update
from mimo_jax.serving.driver import Order
from mimo_jax.serving.errors import ApiError

_GATHER_SECONDS = 0.003  # Requests that come this close together start in one tick.


class Orders(Protocol):
    """A `Driver`, or what stands in for one in another process."""

    def submit(self, order: Order) -> None: ...
    def cancel(self, order: Order) -> None: ...


def submit(driver: Orders, requests: Sequence[Request], deliver: Callable[[int, Update], None]) -> Order:
    """An `ApiError` is ignored: it means that the driver has stopped, and its owner cancels the rollouts."""
    order = Order(requests, lambda event: None if isinstance(event, ApiError) else deliver(*event))
    with contextlib.suppress(ApiError):
        driver.submit(order)
    return order


@dataclasses.dataclass(eq=False)
class _Caller:
    request: Request
    member: int
    done: asyncio.Future[list[Update]]
    updates: list[Update] = dataclasses.field(default_factory=list)

    def finish(self) -> None:
        if not self.done.done():
            self.done.set_result(self.updates)


class Policy:
    def __init__(self, driver: Orders, lane: int | None = None) -> None:
        self._driver, self._lane = driver, lane
        self.seconds = 0.0  # The time spent waiting for completions, summed over them.
        self._gathered: dict[Hashable, list[_Caller]] = {}

    async def generate(self, request: Request, member: int) -> list[Update]:
        """Samples one completion with this group member's seed. The last update holds its Context."""
        loop = asyncio.get_running_loop()
        if not self._gathered:
            loop.call_later(_GATHER_SECONDS, self._submit_gathered)
        caller = _Caller(request, member, loop.create_future())
        # A group's first turns are usually equal, and then share a prefill and its pages.
        prompt = (np.asarray(request.prompt).tobytes(), request.media)
        alike = (prompt, request.sampling, request.seed, request.alternatives)
        self._gathered.setdefault(caller if request.history else alike, []).append(caller)
        start = time.perf_counter()
        updates = await caller.done
        self.seconds += time.perf_counter() - start
        return updates

    async def complete(
        self, requests: Sequence[Request], on_group: Callable[[], None]
    ) -> list[list[Context]]:
        """Returns each request's completions. All requests have the same `n`, and start in the same tick."""
        loop, n, start = asyncio.get_running_loop(), requests[0].n, time.perf_counter()
        groups: list[list[Any]] = [[None] * n for _ in requests]
        ended = asyncio.Queue[None]()

        def deliver(choice: int, update: Update) -> None:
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

    def _order(self, requests: Sequence[Request], deliver: Callable[[int, Update], None]) -> Order:
        in_lane = [dataclasses.replace(each, lane=self._lane) for each in requests]
        return submit(self._driver, in_lane, deliver)

    def _submit_gathered(self) -> None:
        gathered, self._gathered = self._gathered, {}
        for callers in gathered.values():
            self._submit(callers)

    def _submit(self, callers: list[_Caller]) -> None:
        loop, members = asyncio.get_running_loop(), tuple(caller.member for caller in callers)

        def deliver(choice: int, update: Update) -> None:
            caller = callers[choice]
            caller.updates.append(update)
            if update.context is not None:
                loop.call_soon_threadsafe(caller.finish)

        def free_if_abandoned(_: asyncio.Future) -> None:
            if any(caller.done.cancelled() for caller in callers):
                self._driver.cancel(order)

        request = dataclasses.replace(callers[0].request, n=len(members), members=members)
        order = self._order([request], deliver)
        all_done = asyncio.gather(*(caller.done for caller in callers), return_exceptions=True)
        all_done.add_done_callback(free_if_abandoned)
