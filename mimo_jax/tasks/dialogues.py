"""Runs a model or a script on a task."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from mimo_jax.agents.chat import Chat, messages_of
from mimo_jax.agents.harness import Harness
from mimo_jax.data.replies import final_answer
from mimo_jax.envs.base import Environment, Verdict
from mimo_jax.rl.types import Message, Task


def attempt(
    environment: Environment, task: Task, harness: Harness, chat: Chat, max_turns: int
) -> tuple[Verdict, list[list[Message]]]:
    """Returns the verdict and the contexts, of which the last ends with the last reply."""
    contexts: list[list[Message]] = []

    async def recorded(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> Message:
        reply = await chat(messages, tools)
        contexts[:] = [other for other in contexts if list(messages[: len(other)]) != other]
        contexts.append([*messages, reply])
        return reply

    with environment.start(task) as episode:
        work = harness.run(recorded, messages_of(task), episode.tools, episode.workspace, max_turns)
        return episode.verdict(final_answer(asyncio.run(work))), contexts
