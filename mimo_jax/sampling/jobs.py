"""The host's record of a request under way. It outlives the KV, so a job can pause and go on."""

import dataclasses
import functools
from typing import Any, Literal, Self

import jax
import numpy as np
from jaxtyping import Int, UInt8

from mimo_jax.model.moe import NO_ROUTE
from mimo_jax.rl.media import identities
from mimo_jax.rl.types import CandidateSets, Context, Segment
from mimo_jax.sampling.pool import Page
from mimo_jax.sampling.requests import Request, Update
from mimo_jax.sampling.slots import Alternatives, Emitted, Slots

_DENSE_SHARE = 0.9  # If a larger share of the bitmaps' bytes is not zero, all bytes are unpacked.


def _set_bits(bitmap: UInt8[np.ndarray, "bytes"]) -> Int[np.ndarray, "bits"]:
    return np.flatnonzero(np.unpackbits(bitmap, bitorder="little").view(bool))


def from_bitmaps(bitmaps: UInt8[np.ndarray, "tokens bytes"]) -> CandidateSets:
    """Unpacks only the bytes in use, of all tokens at once, since NumPy searches a sparse mask slowly."""
    tokens, width = bitmaps.shape
    used = np.flatnonzero(bitmaps != 0)
    if len(used) > _DENSE_SHARE * bitmaps.size:
        sets = [_set_bits(bitmap) for bitmap in bitmaps]
        return CandidateSets.from_sizes(np.concatenate(sets, dtype=np.int32), np.array([*map(len, sets)]))
    bits = _set_bits(bitmaps.take(used))
    first_ids = (used % width * 8).astype(np.int32)
    ids = first_ids.take(bits >> 3) + (bits & 7).astype(np.int32)
    return CandidateSets(ids, bits.searchsorted(8 * used.searchsorted(width * np.arange(tokens + 1))))


@dataclasses.dataclass(eq=False)
class Job:
    """Members of a request that have the same tokens so far: several during prefill, and then just one."""

    ticket: int
    request: Request
    members: range
    given: Int[np.ndarray, "tokens"]  # The history and the prompt.
    routes: list[np.ndarray]  # The expert routes of the tokens fed so far, in pieces.
    ticks: list[Segment] = dataclasses.field(default_factory=list)  # What each tick generated.
    generated: int = 0
    pages: list[Page] = dataclasses.field(default_factory=list)
    cached: int = 0  # Tokens whose KV is in `pages`.
    reused: int = 0  # How many tokens of `given` came from the Context Cache and were never prefilled.
    old_routes: bool = False  # Whether some of `routes` may have been chosen by earlier weights.

    @classmethod
    def of(cls, ticket: int, request: Request, members: range) -> Self:
        routes = request.history.routes if request.history and request.replay else None
        given = request.tokens.astype(np.int32)
        known = [] if routes is None else [routes[:-1]]
        return cls(ticket, request, members, given, known, reused=len(given), old_routes=bool(known))

    @property
    def seniority(self) -> tuple[int, int]:
        """The job with the smallest value starts first, and is paused last."""
        return self.ticket, self.members[0]

    @property
    def length(self) -> int:
        return len(self.given) + self.generated

    @property
    def budget(self) -> int:
        return self.request.sampling.max_new_tokens - self.generated

    @property
    def prefilled(self) -> bool:
        """Whether all but the last token are cached. That one is the anchor, which decoding feeds."""
        return self.cached == self.length - 1

    @property
    def tokens(self) -> Int[np.ndarray, "tokens"]:
        return (
            np.concatenate([self.given, *(tick.tokens for tick in self.ticks)]) if self.ticks else self.given
        )

    @property
    def identities(self) -> Int[np.ndarray, "tokens"]:
        """The key in the Context Cache: the tokens, with media placeholders told apart by their content."""
        if not self.ticks:
            return self._given_identities
        return np.concatenate([self._given_identities, *(tick.tokens for tick in self.ticks)])

    @functools.cached_property
    def _given_identities(self) -> Int[np.ndarray, "tokens"]:
        """Cached, because a job that waits for room is looked up at every tick."""
        return identities(self.given, self.request.insets).astype(np.int64)

    @property
    def known_routes(self) -> np.ndarray | None:
        if len(self.routes) > 1:
            self.routes = [np.concatenate(self.routes)]
        return self.routes[0] if self.routes else None

    @functools.cached_property
    def _key(self) -> np.ndarray:
        return self.request.key(self.members[0])

    def in_common(self, other: Self) -> int:
        """How many of their first given tokens are the same."""
        length = min(len(self.given), len(other.given))
        differs = self._given_identities[:length] != other._given_identities[:length]
        return int(first) if differs[first := differs.argmax()] else length

    def split(self) -> Self:
        """Removes the first of several members, and returns it as a job of its own."""
        first, self.members = self.members[:1], self.members[1:]
        return dataclasses.replace(self, members=first, routes=list(self.routes), ticks=[], pages=[])

    def replayed(self, start: int, stop: int) -> list[np.ndarray]:
        """The recorded routes of these tokens, as far as there are any, in pieces."""
        pieces, offset = [], 0
        for piece in self.routes:
            if offset < stop and start < offset + len(piece):
                pieces.append(piece[max(start - offset, 0) : stop - offset])
            offset += len(piece)
        return pieces

    def describe(self, slots: Slots, place: int, vocabulary: int) -> None:
        """Writes this job's inputs for a tick into row `place` of `slots`."""
        request, sampling = self.request, self.request.sampling
        slots.anchors[place] = (self.ticks[-1].tokens if self.ticks else self.given)[-1]
        slots.cursor.lengths[place], slots.budgets[place] = self.cached, self.budget
        slots.cursor.pages[place, : len(self.pages)] = [page.row for page in self.pages]
        slots.keys[place] = self._key
        slots.filters.temperature[place], slots.filters.top_p[place] = sampling.temperature, sampling.top_p
        slots.filters.top_k[place] = min(sampling.top_k, vocabulary)
        slots.wants_candidates[place] = request.replay and sampling.filtered
        slots.wants_alternatives[place] = request.alternatives > 0

    def record(self, emitted: Emitted, place: int, version: int, stop_tokens: tuple[int, ...]) -> Update:
        """Appends what the slot at `place` emitted in a tick, and returns the update for the caller."""
        request, real = self.request, np.arange(emitted.tokens.shape[2]) < emitted.counts[:, place, None]

        def own(x: Any) -> Any:
            return x[:, place][real]

        tokens, logprobs, entropy = own(emitted.tokens), own(emitted.logprobs), own(emitted.entropy)
        sets = from_bitmaps(own(emitted.candidates)) if request.replay and request.sampling.filtered else None
        self.ticks.append(Segment(tokens, True, logprobs, entropy, np.full_like(tokens, version), sets))
        self.generated, self.cached = self.generated + len(tokens), self.cached + len(tokens)
        if request.replay and emitted.routes is not None:
            self.routes.append(own(emitted.routes))
        alternatives: Alternatives | None = None
        if request.alternatives:
            alternatives = jax.tree.map(lambda x: own(x)[:, : request.alternatives], emitted.alternatives)
        stopped = tokens[-1] in stop_tokens
        context = self._context("stop" if stopped else "length") if stopped or not self.budget else None
        return Update(self.ticket, self.members[0], tokens, logprobs, alternatives, self.reused, context)

    def _context(self, finish: Literal["stop", "length"]) -> Context:
        records = [(tick.tokens, tick.logprobs, tick.entropy, tick.versions) for tick in self.ticks]
        tokens, logprobs, entropy, versions = map(np.concatenate, zip(*records, strict=True))
        sets = [tick.candidates for tick in self.ticks if tick.candidates]
        routes = None
        if self.routes:
            routes = np.concatenate([*self.routes, np.full_like(self.routes[-1][:1], NO_ROUTE)])
        history = self.request.history.segments if self.request.history else ()
        given = Segment(np.asarray(self.request.prompt, np.int32), media=self.request.media)
        prompt = (given,) if len(given.tokens) else ()
        candidates = CandidateSets.join(sets) if sets else None
        completion = Segment(tokens, True, logprobs, entropy, versions, candidates, finish)
        return Context((*history, *prompt, completion), routes)
