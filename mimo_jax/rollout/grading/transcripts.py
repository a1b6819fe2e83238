"""Turns a rollout's dialogues into text for a judge."""

import json
from collections.abc import Mapping, Sequence

from mimo_jax.agents.chat import in_words, messages_of
from mimo_jax.data.replies import final_answer
from mimo_jax.rl import types
from mimo_jax.rl.types import Message, Task
from mimo_jax.rollout.grading.hacks.turns import actions_of


def files_of(task: Task) -> dict[str, str]:
    """The files that the task starts with, where its row lists them."""
    files = task.columns.get("files")
    return {k: v for k, v in files.items() if isinstance(v, str)} if isinstance(files, Mapping) else {}


def dialogues_of(task: Task, sequence: types.Sequence, prompt: str = "") -> list[Sequence[Message]]:
    """Returns the dialogues without reasoning. That of a single turn is rebuilt from the task and answer."""
    if kept := [context.messages for context in sequence.contexts if context.messages]:
        return [*map(without_reasoning, kept)]
    return [[*messages_of(task), {"role": "assistant", "content": final_answer(sequence.text, prompt)}]]


def without_reasoning(messages: Sequence[Message]) -> Sequence[Message]:
    return [
        answer_of(message, answered=place < len(messages)) if message["role"] == "assistant" else message
        for place, message in enumerate(messages, 1)
    ]


def answer_of(message: Message, answered: bool) -> Message:
    """Removes a message's reasoning, unless that holds tool calls which the harness has run."""
    whole = {name: part for name, part in message.items() if name != "reasoning_content"}
    if (answer := final_answer(content := in_words(message))) == content:
        return whole
    short = {**whole, "content": answer}
    return whole if answered and actions_of(short, answered) != actions_of(whole, answered) else short


def text_of(message: Message) -> str:
    """Returns a message's content, followed by its tool calls."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [in_words(message), *calls]))


def log_of(dialogues: Sequence[Sequence[Message]]) -> str:
    return "\n\n".join(map(_transcript, dialogues))


def _transcript(messages: Sequence[Message]) -> str:
    """Writes the dialogue from the assistant's first turn on."""
    start = next((n for n, message in enumerate(messages) if message["role"] == "assistant"), 0)
    return "\n\n".join(f"[{each['role']}]\n{text_of(each)}".removesuffix("\n") for each in messages[start:])
