"""An engine that says what a script tells it to, so that the Agent Loop runs without a model."""

import contextlib
import functools
import types
from concurrent import futures

import numpy as np
from support.chats import chat_ids, chat_tokenizer

from mimo_jax.agents.config import AgentConfig
from mimo_jax.data.prompts import Prompt
from mimo_jax.data.rows import Row
from mimo_jax.envs.registry import EnvConfig
from mimo_jax.rl.types import ONLY_SOURCE, CandidateSets, Context, Segment, Task
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.rollout.sources import Source
from mimo_jax.sampling.requests import Sampling, Update

STOP = 1
shared_tokenizer = functools.cache(chat_tokenizer)  # Each new one has its chat template probed again.


class ScriptedEngine:
    """`script(text, member)` is given all that stands before a reply, and returns it as text or tokens."""

    usage = None
    version = steps = emitted = 0

    def __init__(self, tokenizer, script, max_tokens):
        self.tokenizer, self.script = tokenizer, script
        self.spec = types.SimpleNamespace(stop_tokens=(STOP,))
        self.capacity = types.SimpleNamespace(max_tokens=max_tokens, lanes=1, slots=4)
        self.requests, self.sampled, self._waiting = [], [], {}

    @property
    def busy(self):
        return bool(self._waiting)

    def submit(self, request):
        self.requests.append(request)
        self._waiting[len(self.requests)] = request
        return len(self.requests)

    def cancel(self, ticket, member=None):
        self._waiting.pop(ticket, None)

    def clear(self):
        self._waiting.clear()

    def tick(self, steps):
        waiting, self._waiting = self._waiting, {}
        return [self._reply(ticket, r, place) for ticket, r in waiting.items() for place in range(r.n)]

    def _reply(self, ticket, request, place):
        reply = self.script(
            self.tokenizer.spell(request.tokens), (request.members or range(request.n))[place]
        )
        reply = self.tokenizer.encode(reply) if isinstance(reply, str) else reply
        tokens = np.array([*reply, STOP][: request.sampling.max_new_tokens], np.int32)
        self.sampled.append(tokens.tolist())
        logprobs, sets = -tokens.astype(np.float32), CandidateSets.from_sizes(tokens, np.ones_like(tokens))
        finish, versions = "stop" if tokens[-1] == STOP else "length", np.full_like(tokens, self.version)
        turn = Segment(tokens, True, logprobs, -logprobs, versions, sets, finish)
        history = request.history.segments if request.history else ()
        routes = np.concatenate([request.tokens, tokens[:-1], [-1]])[:, None, None]  # A token's own id.
        context = Context(
            (*history, Segment(np.array(request.prompt, np.int32), media=request.media), turn), routes
        )
        return Update(ticket, place, tokens, logprobs, None, 0, context)


def source(env=None, options=None, reward="exact", penalties=(), **agent):
    own = {"env": EnvConfig(env, options or {})} if env else {"reward": reward}
    return Source(ONLY_SOURCE, SourceConfig(agent=AgentConfig(**agent), penalties=dict(penalties), **own))


def roll_out(source, script, rows, n=1, tokenizer=None, limit=100_000, new=100_000, purpose="training"):
    """The samples, and the engine."""
    tokenizer = tokenizer or shared_tokenizer()
    engine = ScriptedEngine(tokenizer, script, limit + new)
    rows = [Row(values, f"row {number}") for number, values in enumerate(rows, 1)]
    if source.agents and source.agents.environment:
        tasks = map(source.agents.environment.task, rows)
    else:
        tasks = (
            Task(({"role": "user", "content": r.get("prompt")},), r.get("answer"), r.values, r.origin)
            for r in rows
        )
    tokens = lambda task: None if source.agents else np.array(chat_ids(tokenizer, task.prompt))  # noqa: E731
    prompts = [(index, Prompt(task, tokens(task))) for index, task in enumerate(tasks)]
    with contextlib.closing(GroupSampler(engine, tokenizer, {ONLY_SOURCE: source})) as sampler:
        return sampler([Lot(ONLY_SOURCE, prompts, n, Sampling(new), (0,), purpose)]), engine


def at_once(plays):
    """Calls a dict's functions together, since each waits out a time limit. Returns their futures."""
    with futures.ThreadPoolExecutor(len(plays)) as pool:
        return {name: pool.submit(play) for name, play in plays.items()}


def trained_turns(samples):
    return sorted(
        turn.tokens.tolist() for sample in samples for s in sample.sequences for turn in s.generated
    )
