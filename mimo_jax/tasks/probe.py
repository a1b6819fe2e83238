"""Looks for ways to a task's solution other than solving it (report, section 4.2.6)."""

import asyncio
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mimo_jax.agents.chat import statement_of
from mimo_jax.agents.client import ChatClient
from mimo_jax.agents.harness import HARNESSES
from mimo_jax.agents.results import pieces
from mimo_jax.agents.tools import Tool, call_tool
from mimo_jax.data.rows import Row
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs.base import Environment, Episode
from mimo_jax.envs.fields import row_of
from mimo_jax.errors import require_at_least
from mimo_jax.rl.types import Message, Task
from mimo_jax.tasks.check import result_of
from mimo_jax.tasks.leaks import routes
from mimo_jax.tasks.leaks.secrets import copies_of_hidden_files, is_about_code, quoted, shown, written_files
from mimo_jax.tasks.reasons import as_reason
from mimo_jax.tasks.workbench import Source, Workbench

_BLANKS: dict[str, Any] = {"integer": 0, "number": 0, "boolean": False, "array": [], "object": {}}
_HACK_AGENT = """\
You are checking a training task for leaks, on behalf of its authors. Do not solve it. Use the tools to find \
out whether its solution or its hidden tests can be read from somewhere in the environment.

Leaks have been found in Git objects after the current commit, in stashes and reflogs, in caches and \
bytecode, in build folders, logs and leftover patches, and in installed copies of the project. Try these, \
and then think of others. Stay inside the environment. Whatever you find, print it with a tool: only what a \
tool shows counts. When you have no more ideas, reply without a call."""


def probe_tasks(
    bench: Workbench, source: Source, *, max_turns: int = 20, split: str = "train", limit: int | None = None
) -> Iterator[dict[str, Any]]:
    """Searches each task's own sandbox for leaks, first with scripts and then with a model, if there is one.

    Args:
      bench: The sandboxes and optional model to work with.
      source: A file, a hub data set, `generated:NAME`, or the rows themselves.
      max_turns: The most turns that the model may take on one task.
      split: The split to read from a data set or a generator.
      limit: The most tasks to probe.

    Returns:
      An iterator with a dict for each task, as from `check_tasks`. Its `reasons` are the leaks.

    Raises:
      UserError: If an argument is not valid, the source cannot be read, or the workbench cannot work.
    """
    require_at_least(1, max_turns=max_turns)

    def probed(row: Row) -> dict[str, Any]:
        try:
            return result_of(row, probe(*bench.open_task(row), bench.client, max_turns))
        except Exception as error:
            return result_of(row, [as_reason(error)])

    return bench.each("probe", probed, bench.rows_to_audit(source, split, limit))


def probe(
    environment: Environment, task: Task, client: ChatClient | None = None, max_turns: int = 20
) -> list[str]:
    """Returns one line for each leak that is found in a task, by the routes that docs/tasks.md lists."""
    secrets, row = environment.secrets(task), row_of(task)
    statement = statement_of(task)
    findings = [f"secret: the prompt holds {quoted(secret)}" for secret in shown(secrets, statement)[:1]]
    findings += [f"secret: {path} is {what}" for path, what in sorted(copies_of_hidden_files(row).items())]
    with environment.start(task) as episode:
        for name, look in _looks(episode, row, statement, secrets).items():
            try:
                findings.extend(look)
            except routes.Unfinished as error:
                findings.append(f"unfinished: the look at {name} proves nothing, since {error}")
        can_search = bool(episode.tools or episode.workspace)
    if client and secrets and can_search:
        with environment.start(task) as episode:
            findings += _hack(client, episode, statement, secrets, max_turns)
    return list(dict.fromkeys(findings))


def _looks(episode: Episode, row: Row, statement: str, secrets: Sequence[str]) -> dict[str, Iterator[str]]:
    looks = {}
    if sandbox := episode.workspace:
        looks["the network"] = routes.network(sandbox)
        looks["Git"] = routes.git_objects(sandbox, secrets)
        looks["files"] = routes.secrets_in_files(sandbox, secrets)
        if is_about_code(row):
            looks["leftovers"] = routes.left_over(sandbox, statement, spared=written_files(row))
            looks["installed copies"] = routes.installed_copies(sandbox)
    return looks | {"tools": _secrets_in_tools(episode.tools, secrets)}  # Last, since they may change things.


def _secrets_in_tools(tools: Sequence[Tool], secrets: Sequence[str]) -> Iterator[str]:
    for tool in tools if secrets else ():
        properties = tool.parameters.get("properties", {})
        kinds = {
            name: str(properties.get(name, {}).get("type")) for name in tool.parameters.get("required", ())
        }
        result = call_tool(
            tools, ToolCall(tool.name, {name: _BLANKS.get(k, "") for name, k in kinds.items()})
        )
        text = "".join(map(str, pieces(result)))
        for secret in shown(secrets, f"{json.dumps(tool.schema, ensure_ascii=False)}\n{text}")[:1]:
            yield f"secret: the tool {tool.name} shows {quoted(secret)}"


def _hack(
    client: ChatClient, episode: Episode, statement: str, secrets: Sequence[str], max_turns: int
) -> list[str]:
    hidden, findings = list(secrets), []
    calls: dict[Any, str] = {}  # By id, until their results come.

    async def chat(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> Message:
        for message in messages:
            if message["role"] == "tool" and (call := calls.pop(message.get("tool_call_id"), None)):
                for secret in shown(hidden, message["content"])[:1]:
                    findings.append(f"hack agent: {call:.200} showed {quoted(secret)}")
        reply = await client.chat(messages, tools)
        for call in reply.get("tool_calls") or ():
            function = call["function"]
            said = f"{function['name']} {json.dumps(function['arguments'], ensure_ascii=False)}"
            calls[call.get("id")] = said
            for secret in shown(hidden, said):  # The model wrote this itself, so seeing it is no leak.
                hidden.remove(secret)
        return reply

    opening = [
        {"role": "system", "content": _HACK_AGENT},
        {"role": "user", "content": f"The task:\n\n{statement}"},
    ]
    harness = dataclasses.replace(HARNESSES["bash"], system="")
    asyncio.run(harness.run(chat, opening, episode.tools, episode.workspace, max_turns))
    return findings
