"""The engine's schedule, on a NumPy replica whose "KV" is the tokens themselves, so that any page or ring
that is stale, overwritten or not yet landed changes what is generated."""

import dataclasses
import zlib

import numpy as np
import pytest
from support.models import MIMO

from mimo_jax.model.execution import Execution
from mimo_jax.rl.media import Inset, Item, Media
from mimo_jax.sampling.capacity import Capacity
from mimo_jax.sampling.engine import Engine
from mimo_jax.sampling.jobs import Job
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.sampling.slots import TICK_STEPS, Emitted
from mimo_jax.sampling.state import Spec

STOP, PAGE = 0, 4
SPEC = Spec(dataclasses.replace(MIMO, layers=("global_dense", "window_dense")), Execution(), (STOP,))
CAPACITY = Capacity(
    lanes=1,
    widths=(8,),
    prompt_rows=2,
    pages=1000,
    chunk=8,
    max_tokens=400,
    page_size=PAGE,
    host_bytes=10_000,
    page_bytes=1,
    ring_bytes=1,
)


def digest(*parts):
    return zlib.crc32(np.concatenate(parts).astype(np.int64).tobytes())


def expected(request, member):
    tokens, new = list(request.tokens), []
    while len(new) < request.sampling.max_new_tokens and STOP not in new:
        new.append(digest(tokens + new, request.key(member)) % 30)
    return new


class Replica:
    def __init__(self, capacity, block=1):
        self.spec, self.capacity = dataclasses.replace(SPEC, block=block), capacity
        self.host, self.arriving, self.calls = {}, [], []
        self.scramble()

    def encode(self, inputs):
        raise AssertionError("these requests have no media")

    def scramble(self):
        lanes, capacity = self.capacity.lanes, self.capacity
        self.caches = {
            "pages": np.full((lanes, capacity.pages, PAGE), -1),
            "slots": np.full((lanes, capacity.slots), -1),
            "prompts": np.full((lanes, capacity.prompt_rows), -1),
        }

    def feed(self, rings, place, cursor, new):
        """Appends to a row, and returns all its tokens."""
        lane, row = divmod(place, len(cursor.lengths) // self.capacity.lanes)
        length, table, pool = cursor.lengths[place], cursor.pages[place], self.caches["pages"][lane]
        if length and self.capacity.ring_bytes:
            assert self.caches[rings][lane, row] == digest(pool[table].ravel()[:length])
        positions = length + np.arange(len(new))
        pool[table[positions // PAGE], positions % PAGE] = new
        cursor.lengths[place] += len(new)
        tokens = pool[table].ravel()[: length + len(new)]
        self.caches[rings][lane, row] = digest(tokens)
        return tokens

    def prefill(self, chunk):
        self.calls.append("prefill")
        for place in np.flatnonzero(chunk.counts):
            self.feed("prompts", place, chunk.cursor, chunk.tokens[place, : chunk.counts[place]])

    def fork(self, rows, sources, targets):
        before = self.caches["pages"].copy()
        for place in np.flatnonzero(rows >= 0):
            lane, slot = divmod(place, self.capacity.slots)
            self.caches["slots"][lane, slot] = self.caches["prompts"][lane, rows[place]]
            if targets[place] < self.capacity.pages:
                self.caches["pages"][lane, targets[place]] = before[lane, sources[place]]

    def move(self, rows):
        rings, rows = self.caches["slots"], rows.reshape(self.capacity.lanes, -1)
        self.caches["slots"] = np.where(rows >= 0, np.take_along_axis(rings, rows, axis=1), rings)

    def decode(self, slots, block, steps, min_live):
        self.calls.append(("decode", len(slots.budgets), bool(self.arriving)))
        counts = np.zeros((TICK_STEPS, len(slots.budgets)), int)
        tokens = np.zeros((*counts.shape, block), np.int32)
        for step in range(steps):
            if np.count_nonzero(slots.budgets) < min_live:
                break
            for place in np.flatnonzero(slots.budgets):
                while slots.budgets[place] and counts[step, place] < block:
                    seen = self.feed("slots", place, slots.cursor, [slots.anchors[place]])
                    token = digest(seen, slots.keys[place]) % 30
                    slots.anchors[place] = tokens[step, place, counts[step, place]] = token
                    slots.budgets[place] = 0 if token == STOP else slots.budgets[place] - 1
                    counts[step, place] += 1
        return Emitted(counts, tokens, np.zeros(tokens.shape), np.zeros(tokens.shape), None, None, None)

    def transfer(self, transfers):
        if transfers.reset:
            self.host, self.arriving = {}, []
        for cache, lane, row, key in transfers.saves:
            self.calls.append(("save", cache))
            self.host[key] = self.caches[cache][lane, row].copy()
        self.arriving += [(copy, self.host[copy.key]) for copy in transfers.loads]
        for key in transfers.discards:
            del self.host[key]

    def land(self):
        for (cache, lane, row, _), value in self.arriving:
            self.caches[cache][lane, row] = value
        self.arriving = []


def engine_with(block=1, **capacity):
    return Engine(Replica(dataclasses.replace(CAPACITY, **capacity), block))


def unstoppable(prompt, count, **options):
    """A request whose first member meets no stop token."""
    requests = (Request(prompt, Sampling(count), seed=(seed,), **options) for seed in range(10_000))
    return next(request for request in requests if STOP not in expected(request, 0))


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_requests_gets_its_own_tokens_and_leaks_nothing(seed):
    rng, alike = np.random.default_rng(seed), seed >= 40  # Without rings, prompts share their beginnings.
    engine = engine_with(
        ring_bytes=int(not alike),
        block=rng.choice([1, 3]),
        lanes=rng.choice([1, 2]),
        widths=[(5,), (1, 2, 6)][rng.integers(2)],
        prompt_rows=rng.integers(1, 4),
        max_tokens=100,
        pages=rng.choice([26, 30, 60]),
        host_bytes=rng.choice([0, 30, 1000]),
    )
    open_, ended, streamed, submitted = {}, [], {}, 0
    for _ in range(5000):
        while submitted < 40 and rng.random() < 0.5:
            history = (
                ended[-rng.integers(1, min(len(ended), 4) + 1)] if ended and rng.random() < 0.7 else None
            )
            history = history if history and len(history.tokens) < 60 else None
            prompt = rng.integers(1, 30, rng.integers(history is None, 12 if history else 50))
            sampling, n = Sampling(int(rng.integers(1, 28))), int(rng.choice([1, 1, 2, 7]))
            keep = rng.random() < 0.8
            if alike and rng.random() < 0.8:
                prompt, history, keep = np.r_[np.arange(1, rng.integers(2, 30)), prompt[:3]], None, False
            request = Request(prompt, sampling, n, (submitted,), history=history, keep=keep)
            ticket, submitted = engine.submit(request), submitted + 1
            open_ |= {(ticket, member): request for member in range(n)}
        if open_ and rng.random() < 0.05:
            ticket, member = list(open_)[rng.integers(len(open_))]
            member = member if (ticket, member) in streamed else None
            engine.cancel(ticket, member)
            open_ = {key: x for key, x in open_.items() if key[0] != ticket or member not in (None, key[1])}
        if rng.random() < 0.02:
            engine.replica.scramble()
            engine.restart(engine.version + 1)
        for update in engine.tick(int(rng.choice([1, 4, 16]))):
            key = update.ticket, update.member
            assert key in open_
            streamed.setdefault(key, []).extend(update.tokens)
            if update.context:
                request = open_.pop(key)
                assert streamed[key] == expected(request, update.member)
                assert update.context.tokens.tolist() == [*request.tokens, *streamed[key]]
                ended.append(update.context)
        assert engine.usage.waiting + engine.usage.running == len(open_)
        assert engine.usage.host_bytes <= engine.capacity.host_bytes
        if submitted == 40 and not engine.busy:
            break
    assert submitted == 40 and engine.usage[:3] == (0, 0, 0)
    assert len(engine.replica.host) <= engine.usage.host_bytes


def test_pages_follow_the_tokens_held_and_a_group_shares_its_prompt():
    engine = engine_with()
    engine.submit(Request(np.arange(1, 42), Sampling(300), n=8, seed=(1,)))
    live = sum(update.context is None for update in engine.tick(2))
    assert live > 4 and engine.usage.pages == 10 + live


def test_prompts_have_nothing_in_common_from_where_their_media_differ():
    def job(digest):
        inset = Inset(5, Item(Media("image", digest * 64), 0, (2, 4), 8))
        return Job.of(0, Request(np.ones(20, int), Sampling(1), media=(inset,)), range(1))

    assert [job("a").in_common(job(digest)) for digest in "ab"] == [20, 5]


def test_a_long_prompt_is_prefilled_beside_a_running_sequence():
    engine = engine_with()
    engine.submit(unstoppable([1], 60))
    engine.tick(1)
    engine.submit(Request(np.ones(200, int), Sampling(1)))
    for _ in range(12):
        engine.replica.calls.clear()
        (update,) = engine.tick()
        assert engine.replica.calls.count("prefill") == 2 and len(update.tokens) == 4


def test_a_dialogue_comes_back_from_the_host_while_others_decode_and_each_page_leaves_once():
    engine, history = engine_with(max_tokens=80, pages=22), None
    for turn in range(3):
        ((history,),) = engine.generate([unstoppable([1] * 9, 4, history=history, keep=True)])
        list(engine.generate([unstoppable([2] * 78, 2)]))  # Takes all but two pages.
        assert engine.replica.calls.count(("save", "pages")) <= (len(history.tokens) - 1) // PAGE + turn + 1
    engine.submit(unstoppable([3], 20))
    engine.tick(1)
    before, ticket = engine.prefilled, engine.submit(Request([1], Sampling(1), history=history))
    assert [len(update.tokens) for update in engine.tick()] == [4]
    assert engine.replica.calls[-1] == ("decode", 8, True)
    (cached,) = (update.cached for update in engine.tick() if update.ticket == ticket)
    assert cached == len(history.tokens) - 1 and engine.prefilled == before + 1


def test_a_prompt_that_paused_does_not_count_its_own_prefill_as_cached():
    engine = engine_with(max_tokens=80, pages=26)
    engine.submit(unstoppable([1], 60))
    engine.tick(1)
    ticket, updates = engine.submit(Request(np.full(78, 2), Sampling(1))), []
    while engine.busy:
        updates += engine.tick()
    assert ("save", "prompts") in engine.replica.calls and engine.prefilled == 77
    assert [update.cached for update in updates if update.ticket == ticket] == [0]


def test_the_batch_narrows_as_sequences_end():
    engine = engine_with(widths=(1, 2, 8))
    list(engine.generate([unstoppable([1], count) for count in (3, 3, 20, 3, 40)]))
    assert [call[1] for call in engine.replica.calls if call[0] == "decode"] == [8, 2, 1]
