"""The Agent Loop: one rollout's set-up, interaction, reward and clean-up (report, section 6.1)."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import math
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mimo_jax import serving
from mimo_jax.agents.config import AgentConfig
from mimo_jax.agents.external import AgentCrashed, Assignment, CommandAgent, FunctionAgent, Report
from mimo_jax.agents.harness import load_harness
from mimo_jax.agents.session import Session
from mimo_jax.agents.tools import Tool
from mimo_jax.envs.base import Episode, Verdict
from mimo_jax.envs.registry import EnvConfig, load_environment
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.judges.load import JudgeConfig, load_judge
from mimo_jax.plugins import blaming, cause_of, describe_error, require_extra
from mimo_jax.rl.types import Task
from mimo_jax.rollout.threads import on_thread, within
from mimo_jax.sandbox.base import Sandbox, Spec
from mimo_jax.sandbox.load import SandboxConfig, load_sandboxes

if TYPE_CHECKING:
    from mimo_jax.agents.endpoint import RolloutEndpoint

Grading = Callable[[], contextlib.AbstractAsyncContextManager]  # Entered while something is graded.
# Set while a command agent's episode is being set up, so that verifiers' sandboxes get no way out.
_PORTS = contextvars.ContextVar[Mapping[int, Path]]("ports")
_NO_EPISODE = Episode(lambda answer: 0.0)  # For an agent that brings its own environment. It is never graded.


class Ending(NamedTuple):
    answer: str
    verdict: Verdict | None  # None: the config's `reward` is to score the answer, unless there is a failure.
    failure: str | None = None
    scores: Mapping[str, float] = {}  # The loop's own, and the agent's.


class AgentLoop:
    """Holds what all rollouts share. Without an environment, the agent brings its own."""

    def __init__(
        self, config: AgentConfig, env: EnvConfig, sandbox: SandboxConfig, judge: JudgeConfig
    ) -> None:
        self.config, self._make_sandbox = config, load_sandboxes(sandbox)
        self.judge = load_judge(judge, self._make_sandbox)
        self.environment = None
        if env.name is not None:
            self.environment = load_environment(env.name, self._sandbox, self.judge, env.options)
        names = (*config.harnesses, *(config.eval_harnesses or ()))
        self.harnesses = {name: load_harness(name) for name in names}
        self.external: FunctionAgent | CommandAgent | None = None
        if config.external:
            require_extra("your own agent", "serve", *serving.PACKAGES)
        if config.command:
            self.external = CommandAgent(config.command, config.seconds, grades=env.name is None)
        elif config.function:
            self.external = FunctionAgent(config.function)

    def close(self) -> None:
        with contextlib.closing(self.judge):
            if self.environment:
                self.environment.close()

    def try_task(self, task: Task) -> tuple[str, Verdict | None]:
        """Plays the reference, or else nothing, so that a broken set-up is met before anything compiles."""
        with blaming(f"{task.origin}: the environment failed with"), contextlib.ExitStack() as stack:
            episode = self._start(stack, task)
            if self.environment is None:
                return "", None
            solution = self.environment.solution(task)
            return (solution.answer, episode.play(solution)) if solution else ("", episode.verdict(""))

    async def rollout(
        self,
        task: Task,
        harness: str,
        session: Session,
        endpoint: "RolloutEndpoint | None",
        grading: Grading,
    ) -> Ending:
        """Only the user's mistakes are raised. Other faults become the ending's `failure`."""
        try:
            ports = {endpoint.port: endpoint.unix_socket} if endpoint and self.config.command else {}
            async with self.episode(task, ports) as episode:
                report, timed_out = await self._interact(task, harness, session, endpoint, episode)
                answer = session.last_reply if report.answer is None else report.answer
                verdict = None if report.reward is None else Verdict(report.reward)
                if self.environment is not None:
                    async with grading():
                        seconds = self.config.stall_seconds
                        verdict = _checked(await on_thread(seconds, "grading", episode.verdict, answer), task)
        except Exception as error:
            return Ending(session.last_reply, None, cause_of(error, "the environment"))
        limits = {"out_of_budget": float(session.exhausted), "out_of_time": float(timed_out)}
        crashed = {"crashed": 0.0} if self.config.command and self.environment else {}
        return Ending(answer, verdict, None, {**crashed, **report.scores, **limits})

    async def compared(self, task: Task, endings: list[Ending], grading: Grading) -> list[Ending]:
        """With the environment's groupwise verdicts."""
        graded = {place: ending.verdict for place, ending in enumerate(endings) if ending.verdict}
        if self.environment is None or not graded:
            return endings
        try:
            async with grading():
                compare = functools.partial(self.environment.compare, task, list(graded.values()))
                compared = await on_thread(self.config.stall_seconds, "grading", compare)
            verdicts = dict(zip(graded, compared, strict=True))
        except InfrastructureError as error:
            return [ending._replace(verdict=None, failure=ending.failure or str(error)) for ending in endings]
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{task.origin}: the environment's compare: {describe_error(error)}") from error
        return [
            ending._replace(verdict=_checked(verdicts[place], task)) if place in graded else ending
            for place, ending in enumerate(endings)
        ]

    @contextlib.asynccontextmanager
    async def episode(self, task: Task, ports: Mapping[int, Path] = {}) -> AsyncIterator[Episode]:
        """Cleans up whatever happens, even after a set-up that ends only once it has been given up."""
        stack, seconds = contextlib.ExitStack(), self.config.stall_seconds
        last = threading.Semaphore(1)  # Of the set-up and this block, the second to end cleans up.

        def start() -> Episode:
            try:
                return self._start(stack, task, ports)
            finally:
                if not last.acquire(blocking=False):
                    stack.close()

        def limited(tool: Tool) -> Tool:
            function = functools.partial(within, seconds, f"the tool {tool.name}", tool.function)
            return dataclasses.replace(tool, function=function)

        try:
            episode = await on_thread(seconds, "the environment's set-up", start)
            yield dataclasses.replace(episode, tools=[*map(limited, episode.tools)])
        finally:
            if not last.acquire(blocking=False):
                await on_thread(seconds, "the environment's clean-up", stack.close)

    def _sandbox(self, spec: Spec) -> Sandbox:
        return self._make_sandbox(dataclasses.replace(spec, ports={**spec.ports, **_PORTS.get({})}))

    def _start(self, stack: contextlib.ExitStack, task: Task, ports: Mapping[int, Path] = {}) -> Episode:
        _PORTS.set(ports)  # Each call on a thread has a context of its own.
        episode = stack.enter_context(self.environment.start(task)) if self.environment else _NO_EPISODE
        if not isinstance(episode, Episode):
            raise UserError(f"the environment's start must yield a mimo_jax.Episode, not {episode!r:.60}")
        if self.config.command and episode.tools:
            raise UserError(
                f"{task.origin} has its tools as functions, which agent.command cannot call;"
                " use agent.function, or have the environment offer them in the workspace"
            )
        if self.config.command and episode.workspace is None:
            return dataclasses.replace(episode, workspace=stack.enter_context(self._sandbox(Spec())))
        return episode

    async def _interact(
        self, task: Task, harness: str, session: Session, endpoint: "RolloutEndpoint | None", episode: Episode
    ) -> tuple[Report, bool]:
        """Also whether time ran out. A policy can cause that, so its work is graded as it stands."""
        assert not isinstance(task.prompt, str)
        report, refusals = Report(), []
        try:
            async with asyncio.timeout(self.config.seconds) as deadline:
                if self.external is None or endpoint is None:
                    turns = self.config.max_turns + 1  # It is the session that counts them.
                    answer = await self.harnesses[harness].run(
                        session.chat, task.prompt, episode.tools, episode.workspace, turns, session.reading
                    )
                    report = Report(answer)
                else:
                    with endpoint.opened(session) as address:
                        # A row holds the tests and the reference, which must stay out of the workspace.
                        row = {} if self.environment and self.config.command else task.columns
                        refusals = address.refusals
                        assignment = Assignment(
                            row, task.prompt, address, episode.tools, episode.workspace, episode.variables
                        )
                        report = await self.external(assignment)
        except TimeoutError:
            if not deadline.expired():
                raise
        except AgentCrashed as error:
            # The policy's shell shares a command's sandbox, and so can make it crash.
            blamed = self.config.command and self.environment and session.dialogues.contexts
            if not (session.exhausted or blamed):
                raise InfrastructureError(f"{error}{_told(refusals)}") from error
            report = Report(reward=0.0, scores={} if session.exhausted else {"crashed": 1.0})
        if not session.dialogues.contexts:
            if session.exhausted:
                raise InfrastructureError(
                    f"the first prompt, with its tools, is over {session.terms.max_prompt_tokens} tokens;"
                    " raise rollout.max_prompt_tokens"
                )
            waited = f" within agent.seconds={self.config.seconds:g}" if deadline.expired() else ""
            raise InfrastructureError(f"the agent got no reply from the policy{waited}{_told(refusals)}")
        return (Report(reward=0.0), True) if deadline.expired() else (report, False)


def _told(refusals: list[str]) -> str:
    return f" (the endpoint last answered: {refusals[-1]:.300})" if refusals else ""


def _checked(verdict: Verdict, task: Task) -> Verdict:
    if not math.isfinite(verdict.reward):
        raise UserError(f"{task.origin}: the environment gave the reward {verdict.reward}; give a finite one")
    return verdict
