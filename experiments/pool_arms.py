"""One arm of `experiments.pool`, with its scripted engine and its environment."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import string
import threading
import time
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import mimo_jax
from experiments import harness
from mimo_jax.agents.config import AgentConfig
from mimo_jax.data.packing import BatchShape
from mimo_jax.data.prompts import Prompt
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.envs.registry import EnvConfig
from mimo_jax.losses.policy import policy_examples
from mimo_jax.rl.advantages import group_centered, informative
from mimo_jax.rl.types import ONLY_SOURCE, CandidateSets, Context, Segment, Task
from mimo_jax.rollout.advantages import assign_advantages
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.grading.config import GradingConfig
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.pools.config import PoolConfig
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.rollout.sources import Source
from mimo_jax.sampling.requests import Request, Sampling, Update

GROUP_SIZE, _SLOTS = 8, 8
_ROUTES = (47, 8)  # Flash's expert layers, and the experts of a token.
_CALL = "<tool_call><function=wait></function></tool_call>"
# These get tokens of their own, so that the shortest rollouts can be short.
_WORDS = [
    _CALL,
    "Tools:\nwait(): Waits.\nCall one like this:\n",
    "<result>ok</result>",
    "<parameter=KEY>VALUE",
] * 2


@dataclasses.dataclass(frozen=True)
class Job:
    backend: str
    rollouts: int
    actors: int
    tokens: int  # Of a rollout.


class Gated(mimo_jax.Environment):
    def __init__(self, *given: Any, gate: str) -> None:
        super().__init__(*given)
        self._gate, self._first = Path(gate), threading.Lock()

    @contextlib.contextmanager
    def start(self, task: Task) -> Iterator[mimo_jax.Episode]:
        def wait() -> str:
            """Waits."""
            with self._first:  # Only one looks.
                while not self._gate.exists():
                    time.sleep(0.05)
            return "ok"

        def grade(answer: str) -> mimo_jax.Verdict:
            return mimo_jax.Verdict(float(answer.startswith("a")), scores={"process": os.getpid()})

        yield mimo_jax.Episode(grade, [mimo_jax.tool(wait)])


class ScriptedEngine:
    """Calls the tool in a first turn, and fills the rollout up in a second.

    Attributes:
      waiting: The rollouts that had had their first turn when the first second turn was asked for.
    """

    usage, version = None, 0

    def __init__(self, job: Job, tokenizer: Tokenizer, gate: Path) -> None:
        self._job, self._tokenizer, self._gate = job, tokenizer, gate
        self.spec = types.SimpleNamespace(stop_tokens=(tokenizer.eos_id,))
        self.capacity = types.SimpleNamespace(max_tokens=2 * job.tokens, lanes=1, slots=_SLOTS)
        self._queue = collections.deque[tuple[int, int, Request]]()
        self._tickets = self._first_turns = self.waiting = 0

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def submit(self, request: Request) -> int:
        self._tickets += 1
        if request.history and not self.waiting:
            self.waiting = self._first_turns
        self._queue.extend((self._tickets, member, request) for member in range(request.n))
        return self._tickets

    def tick(self, steps: int) -> list[Update]:
        updates = [self._reply(*self._queue.popleft()) for _ in range(min(_SLOTS, len(self._queue)))]
        if self._first_turns == self._job.rollouts:
            self._gate.touch()
        return updates

    def _reply(self, ticket: int, member: int, request: Request) -> Update:
        rng, history, given = np.random.default_rng(request.key(member)), request.history, request.tokens
        self._first_turns += history is None
        text = "".join(rng.choice([*"ab"], self._job.tokens - len(given) - 1)) if history else _CALL
        tokens = np.array([*self._tokenizer.encode(text), self._tokenizer.eos_id], np.int32)
        logprobs = -rng.random(len(tokens), np.float32)
        sets = CandidateSets.from_sizes(np.stack([tokens, tokens + 1], 1).ravel(), np.full(len(tokens), 2))
        turn = Segment(tokens, True, logprobs, -logprobs, np.zeros_like(tokens), sets, "stop")
        routes = rng.integers(256, size=(len(given) + len(tokens), *_ROUTES), dtype=np.int16)
        before = (*(history.segments if history else ()), Segment(np.asarray(request.prompt, np.int32)))
        return Update(ticket, member, tokens, logprobs, None, 0, Context((*before, turn), routes))


@contextlib.contextmanager
def peak_memory() -> Iterator[dict[str, float]]:
    """In MB, sampled every 5 ms."""
    peaks, done = {"RssAnon": 0.0, "VmRSS": 0.0}, threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            status = Path("/proc/self/status").read_text()
            for name, kibibytes in re.findall(r"(RssAnon|VmRSS):\s+(\d+)", status):
                peaks[name] = max(peaks[name], int(kibibytes) * 1024 / 1e6)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peaks
    finally:
        done.set()


def run_arm(name: str, fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    job, gate, tokenizer = Job(**fields), folder / "gate", Tokenizer.characters(string.printable, 99, _WORDS)
    agent = AgentConfig(harnesses=("silent+xml",), concurrency=job.rollouts)
    env = EnvConfig("experiments.pool_arms:Gated", {"gate": str(gate)})
    sources = {ONLY_SOURCE: Source(ONLY_SOURCE, SourceConfig(env=env, agent=agent))}
    task = Task(({"role": "user", "content": "Go"},), None, {}, "row")
    prompts = [(index, Prompt(task, np.zeros(0))) for index in range(job.rollouts // GROUP_SIZE)]
    engine: Any = ScriptedEngine(job, tokenizer, gate)
    pool = PoolConfig(job.backend, actors=job.actors)  # type: ignore[arg-type]
    shape = BatchShape(1, 4096, 4096, tokenizer.vocab_size + 1, False, 4, True, 4)
    with (
        contextlib.closing(GroupSampler(engine, tokenizer, sources, pool)) as sampler,
        peak_memory() as peaks,
    ):
        pool, start = sampler.pool, time.perf_counter()
        samples = sampler([Lot(ONLY_SOURCE, prompts, GROUP_SIZE, Sampling(job.tokens, top_p=0.9), (0,))])
        seconds, digest = time.perf_counter() - start, hashlib.sha256()
        samples = [assign_advantages(each, informative, group_centered, GradingConfig()) for each in samples]
        make = functools.partial(policy_examples, token_weights=np.ones(len(samples)), version=0)
        for array in (
            x
            for batch in pool.examples(make, samples, routes=True).pack(shape)
            for x in jax.tree.leaves(batch)
        ):
            digest.update(np.ascontiguousarray(array))
        payload = pool.call(_payload_bytes, samples)
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    return {
        **fields,
        "at_once": engine.waiting,
        "failed": sum(sequence.failure is not None for sequence in sequences),
        "by_process": sorted(collections.Counter(s.scores.get("env/process") for s in sequences).values()),
        "payload_mb": payload / 1e6,
        "driver_mb": peaks["RssAnon"],
        "driver_with_shared_mb": peaks["VmRSS"],
        "rollout_seconds": seconds,
        "batch_sha256": digest.hexdigest(),
    }


def _payload_bytes(samples: list[Any]) -> int:
    contexts = [context for sample in samples for s in sample.sequences for context in s.contexts]
    turns = [turn for context in contexts for turn in context.generated]
    arrays = [
        x for t in turns for x in (t.logprobs, t.entropy, t.versions, t.candidates.ids, t.candidates.offsets)
    ]
    return sum(x.nbytes for x in arrays) + sum(c.routes.nbytes + c.tokens.nbytes for c in contexts)


if __name__ == "__main__":
    harness.arm_main(run_arm)
