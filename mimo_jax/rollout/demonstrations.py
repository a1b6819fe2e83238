"""Makes SFT data by playing an environment's reference solutions through the harnesses."""

import asyncio
import base64
import contextlib
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from mimo_jax.agents.chat import assistant_message
from mimo_jax.agents.dialogues import Dialogues
from mimo_jax.agents.harness import Harness
from mimo_jax.agents.threads import Aside, together
from mimo_jax.data.chat_format import ChatFormat, Conversation
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs.base import Solution
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.rl.types import Context, Message, Task
from mimo_jax.rollout.agent_loop import AgentLoop

_AT_ONCE = 8


def _file_call(harness: Harness, path: str, content: str | bytes | None) -> ToolCall:
    if content is None:
        return harness.tools.run(f"rm -- {shlex.quote(path)}")
    if isinstance(content, bytes):
        return harness.tools.run(
            f"echo {base64.b64encode(content).decode()} | base64 -d > {shlex.quote(path)}"
        )
    return harness.tools.write(path, content)


def replies_of(solution: Solution, harness: Harness) -> list[Message]:
    """Returns the assistant's turns: one for each tool call of the solution, and then the answer."""
    files = [_file_call(harness, path, content) for path, content in solution.files.items()]
    calls = [*files, *solution.calls, *map(harness.tools.run, solution.commands)]
    return [*map(harness.calls.write, calls), assistant_message(solution.answer)]


def demonstrate(
    agents: AgentLoop,
    tasks: Sequence[tuple[int, Task]],
    format: ChatFormat,
    tokenizer: Tokenizer,
    stop_tokens: Sequence[int],
    limit: int = sys.maxsize,
) -> list[Context]:
    """Plays each (index, task) in the harness that RL would use. Refuses a context over `limit` tokens."""
    places, names = asyncio.Semaphore(_AT_ONCE), agents.config.harnesses

    async def one(index: int, task: Task) -> list[Context]:
        assert agents.environment is not None and not isinstance(task.prompt, str)
        harness = agents.harnesses[names[index % len(names)]]
        dialogues = Dialogues(format, tokenizer, stop_tokens, task)
        too_long = UserError(
            f"{task.origin}: its demonstration is over {limit} tokens;"
            " raise rollout.max_prompt_tokens or rollout.max_new_tokens"
        )

        async def chat(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> Message:
            if (turn := dialogues.open(Conversation(messages, tools), limit)) is None:
                raise too_long
            dialogues.teach(turn, reply := replies.pop(0))
            return reply

        async with places, agents.episode(task) as episode:
            solution = await asyncio.to_thread(agents.environment.solution, task)
            if solution is None:
                raise UserError(
                    f"{task.origin} has no reference for SFT to learn; remove it, or set sft.steps=0"
                )
            replies = replies_of(solution, harness)
            await harness.run(chat, task.prompt, episode.tools, episode.workspace, len(replies))
        if any(len(context.tokens) > limit for context in dialogues.contexts):
            raise too_long
        return dialogues.contexts

    try:
        with contextlib.closing(Aside()) as aside:
            played = aside.start(together(one(*pair) for pair in tasks)).result()
    except InfrastructureError as error:
        raise UserError(f"a demonstration for SFT failed: {error}") from error
    return [context for contexts in played for context in contexts]
