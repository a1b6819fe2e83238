"""What a harness needs of a model, be it the policy, an endpoint or a script."""

import base64
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from mimo_jax.data.media.parts import marked, pieces_of
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.rl.media import Media, media_in
from mimo_jax.rl.types import Message, Task

# From messages and tool schemas to the assistant's next message. Messages are as in the OpenAI API, except
# that the `arguments` of a call are an object, not its JSON, and that media are marked (rl/media.py).
Chat = Callable[[Sequence[Message], Sequence[Mapping[str, Any]]], Awaitable[Message]]


class OutOfBudget(Exception):
    """The rollout has used up its turns or its tokens. What it has done so far is graded."""


class ContextFull(OutOfBudget):
    """The messages leave no room for a reply. The agent may shorten them and try again."""


class Halted(OutOfBudget):
    """An early stop has ended the rollout."""


def assistant_message(content: str = "", calls: Sequence[ToolCall] = (), reasoning: str = "") -> Message:
    listed = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in calls
    ]
    optional = {"reasoning_content": reasoning, "tool_calls": listed}
    return {"role": "assistant", "content": content, **{name: x for name, x in optional.items() if x}}


def with_content(message: Message, pieces: Iterable[str | Media]) -> Message:
    return {name: x for name, x in message.items() if name != "media"} | marked(pieces)


def in_words(message: Message, label: Callable[[Media], str] = lambda media: media.kind) -> str:
    """Returns a message's content as plain text, with such as `[image]` in place of its media."""
    if not isinstance(content := message.get("content") or "", str):  # Parts, as the API has them.
        return "".join(part.get("text") or "" for part in content)
    if not media_in(message):
        return content
    return "".join(piece if isinstance(piece, str) else f"[{label(piece)}]" for piece in pieces_of(message))


def messages_of(task: Task) -> list[Message]:
    return [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else list(task.prompt)


def statement_of(task: Task) -> str:
    return "\n\n".join(map(in_words, messages_of(task)))


def picture_part(png: bytes) -> dict[str, Any]:
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
