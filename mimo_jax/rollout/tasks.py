"""Reads the rows of a source's data and turns each into a task."""

import dataclasses

from mimo_jax.agents.chat import messages_of, statement_of
from mimo_jax.data.column_names import USUAL
from mimo_jax.data.columns import Columns
from mimo_jax.data.in_memory import Data
from mimo_jax.data.readers import name_of, read_rows
from mimo_jax.data.row_options import NO_COLUMN, RowOptions
from mimo_jax.data.row_prompts import from_template, opened_with, system_of, template_kwargs_of
from mimo_jax.data.rows import Row, as_text, fold
from mimo_jax.data.tasks import has_prompt, tasks_of, with_system_prompt
from mimo_jax.envs.base import Environment
from mimo_jax.envs.registry import read_task_rows, task_of
from mimo_jax.errors import UserError
from mimo_jax.progress import say
from mimo_jax.rl.types import Task
from mimo_jax.rollout.agent_loop import AgentLoop


def read_tasks(source: Data, split: str, agents: AgentLoop | None, options: RowOptions) -> list[Task]:
    if agents is None:
        return tasks_of(read_rows(source, split=split), options, source)
    if options.prompt_format == "text":
        raise UserError('agents hold chats, so prompt_format cannot be "text"; leave it out')
    options = dataclasses.replace(options, prompt_format="chat")
    if (environment := agents.environment) is None:
        return _agents_own(read_rows(source, split=split), options)
    if any(name != NO_COLUMN or role not in USUAL for role, name in options.columns.items()):
        raise UserError("an environment knows its own columns; leave out data.columns")
    rows = read_task_rows(source, split, type(environment))
    tasks = [_environments_own(environment, row, options) for row in rows]
    if not options.prompt_template and (shown := _context_shown(rows[0], tasks[0])):
        name = name_of(source)
        say(f"{name}: the prompt takes in the column {shown!r}; columns.context=none leaves it out.")
    return tasks


def _agents_own(rows: list[Row], options: RowOptions) -> list[Task]:
    """An agent that brings its own environment gets the whole row, and may make its prompt of any columns."""
    if options.prompt_template or "prompt" in options.columns:
        return tasks_of(rows, options)
    named = [
        row if has_prompt(row) else dataclasses.replace(row, values={**row.values, "prompt": row.origin})
        for row in rows
    ]
    pairs = zip(tasks_of(named, options), rows, strict=True)
    return [dataclasses.replace(task, columns=row.values) for task, row in pairs]


def _environments_own(environment: Environment, row: Row, options: RowOptions) -> Task:
    """Has the environment make the prompt, then adds the system text and the chat template's variables."""
    columns = Columns(row, row.values, options.columns)
    # The environment may put any column in the prompt, so it is not shown those that the user turned off.
    unwanted = {name for role in options.columns for name in USUAL[role]} - {columns.find("prompt")[0]}
    values = {key: value for key, value in row.values.items() if fold(key) not in unwanted}
    if template := options.prompt_template:
        values["prompt"] = from_template(columns, template)
        values = {key: x for key, x in values.items() if fold(key) not in USUAL["context"]}
    task = task_of(environment, dataclasses.replace(row, values=values))
    chat = [*map(dict, messages_of(task))]
    if template and not any(values["prompt"].strip() in message["content"] for message in chat):
        raise UserError(f"{row.origin}: its environment reads no `prompt`; leave out data.prompt_template")
    if system := system_of(columns):
        chat = opened_with(chat, system)
    task = dataclasses.replace(
        task,
        prompt=tuple(chat),
        columns={**row.values, **task.columns},
        template_kwargs={**template_kwargs_of(row, options), **task.template_kwargs},
    )
    return with_system_prompt(task, options.system_prompt)


def _context_shown(row: Row, task: Task) -> str | None:
    """Returns a context column that ended up in the prompt, though it may have been meant for tools only."""
    columns, prompt = Columns(row, row.values, {}), statement_of(task)
    beside = (name for name in columns.candidates("context") if name != columns.find("prompt")[0])
    return next((name for name in beside if (x := columns.get(name)) and as_text(x) in prompt), None)
