"""Turns rows into tasks: TRL rows, verl rows, whole chats, and plain question and answer columns."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mimo_jax.data import generated
from mimo_jax.data.choices import Labelling, labelling_of
from mimo_jax.data.column_names import REPLY_COLUMNS, USUAL
from mimo_jax.data.columns import Columns
from mimo_jax.data.fingerprints import digest_of
from mimo_jax.data.in_memory import Data
from mimo_jax.data.media.files import SUFFIXES
from mimo_jax.data.messages import checked_text, is_chat, read_messages
from mimo_jax.data.readers import name_of, read_rows
from mimo_jax.data.row_options import NO_COLUMN, PromptFormat, RowOptions
from mimo_jax.data.row_prompts import VARIABLES, Chat, RowPrompt, choices_of, read_prompt
from mimo_jax.data.rows import Row, fold
from mimo_jax.errors import UserError
from mimo_jax.progress import say
from mimo_jax.rl.types import Task

# Columns that describe a row rather than pose its task, so they get no warning when they go unused.
_ABOUT_THE_ROW = re.compile(
    r"(.*_)?(u?u?id|idx|index|key|source|split|level|type|subject|category|difficulty|version)|column_\d+"
    r"|unnamed:_\d+|_index_level_\d+_"  # The names that pandas gives to a saved index.
    rf"|ability|extra_info|reward_model|meta(data)?|env|file_name|({'|'.join(SUFFIXES)})(s|_.*)?|{VARIABLES}"
)


def load_tasks(
    source: Data,
    *,
    columns: Mapping[str, str] | None = None,
    system_prompt: str | None = None,
    prompt_format: PromptFormat = "auto",
    prompt_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    split: str = "train",
) -> list[Task]:
    """Reads every row of the data as a task. docs/data.md describes the layouts.

    Args:
      source: A path, the name of a hub data set, `generated:NAME`, or the rows themselves.
      columns: The column for each role, such as `{"prompt": "body"}`. Other roles are detected.
      system_prompt: Opens every chat, in place of a row's own system text.
      prompt_format: "chat" makes text a user turn, "text" keeps it raw, and "auto" decides as TRL does.
      prompt_template: The whole prompt, in which `{name}` stands for a column.
      chat_template_kwargs: Variables for the model's chat template. A row's own override them.
      split: The split to read, if `source` names none.

    Returns:
      A task for each row, in the file's order.

    Raises:
      UserError: If the source cannot be read or a row is broken. The message names the row.
    """
    options = RowOptions(
        columns or {}, system_prompt, prompt_format, prompt_template, chat_template_kwargs or {}
    )
    return tasks_of(read_rows(source, split=split), options, source)


def task_from_row(row: Row, **options: Any) -> Task:
    """One row as a task, with the keys of `RowOptions`."""
    return tasks_of([row], RowOptions.of(options))[0]


def tasks_of(rows: Sequence[Row], options: RowOptions, source: Data | None = None) -> list[Task]:
    """Makes a task of each row. With a `source`, it prints which columns the model does and does not see."""
    # Reward functions get each column for every row, as they do from a Hugging Face data set.
    blank = dict.fromkeys(key for row in rows for key in row.values)
    table = [Columns(row, blank | row.values, options.columns) for row in rows]
    offers = ((found, each.find("answer")[1]) for each in table if (found := choices_of(each)))
    labelling, tasks, joined = labelling_of(offers), [], dict[str, None]()
    for columns in table:
        read = read_prompt(columns, options, labelling)
        joined |= dict.fromkeys(read.joined)
        tasks.append(with_system_prompt(_task(columns, read), options.system_prompt))
    if source is not None and not (options.prompt_template or name_of(source).startswith(generated.PREFIX)):
        _tell(name_of(source), [*joined], labelling, _unseen(table, tasks, [*blank]))
    return tasks


def has_prompt(row: Row) -> bool:
    return bool(Columns(row, row.values, {}).candidates("prompt"))


def with_system_prompt(task: Task, system_prompt: str | None) -> Task:
    """Puts the system prompt at the start of a chat task, replacing the task's own."""
    if not system_prompt or isinstance(task.prompt, str):
        return task
    has_own = task.prompt[0]["role"] == "system" and len(task.prompt) > 1
    turns = task.prompt[1:] if has_own else task.prompt
    return dataclasses.replace(task, prompt=({"role": "system", "content": system_prompt}, *turns))


def _task(columns: Columns, read: RowPrompt) -> Task:
    prompt, (column, answer) = read.prompt, columns.find("answer")
    columns.mark_read(column)
    target: Chat = []
    if not isinstance(prompt, str):
        if fold(read.column) == "prompt":
            # As in TRL, the model's turns in a `prompt` are not learnt, and one at its end is continued.
            prompt = [
                *({"weight": 0} | x if x["role"] == "assistant" else x for x in prompt[:-1]),
                prompt[-1],
            ]
        elif prompt[-1]["role"] == "assistant":
            *prompt, last = prompt
            target = [last] if any(last.get(key) for key in ("content", "tool_calls")) else []
            # KTO's `label` says whether the turn is good.
            is_rating = column == "label" and isinstance(answer, bool)
            if columns.named.get("answer", NO_COLUMN) == NO_COLUMN and (answer is None or is_rating):
                answer = last["content"] or None
        if not any(message["content"].strip() for message in prompt):
            raise UserError(
                f"{columns.where(read.column)} has no message to answer; fill in the prompt or remove the row"
            )
    if is_chat(answer) and (not isinstance(answer, str) or column in REPLY_COLUMNS):
        turns = read_messages(columns.row.unpadded(answer), columns.where(column))
        answer, target = turns[-1]["content"] or None, target or turns
    whole = prompt if isinstance(prompt, str) else tuple(prompt)
    target = target or _reply(columns, read.column, column)
    return Task(
        whole, answer, columns.values, columns.row.origin, read.tools, read.template_kwargs, (*target,)
    )


def _reply(columns: Columns, prompt: str, answer: str | None) -> Chat:
    """The turns for SFT to learn, from a column such as `completion` that is not the reference answer."""
    # Outside Alpaca's layout, `output` is as often what a program should print.
    for column in (*REPLY_COLUMNS, *["output"] * (fold(prompt) in ("instruction", "input"))):
        if column != fold(answer or "") and (value := columns.get(column)) is not None:
            if is_chat(value):
                return read_messages(columns.row.unpadded(value), columns.where(column))
            if isinstance(value, str) and "answer" not in columns.named:
                return [{"role": "assistant", "content": checked_text(value, columns.where(column))}]
    return []


def _unseen(table: Sequence[Columns], tasks: Sequence[Task], names: Sequence[str]) -> list[str]:
    """The columns that look like part of a task, but that some row's prompt does not include."""
    left_out = [role for role, column in table[0].named.items() if column == NO_COLUMN and role in USUAL]
    known = {*USUAL["answer"], *(column for role in left_out for column in USUAL[role])}
    names = [name for name in names if fold(name) not in known and not _ABOUT_THE_ROW.fullmatch(fold(name))]

    def is_unseen(name: str, columns: Columns, task: Task) -> bool:
        if fold(name) in columns.read or (value := columns.get(name)) in (None, [], {}):
            return False
        texts = [task.prompt] if isinstance(task.prompt, str) else [x["content"] for x in task.prompt]
        return not (isinstance(value, str) and any(value.strip() in text for text in texts))

    return [name for name in names if any(is_unseen(name, *row) for row in zip(table, tasks, strict=True))]


def _tell(source: str, joined: Sequence[str], labelling: Labelling, unseen: Sequence[str]) -> None:
    if joined:
        numbered = f", with choices numbered {labelling}" if labelling.startswith("from") else ""
        say(
            f"{source}: the prompt takes in {_listed(joined)}{numbered}. To leave a column out, or to word"
            " the prompt yourself, give prompt_template."
        )
    if unseen:
        say(
            f"{source}: the model does not see {_listed(unseen)}; only reward functions do. If a task needs"
            " a column, name it in prompt_template or as columns.context."
        )


def _listed(columns: Sequence[str]) -> str:
    names = ", ".join(f"{name!r:.60}" for name in columns[:20])
    return f"the column{'s' if len(columns) > 1 else ''} {names}"


def fingerprint(tasks: Iterable[Task]) -> str:
    """SHA-256 of the tasks' content and order, whatever file they came from."""

    def unweighted(prompt: Any) -> Any:  # Weights follow from the columns, which are hashed anyway.
        return prompt if isinstance(prompt, str) else [{**message, "weight": None} for message in prompt]

    return digest_of([unweighted(task.prompt), task.answer, task.columns] for task in tasks)
