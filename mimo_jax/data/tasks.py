"""Turns rows into tasks: TRL rows, verl rows, and plain question and answer columns."""

import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from mimo_jax.data.media.files import SUFFIXES
from mimo_jax.data.media.parts import Supply, marked, read_content, text_only, with_rest
from mimo_jax.data.readers import read_rows
from mimo_jax.data.rows import Row, fold, lookup
from mimo_jax.errors import UserError, suggest
from mimo_jax.rl.media import media_in
from mimo_jax.rl.types import Message, Task

PromptFormat = Literal["auto", "chat", "text"]

# In order of preference. A short answer comes before a worked solution.
_PROMPT_COLUMNS = (
    "prompt",
    "question",
    "problem",
    "query",
    "instruction",
    "messages",
    "conversation",
    "input",
)
_ANSWER_COLUMNS = (
    *("reward_model.ground_truth", "answer", "ground_truth", "final_answer", "expected_answer", "solution"),
    *("target", "label", "completion", "response", "output"),
)
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


def load_tasks(
    source: str | os.PathLike[str],
    *,
    columns: Mapping[str, str] | None = None,
    system_prompt: str | None = None,
    prompt_format: PromptFormat = "auto",
    split: str = "train",
) -> list[Task]:
    """Every row of a file or a hub data set as a task; see `task_from_row` and `read_rows`."""
    columns = _check_options(columns, system_prompt, prompt_format)
    rows = read_rows(source, split=split)
    # Reward functions get each column for every row, as they do from a Hugging Face data set.
    blank = dict.fromkeys(key for row in rows for key in row.values)
    return [_task(row, blank | row.values, columns, system_prompt, prompt_format) for row in rows]


def task_from_row(
    row: Row,
    *,
    columns: Mapping[str, str] | None = None,
    system_prompt: str | None = None,
    prompt_format: PromptFormat = "auto",
) -> Task:
    """One row as a task.

    Args:
      row: The row.
      columns: Those of "prompt", "answer" and each kind of media, dotted if nested. The rest are detected.
      system_prompt: Opens the chat, in place of the row's own system message.
      prompt_format: "text" is continued as it stands; "chat" makes text a user turn. "auto" is "text" only
        for a string in a column called `prompt` with no system prompt, as in TRL.
    """
    columns = _check_options(columns, system_prompt, prompt_format)
    return _task(row, row.values, columns, system_prompt, prompt_format)


def has_prompt(row: Row) -> bool:
    return _find(row, row.values, None, _PROMPT_COLUMNS)[0] is not None


def with_system_prompt(task: Task, system_prompt: str | None) -> Task:
    """It opens a chat, in place of the task's own."""
    if not system_prompt or isinstance(task.prompt, str):
        return task
    has_own = task.prompt[0]["role"] == "system" and len(task.prompt) > 1
    turns = task.prompt[1:] if has_own else task.prompt
    return dataclasses.replace(task, prompt=({"role": "system", "content": system_prompt}, *turns))


def fingerprint(tasks: Iterable[Task]) -> str:
    """SHA-256 of the tasks' content and order, whatever file they came from."""
    digest = hashlib.sha256()
    for task in tasks:
        content = _plain([task.prompt, task.answer, task.columns])
        digest.update(json.dumps(content, sort_keys=True, default=str).encode() + b"\n")
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):  # Parquet spells an absent field as null.
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, set):
        return sorted(map(repr, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _check_options(
    columns: Mapping[str, str] | None, system_prompt: str | None, prompt_format: str
) -> dict[str, str]:
    """Returns the roles to which `columns` gives a name."""
    columns = columns or {}
    if isinstance(columns, str):
        raise UserError(f'columns must be a mapping such as {{"prompt": "question"}}, not {columns!r}')
    for role in columns:
        if role not in (roles := ("prompt", "answer", *SUFFIXES)):
            raise UserError(f"columns has the unknown key {role!r}; {suggest(role, roles)}")
    if prompt_format not in (formats := ("auto", "chat", "text")):
        raise UserError(f"unknown prompt_format {prompt_format!r}; {suggest(prompt_format, formats)}")
    if prompt_format == "text" and system_prompt:
        raise UserError('raw text has no place for a system prompt: drop it, or use prompt_format "chat"')
    return {role: column for role, column in columns.items() if column}


def _task(
    row: Row, values: Mapping[str, Any], columns: Mapping[str, str], system_prompt: str | None, form: str
) -> Task:
    column, value = _find(row, values, columns.get("prompt"), _PROMPT_COLUMNS)
    for kind in columns.keys() & SUFFIXES.keys():
        if columns[kind] != "none":
            _find(row, values, columns[kind], ())  # It refuses a column that no row has.
    supply = Supply.of(row, columns)
    if supply.columns and _is_blank(value):  # The picture or the sound is all of the question.
        column, value = column or "question", ""
    if column is None:
        raise UserError(f"{row.origin} has no prompt column, only {row.names}: name it under columns.prompt")
    where = f"{row.origin}: column {column!r}"
    if (_is_blank(value) and not supply.columns) or value == []:
        raise UserError(f"{where} is empty; fill in the prompt or remove the row")
    _, answer = _find(row, values, columns.get("answer"), _ANSWER_COLUMNS)
    if isinstance(answer, list) and answer and isinstance(answer[-1], Mapping) and "role" in answer[-1]:
        answer = _messages(answer, f"{row.origin}: the answer")[-1]["content"]

    prompt: str | tuple[Message, ...]
    if isinstance(value, str):
        if column == "instruction" and not _is_blank(row.get("input")):  # Alpaca's two halves.
            value = f"{value}\n\n{row.get('input')}"
        raw = form == "text" or (form == "auto" and fold(column) == "prompt" and not system_prompt)
        if supply.columns and form == "text":
            raise UserError(f'{row.origin} has media, which stand only in a chat; use prompt_format "auto"')
        if raw and not supply.columns:
            prompt = _text(value, where)
        else:
            asked = message_of({"role": "user", "content": value}, where, supply)
            prompt = tuple(with_rest([asked], supply, row.origin))
    elif form == "text":
        raise UserError(f'{where} does not hold text, which prompt_format "text" needs; use "auto"')
    else:
        prompt = tuple(with_rest(_messages(value, where, supply), supply, row.origin))
        if fold(column) != "prompt" and prompt[-1]["role"] == "assistant":
            answer = answer if columns.get("answer") else prompt[-1]["content"]
            prompt = prompt[:-1]
        if not any(message["content"].strip() for message in prompt):
            raise UserError(f"{where} has no message to answer; fill in the prompt or remove the row")
    return with_system_prompt(Task(prompt, answer, values, row.origin), system_prompt)


def _find(
    row: Row, values: Mapping[str, Any], named: str | None, candidates: Sequence[str]
) -> tuple[str | None, Any]:
    """The named column, or else the first candidate that this row fills, or else has; and its value."""
    present = None
    for column in [named] if named else candidates:
        for source in (row.values, values):  # Its own spelling first: the other rows' columns are blank here.
            try:
                value = lookup(source, column)
            except KeyError:
                continue
            if not _is_blank(value):
                return column, value
            present = present or column
            break
    if named and not present:
        raise UserError(f"{row.origin} has no column {named!r}; {suggest(named, _paths(values))}")
    return present, None


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _paths(values: Mapping[str, Any]) -> list[str]:
    nested = [f"{key}.{inner}" for key, item in values.items() if isinstance(item, Mapping) for inner in item]
    return [*values, *nested]


def _messages(value: Any, where: str, supply: Supply | None = None) -> tuple[Message, ...]:
    if not isinstance(value, list | tuple) or not value:
        raise UserError(f"{where} holds {value!r:.60}; it must be text or a list of messages")
    return tuple(message_of(item, f"{where}, message {at}", supply) for at, item in enumerate(value, 1))


def message_of(item: Any, where: str, supply: Supply | None = None) -> Message:
    # Parquet gives every message the fields of all; a template must not see those as set.
    fields = item.items() if isinstance(item, Mapping) else ()
    message = {fold(key): value for key, value in fields if value is not None}
    content = message.get("content", "" if "tool_calls" in message else None)
    if not isinstance(message.get("role"), str) or not isinstance(content, str | list):
        raise UserError(f'{where} is {item!r:.80}; write it as {{"role": "user", "content": "…"}}')
    role = message["role"].strip().lower()
    if role not in _ROLES:
        raise UserError(f"{where} has the unknown role {message['role']!r}; {suggest(role, _ROLES)}")
    if not media_in(message):
        message |= marked(
            read_content(content, where, text_only() if role == "assistant" else supply or Supply())
        )
    if role == "assistant" and media_in(message):
        raise UserError(f"{where} is the model's, which writes only text; move its media to a user's turn")
    return message | {"role": role, "content": _text(message["content"], where)}


def _text(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # JSON can spell half a surrogate pair; no tokenizer takes one.
        raise UserError(f"{where} holds half a character, {text[error.start]!a}; remove it") from None
    return text
