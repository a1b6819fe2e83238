"""The sandbox that holds a task folder's MCP servers and their state. The agent reaches it only by tools."""

import contextlib
import json
import posixpath
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import Any

from mimo_jax.agents.tools import Tool, ToolError
from mimo_jax.envs.general.software import Toolbox
from mimo_jax.envs.general.task_folder import STATE, WORK, TaskFolder, contents
from mimo_jax.errors import InfrastructureError, UserError
from mimo_jax.sandbox.base import Limits, Sandbox, Sandboxes, Spec, last_words

_MAIN = resources.files(__package__).joinpath("sidecar_main.py").read_text()
_PYTHON = "/opt/openai-agents-venv/bin/python"
_CALL_SECONDS, _LIFE_SECONDS = 120.0, 86_400.0
# A task has up to 17 servers. The memory is what Xiaomi's pods give them.
_LIMITS = Limits(memory_mib=4096, processes=1024, output_bytes=256 << 20, disk_mib=1024)
_MISSING = "import importlib.util as u, sys; print(*[name for name in sys.argv[1:] if not u.find_spec(name)])"


def spec_of(
    task: TaskFolder, files: Mapping[str, bytes], workdir: str = WORK, also: Iterable[str] = (), **rest: Any
) -> Spec:
    """Describes a sandbox with these files, by absolute path, and with room for those in `also`."""
    wanted = {posixpath.dirname(path) for path in (*files, *also)}
    outer = {workdir, "/tmp", *wanted}
    folders = [path for path in wanted if outer.isdisjoint(_parents(path)) and path not in (workdir, "/tmp")]
    scripts = frozenset(path for path, content in files.items() if content.startswith(b"#!"))
    rest.setdefault("limits", _LIMITS)
    return Spec(files, scripts, workdir=workdir, folders=tuple(folders), image_if_any=task.image, **rest)


def check_programs(sandboxes: Sandboxes, image: str, packages: frozenset[str]) -> None:
    """Refuses a task whose image is missing, or whose packages are where no image is used.

    Xiaomi's verifiers read a file that they lack a package for as empty, so the reward would be a silent 0.
    """
    with sandboxes(Spec(image_if_any=image)) as sandbox:
        names = () if sandbox.spec.image else sorted(packages)
        outcome = sandbox.run(["python3", "-c", _MISSING, *names])
    if outcome.status:
        raise UserError(f"its sandbox needs python3: {last_words(outcome.stderr) or outcome.limit}")
    if missing := outcome.stdout.decode().split():
        raise UserError(
            f"its scripts import {', '.join(missing)}, which the sandbox lacks; set sandbox.name to docker or"
            f" podman to use its image {image}, or mount a virtual environment with them (docs/sandboxes.md)"
        )


class _Broken(ToolError):
    """A server has died or hangs. The agent's call may be the cause."""


class Sidecar(Toolbox):
    """Starts the servers, and offers their tools under the names that Xiaomi's harness gives them."""

    def __init__(self, sandboxes: Sandboxes, task: TaskFolder, stack: contextlib.ExitStack) -> None:
        self.workspace: Sandbox | None = None  # The agent's, once it has been made.
        self.failure: str | None = None  # The first time that a server broke during a call.
        self._task, inside = task, f"{task.workspace}/"
        shared = contents({at: path for at, path in task.agent_files.items() if at.startswith(inside)})
        self._seen = {place.removeprefix(inside): content for place, content in shared.items()}
        spec = spec_of(task, shared | contents(task.sidecar_files), STATE, also=[_PYTHON, inside, f"{WORK}/"])
        self._sandbox = stack.enter_context(sandboxes(spec))
        self._process = self._sandbox.start(["python3", "-I", "-c", _MAIN], _LIFE_SECONDS)
        job = {"python": _PYTHON, "ports": task.ports, "servers": task.servers, "seconds": _CALL_SECONDS}
        job |= {"folder": WORK, "setup": task.setup.command, "setup_seconds": task.setup.seconds}
        try:
            listed = self._ask(job | {"variables": task.setup.variables}, task.setup.seconds + _CALL_SECONDS)
        except ToolError as error:
            raise InfrastructureError(
                f"the task's MCP servers did not start: {error} (Xiaomi's need version 1 of the package mcp,"
                f" in {_PYTHON} or else in python3: see docs/environments/general.md)"
            ) from None
        super().__init__([self._tool(server, tool) for server, tools in listed.items() for tool in tools])

    def state(self) -> dict[str, bytes]:
        """Ends the servers, and returns the files of their state by absolute path. Raises OSError."""
        self.stop()
        self._process.kill()
        return {f"{STATE}/{path}": content for path, content in self._sandbox.files().items()}

    def _tool(self, server: str, listed: Mapping[str, Any]) -> Tool:
        name = f"mcp__{server}__{listed['name']}"

        def call(**arguments: Any) -> str:
            self._mirror()
            request = {"server": server, "name": listed["name"], "arguments": arguments}
            try:
                result = self._ask(request, 2 * _CALL_SECONDS)
            except _Broken as error:
                self.failure = self.failure or f"the server of {name} failed: {error}"
                raise
            text = "\n".join(part.get("text", f"[{part.get('type')}]") for part in result.get("content", ()))
            if not text and result.get("structuredContent") is not None:
                text = json.dumps(result["structuredContent"], ensure_ascii=False)
            if result.get("isError"):
                raise ToolError(text)
            return text

        parameters = listed.get("inputSchema") or {"type": "object", "properties": {}}
        return Tool(name, listed.get("description") or "", parameters, call)

    def _ask(self, request: Mapping[str, Any], seconds: float) -> Any:
        self._process.send(json.dumps(request).encode() + b"\n")
        if not (line := self._process.readline(seconds)).endswith(b"\n"):
            outcome = self._process.finish()
            cause = f"the limit on {outcome.limit}" if outcome.limit else last_words(outcome.stderr)
            raise _Broken(f"the servers have ended: {cause}")
        if "error" in (reply := json.loads(line)):
            raise (_Broken if reply["broken"] else ToolError)(reply["error"])
        return reply["result"]

    def _mirror(self) -> None:
        """Copies the workspace's changes, since Xiaomi's servers can read it."""
        try:
            files = self.workspace.files() if self.workspace else self._seen
            for path in [*(self._seen.keys() - files.keys()), *files]:
                if files.get(path) != self._seen.get(path):
                    self._sandbox.write(f"{self._task.workspace}/{path}", files.get(path))
        except OSError:
            return  # Most tools never look at it, so the call goes on.
        self._seen = files


def _parents(path: str) -> list[str]:
    return [path[:end] for end in range(1, len(path)) if path[end] == "/"]
