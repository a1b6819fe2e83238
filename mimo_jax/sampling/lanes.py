"""One lane's schedule: which job holds which prompt row, slot and pages. It touches no device.

Pages are taken as sequences grow. When they run out, the latest requests pause. The pool holds the longest
sequence and one page more, so the earliest request always goes on.
"""

import bisect
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mimo_jax.sampling.capacity import Capacity
from mimo_jax.sampling.context_cache import ContextCache
from mimo_jax.sampling.jobs import Job
from mimo_jax.sampling.offload import Cache, Mover
from mimo_jax.sampling.pool import Page, PagePool

_SENIORITY = operator.attrgetter("seniority")


class Start(NamedTuple):
    """A member starts in `slot` from the prompt in `row`."""

    slot: int
    row: int
    copy: tuple[Page, Page] | None  # The prompt's last page, and the member's own.


class Beginning(NamedTuple):
    """What a prompt can take over from another, in place of prefilling it."""

    pages: list[Page]
    routes: list[np.ndarray]


def occupied(places: list[Job | None]) -> Iterator[tuple[int, Job]]:
    return ((place, job) for place, job in enumerate(places) if job is not None)


class Lane:
    """Rows and pages are numbered within the lane, as its devices see them.

    Attributes:
      waiting: Jobs that must resume in this lane, since their KV may be cached here.
      arriving: Prompts whose KV is on its way from the host.
    """

    def __init__(
        self, number: int, capacity: Capacity, stride: int, pool: PagePool, cache: ContextCache, mover: Mover
    ) -> None:
        """`stride` is the most tokens that a sequence gains in a tick."""
        self.number, self.pool, self._capacity, self._stride = number, pool, capacity, stride
        self._cache, self._mover = cache, mover
        self.waiting: list[Job] = []
        self.prompts: list[Job | None] = [None] * capacity.prompt_rows
        self.running: list[Job | None] = [None] * capacity.slots
        self.places: dict[Cache, list[Job | None]] = {"prompts": self.prompts, "slots": self.running}
        self.arriving: set[Job] = set()

    @property
    def live(self) -> int:
        return len(self.running) - self.running.count(None)

    @property
    def spare(self) -> int:
        """Free slots, less the members in prompt rows."""
        return self.running.count(None) - sum(len(job.members) for job in self.prompts if job)

    @property
    def hungry(self) -> bool:
        """Whether there are more free slots than prefilled members to fill them."""
        return self.running.count(None) > sum(
            len(job.members) for job in self.prompts if job and job.prefilled
        )

    @property
    def to_prefill(self) -> list[tuple[int, Job]]:
        return [
            (row, job) for row, job in occupied(self.prompts) if not (job.prefilled or job in self.arriving)
        ]

    def wait(self, job: Job) -> None:
        bisect.insort(self.waiting, job, key=_SENIORITY)

    def admit(self, job: Job) -> bool:
        """Gives a job a prompt row and its prompt's pages, if there is room."""
        if None not in self.prompts:
            return False
        idle, needed = self._cache.find(job, self.number), self._capacity.pages_for(job.length)
        beginning = Beginning([], []) if idle else self._beginning_of(job)
        in_use = sum(page.users > 0 for page in (idle or beginning).pages)
        if needed - in_use + 1 > self._headroom:  # One more, so that a member can always start.
            return False
        row = self.prompts.index(None)
        if idle is not None:
            self._cache.resume(idle, job, row)
            if self._mover.arriving:
                self.arriving.add(job)
        if not job.generated:  # After a pause, the cache holds the job's own prefill, which is not reuse.
            job.reused = min(job.reused, job.cached)
        if beginning.pages:
            job.pages, job.routes = self.pool.share(beginning.pages), beginning.routes
            job.cached = len(job.pages) * self._capacity.page_size
        job.pages += self.pool.take(needed - len(job.pages))
        self.prompts[row] = job
        return True

    def _beginning_of(self, job: Job) -> Beginning:
        """The most full pages of another prompt under way that this one begins with, as a system prompt's.

        A ring cannot be wound back to where two prompts part. Dialogues are left out, since they arrive in
        any order, and where a prefill starts can change its rounding.
        """
        size, needs_routes = self._capacity.page_size, self._cache.needs_routes(job)
        most = (len(job.given) - 1) // size * size  # The page of the last token will be written to.
        if not most or self._capacity.ring_bytes or job.routes or job.request.keep or job.request.history:
            return Beginning([], [])
        others = {  # Old routes would be handed on from prompt to prompt, and never be chosen anew.
            other.ticket: other
            for other in filter(None, (*self.prompts, *self.running))
            if not (other in self.arriving or other.old_routes) and (other.routes or not needs_routes)
        }
        shared = {other: min(job.in_common(other), other.cached, most) // size for other in others.values()}
        if not any(shared.values()):
            return Beginning([], [])
        best = max(shared, key=shared.__getitem__)
        routes = best.replayed(0, shared[best] * size) if needs_routes else []
        return Beginning(best.pages[: shared[best]], routes)

    def start_members(self) -> list[Start]:
        """Moves prefilled members into free slots."""
        starts: list[Start] = []
        live, headroom = self.live, self._headroom
        for row, prompt in sorted(occupied(self.prompts), key=lambda item: item[1].seniority):
            if not prompt.prefilled or prompt in self.arriving:
                continue
            while self.prompts[row] is not None and live < len(self.running):
                last = len(prompt.members) == 1  # It takes over the prompt's pages. Others copy one.
                headroom -= self._lacking(prompt, self._stride) + (0 if last else 1)
                if live and headroom < 0:
                    return starts
                job, copy = prompt, None
                if last:
                    self.prompts[row] = None
                else:
                    job = prompt.split()
                    job.pages = self.pool.share(prompt.pages[:-1]) + self.pool.take(1)
                    copy = (prompt.pages[-1], job.pages[-1])
                starts.append(Start(self.running.index(None), row, copy))
                self.running[starts[-1].slot], live = job, live + 1
        return starts

    def crowded(self, tokens: int) -> bool:
        return sum(self._lacking(job, tokens) for job in self.running if job) > self.pool.available

    def grow(self, tokens: int) -> None:
        """Gives each sequence pages for `tokens` more, pausing the newest if needed. Finish loads first."""
        while self.crowded(tokens):
            prompts = list(occupied(self.prompts))
            row, job = max(prompts or occupied(self.running), key=lambda item: item[1].seniority)
            self.vacate("prompts" if prompts else "slots", row, keep=True)
            self.wait(job)
        for _, job in occupied(self.running):
            job.pages += self.pool.take(self._lacking(job, tokens))

    def vacate(self, rings: Cache, row: int, keep: bool) -> None:
        job, self.places[rings][row] = self.places[rings][row], None
        assert job is not None
        if keep:
            self._cache.put(job, self.number, rings, row)
        self.pool.release(job.pages)
        job.pages, job.cached = [], 0

    def compact(self, width: int) -> dict[int, int]:
        """Moves all sequences into the first `width` slots; returns where each that moved came from."""
        sources = {}
        for slot, job in occupied(self.running[width:]):
            target = self.running.index(None)
            self.running[target], self.running[width + slot], sources[target] = job, None, width + slot
        return sources

    @property
    def _headroom(self) -> int:
        """The pages that will be left after the next tick."""
        return self.pool.available - sum(self._lacking(job, self._stride) for job in self.running if job)

    def _lacking(self, job: Job, tokens: int) -> int:
        return max(self._capacity.pages_for(job.cached + min(tokens, job.budget)) - len(job.pages), 0)
