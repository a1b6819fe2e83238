"""Tasks as the model sees them: rendered, tokenized and within the length limit."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Task

_BATCH = 256
# No real text has tokens this long on average, so longer prompts are over the limit without tokenizing.
_MAX_CHARACTERS_PER_TOKEN = 100


@dataclasses.dataclass(frozen=True)
class Prompt:
    task: Task
    tokens: Int[np.ndarray, "length"]


def _characters(task: Task) -> int:
    return (
        len(task.prompt)
        if isinstance(task.prompt, str)
        else sum(len(str(m.get("content"))) for m in task.prompt)
    )


def _encode(tasks: Sequence[Task], tokenizer: Tokenizer) -> list[list[int]]:
    try:
        return tokenizer.encode_prompts([task.prompt for task in tasks])
    except UserError as error:
        if len(tasks) == 1:
            raise UserError(f"{tasks[0].origin}: {error}") from error
        return [_encode([task], tokenizer)[0] for task in tasks]  # Finds the row at fault.


def encode_tasks(tasks: Sequence[Task], tokenizer: Tokenizer, limit: int, remedy: str | None) -> list[Prompt]:
    """A prompt over `limit` tokens is refused with `remedy`, or left out if that is None. None is cut."""
    prompts = []
    for start in range(0, len(tasks), _BATCH):
        batch = tasks[start : start + _BATCH]
        plausible = [task for task in batch if _characters(task) <= limit * _MAX_CHARACTERS_PER_TOKEN]
        encoded = dict(zip(map(id, plausible), _encode(plausible, tokenizer), strict=True))
        for task in batch:
            tokens = encoded.get(id(task))
            if tokens == []:
                raise UserError(f"{task.origin}: the prompt has no tokens; give it some text")
            if tokens is not None and len(tokens) <= limit:
                prompts.append(Prompt(task, np.array(tokens, np.int32)))
            elif remedy is not None:
                size = f"{_characters(task)} characters" if tokens is None else f"{len(tokens)} tokens"
                raise UserError(
                    f"{task.origin}: the prompt has {size}, over the limit of {limit} tokens; {remedy}"
                )
    return prompts
