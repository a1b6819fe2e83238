"""The slot engine: keeps a batch of sequences decoding, and refills slots as they end.

Prompts are prefilled a chunk at a time, into rows of their own. From there each member of a group forks
into a free slot of the same lane, sharing the prompt's full pages. So do other prompts that begin alike. The
engine advances in ticks, and decides everything between them; it touches no device. One thread drives it.
"""

import collections
import operator
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mimo_jax import progress
from mimo_jax.errors import Diverged
from mimo_jax.rl.media import within
from mimo_jax.rl.types import Context
from mimo_jax.sampling.context_cache import ContextCache
from mimo_jax.sampling.jobs import Job
from mimo_jax.sampling.lanes import Lane, occupied
from mimo_jax.sampling.media import Embeddings
from mimo_jax.sampling.offload import Mover
from mimo_jax.sampling.pool import PagePool
from mimo_jax.sampling.replica import Chunk, Replica
from mimo_jax.sampling.requests import Request, Sampling, Update, Usage
from mimo_jax.sampling.slots import MAX_ALTERNATIVES, TICK_STEPS, Emitted, Slots
from mimo_jax.sampling.tuning import Tuner
from mimo_jax.sizes import ceil_div

# While a prompt is prefilled, this many of its chunks alternate with this many decode steps of the others.
_CHUNKS_A_TURN, _STEPS_A_TURN = 2, 4


class Counts(NamedTuple):
    """What an engine has decoded. The difference of two readings is what it decoded in between."""

    steps: int = 0  # Decode steps, counted for each live slot. `emitted / steps` is the accepted length.
    emitted: int = 0  # Tokens.
    proposed: int = 0  # Drafts, whether accepted or not.

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(*map(operator.sub, self, earlier))


class Engine:
    """Samples from the weights that `replica` holds. After swapping those, call `restart`.

    With `tune`, each tick uses the draft block that has been fastest, so the tokens depend on timing.
    """

    def __init__(self, replica: Replica, tune: bool = False) -> None:
        self.replica, self.spec, self.capacity = replica, replica.spec, replica.capacity
        self.version = 0  # The policy version of the weights, which is recorded with each token.
        self.counts = Counts()
        self.prefilled = 0  # Tokens.
        self._tuner = Tuner(self.spec.block) if tune and self.spec.block > 1 else None
        self._warm: set[tuple[int, int]] = set()
        self._tickets = 0
        self.clear()

    def clear(self) -> None:
        """Drops every request under way, and every cached context."""
        capacity, stride = self.capacity, TICK_STEPS * self.spec.block
        self._mover, self._embeddings = Mover(), Embeddings(self.spec)
        pools = [PagePool(lane, capacity.pages, self._mover) for lane in range(capacity.lanes)]
        self._cache = ContextCache(capacity, self.spec.model.moe_layers > 0, pools, self._mover)
        self._lanes = [
            Lane(i, capacity, stride, pool, self._cache, self._mover) for i, pool in enumerate(pools)
        ]
        self._waiting: collections.deque[Job] = collections.deque()

    def restart(self, version: int) -> None:
        """Drops all KV after a policy update. Running requests keep their records, and prefill again."""
        jobs = sorted(self._jobs(), key=lambda job: job.seniority)
        self.clear()
        self.version = version
        for job in jobs:
            job.pages, job.cached, job.old_routes = [], 0, bool(job.routes)
            self._waiting.append(job)

    @property
    def busy(self) -> bool:
        return any(self._jobs())

    @property
    def usage(self) -> Usage:
        running, pages = self._live, sum(lane.pool.used for lane in self._lanes)
        waiting = sum(len(job.members) for job in self._jobs()) - running
        return Usage(waiting, running, pages, len(self._cache), self._cache.bytes)

    def submit(self, request: Request) -> int:
        """Queues a request, and returns the ticket under which `tick` reports its members."""
        self._check(request)
        self._tickets += 1
        # A group with more members than a lane has slots is split over lanes, so that none is idle.
        size = request.n if len(self._lanes) == 1 else self.capacity.slots
        for start in range(0, request.n, size):
            self._waiting.append(Job.of(self._tickets, request, range(request.n)[start : start + size]))
        return self._tickets

    def cancel(self, ticket: int, member: int | None = None) -> None:
        """Drops a request, or one of its members that has begun to generate. Finished ones are ignored."""

        def meant(job: Job) -> bool:
            return job.ticket == ticket and (member is None or list(job.members) == [member])

        self._waiting = collections.deque(job for job in self._waiting if not meant(job))
        for lane in self._lanes:
            lane.waiting = [job for job in lane.waiting if not meant(job)]
            for rings, places in lane.places.items():
                for row, job in occupied(places):
                    if meant(job):
                        lane.vacate(rings, row, keep=False)

    def tick(self, steps: int = TICK_STEPS) -> list[Update]:
        """Fills free slots, and decodes for up to `steps` steps."""
        if not self._fill_slots():
            steps = min(steps, _STEPS_A_TURN)
        updates = self._decode(min(steps, TICK_STEPS)) if self._live else []
        self._land()
        return updates

    def generate(self, requests: Iterable[Request]) -> Iterator[list[Context]]:
        """Each request's completions, in the order of the requests."""
        requests = list(requests)
        for request in requests:  # Before any is queued, so that a refusal leaves no work behind.
            self._check(request)
        groups: dict[int, list[Any]] = {self.submit(request): [None] * request.n for request in requests}
        try:
            for ticket in list(groups):
                while any(context is None for context in groups[ticket]):
                    for update in self.tick():
                        groups[update.ticket][update.member] = update.context
                yield groups.pop(ticket)
        finally:
            if groups:  # A tick failed, or the caller stopped iterating.
                self.clear()

    def warm_up(self) -> None:
        """Runs each width of batch once, so that later requests do not wait for the compiler.

        Media, sequences that pause, and a tuner's further blocks still compile when they first occur.
        """
        capacity = self.capacity
        counts = dict.fromkeys((1, *(capacity.lanes * width for width in capacity.widths)))
        request = Request([0, 0][: capacity.max_tokens - 1], Sampling(1), replay=False)
        with progress.bar("compile", len(counts), transient=True) as advance:
            for count in counts:
                list(self.generate([request] * count))
                advance()
        self._devices.move(np.full(capacity.lanes * capacity.slots, -1, np.int32))

    def _check(self, request: Request) -> None:
        tokens, vocabulary = request.tokens, self.spec.model.vocab_size
        if not 0 < len(tokens) <= self.capacity.max_tokens - request.sampling.max_new_tokens:
            raise ValueError(f"a prompt of {len(tokens)} tokens and its completion do not fit this engine")
        if request.n < 1 or tokens.min() < 0 or tokens.max() >= vocabulary:
            raise ValueError(f"a request needs n ≥ 1 and token ids below {vocabulary}")
        if any(inset.stop >= len(tokens) for inset in request.insets):
            raise ValueError("a prompt must go on after its last media, since decoding feeds its last token")
        if not 0 <= request.alternatives <= MAX_ALTERNATIVES:
            raise ValueError(f"a request needs from 0 to {MAX_ALTERNATIVES} alternatives")

    def _jobs(self) -> Iterator[Job]:
        yield from self._waiting
        for lane in self._lanes:
            yield from filter(None, (*lane.waiting, *lane.prompts, *lane.running))

    @property
    def _live(self) -> int:
        return sum(lane.live for lane in self._lanes)

    @property
    def _min_live(self) -> int:
        """A tick ends when fewer slots than this are live. If jobs wait, it ends once an eighth are free."""
        queued = self._waiting or any(lane.waiting or any(lane.prompts) for lane in self._lanes)
        return self._live - ceil_div(self._live, 8) + 1 if queued else 1

    @property
    def _devices(self) -> Replica:
        """The replica, after starting pending transfers, whose source the next program may overwrite."""
        if transfers := self._mover.pop():
            self.replica.transfer(transfers)
        return self.replica

    def _land(self) -> None:
        """Finishes the loads from the host's memory."""
        devices = self._devices
        if self._mover.arriving:
            devices.land()
            self._mover.arriving = False
            for lane in self._lanes:
                lane.arriving.clear()

    def _fill_slots(self) -> bool:
        """Returns False if it left work for later, so as not to hold up the sequences that are decoding."""
        decoding = self._live > 0
        chunks = _CHUNKS_A_TURN if decoding else max(self.capacity.slots, _CHUNKS_A_TURN)
        while True:
            self._fork()
            if not any(lane.hungry for lane in self._lanes):
                return not self._mover.arriving
            admitted = self._admit()
            if not decoding:
                self._land()
            if admitted:
                continue
            if not any(lane.hungry and lane.to_prefill for lane in self._lanes):
                return not self._mover.arriving
            if not chunks:
                return False
            self._prefill()
            chunks -= 1

    def _admit(self) -> bool:
        """Gives free prompt rows to waiting jobs: in the lane with their KV, or else the emptiest."""
        admitted = False
        while True:
            for lane in self._lanes:
                while lane.waiting and lane.admit(lane.waiting[0]):
                    del lane.waiting[0]
                    admitted = True
            lanes = [lane for lane in self._lanes if None in lane.prompts and not lane.waiting]
            if not (self._waiting and lanes):
                return admitted
            job = self._waiting[0]
            if idle := self._cache.find(job):
                self._lanes[idle.lane].wait(job)
            elif job.request.lane is not None:
                self._lanes[job.request.lane].wait(job)
            elif any(lane.admit(job) for lane in sorted(lanes, key=lambda lane: -lane.spare)):
                admitted = True
            else:
                return admitted
            self._waiting.popleft()

    def _prefill(self) -> None:
        """Prefills one chunk of each prompt, replaying the expert routes that were recorded for it."""
        work = [(lane.number, row, job) for lane in self._lanes for row, job in lane.to_prefill]
        narrow = len(self.capacity.widths) > 1 and not any(row for _, row, _ in work)
        rows = 1 if narrow else self.capacity.prompt_rows
        chunk, replayed, media = Chunk.empty(self.spec, self.capacity, rows), {}, {}
        for lane, row, job in work:
            place, tokens = lane * rows + row, job.tokens[job.cached : -1][: self.capacity.chunk]
            chunk.tokens[place, : len(tokens)], chunk.counts[place] = tokens, len(tokens)
            chunk.cursor.lengths[place] = job.cached
            chunk.cursor.pages[place, : len(job.pages)] = [page.row for page in job.pages]
            pieces = job.replayed(job.cached, job.cached + len(tokens))
            replayed[place] = sum(map(len, pieces))
            if pieces and chunk.replay is not None:
                chunk.replay[place, : replayed[place]] = np.concatenate(pieces)
            media[place] = within(job.request.insets, job.cached, job.cached + len(tokens))
        devices = self._devices
        embedded = self._embeddings.of_chunk(media, chunk.counts, self.capacity.chunk, devices.encode)
        routes = devices.prefill(chunk._replace(media=embedded))
        for lane, row, job in work:
            place = lane * rows + row
            count = int(chunk.counts[place])
            job.cached += count
            self.prefilled += count
            if routes is not None and job.request.replay and replayed[place] < count:
                job.routes.append(routes[place, replayed[place] : count].copy())

    def _fork(self) -> None:
        """Starts prefilled members in free slots."""
        width = self.capacity.slots
        rows = np.full(len(self._lanes) * width, -1, np.int32)
        copies = np.full((2, len(rows)), self.capacity.pages, np.int32)  # Out of bounds: no copy.
        for lane in self._lanes:
            for slot, row, copy in lane.start_members():
                rows[lane.number * width + slot] = row
                if copy is not None:
                    copies[:, lane.number * width + slot] = np.array([page.row for page in copy])
        if rows.max() >= 0:
            self._devices.fork(rows, *copies)

    def _narrow(self, width: int) -> None:
        """Moves each lane's sequences into its first `width` slots."""
        rows = np.full((len(self._lanes), self.capacity.slots), -1, np.int32)
        for lane in self._lanes:
            for target, source in lane.compact(width).items():
                rows[lane.number, target] = source
        if rows.max() >= 0:
            self._devices.move(rows.ravel())

    def _decode(self, steps: int) -> list[Update]:
        fullest = max(lane.live for lane in self._lanes)
        width = next(width for width in self.capacity.widths if width >= fullest)
        batch = (width, (self._live - 1).bit_length())  # To the tuner, loads within a factor of 2 are alike.
        block = self.spec.block
        if self._tuner:
            block, steps = self._tuner.choose(batch, steps)
        if any(lane.crowded(steps * block) for lane in self._lanes):
            self._land()
        for lane in self._lanes:
            lane.grow(steps * block)
        self._narrow(width)

        slots = Slots.idle(len(self._lanes) * width, self.capacity.table_width)
        live = [(lane, slot, job) for lane in self._lanes for slot, job in occupied(lane.running)]
        for lane, slot, job in live:
            job.describe(slots, lane.number * width + slot, self.spec.model.vocab_size)
        min_live, devices = self._min_live, self._devices  # Starts transfers, which are not timed.
        start = time.perf_counter()
        emitted = devices.decode(slots, block, steps, min_live)
        # A program's first tick is not timed: it compiles, and its first steps are slow even after that.
        if self._tuner and (width, block) in self._warm:
            self._tuner.record(batch, block, time.perf_counter() - start, np.asarray(emitted.counts))
        self._warm.add((width, block))

        self._count(emitted)
        updates = []
        for lane, slot, job in live:
            updates.append(
                job.record(emitted, lane.number * width + slot, self.version, self.spec.stop_tokens)
            )
            if updates[-1].context is not None:
                lane.vacate("slots", slot, job.request.keep)
        return updates

    def _count(self, emitted: Emitted) -> None:
        real = np.arange(emitted.tokens.shape[2]) < emitted.counts[..., None]
        if not np.isfinite(emitted.logprobs[real]).all():
            raise Diverged(
                "the model's logits are not finite: its weights are damaged, or training has diverged"
                " (lower optimizer.learning_rate)"
            )
        steps, drafts = int(np.count_nonzero(emitted.counts)), emitted.tokens.shape[2] - 1
        gained = Counts(steps, int(emitted.counts.sum()), steps * drafts)
        self.counts = Counts(*map(operator.add, self.counts, gained))
