"""Tasks as the model sees them: rendered, tokenized and within the length limit."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from mimo_jax.data.chat_format import ChatFormat, Conversation
from mimo_jax.data.media.placeholders import media_tokens, shown
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError
from mimo_jax.rl.media import Insets
from mimo_jax.rl.types import Task

_BATCH = 256
# No real text has tokens this long on average, so longer prompts are over the limit without tokenizing.
_MAX_CHARACTERS_PER_TOKEN = 100


@dataclasses.dataclass(frozen=True)
class Prompt:
    task: Task
    tokens: Int[np.ndarray, "length"]
    media: Insets = ()


def render_task(task: Task, tokenizer: Tokenizer) -> str:
    """The text that the model continues."""
    if isinstance(task.prompt, str):
        return task.prompt
    return shown("".join(_pieces(task, ChatFormat(tokenizer, reads_calls=False))))


def _pieces(task: Task, format: ChatFormat) -> list[str]:
    return format.prompt(Conversation.of(task)).pieces


def _far_over(task: Task, tokenizer: Tokenizer, limit: int) -> str | None:
    """Describes the task's size if it is clearly over the limit even before it is tokenized."""
    characters = len(task.prompt) if isinstance(task.prompt, str) else Conversation.of(task).characters
    if characters > limit * _MAX_CHARACTERS_PER_TOKEN:
        return f"{characters} characters"
    tokens = 0 if isinstance(task.prompt, str) else media_tokens(task.prompt, tokenizer.encoders)
    return f"{tokens} tokens of media" if tokens > limit else None


def _encode(tasks: Sequence[Task], tokenizer: Tokenizer) -> list[Prompt]:
    def prompt(task: Task) -> Prompt:
        if isinstance(task.prompt, str):
            return Prompt(task, np.array(next(texts), np.int32))
        if not task.media:
            return Prompt(task, np.array(next(chats), np.int32))
        turn = tokenizer.encode_turn(_pieces(task, format), task.prompt)
        return Prompt(task, turn.tokens, turn.media)

    format = ChatFormat(tokenizer, reads_calls=False)
    try:
        texts = iter(tokenizer.encode_prompts([x.prompt for x in tasks if isinstance(x.prompt, str)]))
        plain = (task for task in tasks if not (isinstance(task.prompt, str) or task.media))
        chats = iter(tokenizer.encode_cut([_pieces(task, format) for task in plain]))
        return [*map(prompt, tasks)]
    except UserError as error:
        if len(tasks) == 1:
            raise UserError(f"{tasks[0].origin}: {error}") from error
        return [_encode([task], tokenizer)[0] for task in tasks]  # Finds the row at fault.


def encode_tasks(tasks: Sequence[Task], tokenizer: Tokenizer, limit: int, remedy: str | None) -> list[Prompt]:
    """Tokenizes the prompts. One over `limit` is refused with `remedy`, or dropped if that is None."""
    prompts = []
    for start in range(0, len(tasks), _BATCH):
        batch = tasks[start : start + _BATCH]
        plausible = [task for task in batch if not _far_over(task, tokenizer, limit)]
        encoded = dict(zip(map(id, plausible), _encode(plausible, tokenizer), strict=True))
        for task in batch:
            prompt = encoded.get(id(task))
            if prompt and not len(prompt.tokens):
                raise UserError(f"{task.origin}: the prompt has no tokens; give it some text")
            if prompt and len(prompt.tokens) <= limit:
                prompts.append(prompt)
            elif remedy is not None:
                size = f"{len(prompt.tokens)} tokens" if prompt else _far_over(task, tokenizer, limit)
                raise UserError(
                    f"{task.origin}: the prompt has {size}, over the limit of {limit} tokens; {remedy}"
                )
    return prompts
