"""The one thread that drives the engine, and the queue that other threads reach it through."""

import contextlib
import dataclasses
import functools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

from mimo_jax.sampling.engine import Engine
from mimo_jax.sampling.requests import Request, Update
from mimo_jax.serving.errors import ApiError

_STEPS = 4  # Of a tick: streams get their text, and new requests their turn, only between ticks.

Event = tuple[int, Update] | ApiError  # A choice's tokens, or the end of all of an order's choices.


@dataclasses.dataclass(eq=False)
class Order:
    """One body's requests, of `n` members each. The driver's thread calls `deliver`, which must not block."""

    requests: Sequence[Request]
    deliver: Callable[[Event], None]
    tickets: list[int] = dataclasses.field(default_factory=list)
    unfinished: set[int] = dataclasses.field(default_factory=set)  # Choices.


class Driver:
    """Attributes:
    usage: The engine's, as of its last tick.
    lent_seconds: Spent so far in functions given to `lend`.
    failure: What the engine raised. Its state may be lost with that, so the driver has then stopped.
    """

    def __init__(self, engine: Engine, max_sequences: int, steps: int = _STEPS) -> None:
        """`max_sequences` limits those running and those waiting, together."""
        self._engine, self._max_sequences, self._steps = engine, max_sequences, steps
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._tickets: dict[int, tuple[Order, int]] = {}  # With the request's first choice.
        self._lock = threading.Lock()  # For the next three, and each order's `unfinished`.
        self._orders: set[Order] = set()
        self.sequences = 0
        self.refusal: ApiError | None = None
        self.usage = engine.usage
        self.failure: Exception | None = None
        self.lent_seconds = 0.0
        self._idle: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
        self.thread = threading.Thread(target=self.run, name="engine", daemon=True)

    def submit(self, order: Order) -> None:
        """Queues an order. The caller must have checked that the engine accepts its requests."""
        count = sum(request.n for request in order.requests)
        with self._lock:
            if self.refusal:
                raise ApiError(503, str(self.refusal), code=self.refusal.code)
            if self.sequences + count > self._max_sequences:
                message = f"The queue is full, with {self.sequences} completions under way; try again shortly"
                raise ApiError(429, message, code="queue_full")
            self.sequences += count
            order.unfinished.update(range(count))
            self._orders.add(order)
        self._commands.put(functools.partial(self._start, order))

    def cancel(self, order: Order, choice: int | None = None) -> None:
        """Frees all choices, or one that has begun to generate. Any may have ended already."""
        self._commands.put(functools.partial(self._cancel, order, choice))

    def lend(self, function: Callable[[], Any], on_devices: bool = False) -> futures.Future:
        """Calls it on the driver's thread, between ticks; inside `idle()`, unless it works `on_devices`."""
        done: futures.Future = futures.Future()

        def call() -> None:
            start = time.perf_counter()
            if done.set_running_or_notify_cancel():
                try:
                    with contextlib.nullcontext() if on_devices else self._idle():
                        result = function()
                    done.set_result(result)
                except Exception as error:
                    done.set_exception(error)
            self.lent_seconds += time.perf_counter() - start

        self._commands.put(call)
        return done

    def stop(self, reason: ApiError) -> None:
        """Ends every order with this error at once, and the thread after its tick."""
        with self._lock:
            self.refusal = self.refusal or reason
            orders, self._orders = self._orders, set()
        for order in orders:
            order.deliver(reason)
        self._commands.put(lambda: None)

    def run(
        self,
        idle: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
        until: futures.Future | None = None,
    ) -> None:
        """Start `thread`, or call this on the thread that must launch the device's work.

        It waits for orders inside `idle()`. It returns after `stop`; or once `until` is done, and then the
        orders wait for the next call.
        """
        self._idle, until = idle, until or futures.Future()
        until.add_done_callback(lambda _: self._commands.put(lambda: None))
        try:
            while not (self.refusal or until.done()):
                if not self._engine.busy:
                    with idle():
                        command = self._commands.get()
                    command()
                for _ in range(self._commands.qsize()):
                    self._commands.get()()
                if self._engine.busy and not self.refusal:
                    self._tick()
                self.usage = self._engine.usage
        except Exception as error:
            self.failure = error
            self.stop(ApiError(500, "The engine failed; the server's log says why", code="engine_failed"))

    def _tick(self) -> None:
        for update in self._engine.tick(self._steps):
            order, first = self._tickets[update.ticket]
            if update.context is not None:
                self._release(order, first + update.member)
            order.deliver((first + update.member, update))

    def _start(self, order: Order) -> None:
        for index, request in enumerate(order.requests):
            order.tickets.append(self._engine.submit(request))
            self._tickets[order.tickets[-1]] = order, index * request.n

    def _cancel(self, order: Order, only: int | None) -> None:
        choices = order.unfinished.copy() if only is None else order.unfinished & {only}
        if only is None and choices:  # By ticket: members that have not begun cannot be cancelled singly.
            for ticket in order.tickets:
                self._engine.cancel(ticket)
        elif only in choices:
            request, member = divmod(only, order.requests[0].n)
            self._engine.cancel(order.tickets[request], member)
        for choice in choices:
            self._release(order, choice)

    def _release(self, order: Order, choice: int) -> None:
        with self._lock:
            order.unfinished.remove(choice)
            self.sequences -= 1
            if not order.unfinished:
                self._orders.discard(order)
                for ticket in order.tickets:
                    del self._tickets[ticket]
