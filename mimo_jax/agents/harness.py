"""Mini-harnesses: one small agent loop, and four independent parts (report, section 4.2.5)."""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mimo_jax.agents.call_formats import CALL_FORMATS, CallFormat, Reader
from mimo_jax.agents.chat import Chat, OutOfBudget
from mimo_jax.agents.history import STRATEGIES, Ask, History, Strategy
from mimo_jax.agents.results import Result, clipped, unshown
from mimo_jax.agents.tools import Tool, ToolError, call_tool, tool
from mimo_jax.agents.toolsets import TOOL_SETS, ToolSet
from mimo_jax.data.media.parts import marked, pieces_of
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.errors import UserError, suggest
from mimo_jax.plugins import load_plugin
from mimo_jax.rl.types import Message
from mimo_jax.sandbox.base import Sandbox
from mimo_jax.serving.media import Damaged

_OWN_WORK = "Solve the task yourself: do not look for an existing solution, and do not tamper with checks."
SYSTEM_PROMPTS = {
    "silent": "",
    "brief": f"Use the tools to do the task, then reply without a call. {_OWN_WORK}",
    "careful": "You are a careful assistant. Look before you change anything, change only what the task"
    f" needs, and check the result. A reply without a tool call ends your work. {_OWN_WORK}",
    "planner": "Work in steps. First say briefly what you plan, then carry it out with the tools. When it is"
    f" done, give your answer and call nothing more. {_OWN_WORK}",
    "terse": f"Act through tools. Few words. Your first reply with no call is final. {_OWN_WORK}",
}
_MAX_CALLS = 16  # Of one reply.
_UNREADABLE = "Error: the call could not be read; write it again"


@dataclasses.dataclass(frozen=True)
class Harness:
    """A loop that prompts the model and runs its tool calls. `agent.harnesses` takes one as `file.py:name`.

    Args:
      system: Text to add after the task's own system prompt, if the task has tools or a workspace.
      tools: The tools for a workspace, such as one of `toolsets.TOOL_SETS`.
      calls: How calls are written and parsed, such as one of `call_formats.CALL_FORMATS`.
      history: What the model sees of earlier turns, such as one of `history.STRATEGIES`.
      subagents: Whether to offer a `delegate` tool, which hands a task to a fresh dialogue.
      result_characters: A tool's result that is longer loses its middle.
    """

    system: str = ""
    tools: ToolSet = TOOL_SETS["shell"]
    calls: CallFormat = CALL_FORMATS["native"]
    history: Strategy = STRATEGIES["keep"]
    subagents: bool = False
    result_characters: int = 4000

    async def run(
        self,
        chat: Chat,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        workspace: Sandbox | None = None,
        max_turns: int = 20,
        reading: Callable[[Reader], Chat] | None = None,
    ) -> str:
        """Runs the agent loop until the model makes no call or the budget ends, and returns its last reply.

        If given, `reading` is passed this harness's parser of calls, and returns what replaces `chat`.
        """
        own = [*tools, *(self.tools.tools(workspace) if workspace else ())]

        async def delegate(task: str) -> str:
            """Hands a task to an assistant who has your tools but has seen nothing. Returns its report."""
            alone, opening = dataclasses.replace(self, subagents=False), [{"role": "user", "content": task}]
            return await alone.run(chat, opening, tools, workspace, max_turns, reading)

        offered = [*own, tool(delegate)] if own and self.subagents else own
        instructions, schemas = self.calls.offer(offered) if own else ("", [])
        history = History(_opening(messages, self.system, instructions) if own else list(messages))
        parameters = {tool.name: tool.parameters for tool in offered}
        ask = reading(functools.partial(self.calls.attempt, schemas=parameters)) if reading else chat

        async def result(call: ToolCall) -> Result:
            if not (self.subagents and call.name == "delegate"):
                return await asyncio.to_thread(call_tool, offered, call)
            try:
                offered[-1].check(call.arguments)
            except ToolError as error:
                return f"Error: {error}"
            return await delegate(**call.arguments)

        answer = ""
        with contextlib.suppress(OutOfBudget):
            for _ in range(max_turns):
                reply = await self._reply(history, lambda shown: ask(shown, schemas))
                answer = reply.get("content") or ""
                calls, unreadable = self.calls.parse(reply, parameters) if own else ([], False)
                if unreadable and not calls:
                    history.exchanges.append([reply, {"role": "user", "content": _UNREADABLE}])
                    continue
                if not calls:
                    break
                results = [clipped(await result(call), self.result_characters) for call in calls[:_MAX_CALLS]]
                results += [f"Error: a reply may make {_MAX_CALLS} calls"] * (len(calls) - _MAX_CALLS)
                history.exchanges.append([reply, *self.calls.results(calls, results)])
        return answer

    async def _reply(self, history: History, ask: Ask) -> Message:
        """Gets the next reply. If a tool's media cannot be decoded, the model sees an error instead."""
        while True:
            try:
                return await self.history(history, ask)
            except Damaged as error:
                if not (error.media and history.replace(error.media, unshown(error))):
                    raise  # The damaged file belongs to the task.


def _opening(messages: Sequence[Message], *texts: str) -> list[Message]:
    """The task's own system prompt comes first, in the same turn."""
    own = [messages[0]] if messages[0]["role"] == "system" else []
    text = "\n\n".join(filter(None, texts))
    first = pieces_of(own[0]) if own and own[0]["content"] else []
    system, rest = marked([*first, "\n\n" if first and text else "", text]), messages[len(own) :]
    return [{"role": "system", **system}, *rest] if system["content"] else list(rest)


_PARTS: dict[str, Mapping[str, Any]] = {
    "system": SYSTEM_PROMPTS,
    "tools": TOOL_SETS,
    "calls": CALL_FORMATS,
    "history": STRATEGIES,
    "subagents": {"subagents": True},
}


def _assembled(spec: str) -> Harness:
    fields, kinds = {}, {name: field for field, parts in _PARTS.items() for name in parts}
    for name in spec.split("+"):
        if name not in kinds:
            raise UserError(f"harness {spec!r} has the unknown part {name!r}; {suggest(name, kinds)}")
        if kinds[name] in fields:
            raise UserError(f"harness {spec!r} has two parts for its {kinds[name]}; keep one")
        fields[kinds[name]] = _PARTS[kinds[name]][name]
    return Harness(**fields)


# Each held-out harness has a part that no training harness has.
TRAINING = {
    "bash": "brief+shell+native+keep",
    "coder": "careful+files+native+compact",
    "lead": "planner+files+xml+trim+subagents",
    "plain": "silent+shell+json+trim",
}
HELD_OUT = {
    "ide": "careful+editor+native+trim",
    "notebook": "terse+python+xml+compact",
    "script": "brief+files+fenced+recent",
}
HARNESSES = {name: _assembled(spec) for name, spec in (TRAINING | HELD_OUT).items()}


def is_built_in(spec: str) -> bool:
    return spec in HARNESSES or ("+" in spec and ":" not in spec)


def load_harness(spec: str) -> Harness:
    """Returns the harness for a built-in name, for parts joined by "+", or for `file.py:name`."""
    if is_built_in(spec):
        return HARNESSES.get(spec) or _assembled(spec)
    if not isinstance(harness := load_plugin(spec, HARNESSES, "harness"), Harness):
        raise UserError(f"harness {spec!r} must be a mimo_jax.Harness")
    return harness
