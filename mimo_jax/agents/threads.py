"""An event loop on a thread of its own, and threads for blocking work that may never return."""

import asyncio
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent import futures
from typing import Any, TypeVar

from mimo_jax.agents import patience
from mimo_jax.errors import InfrastructureError

T = TypeVar("T")
_Inbox = queue.SimpleQueue[Callable[[], None]]  # Of one thread.

_IDLE_SECONDS = 10.0  # A thread ends after it has been idle for this long.
_GRACE_SECONDS = 10.0  # How long cancelled work is given to end.
# From a user's function, these would end the event loop, or pass for a cancellation, or never arrive.
_MISREAD = (SystemExit, KeyboardInterrupt, StopIteration, asyncio.CancelledError, futures.CancelledError)


class Threads(futures.ThreadPoolExecutor):
    """A thread for each call under way. One that hangs holds up neither the others nor the process's exit.

    A call has a copy of its caller's context.
    asyncio takes only a ThreadPoolExecutor, whose own threads are limited in number and joined at exit.
    """

    def __init__(self) -> None:
        super().__init__(1)
        # The last to fall idle is the next to work. Taking turns would keep all those of a busy moment alive.
        self._idle: list[_Inbox] = []

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> futures.Future[T]:
        done, context = futures.Future[T](), contextvars.copy_context()

        def call() -> None:
            if done.set_running_or_notify_cancel():
                try:
                    done.set_result(context.run(function, *arguments, **keywords))
                except _MISREAD as error:
                    done.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
                except BaseException as error:
                    done.set_exception(error)

        try:
            self._idle.pop().put(call)
        except IndexError:
            (inbox := _Inbox()).put(call)
            threading.Thread(target=self._serve, args=[inbox], name="episode", daemon=True).start()
        return done

    def _serve(self, inbox: _Inbox) -> None:
        while True:
            try:
                inbox.get(timeout=_IDLE_SECONDS)()
                self._idle.append(inbox)
            except queue.Empty:
                with contextlib.suppress(ValueError):  # A call counts on this thread.
                    return self._idle.remove(inbox)


THREADS = Threads()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Stalled(InfrastructureError):
    """A call passed its time limit. The policy's input may have been the cause."""


def _stalled(what: str, seconds: float) -> Stalled:
    return Stalled(f"{what} did not end within agent.stall_seconds={seconds:g}")


def within(seconds: float, what: str, function: Callable[..., T], /, **keywords: Any) -> T:
    """Calls `function`, or raises Stalled after `seconds`. The call runs on: no thread can be stopped."""
    with patience.starting() as given_up:
        done = THREADS.submit(function, **keywords)
    if not futures.wait([done], seconds).done:
        given_up.set()
        raise _stalled(what, seconds)
    return done.result()


async def on_thread(seconds: float, what: str, function: Callable[..., T], *arguments: Any) -> T:
    """The async form of `within`. If it is cancelled, it first gives the call a moment to end."""
    loop, cancelled = asyncio.get_running_loop(), False
    with patience.starting() as given_up:
        work = loop.run_in_executor(THREADS, function, *arguments)
    work.add_done_callback(lambda work: work.exception())  # An abandoned call's error is not logged.
    deadline = loop.time() + seconds
    while not work.done() and loop.time() < deadline:
        try:
            await asyncio.wait([work], timeout=deadline - loop.time())
        except asyncio.CancelledError:
            given_up.set()
            cancelled, deadline = True, min(deadline, loop.time() + _GRACE_SECONDS)
    if cancelled:
        raise asyncio.CancelledError
    if not work.done():
        given_up.set()
        raise _stalled(what, seconds)
    return work.result()


async def together(works: Iterable[Awaitable[T]]) -> list[T]:
    """Awaits all. If one fails, the others are cancelled, and clean up before its error is raised."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def cancel(tasks: Iterable[asyncio.Future]) -> None:
    """Cancels the tasks, and returns once they have cleaned up."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Places:
    """A semaphore that is taken several places at a time, in the order of asking."""

    def __init__(self, size: int) -> None:
        self._size = self._free = size
        self._queue, self._freed = asyncio.Lock(), asyncio.Event()

    async def take(self, count: int) -> None:
        """Waits for `count` places. A count above the size is granted once all places are free."""
        async with self._queue:
            while self._free < min(count, self._size):
                self._freed.clear()
                await self._freed.wait()
            self._free -= count

    def give(self, count: int) -> None:
        self._free += count
        self._freed.set()


class Aside:
    """An event loop on its own thread. The caller's may run a loop already, and has to launch device work."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(THREADS)
        self._tasks: set[asyncio.Task] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name="episodes", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> futures.Future[T]:
        async def spawned() -> T:
            return await self.spawn(work)

        return asyncio.run_coroutine_threadsafe(spawned(), self._loop)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """As `start`, for a caller that runs on the loop itself."""
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def cancel(self) -> None:
        """Cancels all that was started, and returns once it has cleaned up."""

        async def all_of_them() -> None:
            await asyncio.sleep(0)  # Those that were started last have now begun.
            await cancel(self._tasks)

        asyncio.run_coroutine_threadsafe(all_of_them(), self._loop).result()

    def close(self) -> None:
        self.cancel()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
