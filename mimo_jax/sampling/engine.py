"""The slot engine: keeps a fixed batch of sequences decoding, and refills slots as they end.

Prompts are prefilled once, a few at a time, into rows of their own. From there each member of a group
forks into a free slot, sharing the prompt's full pages. The engine advances in ticks, and the host
decides everything between them, so equal requests always launch the same programs in the same order.
"""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from mimo_jax import mesh as mesh_lib
from mimo_jax.errors import UserError
from mimo_jax.model.cache import PAGE_SIZE, Cursor
from mimo_jax.rl.types import Context
from mimo_jax.sampling import programs
from mimo_jax.sampling.filters import Filters
from mimo_jax.sampling.programs import Emitted, Slots, Spec, State, Weights
from mimo_jax.sampling.requests import Request, Running, from_bitmaps
from mimo_jax.shapes import ceil_div, round_up

_PREFILL_TOKENS = 256  # For each device and call: enough to keep its matrix units busy.
_MAX_CHUNK = 512
_MIN_ROWS = 2  # XLA's CPU back end multiplies a single row ten times slower than two.


@dataclasses.dataclass
class _Prompt:
    """A prefilled prompt whose members have not all started."""

    ticket: int
    request: Request
    row: int
    pages: list[int]
    routes: list[np.ndarray] = dataclasses.field(default_factory=list)
    started: int = 0


class _PagePool:
    """Counts who holds each page."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = np.zeros(size, np.int32)

    def take(self, count: int) -> list[int]:
        pages = np.flatnonzero(self._holders == 0)[:count].tolist()
        assert len(pages) == count, "the pool has room for every row at its longest"
        return self.share(pages)

    def share(self, pages: list[int]) -> list[int]:
        self._holders[pages] += 1
        return pages

    def release(self, pages: list[int]) -> None:
        self._holders[pages] -= 1


class Engine:
    """Samples from the weights last given to `load`.

    Args:
      spec: The model, and how it runs.
      slots: Sequences decoded at once; rounded up to what the mesh divides.
      max_prompt_tokens: The longest prompt to come.
      max_new_tokens: The longest completion to come.
    """

    def __init__(self, spec: Spec, slots: int, max_prompt_tokens: int, max_new_tokens: int) -> None:
        self.spec = spec
        devices = spec.execution.shards("batch")
        self._max_tokens = max_prompt_tokens + max_new_tokens
        self._chunk = min(round_up(max_prompt_tokens, 8), _MAX_CHUNK if spec.execution.pallas else 64)
        self._prompt_rows = round_up(min(slots, ceil_div(_PREFILL_TOKENS * devices, self._chunk)), devices)
        count = round_up(max(slots, _MIN_ROWS), devices)
        self._table_width = ceil_div(self._max_tokens, PAGE_SIZE)
        self._pool = _PagePool((count + self._prompt_rows) * self._table_width)
        self._running: list[Running | None] = [None] * count
        self._slots = Slots(
            anchors=np.zeros(count, np.int32),
            cursor=Cursor(np.zeros(count, np.int32), np.zeros((count, self._table_width), np.int32)),
            budgets=np.zeros(count, np.int32),
            keys=np.zeros((count, 2), np.uint32),
            filters=Filters(
                np.ones(count, np.float32), np.zeros(count, np.int32), np.ones(count, np.float32)
            ),
        )
        self._waiting: collections.deque[tuple[int, Request]] = collections.deque()
        self._prompts: collections.deque[_Prompt] = collections.deque()
        self._tickets = 0
        self._weights: Weights | None = None
        self._version = 0
        self._state: State | None = None
        self._prompt_rings: Any = None
        self.steps = 0  # Decode steps, counted for each live slot; with `emitted`, the accepted length.
        self.emitted = 0

    def load(self, weights: Weights | None, version: int = 0) -> None:
        """Swaps the weights; None lets go of them. `version` is recorded with each token."""
        assert not self.busy, "the caches hold keys and values of the earlier weights"
        self._weights, self._version = weights, version
        if weights is not None and self._state is None:
            self._allocate(weights.backbone["embedding"].dtype)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._prompts or any(self._running))

    def submit(self, request: Request) -> int:
        """Queues a request, and returns the ticket under which `tick` reports its members."""
        self._check(request)
        self._tickets += 1
        self._waiting.append((self._tickets, request))
        return self._tickets

    def tick(self) -> list[tuple[int, int, Context]]:
        """Fills free slots and decodes a while; returns (ticket, member, context) for each that ended."""
        self._admit()
        live = sum(running is not None for running in self._running)
        # While others wait, come back as soon as an eighth of the slots can be refilled.
        min_live = live - ceil_div(live, 8) + 1 if self._waiting or self._prompts else 1
        self._state, after, emitted = programs.decode(
            self.spec, self._weights, self._state, self._slots, np.int32(min_live)
        )
        self._slots = jax.tree.map(np.array, after)
        self._record(jax.device_get(emitted))
        ended = []
        for slot, running in enumerate(self._running):
            if running is not None and self._slots.budgets[slot] == 0:
                ended.append((running.ticket, running.member, running.finish(self.spec.stop_tokens)))
                self._pool.release(running.pages)
                self._running[slot] = None
        return ended

    def generate(self, requests: Iterable[Request]) -> Iterator[list[Context]]:
        """Each request's completions, in the order of the requests."""
        requests = list(requests)
        for request in requests:  # Before any is queued, so that a refusal leaves no work behind.
            self._check(request)
        groups: dict[int, list[Any]] = {self.submit(request): [None] * request.n for request in requests}
        for ticket in list(groups):
            while any(context is None for context in groups[ticket]):
                for owner, member, context in self.tick():
                    groups[owner][member] = context
            yield groups.pop(ticket)

    def _check(self, request: Request) -> None:
        length, vocabulary = len(request.prompt), self.spec.model.vocab_size
        if not 0 < length <= self._max_tokens - request.sampling.max_new_tokens:
            raise ValueError(f"a prompt of {length} tokens and its completion do not fit this engine")
        if request.n < 1 or np.min(request.prompt) < 0 or np.max(request.prompt) >= vocabulary:
            raise ValueError(f"a request needs n ≥ 1 and token ids below {vocabulary}")

    def _allocate(self, dtype: Any) -> None:
        spec, mesh = self.spec, self.spec.execution.mesh

        def empty() -> tuple[Any, ...]:
            rings = (programs.empty_rings(spec, rows, self._max_tokens, dtype) for rows in sizes)
            return programs.empty_pages(spec, self._pool.size, dtype), *rings

        sizes = (len(self._running), self._prompt_rows)
        layouts = None
        if mesh is not None:
            layouts = (mesh_lib.sharding(mesh), *[mesh_lib.sharding(mesh, None, "batch")] * 2)
        pages, rings, self._prompt_rings = jax.jit(empty, out_shardings=layouts)()
        self._state = State(pages, rings)

    def _admit(self) -> None:
        free = collections.deque(slot for slot, running in enumerate(self._running) if running is None)
        while free and (self._prompts or self._waiting):
            if not self._prompts:
                self._prefill()
            rows = np.full(len(self._running), -1, np.int32)
            copies = np.full((2, len(self._running)), self._pool.size, np.int32)  # Out of bounds: no copy.
            spent = []
            while free and self._prompts:
                slot, prompt = free.popleft(), self._prompts[0]
                rows[slot], copies[:, slot] = prompt.row, self._start(slot, prompt)
                if prompt.started == prompt.request.n:
                    spent += self._prompts.popleft().pages
            self._state = programs.fork(self.spec, self._state, self._prompt_rings, rows, *copies)
            self._pool.release(spent)

    def _prefill(self) -> None:
        """Prefills the next few prompts, all but their last token: that is the first anchor."""
        assert self._state is not None
        lengths = np.zeros(self._prompt_rows, np.int32)
        tokens = np.zeros((self._prompt_rows, round_up(self._max_tokens, self._chunk)), np.int32)
        table = np.zeros((self._prompt_rows, self._table_width), np.int32)
        for row in range(min(self._prompt_rows, len(self._waiting))):
            ticket, request = self._waiting.popleft()
            lengths[row] = length = len(request.prompt) - 1
            tokens[row, :length] = request.prompt[:-1]
            pages = self._pool.take(length // PAGE_SIZE + 1)
            table[row, : len(pages)] = pages
            self._prompts.append(_Prompt(ticket, request, row, pages))

        state = State(self._state.pages, self._prompt_rings)
        for start in range(0, max(lengths.max(), 1), self._chunk):
            counts = np.clip(lengths - start, 0, self._chunk)
            cursor = Cursor(np.minimum(lengths, start), table)
            chunk = tokens[:, start : start + self._chunk]
            state, routes = programs.prefill(self.spec, self._weights, state, chunk, cursor, counts)
            if routes is not None:
                for prompt in self._prompts:
                    prompt.routes.append(np.asarray(routes)[prompt.row, : counts[prompt.row]])
        self._state, self._prompt_rings = self._state._replace(pages=state.pages), state.rings

    def _start(self, slot: int, prompt: _Prompt) -> tuple[int, int]:
        """Gives the prompt's next member a slot; returns the page to copy, and where to."""
        request, sampling, slots = prompt.request, prompt.request.sampling, self._slots
        shared = self._pool.share(prompt.pages[:-1])
        own = self._pool.take(
            ceil_div(len(request.prompt) + sampling.max_new_tokens, PAGE_SIZE) - len(shared)
        )
        self._running[slot] = Running(
            prompt.ticket,
            prompt.started,
            request,
            shared + own,
            list(prompt.routes) if request.replay else [],
        )
        slots.cursor.pages[slot, : len(shared) + len(own)] = shared + own
        slots.cursor.lengths[slot] = len(request.prompt) - 1
        slots.anchors[slot], slots.budgets[slot] = request.prompt[-1], sampling.max_new_tokens
        slots.keys[slot] = request.key(prompt.started)
        slots.filters.temperature[slot], slots.filters.top_p[slot] = sampling.temperature, sampling.top_p
        slots.filters.top_k[slot] = min(sampling.top_k, self.spec.model.vocab_size)
        prompt.started += 1
        return prompt.pages[-1], own[0]

    def _record(self, emitted: Emitted) -> None:
        real = np.arange(self.spec.block) < emitted.counts[..., None]
        if not np.isfinite(emitted.logprobs[real]).all():
            raise UserError(
                "the model's logits are not finite: its weights are damaged, or training has diverged"
                " (lower optimizer.learning_rate)"
            )
        self.steps += int(np.count_nonzero(emitted.counts))
        self.emitted += int(emitted.counts.sum())
        for slot, running in enumerate(self._running):
            if running is None:
                continue
            kept = real[:, slot]
            tokens, logprobs, entropy = (
                x[:, slot][kept] for x in (emitted.tokens, emitted.logprobs, emitted.entropy)
            )
            running.ticks.append((tokens, logprobs, entropy, np.full_like(tokens, self._version)))
            if not running.request.replay:
                continue
            if running.request.sampling.filtered:
                running.candidates.append(from_bitmaps(emitted.candidates[:, slot][kept]))
            if emitted.routes is not None:
                running.routes.append(emitted.routes[:, slot][kept])
