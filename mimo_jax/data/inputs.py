"""The rows that `sample` and `score` take: each holds `tokens`, or a prompt to tokenize."""

import dataclasses
import os
import re
from collections.abc import Mapping

import numpy as np
from jaxtyping import Int

from mimo_jax.data.chat_format import ChatFormat, Conversation, joined
from mimo_jax.data.in_memory import Data, copied_rows
from mimo_jax.data.media.parts import Supply
from mimo_jax.data.prompt_template import columns_in, filled
from mimo_jax.data.prompts import encode_tasks
from mimo_jax.data.readers import read_rows
from mimo_jax.data.row_options import NO_COLUMN, RowOptions
from mimo_jax.data.rows import Row, parsed
from mimo_jax.data.tasks import tasks_of
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError, about
from mimo_jax.rl.types import Message, Segment, Task

Inputs = Data
_CHAT_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOO_LONG = "shorten it to fit the model's positions"


def read_inputs(
    inputs: Inputs,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    limit: int,
    options: RowOptions | None = None,
    with_replies: bool = False,
) -> list[Segment]:
    """Each row's tokens and media. `with_replies` keeps a row's completion, or its model's last turn.

    Prompts are read as in training, except that all text is raw for a model without a chat template.
    Without `with_replies`, a row in memory may be a bare string, which is read as `--prompt` is.
    It may always be a bare list of messages.
    """
    if isinstance(inputs, str | os.PathLike):
        file, rows = inputs, read_rows(inputs) if with_replies else _prompts_in(inputs)
    else:
        file, rows = None, copied_rows(_chats_as_rows(inputs), "input", None if with_replies else "question")
    if not rows:
        raise UserError("there are no inputs")
    encoded = {}
    for at, row in enumerate(rows):
        if row.get("tokens") not in (None, ""):
            if Supply.of(row).columns:
                raise UserError(f"{row.origin} has media, which `tokens` have no place for; give a `prompt`")
            encoded[at] = Segment(_token_ids(row, vocab_size, limit))
    if places := [at for at in range(len(rows)) if at not in encoded]:
        if tokenizer is None:
            origin = rows[places[0]].origin
            raise UserError(f"{origin} has no `tokens`, and the model has no tokenizer.json to make them")
        options = options or RowOptions()
        if not tokenizer.has_chat_template:
            options = dataclasses.replace(options, trained_format="text")
        tasks = _tasks([rows[at] for at in places], options, file)
        format = ChatFormat(tokenizer, reads_calls=False)
        pairs = [_before_reply(task, format) if with_replies else (task, None) for task in tasks]
        prompts = encode_tasks([task for task, _ in pairs], tokenizer, limit, _TOO_LONG)
        for at, prompt, (task, reply) in zip(places, prompts, pairs, strict=True):
            rest = _reply_tokens(task, reply, format, tokenizer, limit) if reply else []
            _check_length(len(prompt.tokens) + len(rest), task.origin, limit)
            encoded[at] = Segment(np.append(prompt.tokens, np.array(rest, np.int32)), media=prompt.media)
    return [encoded[at] for at in range(len(rows))]


def _chats_as_rows(inputs: Inputs) -> Inputs:
    """Takes a list of messages as one chat, and a list among the rows as that row's chat."""
    if not isinstance(inputs, list | tuple) or not inputs:
        return inputs
    if all(
        isinstance(item, Mapping) and item.get("role") in _CHAT_ROLES and "content" in item for item in inputs
    ):
        return [{"messages": inputs}]
    return [{"messages": item} if _is_chat(item) else item for item in inputs]


def _is_chat(item: object) -> bool:
    return isinstance(item, list | tuple) and all(isinstance(message, Mapping) for message in item)


def _prompts_in(file: str | os.PathLike[str]) -> list[Row]:
    try:
        return read_rows(file)
    except UserError as error:
        if isinstance(file, str) and re.search("no such file|name too long", str(error)):
            raise UserError(
                f'{error} (a string names a file: to give one prompt, pass the list ["…"], or use --prompt)'
            ) from None
        raise


def _tasks(rows: list[Row], options: RowOptions, file: str | os.PathLike[str] | None) -> list[Task]:
    """Makes the tasks, ignoring column names from the training config that these rows do not have."""

    def have(column: str) -> bool:
        return column == NO_COLUMN or any(row.has(column) for row in rows)

    options = dataclasses.replace(options, columns={k: x for k, x in options.columns.items() if have(x)})
    names = columns_in(template := options.prompt_template or "")
    if all(map(have, names)):
        return tasks_of(rows, options, file)
    if len(names) > 1:
        raise UserError(
            f"the prompt template needs the columns {', '.join(names)}: give rows with them as --input,"
            ' or do without it with --prompt_template=""'
        )
    plain = tasks_of(rows, dataclasses.replace(options, prompt_template=None), file)
    return [_in_template(task, template) for task in plain]


def _in_template(task: Task, template: str) -> Task:
    """Fills a one-column template with the task's raw text, or with its last user turn."""
    if isinstance(prompt := task.prompt, str):
        return dataclasses.replace(task, prompt=filled(template, lambda _: prompt))
    at = max((at for at, message in enumerate(prompt) if message["role"] == "user"), default=0)
    asked = {**prompt[at], "content": filled(template, lambda _: prompt[at]["content"])}
    return dataclasses.replace(task, prompt=(*prompt[:at], asked, *prompt[at + 1 :]))


def _before_reply(task: Task, format: ChatFormat) -> tuple[Task, Message | None]:
    """Moves the task's target turns into its prompt, except a chat's last reply, which is returned apart."""
    turns = [*task.target]
    if not turns and isinstance(text := Row(dict(task.columns), "").get("completion"), str):
        turns = [{"role": "assistant", "content": text}]
    if isinstance(task.prompt, str):
        whole = task.prompt + "".join(turn["content"] for turn in turns)
        return dataclasses.replace(task, prompt=whole), None
    reply = turns.pop() if turns and turns[-1]["role"] == "assistant" else None
    variables = format.variables_for([reply] if reply else [], task.template_kwargs)
    *earlier, last = task.prompt
    if turns and last["role"] == turns[0]["role"] == "assistant":
        last = joined(last, turns.pop(0))
    return dataclasses.replace(task, prompt=(*earlier, last, *turns), template_kwargs=variables), reply


def _reply_tokens(
    task: Task, reply: Message, format: ChatFormat, tokenizer: Tokenizer, limit: int
) -> list[int]:
    with about(task.origin):
        if Conversation([reply]).characters > limit * tokenizer.longest_token:
            raise UserError(f"the reply is over the limit of {limit} tokens; {_TOO_LONG}")
        prompt = format.prompt(conversation := Conversation.of(task))
        return tokenizer.encode_pieces(format.unended(conversation, prompt, reply), after=prompt.pieces[-1])


def _check_length(length: int, origin: str, limit: int) -> None:
    if length > limit:
        raise UserError(f"{origin} has {length} tokens, over the limit of {limit}; {_TOO_LONG}")


def _token_ids(row: Row, vocab_size: int, limit: int) -> Int[np.ndarray, "length"]:
    ids = parsed(row.get("tokens"), f"{row.origin}: the list of `tokens`")
    if not isinstance(ids, list | tuple) or not ids:
        raise UserError(f"{row.origin}: `tokens` must be a list of one or more token ids")
    _check_length(len(ids), row.origin, limit)
    for token in ids:
        number = isinstance(token, int | float | np.integer) and not isinstance(token, bool)
        if not number or not 0 <= token < vocab_size or token != int(token):
            raise UserError(
                f"{row.origin}: token {token!r} is unknown; this model's ids run from 0 to {vocab_size - 1}"
            )
    return np.array(ids, np.int32)
