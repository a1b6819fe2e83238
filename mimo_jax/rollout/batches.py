"""Collects each step's batch: starts the groups that the Sample Mixer asks for, and accepts or rejects them.

It reads only metadata (report, section 6.2). Its coroutines run on the rollouts' event loop, so groups go on
starting and ending while the trainer works.
"""

import asyncio
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mimo_jax.data.prompts import Prompt
from mimo_jax.errors import UserError
from mimo_jax.rl.types import EXPIRED, Sample
from mimo_jax.rollout.host import Lot, Stopwatch
from mimo_jax.rollout.ledger import Ledger
from mimo_jax.rollout.mixer import Mixer, Outcome, Ticket
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.rollout.statistics import commonest_failure

# Takes a source's name, (position, prompt) pairs, and the version of the weights that will sample.
MakeLot = Callable[[str, list[tuple[int, Prompt]], int], Lot]


class Collected(NamedTuple):
    samples: list[Sample]  # In the order of dispatch, with the rejected and the expired groups.
    short: Mapping[str, int]  # By source, how many groups were missing from its quota.
    metrics: dict[str, float]
    state: dict[str, Any]  # What a checkpoint of this step stores, to resume from.


class Collector:
    def __init__(
        self,
        sampler: GroupSampler,
        mixer: Mixer,
        prompts: Mapping[str, Sequence[Prompt]],
        ledgers: Mapping[str, Ledger],
        make_lot: MakeLot,
        accept: Callable[[Sample], Sample],
        apart: bool,
    ) -> None:
        """`accept` sets a group's advantages or rejects it. With `apart`, sampling goes on during updates."""
        self._sampler, self._pool, self._mixer, self._prompts = sampler, sampler.pool, mixer, prompts
        self._ledgers, self._make_lot, self._accept, self._apart = ledgers, make_lot, accept, apart
        self._groups: dict[Ticket, Sample] = {}  # A group has no sequences until it has ended.
        self._works: dict[Ticket, asyncio.Task] = {}  # Of the groups that have not.
        self._changed = asyncio.Event()
        self._error: BaseException | None = None
        self._ended = False
        self._active = Stopwatch()  # It stands still while the sampler is paused.

    def collect(self, last: bool = False) -> Collected:
        """Drives the engine until the batch is full. After the `last` batch, no more groups start."""
        self._sampler.drive(self._fill())
        # The engine has stopped by now, so the groups that start from here on will sample the next weights.
        return self._sampler.call(self._take(last))

    def adopt(self, stored: Sequence[Sample]) -> int:
        """Uses stored groups for the first batch (Sample Replay, section 6.3). Returns how many it took."""
        for sample in stored:
            if (ledger := self._ledgers[sample.source]).waits(sample.index):
                sample = self._accept(dataclasses.replace(sample, rejection=None))
                if ticket := self._mixer.adopt(sample.source, sample.version, sample.rejection is None):
                    ledger.claim(sample.index)
                    self._groups[ticket] = sample
        return len(self._groups)

    def held(self) -> list[Sample]:
        """Returns the finished groups that no step has taken yet."""

        async def ended() -> list[Sample]:
            return [sample for sample in self._groups.values() if sample.sequences]

        return self._sampler.call(ended())

    async def _fill(self) -> None:
        self._active.start()
        self._mixer.open()
        self._dispatch()
        while not (self._error or self._mixer.ready):
            await self._changed.wait()
            self._changed.clear()
        if self._error:
            raise self._error

    async def _take(self, last: bool) -> Collected:
        try:
            taken, samples = self._mixer.take(self._active.seconds), []
        except UserError as error:  # A source is short, and the config says to stop.
            if cause := commonest_failure(self._groups.values()):
                raise UserError(f"{error}. Rollouts have failed, most often with: {cause}") from None
            raise
        expired = set(taken.expired)
        for ticket in sorted([*taken.trained, *taken.rejected, *expired]):
            sample = self._groups.pop(ticket)
            self._ledgers[ticket.source].close(sample.index)
            samples.append(dataclasses.replace(sample, rejection=EXPIRED) if ticket in expired else sample)
            if work := self._works.pop(ticket, None):  # It has expired in flight.
                work.cancel()
        ledgers = {name: ledger.state() for name, ledger in self._ledgers.items()}
        state = {"ledgers": ledgers, "mixer": self._mixer.state()}
        if not self._apart:
            self._active.stop()
        self._ended = last
        self._dispatch()
        return Collected(samples, taken.short, dict(taken.metrics), state)

    def _dispatch(self) -> None:
        if self._ended:
            return
        version = self._sampler.engine.version if self._apart else self._mixer.version
        due = self._mixer.dispatch(self._active.seconds, version)
        tickets = sorted(due, key=lambda ticket: ticket.source)
        for name, own in itertools.groupby(tickets, lambda ticket: ticket.source):
            alone, together = self._sampler.sources[name].config.groups_run_alone, list(own)
            for lot in ([ticket] for ticket in together) if alone else [together]:
                self._start(name, lot)

    def _start(self, name: str, tickets: list[Ticket]) -> None:
        places = [self._ledgers[name].take() for _ in tickets]
        prompts = [(position, self._prompts[name][row]) for position, row in places]
        lot = dataclasses.replace(self._make_lot(name, prompts, tickets[0].version), lane=tickets[0].rank)
        self._works |= dict.fromkeys(tickets, self._sampler.aside.spawn(self._roll_out(lot, tickets)))
        for ticket, (position, prompt) in zip(tickets, prompts, strict=True):
            self._groups[ticket] = Sample(position, prompt.task, "", (), source=name, version=ticket.version)

    async def _roll_out(self, lot: Lot, tickets: list[Ticket]) -> None:
        try:
            for ticket, sample in zip(tickets, await self._pool.run(lot, lambda: None), strict=True):
                sample = self._accept(dataclasses.replace(sample, version=ticket.version))
                self._groups[ticket] = sample
                self._works.pop(ticket, None)
                tokens = sum(sequence.tokens for sequence in sample.sequences) / lot.n
                outcome = Outcome(sample.rejection is None, tokens, sample.environment_share)
                self._mixer.finish(ticket, outcome, self._active.seconds)
            self._dispatch()
        except Exception as error:
            self._error, self._ended = self._error or error, True
        self._changed.set()
