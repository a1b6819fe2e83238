"""The Agent Loop: one rollout's set-up, interaction, reward and clean-up (report, section 6.1)."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mimo_jax import progress, serving
from mimo_jax.agents.config import AgentConfig
from mimo_jax.agents.harness import load_harness
from mimo_jax.agents.session import Session
from mimo_jax.agents.threads import Stalled, on_thread, within
from mimo_jax.agents.tools import Tool, ToolError
from mimo_jax.data.replies import final_answer
from mimo_jax.envs.base import Episode, Verdict
from mimo_jax.envs.registry import EnvConfig, load_environment
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.judges.base import Judge
from mimo_jax.plugins import blaming, cause_of, describe_error, require_extra
from mimo_jax.rl.types import Task
from mimo_jax.rollout.external import AgentCrashed, CommandAgent, FunctionAgent, Report
from mimo_jax.sandbox.base import BadFiles, Sandbox, Sandboxes, Spec

if TYPE_CHECKING:
    from mimo_jax.agents.endpoint import RolloutEndpoint

Grading = Callable[..., Awaitable[Any]]  # Takes what `on_thread` does, but for the time limit.
# Set while a command agent's episode is being set up, so that verifiers' sandboxes get no way out.
_PORTS = contextvars.ContextVar[Mapping[int, Path]]("ports")
_NO_EPISODE = Episode(lambda answer: 0.0)  # For an agent that brings its own environment. It is never graded.
_UNFINISHED = Report()  # Of an agent that crashed or ran out of time.
_FORFEIT = Verdict(0.0, passed=False)
_FAULTS = ("crashed", "tool_failed", "grading_failed")  # Each is reported as a score of 0 or 1.


class Ending(NamedTuple):
    answer: str
    verdict: Verdict | None  # None: the config's `reward` is to score the answer, unless there is a failure.
    failure: str | None = None
    scores: Mapping[str, float] = {}  # This loop's flags, and the agent's own scores.
    forfeited: bool = False  # It could not be graded, so it gets the lowest reward of its group.
    stall: str | None = None  # The cause, if its grading never ended.


@dataclasses.dataclass
class Assignment:
    """What one rollout is played with, and the faults that it has met so far."""

    task: Task
    harness: str
    session: Session
    endpoint: "RolloutEndpoint | None"  # Only the user's own agent needs one.
    faults: dict[str, str] = dataclasses.field(default_factory=dict)  # Causes, by the kind of fault.


class AgentLoop:
    """Runs one source's agent rollouts. Without an environment, the user's agent brings its own."""

    def __init__(self, config: AgentConfig, env: EnvConfig, sandboxes: Sandboxes, judge: Judge) -> None:
        self.config, self._make_sandbox = config, sandboxes
        self.environment = None
        if env.name is not None:
            self.environment = load_environment(env.name, self._sandbox, judge, env.options)
        names = (*config.harnesses, *(config.eval_harnesses or ()))
        self.harnesses = {name: load_harness(name) for name in names}
        self._told_of: set[str] = set()
        self.external: FunctionAgent | CommandAgent | None = None
        if config.external:
            require_extra("your own agent", "serve", *serving.PACKAGES)
        if config.command:
            self.external = CommandAgent(config.command, config.seconds)
        elif config.function:
            self.external = FunctionAgent(config.function)

    def try_task(self, task: Task) -> tuple[str, Verdict | None]:
        """Grades the reference solution, or an empty answer, to find a broken set-up before compiling."""
        with blaming(f"{task.origin}: the environment failed with"), contextlib.ExitStack() as stack:
            episode = self._start(stack, task)
            if self.environment is None:
                return "", None
            solution = self.environment.solution(task)
            return (solution.answer, episode.play(solution)) if solution else ("", episode.verdict(""))

    async def play(self, work: Assignment, grading: Grading) -> Ending:
        """Runs one rollout. It raises `UserError` only; a fault that no policy can cause is a `failure`."""
        task, session, endpoint, faults = work.task, work.session, work.endpoint, work.faults
        ending = None
        try:
            ports = {endpoint.port: endpoint.unix_socket} if endpoint and self.config.command else {}
            async with self.episode(task, ports) as episode:
                tools = [self._guarded(tool, faults) for tool in episode.tools]
                episode = dataclasses.replace(episode, tools=tools)
                report, timed_out = await self._interact(work, episode)
                ending = await self._graded(work, episode, report, grading)
        except Exception as error:
            cause = cause_of(error, "the environment")
            if ending is None:
                return Ending(session.last_reply, None, cause)
            faults["clean_up_failed"] = cause
        assert ending is not None
        faults = dict(faults)  # A tool that was given up may still add to them.
        self._tell(task, faults)
        scores = {"out_of_budget": float(session.exhausted), "out_of_time": float(timed_out)}
        scores |= {name: float(name in faults) for name in _FAULTS}
        verdict = ending.verdict
        verdict = verdict and dataclasses.replace(verdict, reasons=(*verdict.reasons, *faults.values()))
        return ending._replace(verdict=verdict, scores={**report.scores, **scores})

    async def compared(self, task: Task, endings: list[Ending], grading: Grading) -> list[Ending]:
        """Returns the endings with the verdicts that depend on the whole group, such as rankings."""
        if len(endings) > 1 and all(ending.stall or ending.failure for ending in endings):  # No one gains.
            return [each._replace(verdict=None, failure=each.failure or each.stall) for each in endings]
        endings = await self._ranked(task, endings, grading)
        lowest = min([0.0, *(ending.verdict.reward for ending in endings if ending.verdict)])
        return [
            ending._replace(verdict=dataclasses.replace(ending.verdict, reward=lowest))
            if ending.verdict and ending.forfeited
            else ending
            for ending in endings
        ]

    async def _ranked(self, task: Task, endings: list[Ending], grading: Grading) -> list[Ending]:
        """Applies the environment's `compare`, which may change rewards, but not which rollouts pass."""
        graded = {i: each.verdict for i, each in enumerate(endings) if each.verdict and not each.forfeited}
        if self.environment is None or not graded:
            return endings
        with blaming(f"{task.origin}: the environment's compare:"):
            try:
                compared = await grading("grading", self.environment.compare, task, list(graded.values()))
                verdicts = {
                    place: dataclasses.replace(verdict, passed=graded[place].passed)
                    for place, verdict in zip(graded, compared, strict=True)
                }
            except Stalled as error:  # One rollout may have hung it, to spare itself its own verdict.
                self._tell(task, {"comparison_stalled": str(error)})
                return endings
            except InfrastructureError as error:
                return [each._replace(verdict=None, failure=each.failure or str(error)) for each in endings]
        return [
            ending._replace(verdict=_checked(verdicts[place], task)) if place in graded else ending
            for place, ending in enumerate(endings)
        ]

    @contextlib.asynccontextmanager
    async def episode(self, task: Task, ports: Mapping[int, Path] = {}) -> AsyncIterator[Episode]:
        """Sets up an episode, and always cleans it up, even if the set-up ends only after its time limit."""
        stack, seconds = contextlib.ExitStack(), self.config.stall_seconds
        last = threading.Semaphore(1)  # Whichever ends last, the set-up or this block, cleans up.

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

    def _guarded(self, tool: Tool, faults: dict[str, str]) -> Tool:
        """The policy chose the arguments, so a tool that breaks or hangs on them does not end the rollout."""

        def function(**arguments: Any) -> Any:
            try:
                return tool.function(**arguments)
            except ToolError:
                raise
            except Exception as error:
                faults.setdefault("tool_failed", _blame(error, f"the tool {tool.name}"))
                if self.external and not isinstance(error, InfrastructureError | UserError):
                    raise  # The user's agent may expect it.
                # The message stays hidden, since it may hold what the policy is to find out.
                raise ToolError(f"{tool.name} failed with {type(error).__name__}") from error

        return dataclasses.replace(tool, function=function)

    async def _graded(self, work: Assignment, episode: Episode, report: Report, grading: Grading) -> Ending:
        answer = final_answer(work.session.last_reply if report.answer is None else report.answer)
        if self.environment is None:
            if report is _UNFINISHED:
                return Ending(answer, _FORFEIT, forfeited=True)
            return Ending(answer, None if report.reward is None else Verdict(report.reward))
        try:
            verdict = await grading("grading", episode.verdict, answer)
        except Exception as error:
            cause = work.faults["grading_failed"] = _blame(error, "grading")
            stall = cause if isinstance(error, Stalled) else None
            return Ending(answer, _FORFEIT, forfeited=True, stall=stall)
        return Ending(answer, _checked(verdict, work.task))

    def _tell(self, task: Task, faults: Mapping[str, str]) -> None:
        """Prints the first fault of each kind, since the cause may be a bug in the user's code."""
        for name in faults.keys() - self._told_of:
            self._told_of.add(name)
            progress.say(
                f"{task.origin}: {faults[name]!r}. Such rollouts are not excused: the policy may cause it"
            )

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

    async def _interact(self, work: Assignment, episode: Episode) -> tuple[Report, bool]:
        """Returns the agent's report, and whether time ran out. Unfinished work is graded as it stands."""
        task, session, endpoint = work.task, work.session, work.endpoint
        assert not isinstance(task.prompt, str)
        refusals = list[str]()
        try:
            async with asyncio.timeout(self.config.seconds) as deadline:
                if self.external is None or endpoint is None:
                    turns = self.config.max_turns + 1  # The session enforces the real limit.
                    answer = await self.harnesses[work.harness].run(
                        session.chat, task.prompt, episode.tools, episode.workspace, turns, session.reading
                    )
                    report = Report(answer)
                else:
                    with endpoint.opened(session) as tenant:
                        refusals = tenant.refusals
                        report = await self.external(task, episode, tenant.base_url, tenant.api_key)
        except Exception as error:
            report = _UNFINISHED
            if not (deadline.expired() and isinstance(error, TimeoutError)):
                cause = f"{_blame(error, 'the harness')}{_told(refusals)}"
                if not session.exhausted:  # Many agents meet the end of their budget by crashing.
                    if not session.dialogues.contexts:
                        raise InfrastructureError(cause) from error
                    work.faults["crashed"] = cause
        if not session.dialogues.contexts:
            if session.exhausted:
                raise InfrastructureError(
                    f"the first prompt, with its tools, is over {session.terms.max_prompt_tokens} tokens;"
                    " raise rollout.max_prompt_tokens"
                )
            waited = f" within agent.seconds={self.config.seconds:g}" if deadline.expired() else ""
            raise InfrastructureError(f"the agent got no reply from the policy{waited}{_told(refusals)}")
        return (_UNFINISHED, True) if deadline.expired() else (report, False)


def _blame(error: Exception, who: str) -> str:
    """Describes an error that the policy may have caused, and raises any other again."""
    if isinstance(error, BadFiles):
        return f"{who} raised {describe_error(error)}"
    if isinstance(error, InfrastructureError) and not isinstance(error, Stalled | AgentCrashed):
        raise error
    return cause_of(error, who)


def _told(refusals: list[str]) -> str:
    return f" (the endpoint last answered: {refusals[-1]:.300})" if refusals else ""


def _checked(verdict: Verdict, task: Task) -> Verdict:
    if not math.isfinite(verdict.reward):
        raise UserError(f"{task.origin}: the environment gave the reward {verdict.reward}; give a finite one")
    return verdict
