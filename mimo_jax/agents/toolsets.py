"""A harness's tools for a workspace. The sets can do the same things, through different interfaces."""

import contextlib
import dataclasses
import posixpath
import shlex
from collections.abc import Callable, Iterator

from mimo_jax.agents.tools import Tool, ToolError, tool
from mimo_jax.data.tool_calls import ToolCall
from mimo_jax.sandbox.base import Command, Sandbox

_MAX_COMMAND_BYTES = 100_000  # Linux takes no argument over 128 KiB.


@dataclasses.dataclass(frozen=True)
class ToolSet:
    tools: Callable[[Sandbox], list[Tool]]
    write: Callable[[str, str], ToolCall]  # Makes the call by which a demonstration writes a text file.
    run: Callable[[str], ToolCall]  # Makes the call by which it runs a shell command.


def _run(workspace: Sandbox, command: Command, stdin: str = "") -> str:
    with _as_mistake("the command"):  # JSON can spell half a character, which UTF-8 cannot.
        f"{command}{stdin}".encode()
    if isinstance(command, str) and ("\0" in command or len(command.encode()) > _MAX_COMMAND_BYTES):
        raise ToolError(f"a command must have no null character, and at most {_MAX_COMMAND_BYTES} bytes")
    outcome = workspace.run(command, stdin.encode())
    text = (outcome.stdout + outcome.stderr).decode(errors="replace")
    if outcome.limit:
        return f"{text}\n[stopped at the limit on {outcome.limit}]".lstrip("\n")
    return f"{text}\n[exit status {outcome.status}]".lstrip("\n") if outcome.status or not text else text


@contextlib.contextmanager
def _as_mistake(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # Its own text may name a folder of the host.
        raise ToolError(f"{path:.200}: {getattr(error, 'strerror', None) or 'it cannot be used'}") from None


def _read(workspace: Sandbox, path: str) -> str:
    with _as_mistake(path):
        return workspace.read(path).decode(errors="replace")


def _write(workspace: Sandbox, path: str, content: str | bytes) -> str:
    with _as_mistake(path):
        workspace.write(path, content)
    return f"Wrote {path}"


def _replace(workspace: Sandbox, path: str, old: str, new: str) -> str:
    with _as_mistake(path):
        content = workspace.read(path)
    if (count := content.count(old.encode())) != 1:
        raise ToolError(f"the text to replace occurs {count} times in {path}; it must occur once")
    return _write(workspace, path, content.replace(old.encode(), new.encode()))


def _shell(workspace: Sandbox) -> list[Tool]:
    def bash(command: str) -> str:
        """Runs a shell command in the workspace. Only files last until the next one."""
        return _run(workspace, command)

    return [tool(bash)]


def _files(workspace: Sandbox) -> list[Tool]:
    def read_file(path: str) -> str:
        """Shows a file."""
        return _read(workspace, path)

    def write_file(path: str, content: str) -> str:
        """Creates or overwrites a file."""
        return _write(workspace, path, content)

    def edit_file(path: str, old: str, new: str) -> str:
        """Replaces text that occurs once in a file."""
        return _replace(workspace, path, old, new)

    return [tool(read_file), tool(write_file), tool(edit_file), *_shell(workspace)]


def _editor(workspace: Sandbox) -> list[Tool]:
    def editor(action: str, path: str, text: str = "", old_text: str = "") -> str:
        """The action "view" shows a file, "create" writes text to it, "replace" turns old_text into text."""
        if action == "view":
            lines = _read(workspace, path).split("\n")
            return "\n".join(f"{number}\t{line}" for number, line in enumerate(lines, 1))
        if action == "create":
            return _write(workspace, path, text)
        if action == "replace":
            return _replace(workspace, path, old_text, text)
        raise ToolError("the actions are view, create and replace")

    def terminal(line: str) -> str:
        """Runs a line in a new shell."""
        return _run(workspace, line)

    return [tool(editor), tool(terminal)]


def _python(workspace: Sandbox) -> list[Tool]:
    def python(code: str) -> str:
        """Runs a Python program in the workspace, and shows what it prints."""
        return _run(workspace, ["python3", "-"], code)

    return [tool(python)]


def _write_command(path: str, content: str) -> str:
    folder = f"mkdir -p {shlex.quote(posixpath.dirname(path))} && " if "/" in path else ""
    return f"{folder}printf %s {shlex.quote(content)} > {shlex.quote(path)}"


def _bash_call(command: str) -> ToolCall:
    return ToolCall("bash", {"command": command})


def _python_call(command: str) -> ToolCall:
    return ToolCall("python", {"code": f"import os\nos.system({command!r})"})


TOOL_SETS = {
    "shell": ToolSet(_shell, lambda path, text: _bash_call(_write_command(path, text)), _bash_call),
    "files": ToolSet(
        _files, lambda path, text: ToolCall("write_file", {"path": path, "content": text}), _bash_call
    ),
    "editor": ToolSet(
        _editor,
        lambda path, text: ToolCall("editor", {"action": "create", "path": path, "text": text}),
        lambda command: ToolCall("terminal", {"line": command}),
    ),
    "python": ToolSet(_python, lambda path, text: _python_call(_write_command(path, text)), _python_call),
}
