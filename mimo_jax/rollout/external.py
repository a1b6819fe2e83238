"""The user's own agent: a function on the host, or a command in the sandbox."""

import asyncio
import copy
import dataclasses
import functools
import inspect
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

from mimo_jax import progress
from mimo_jax.agents.chat import in_words, messages_of
from mimo_jax.agents.threads import THREADS
from mimo_jax.data.media.parts import in_parts
from mimo_jax.envs.base import Episode
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.plugins import arguments_named, describe_error, load_plugin
from mimo_jax.rl.types import Message, Task
from mimo_jax.sandbox.base import last_words

_ARGUMENTS = ("row", "base_url", "api_key", "messages", "tools", "workspace", "variables")
_RESULT_KEYS = ("reward", "answer", "scores", "failure")
_MAX_VARIABLE_BYTES = 100_000  # Linux takes none over 128 KiB.


@dataclasses.dataclass(frozen=True)
class Report:
    """What an agent says of its work."""

    answer: str | None = None  # By default, the policy's last reply.
    reward: float | None = None
    scores: Mapping[str, float] = dataclasses.field(default_factory=dict)


class AgentCrashed(InfrastructureError):
    """The user's agent crashed. That is an infrastructure failure only before the policy's first reply."""


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _report(result: Any) -> Report:
    key = "answer" if isinstance(result, str) else "reward"
    fields = result if isinstance(result, Mapping) else {key: result}
    if fields.get("failure"):
        raise InfrastructureError(str(fields["failure"]))
    answer, reward, scores = fields.get("answer"), fields.get("reward"), fields.get("scores") or {}
    if not (
        fields.keys() <= set(_RESULT_KEYS)
        and isinstance(answer, str | None)
        and (reward is None or _is_number(reward))
        and isinstance(scores, Mapping)
        and all(map(_is_number, scores.values()))
    ):
        raise UserError(
            f"agent.function returned {result!r:.200}; return nothing, the answer as text, a finite reward,"
            f" or a dict with any of {', '.join(_RESULT_KEYS)}"
        )
    return Report(
        answer, reward if reward is None else float(reward), {k: float(x) for k, x in scores.items()}
    )


class FunctionAgent:
    """Runs the user's function, which is passed the arguments that its signature names."""

    def __init__(self, spec: str) -> None:
        self._function: Any = load_plugin(spec, {}, "agent.function")
        if not callable(self._function):
            raise UserError(f"agent.function: {spec} must be a function")
        self._names: list[str] = arguments_named(self._function, _ARGUMENTS, f"agent.function: {spec}")

    async def __call__(self, task: Task, episode: Episode, base_url: str, api_key: str) -> Report:
        def run() -> Any:
            try:
                arguments = {
                    "row": copy.deepcopy(dict(task.columns)),  # The group's other members read the same.
                    "base_url": base_url,
                    "api_key": api_key,
                    "messages": _messages(task),
                    "tools": list(episode.tools),
                    "workspace": episode.workspace,
                    "variables": dict(episode.variables()) if "variables" in self._names else {},
                }
                result = self._function(**{name: arguments[name] for name in self._names})
                return asyncio.run(result) if inspect.iscoroutine(result) else result
            except (InfrastructureError, UserError):
                raise
            except BaseException as error:
                raise AgentCrashed(f"agent.function raised {describe_error(error)}") from error

        # An agent that is out of time cannot be stopped, only cut off. Nothing waits for its thread.
        return _report(await asyncio.wrap_future(THREADS.submit(run)))


def _messages(task: Task) -> list[Message]:
    return [dict(in_parts(message)) for message in messages_of(task)]


@dataclasses.dataclass(frozen=True)
class CommandAgent:
    """Runs a command that reads the messages on standard input, and may print its answer as its last line.

    The policy's commands share its sandbox, where they can read what it reads and print in its name. So it
    is given no row, which holds the reference, and has no say in the reward.
    """

    command: str
    seconds: float

    async def __call__(self, task: Task, episode: Episode, base_url: str, api_key: str) -> Report:
        assert episode.workspace is not None
        variables = {
            "OPENAI_BASE_URL": base_url,
            "OPENAI_API_BASE": base_url,  # LiteLLM's name.
            "OPENAI_API_KEY": api_key,
            "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),  # Its clients add that themselves.
            "ANTHROPIC_API_KEY": api_key,
        }
        text = in_words(messages_of(task)[-1])
        if "\0" not in text and len(text.encode()) <= _MAX_VARIABLE_BYTES:
            variables["MIMO_TASK"] = text
        messages = await asyncio.to_thread(lambda: json.dumps({"messages": _messages(task)}, default=str))
        process = await asyncio.to_thread(episode.workspace.start, self.command, self.seconds, variables)
        try:
            await asyncio.to_thread(process.send, messages.encode() + b"\n")
            outcome = await asyncio.to_thread(process.finish)
        except asyncio.CancelledError:
            process.kill()
            raise
        if outcome.limit or not 0 <= outcome.status < 128:  # The policy's commands can bring about either.
            raise AgentCrashed(f"agent.command was killed: {outcome.limit or f'status {outcome.status}'}")
        if outcome.status:
            said = last_words(outcome.stderr)
            raise AgentCrashed(f"agent.command ended with status {outcome.status}: {said}")
        try:
            last = json.loads(outcome.stdout.rstrip().rpartition(b"\n")[2])
        except (ValueError, RecursionError):
            return Report()
        if not isinstance(last, dict):
            return Report()
        if "reward" in last:
            _say_that_rewards_are_ignored()
        return Report(last["answer"] if isinstance(last.get("answer"), str) else None)


@functools.cache
def _say_that_rewards_are_ignored() -> None:
    """Only warns, since a policy could otherwise end the run by printing a reward."""
    progress.say(
        "agent.command printed a reward. It is ignored, since the policy's commands could have printed it:"
        " grade with env.name or reward, or in agent.function"
    )
