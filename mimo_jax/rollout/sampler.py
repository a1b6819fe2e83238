"""The training thread's interface to the rollouts. They run on an event loop, while it drives the engine."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, TypeVar

from mimo_jax import progress
from mimo_jax.agents.threads import THREADS, Aside, together
from mimo_jax.cluster import preemption
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError
from mimo_jax.rl import types
from mimo_jax.rollout.host import Lot, Model
from mimo_jax.rollout.pools.base import Pool
from mimo_jax.rollout.pools.config import PoolConfig
from mimo_jax.rollout.pools.load import open_pool
from mimo_jax.rollout.sources import Source
from mimo_jax.sampling.engine import Engine
from mimo_jax.sampling.slots import TICK_STEPS
from mimo_jax.serving.driver import Driver
from mimo_jax.serving.errors import ApiError

T = TypeVar("T")


class GroupSampler:
    """Samples groups. Between its calls, rollouts go on running, and their requests wait for the engine."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        sources: Mapping[str, Source],
        pool: PoolConfig | None = None,
    ) -> None:
        self.engine, self.sources, self.driver = engine, sources, Driver(engine, sys.maxsize, TICK_STEPS)
        self._model = Model(tokenizer, engine.spec.stop_tokens, engine.capacity.max_tokens)
        self._pool_config, self.aside, self._stack = pool or PoolConfig(), Aside(), contextlib.ExitStack()
        self._stack.callback(self.aside.close)
        self._has_worked = False  # Whether any rollout has ended without a failure.

    @functools.cached_property
    def pool(self) -> Pool:
        slots = self.engine.capacity.lanes * self.engine.capacity.slots
        opened = open_pool(self._pool_config, self.sources, self._model, self.driver, slots)
        pool = self._stack.enter_context(opened)
        self._stack.callback(lambda: self.call(pool.close()))
        self.call(pool.open())
        return pool

    def __call__(
        self, lots: Sequence[Lot], on_group: Callable[[], None] = lambda: None
    ) -> list[types.Sample]:
        """Samples and rewards the lots' groups, and returns them in order."""
        pool = self.pool
        results = self.drive(together(pool.run(part, on_group) for lot in lots for part in self.split(lot)))
        self.report_failures(samples := [sample for result in results for sample in result])
        return samples

    def split(self, lot: Lot) -> list[Lot]:
        """Gives each group its own lot. Synchronous single turns stay together, to be rewarded at once."""
        if not self.sources[lot.source].config.groups_run_alone:
            return [lot]
        return [dataclasses.replace(lot, prompts=[pair]) for pair in lot.prompts]

    def drive(self, work: Coroutine[Any, Any, T]) -> T:
        """Drives the engine on this thread until `work` has ended."""
        done = self.aside.start(work)
        self._drive(done, preemption.interruptible)
        return done.result()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs `work` on the event loop and waits for it. It must not need the engine."""
        return self.aside.start(work).result()

    @contextlib.contextmanager
    def meanwhile(self) -> Iterator[None]:
        """Keeps sampling on another thread during the block. The engine must have devices of its own."""
        driving = THREADS.submit(self._drive, done := futures.Future[None](), contextlib.nullcontext)
        try:
            yield
        finally:
            done.set_result(None)
            futures.wait([driving])
        with contextlib.suppress(preemption.Preempted):  # The update is made: the next safe point saves it.
            driving.result()

    def close(self) -> None:
        """Cancels the running rollouts, and waits until they have cleaned up."""
        self.driver.stop(ApiError(503, "The rollouts have ended"))
        with self._stack:
            self.aside.cancel()

    def report_failures(self, samples: Sequence[types.Sample]) -> None:
        outcomes = [(sample.task.origin, s.failure) for sample in samples for s in sample.sequences]
        failures = [f"{origin}: {failure}" for origin, failure in outcomes if failure]
        self._has_worked |= len(failures) < len(outcomes)
        if failures and not self._has_worked:
            raise UserError(f"all {len(failures)} rollouts failed, such as on {failures[0]}")
        if failures:
            progress.say(f"{len(failures)} of {len(outcomes)} rollouts failed, such as on {failures[0]}")

    def _drive(self, until: futures.Future, idle: Callable[[], contextlib.AbstractContextManager]) -> None:
        self.driver.run(idle, until)
        if self.driver.failure:
            raise self.driver.failure
