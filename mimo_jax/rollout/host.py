"""Samples, rewards and grades many groups at once on one event loop (report, section 6.2)."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from mimo_jax.agents.policy import Orders, Policy
from mimo_jax.agents.session import Session, Terms
from mimo_jax.agents.threads import cores, on_thread, together
from mimo_jax.data.chat_format import ChatFormat
from mimo_jax.data.prompts import Prompt, render_task
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.envs.base import Verdict
from mimo_jax.errors import InfrastructureError
from mimo_jax.rl import types
from mimo_jax.rollout import rewards
from mimo_jax.rollout.agent_loop import Assignment, Ending
from mimo_jax.rollout.sources import Source
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.serving.decoding import prepare

if TYPE_CHECKING:
    from mimo_jax.agents.endpoint import RolloutEndpoint


class Model(NamedTuple):
    """What a host needs to know about the policy. The weights stay with the engine."""

    tokenizer: Tokenizer
    stop_tokens: tuple[int, ...]
    max_tokens: int  # Of a prompt and its completion.


@dataclasses.dataclass(frozen=True)
class Lot:
    """A request for `n` rollouts of each prompt. One host runs them, and rewards them in one call."""

    source: str
    prompts: Sequence[tuple[int, Prompt]]  # A group's random numbers come from its index and `seed`.
    n: int
    sampling: Sampling
    seed: tuple[int, ...]
    # Only "training" gets groupwise grading and penalties. "text" and "prefixes" get no reward, and a
    # prefix is continued for one turn. Only "evaluation" uses the held-out harnesses.
    purpose: Literal["training", "imitation", "prefixes", "evaluation", "transcripts", "text"] = "training"
    progress: rewards.Progress = dataclasses.field(default_factory=rewards.Progress)
    lane: int | None = None  # The engine's lane that is to sample them, if the mixer has chosen one.
    scored: bool = True  # If not, `Host.score` can reward and grade its single turns later.

    @property
    def replay(self) -> bool:
        """Whether the trainer needs its routes and candidate sets."""
        return self.purpose in ("training", "imitation", "prefixes")


class _Played(NamedTuple):
    sample: types.Sample
    sessions: Sequence[Session] | None = None
    verdicts: Sequence[Verdict | None] = ()


class Host:
    def __init__(
        self,
        sources: Mapping[str, Source],
        model: Model,
        orders: Orders,
        lend: Callable[[Callable[[], Any]], futures.Future] | None = None,
    ) -> None:
        """`orders` takes requests to the engine. `lend` runs a function on the main thread."""
        self._sources, self._model, self._orders, self._lend = sources, model, orders, lend
        agents = {name: source.config.agent for name, source in sources.items()}
        self._places = {name: asyncio.Semaphore(a.concurrency) for name, a in agents.items()}
        self._graders = {name: asyncio.Semaphore(a.graders or 2 * cores()) for name, a in agents.items()}
        self._stack, self._opening = contextlib.AsyncExitStack(), asyncio.Lock()
        self._endpoint: RolloutEndpoint | None = None
        self._grading = Stopwatch()

    async def run(self, lot: Lot, on_group: Callable[[], None] = lambda: None) -> list[types.Sample]:
        source, policy = self._sources[lot.source], Policy(self._orders, lot.lane)
        start = time.perf_counter()
        if source.agents is None or lot.purpose == "prefixes":
            groups = await self._single_turns(lot, policy, on_group)
        else:
            groups = await together(self._episodes(lot, policy, *pair, on_group) for pair in lot.prompts)
        samples = [group.sample for group in groups]
        if lot.scored and lot.purpose not in ("text", "prefixes"):
            samples = await self._scored(source, groups, lot.progress, graded=lot.purpose == "training")
        share = 1 - policy.seconds / (len(samples) * lot.n * (time.perf_counter() - start))
        return [dataclasses.replace(s, source=lot.source, environment_share=max(share, 0)) for s in samples]

    async def score(self, samples: Sequence[types.Sample], progress: rewards.Progress) -> list[types.Sample]:
        """Rewards and grades one source's groups of single turns, for training."""
        return await self._scored(self._sources[samples[0].source], [*map(_Played, samples)], progress, True)

    async def usage(self) -> dict[str, float]:
        judges = collections.Counter[str]()
        for source in self._sources.values():
            judges.update(source.judge.usage())
        return {"time/reward": self._grading.seconds} | {f"judge/{name}": x for name, x in judges.items()}

    async def close(self) -> None:
        await self._stack.aclose()

    async def _single_turns(self, lot: Lot, policy: Policy, on_group: Callable[[], None]) -> list[_Played]:
        """Samples one turn for each rollout. All are submitted together, so timing cannot change them."""
        tokenizer, replay = self._model.tokenizer, lot.replay
        requests = [
            Request(p.tokens, lot.sampling, lot.n, (*lot.seed, i), replay, media=p.media)
            for i, p in lot.prompts
        ]
        if insets := [inset for request in requests for inset in request.media]:
            await asyncio.to_thread(prepare, insets, tokenizer.encoders)

        def played(index: int, prompt: Prompt, group: list[types.Context]) -> _Played:
            sequences = tuple(types.Sequence((c,), rewards.completion_text(c, tokenizer)) for c in group)
            prefix = lot.purpose == "prefixes"
            text = _spelt(prompt, tokenizer) if prefix else render_task(prompt.task, tokenizer)
            return _Played(types.Sample(index, prompt.task, text, sequences))

        groups = zip(lot.prompts, await policy.complete(requests, on_group), strict=True)
        return [played(index, prompt, group) for (index, prompt), group in groups]

    async def _episodes(
        self, lot: Lot, policy: Policy, index: int, prompt: Prompt, on_group: Callable[[], None]
    ) -> _Played:
        """Runs one group's agent rollouts, all in the same harness."""
        source, task, seed = self._sources[lot.source], prompt.task, (*lot.seed, index)
        agents = source.agents
        assert agents is not None
        config, (tokenizer, stops, max_tokens) = agents.config, self._model
        room, turns = max_tokens - lot.sampling.max_new_tokens, config.max_turns
        terms = Terms(policy, self._format, tokenizer, stops, lot.sampling, room, turns, lot.replay, task)
        harnesses = (lot.purpose == "evaluation" and config.eval_harnesses) or config.harnesses
        harness = harnesses[index % len(harnesses)]
        endpoint = await self._open_endpoint() if agents.external else None
        new_session = source.detector.session if lot.purpose == "training" else Session
        sessions = [new_session(terms, seed, member) for member in range(lot.n)]
        grading = functools.partial(self._grade_in_turn, source)

        async def rollout(session: Session) -> Ending:
            async with self._places[lot.source]:
                return await agents.play(Assignment(task, harness, session, endpoint), grading)

        endings = await together(map(rollout, sessions))
        endings = await agents.compared(task, endings, functools.partial(self._grade, source))
        on_group()
        pairs = zip((tuple(session.dialogues.contexts) for session in sessions), endings, strict=True)
        sequences = tuple(rewards.apply_verdict(*pair, source.pass_reward) for pair in pairs)
        openings = (_spelt(s.contexts[0].segments[0], tokenizer) for s in sequences if s.contexts)
        own_harness = None if endpoint else harness
        sample = types.Sample(index, task, next(openings, ""), sequences, harness=own_harness)
        return _Played(sample, sessions, [ending.verdict for ending in endings])

    @functools.cached_property
    def _format(self) -> ChatFormat:
        return ChatFormat(self._model.tokenizer)

    async def _open_endpoint(self) -> "RolloutEndpoint":
        from mimo_jax.agents.endpoint import serve_rollouts  # It needs an extra.

        async with self._opening:
            self._endpoint = self._endpoint or await self._stack.enter_async_context(serve_rollouts())
        return self._endpoint

    async def _grade(self, source: Source, what: str, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._grading:
            return await on_thread(source.config.agent.stall_seconds, what, function, *arguments)

    async def _grade_in_turn(self, source: Source, *call: Any) -> Any:
        async with self._graders[source.name]:
            return await self._grade(source, *call)

    async def _scored(
        self, source: Source, groups: Sequence[_Played], progress: rewards.Progress, graded: bool
    ) -> list[types.Sample]:
        samples = await self._rewarded(source, progress, [group.sample for group in groups])
        if not graded:
            return samples
        return await together(self._graded(source, *pair) for pair in zip(samples, groups, strict=True))

    async def _rewarded(
        self, source: Source, progress: rewards.Progress, samples: list[types.Sample]
    ) -> list[types.Sample]:
        """Calls the reward functions on the rollouts that no environment or agent has rewarded."""
        if not any(rewards.needs_reward(sequence) for sample in samples for sequence in sample.sequences):
            return samples
        arguments = (samples, source.reward, progress, bool(source.agents))
        score = functools.partial(rewards.apply_reward_functions, *arguments)
        if self._lend and not source.config.groups_run_alone:
            with self._grading:  # Many functions time themselves out with signals.
                return await asyncio.wrap_future(self._lend(score))
        try:
            return await self._grade_in_turn(source, "the reward function", score)
        except InfrastructureError as error:
            return [rewards.failed(sample, str(error), rewards.needs_reward) for sample in samples]

    async def _graded(self, source: Source, sample: types.Sample, group: _Played) -> types.Sample:
        detector, grader, tokenizer = source.detector, source.grader, self._model.tokenizer
        if detector.active:
            mark = functools.partial(detector.mark, sample, group.sessions, tokenizer)
            try:
                sample = await self._grade(source, "a penalty's rule", mark)
            except InfrastructureError as error:
                sample = rewards.failed(sample, str(error))
        if not grader.active:
            return sample
        try:  # It waits for no turn, since a judge has its own limit on concurrency.
            return await self._grade(source, "grading", grader.grade, sample, group.verdicts)
        except InfrastructureError as error:
            return grader.ungraded(sample, str(error))


class Stopwatch:
    """Measures the time during which it has been started more often than stopped."""

    def __init__(self) -> None:
        self._count, self._since, self._seconds = 0, 0.0, 0.0

    @property
    def seconds(self) -> float:
        return self._seconds + (time.perf_counter() - self._since if self._count else 0)

    def start(self) -> None:
        self._change(1)

    def stop(self, *_: object) -> None:
        self._change(-1)

    __enter__, __exit__ = start, stop

    def _change(self, by: int) -> None:
        self._seconds, self._since, self._count = self.seconds, time.perf_counter(), self._count + by


def _spelt(given: Prompt | types.Segment, tokenizer: Tokenizer) -> str:
    """Decodes a prompt, with one placeholder for each media item, as a chat template writes it."""
    kept = np.ones(len(given.tokens), bool)
    for inset in given.media:
        kept[max(inset.start, 0) + 1 : inset.stop] = False
    return tokenizer.spell(given.tokens[kept])
