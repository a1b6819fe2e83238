"""A task and its dialogues as text, for those who judge them."""

import json
from collections.abc import Mapping, Sequence

from mimo_jax.agents.chat import in_words, messages_of
from mimo_jax.rl import types
from mimo_jax.rl.types import Message, Task


def files_of(task: Task) -> dict[str, str]:
    """The files that the task starts with, where its row lists them."""
    files = task.columns.get("files")
    return {k: v for k, v in files.items() if isinstance(v, str)} if isinstance(files, Mapping) else {}


def dialogues_of(task: Task, sequence: types.Sequence) -> list[Sequence[Message]]:
    """A single turn keeps no messages, so its dialogue is the task and the answer."""
    kept: list[Sequence[Message]] = [context.messages for context in sequence.contexts if context.messages]
    return kept or [[*messages_of(task), {"role": "assistant", "content": sequence.text}]]


def log_of(dialogues: Sequence[Sequence[Message]]) -> str:
    return "\n\n".join(map(_transcript, dialogues))


def _transcript(messages: Sequence[Message]) -> str:
    """From the assistant's first turn."""
    start = next((n for n, message in enumerate(messages) if message["role"] == "assistant"), 0)

    def shown(message: Message) -> str:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
        parts = [f"[{message['role']}]", message.get("reasoning_content"), in_words(message), *calls]
        return "\n".join(filter(None, parts))

    return "\n\n".join(map(shown, messages[start:]))
