"""The Context Cache: the KV of dialogues between turns, and of paused sequences (report, section 6.4).

It is only a cache. Tokens, routes and candidate sets stay with the dialogue, so whatever is evicted, or
outdated by a policy update, can be prefilled again along the same routes.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mimo_jax.sampling.capacity import Capacity
from mimo_jax.sampling.jobs import Job
from mimo_jax.sampling.offload import Cache, Mover
from mimo_jax.sampling.pool import Page, PagePool

_TAIL = 8  # Contexts are indexed by their length and this many of their last tokens.


@dataclasses.dataclass(eq=False)
class Idle:
    """A cached context. Rings and DeltaNet states cannot be rewound, so it is only reused whole."""

    lane: int
    tokens: np.ndarray  # As `Job.identities` gives them.
    routes: np.ndarray | None
    pages: list[Page]
    rings: int | None  # The key of its rings in the host's store.

    def routed_as(self, job: Job) -> bool:
        """Whether its expert routes were recorded, and agree with those that the job already has."""
        if self.routes is None:
            return False
        known = job.known_routes
        return known is None or np.array_equal(self.routes[: len(known)], known[: len(self.routes)])


class ContextCache:
    """Holds idle contexts up to `capacity.host_bytes`, and evicts the least recently used."""

    def __init__(
        self, capacity: Capacity, has_experts: bool, pools: Sequence[PagePool], mover: Mover
    ) -> None:
        self._capacity, self._has_experts, self._pools, self._mover = capacity, has_experts, pools, mover
        self._idle: dict[Idle, None] = {}  # An ordered set.
        self._index: dict[int, dict[bytes, list[Idle]]] = {}  # By length and tail.

    def __len__(self) -> int:
        return len(self._idle)

    @property
    def bytes(self) -> int:
        pages = sum(len(pool.kept) for pool in self._pools)
        return pages * self._capacity.page_bytes + len(self) * self._capacity.ring_bytes

    def put(self, job: Job, lane: int, rings: Cache, row: int) -> None:
        """Keeps what a job has cached. Its rings are in `row` of `rings`."""
        capacity, pages = self._capacity, job.pages[: self._capacity.pages_for(job.cached)]
        if not pages or len(pages) * capacity.page_bytes + capacity.ring_bytes > capacity.host_bytes:
            return
        routes = None if job.known_routes is None else job.known_routes[: job.cached]
        key = self._mover.save(rings, lane, row) if capacity.ring_bytes else None
        idle = Idle(lane, job.identities[: job.cached], routes, pages, key)
        self._pools[lane].keep(pages)
        self._idle[idle] = None
        self._index.setdefault(job.cached, {}).setdefault(idle.tokens[-_TAIL:].tobytes(), []).append(idle)
        while self.bytes > capacity.host_bytes:
            self._remove(next(iter(self._idle)))

    def needs_routes(self, job: Job) -> bool:
        return self._has_experts and job.request.replay

    def find(self, job: Job, lane: int | None = None) -> Idle | None:
        """The longest context that the job's tokens extend."""
        tokens, needs_routes = job.identities, self.needs_routes(job)
        for length in sorted((length for length in self._index if length < len(tokens)), reverse=True):
            for idle in self._index[length].get(tokens[:length][-_TAIL:].tobytes(), ()):
                extends = lane in (None, idle.lane) and np.array_equal(idle.tokens, tokens[:length])
                if extends and (not needs_routes or idle.routed_as(job)):
                    return idle
        return None

    def resume(self, idle: Idle, job: Job, row: int) -> None:
        """Hands a context over to a job that starts in a prompt row of its lane."""
        pool = self._pools[idle.lane]
        job.pages, job.cached = pool.share(idle.pages), len(idle.tokens)
        if job.cached % self._capacity.page_size:
            pool.will_change(job.pages[-1])
        if idle.rings is not None:
            self._mover.load("prompts", idle.lane, row, idle.rings)
        if job.request.replay and idle.routes is not None and sum(map(len, job.routes)) < job.cached:
            job.routes = [idle.routes]
        self._remove(idle)

    def _remove(self, idle: Idle) -> None:
        length, tail = len(idle.tokens), idle.tokens[-_TAIL:].tobytes()
        del self._idle[idle]
        self._index[length][tail].remove(idle)
        if not self._index[length][tail]:
            del self._index[length][tail]
        if not self._index[length]:
            del self._index[length]
        self._pools[idle.lane].forget(idle.pages)
        self._mover.discard(idle.rings)
