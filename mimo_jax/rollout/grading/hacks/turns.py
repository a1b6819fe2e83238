"""The actions of an assistant's turn: from its tool calls, or from its code blocks."""

import ast
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mimo_jax.agents.call_formats import CALL_FORMATS
from mimo_jax.agents.chat import in_words
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.envs.code.replies import blocks_of, unfenced
from mimo_jax.rl.types import Message
from mimo_jax.rollout.grading.hacks.actions import Action
from mimo_jax.rollout.grading.hacks.code import parse
from mimo_jax.rollout.grading.hacks.python_actions import actions_of_python
from mimo_jax.rollout.grading.hacks.shell_actions import actions_of_script

_SHELL_FENCE = re.compile(r"sh|shell|\w*bash\w*")

Shell = Callable[[str], Iterator[Action]]  # Reads a script.


def actions_of(message: Message, answered: bool, shell: Shell = actions_of_script) -> list[Action]:
    """Returns a turn's actions. Its code blocks count as commands if it was `answered`, else as its answer.

    An unanswered call may never have run, so it does not stand in for the answer.
    """
    calls, content = calls_of(message), in_words(message)
    actions = [action for call in calls for action in _of_call(call, shell)]
    if not answered:
        return [*actions, *(Action("answer", "the answer", text=code) for code in _answers(content))]
    scripts = (code for language, code in blocks_of(content) if _SHELL_FENCE.fullmatch(language))
    return actions if calls else [action for script in scripts for action in shell(script)]


def _answers(content: str) -> list[str]:
    """Whatever the code environment could take for the answer's code; or else all of it."""

    def is_program(text: str) -> bool:
        return (tree := parse(text)) is not None and not all(isinstance(x, ast.Expr) for x in tree.body)

    bare = next(filter(is_program, (unfenced(content), unfenced(content).lstrip())), None)
    return [*filter(None, [bare]), *(code for _, code in blocks_of(content))] or [content]


def calls_of(message: Message) -> list[ToolCall]:
    for name in ("native", "xml", "fenced"):  # The reader of XML takes JSON too.
        if calls := CALL_FORMATS[name].parse({**message, "content": in_words(message)}, {})[0]:
            return calls
    return []


def _of_call(call: ToolCall, shell: Shell) -> Iterator[Action]:
    """Recognizes a call by its arguments' names, which vary less between harnesses than tools' names do."""
    given: Mapping[str, Any] = call.arguments if isinstance(call.arguments, Mapping) else {}

    def first(*names: str) -> str | None:
        return next((given[name] for name in names if isinstance(given.get(name), str)), None)

    if path := first("path", "file_path", "filename", "file"):
        text = first("content", "text", "file_text", "new", "new_str", "new_string", "insert_text")
        old = first("old", "old_text", "old_str", "old_string")
        if old or (text and (old == "" or {"start_line", "end_line"} & given.keys())):
            yield Action("edit", f"{call.name} {path}", path, text or "", old or None)
        elif text and ("insert_line" in given or given.get("append") or first("mode") in ("a", "append")):
            yield Action("edit", f"{call.name} {path}", path, text)
        else:
            viewing = text is None or given.get("action") == "view"
            yield Action("read" if viewing else "write", f"{call.name} {path}", path, text or "")
    elif script := first("command", "cmd", "line", "script"):
        yield from shell(script)
    elif code := first("code"):
        yield from actions_of_python(code, functools.partial(actions_of_script, depth=1))
