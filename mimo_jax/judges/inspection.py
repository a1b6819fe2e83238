"""The judge as an agent, which explores a copy of the candidates' files first (report, section 4.3)."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from typing import Any

from mimo_jax.agents.chat import OutOfBudget
from mimo_jax.agents.client import ChatClient
from mimo_jax.agents.harness import HARNESSES
from mimo_jax.data.replies import final_answer
from mimo_jax.judges import prompts
from mimo_jax.judges.config import JudgeConfig
from mimo_jax.rl.types import Message
from mimo_jax.sandbox.base import Sandboxes, Spec


def inspect(
    case: prompts.Case, characters: int, client: ChatClient, sandboxes: Sandboxes, config: JudgeConfig
) -> str:
    """Returns the agent's commands, their results and its report, even if it ran out of turns."""
    several = len(case.candidates) > 1
    files = {
        f"candidate-{number}/{path}" if several else path: content
        for number, candidate in enumerate(case.candidates, 1)
        for path, content in candidate.files.items()
    }
    where = "each candidate's files, in candidate-1, candidate-2 and so on" if several else "the work's files"
    question = (
        f"Your working folder holds a copy of {where}. Read and run what you need to, then report what"
        f" you found about each of these criteria:\n{prompts.numbered(case.criteria)}"
    )
    opening = prompts.messages(case, question, characters, config.images)
    log: list[str] = []

    def fenced(message: Message) -> Message:
        if message["role"] != "tool":
            return message
        text = message["content"].replace(case.tag, "[tag]")  # Code that runs could work the hash out.
        return {**message, "content": prompts.fenced(text, case.tag, characters)}

    async def chat(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> Message:
        if len(messages) == len(opening):  # Let TooLong reach the caller, not end the harness.
            return await asyncio.to_thread(client.reply, messages, tools)
        log[:] = [line for message in messages[len(opening) :] for line in _lines(message)]
        if sum(message["role"] == "assistant" for message in messages) == config.max_turns:
            raise OutOfBudget  # Raised here, so that the last turn's result is in the log.
        return await client.chat([fenced(message) for message in messages], tools)

    try:
        copy = sandboxes(Spec(files=files))
    except OSError as error:  # A policy can cause this, so the work must still get a ruling.
        return f"The files could not be copied, and so none was inspected: {error}"
    with copy:
        work = HARNESSES["bash"].run(chat, opening, workspace=copy, max_turns=config.max_turns + 1)
        report = asyncio.run(work)
    return "\n".join([*log, f"Report: {final_answer(report)}"])


def _lines(message: Message) -> list[str]:
    if message["role"] == "tool":
        return [f"Result: {message['content']}"]
    return [f"Call: {json.dumps(call['function'])}" for call in message.get("tool_calls") or ()]
