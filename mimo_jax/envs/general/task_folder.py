"""Reads a `general_agent` row of Xiaomi's, and the task folder that it names. Nothing of the task's runs."""

import dataclasses
import json
import os
import posixpath
import re
import shlex
import sys
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mimo_jax import storage
from mimo_jax.data.rows import Row, without_nulls
from mimo_jax.envs import fields, xiaomi
from mimo_jax.envs.fields import Fields
from mimo_jax.errors import UserError

WORK = "/work"  # Where set-up and the verifier run.
STATE = f"{WORK}/system"  # The servers' databases.
_WORKSPACE = f"{WORK}/workspace"
_FIRST_PORT = 39101
_SETUP_SECONDS, _VERIFIER_SECONDS = 300.0, 900.0
_META = "verifier_meta.json"
_VERIFIER_FILES = ("run_verify.py", "verify.py", "rubrics.json", "answer_key.json", _META, "_helpers.py")
_IMPORT = re.compile(
    r"^[ \t]*(?:from (\w+)[\w.]* import "
    r"|import ([\w.]+(?: as \w+)?(?:, *[\w.]+(?: as \w+)?)*)[ \t\r]*(?:[#;]|$))",
    re.MULTILINE,
)
_UNPUBLISHED = {"synthesis"}  # Xiaomi's own grader, without which their verifiers grade by themselves.

Uploads = Mapping[str, Path]  # The host's files, by their absolute path in a sandbox.


@dataclasses.dataclass(frozen=True)
class Step:
    command: str
    seconds: float
    variables: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class TaskFolder:
    statement: str
    image: str
    workspace: str  # The agent's working folder.
    agent_files: Uploads
    sidecar_files: Uploads
    verifier_files: Uploads
    setup: Step
    verifier: Step
    servers: Mapping[str, Mapping[str, Any]]  # By name, the `url` and `headers` of each MCP server.
    ports: tuple[int, ...]  # Those that must be open once set-up is over.
    reward_file: str
    detail_file: str
    is_binary: bool  # Whether the row forbids partial credit.
    meta: Mapping[str, Any]  # The verifier's rubric, if it has one in the usual file.

    @property
    def rubric(self) -> list[dict[str, Any]]:
        return [item for item in self.meta.get("items") or () if isinstance(item, dict)]

    def needs_judge(self) -> bool:
        if self.rubric:
            return any(item.get("method") == "llm" for item in self.rubric)
        return any("JUDGE_KEY" in text or "JUDGE_API_KEY" in text for text in _scripts(self.verifier_files))

    def packages(self) -> frozenset[str]:
        """Returns the third-party packages that the servers and the verifier import anywhere."""
        files = {**self.sidecar_files, **self.verifier_files}
        names = set()
        for text in (*_scripts(files), str(self.meta.get("check_code") or "")):
            for single, several in _IMPORT.findall(text):
                names |= {single} if single else set(re.findall(r"(?:^|, *)(\w+)", several))
        own = {part.removesuffix(".py") for path in files if path.endswith(".py") for part in path.split("/")}
        return frozenset(names - own - sys.stdlib_module_names - _UNPUBLISHED)


def contents(files: Uploads) -> dict[str, bytes]:
    return {place: _read(path) for place, path in files.items()}


def locate(instance: Row, root: str | None) -> str:
    """Finds the task folder. Xiaomi's paths start in the data file's folder, or in the one above it.

    A stranger may have written the row, so its path may not lead out of the folder in which it starts.
    """
    named = fields.text(instance, "env_task_dir").strip()
    beside = Path(instance.folder or ".").absolute()
    starts = [Path(root).expanduser()] if root else [beside, beside.parent]
    found = [(start, os.path.realpath(start / named)) for start in starts if os.path.isdir(start / named)]
    for start, folder in found:
        if Path(folder).is_relative_to(os.path.realpath(start)):
            return folder
    for start, folder in found[:1]:
        raise UserError(
            f"{instance.origin} names the task folder {folder}, which is outside {start};"
            " if it is yours, set env.options.root to a folder that holds it"
        )
    raise UserError(
        f"{instance.origin} needs the task folder {starts[0] / named}, which is not there; download the data"
        " set's envs/ folder beside its rows, or set env.options.root to the folder that holds it"
    )


def read_task_folder(instance: Row, folder: Path) -> TaskFolder:
    where = f"{instance.origin}: {folder / 'manifest.json'}"
    stated = _json_in(folder / "manifest.json", instance)
    manifest = Fields(without_nulls(stated or _usual_manifest(folder)), where, None)
    setup, verifier = (
        Fields(manifest.get(key, dict, {}), f"{where}: {key}", None) for key in ("setup", "verifier")
    )
    uploads: dict[str, dict[str, Path]] = {"main": {}, "sidecar": {}}
    for upload in manifest.objects("uploads", None):
        uploads[upload.choice("container", uploads, "main")].update(_files_of(upload, folder))
    checks = dict(file for upload in verifier.objects("uploads", None) for file in _files_of(upload, folder))
    seconds = fields.seconds(instance, "verifier_timeout_sec") or _VERIFIER_SECONDS
    servers = {server.get("name", str): _server(server) for server in manifest.objects("mcp_servers", None)}
    ports = [urllib.parse.urlsplit(server["url"]).port or 80 for server in servers.values()]
    if not all(type(port) is int and 0 < port < 65536 for port in manifest.get("wait_ports", list, [])):
        raise UserError(f"{where}: 'wait_ports' must be a list of port numbers")
    task = TaskFolder(
        statement=_statement(instance),
        image=fields.text(instance, "docker_image").strip(),
        workspace=xiaomi.working_folder(instance, manifest.get("cwd", str, _WORKSPACE)),
        agent_files=uploads["main"],
        sidecar_files=uploads["sidecar"],
        verifier_files=checks,
        setup=_step(setup, "true", _SETUP_SECONDS),
        verifier=_step(verifier, f"python3 {WORK}/run_verify.py", seconds),
        servers=servers,
        ports=tuple(dict.fromkeys([*manifest.get("wait_ports", list, []), *ports])),
        reward_file=_place(verifier, "reward_file", "/logs/verifier/reward.json"),
        detail_file=_place(verifier, "reward_detail_file", "/logs/verifier/reward_detail.json"),
        is_binary=bool(instance.get("reward_binary_fullscore")),
        meta=_json_in(folder / _META, instance),
    )
    _check_verifier(task, f"{instance.origin}: {folder}")
    return task


def _check_verifier(task: TaskFolder, where: str) -> None:
    """Refuses a task whose verifier is missing, or is within the agent's reach."""
    files = {**task.sidecar_files, **task.verifier_files}
    for script in re.findall(rf"(?<!\S){WORK}/\S+\.(?:py|sh)(?!\S)", task.verifier.command):
        if script not in files:
            raise UserError(f"{where} has no verifier {script}; download the whole folder, or drop the row")
    state = [path for place, path in task.sidecar_files.items() if place.startswith(f"{STATE}/")]
    for path in sorted({*task.verifier_files.values(), *state} & {*task.agent_files.values()})[:1]:
        raise UserError(f"{where} gives the agent {path}, which is the verifier's; mend its manifest.json")
    servers_own = sorted(task.sidecar_files.keys() - task.agent_files.keys())
    for place in (STATE, task.reward_file, *task.verifier_files, *servers_own):
        if f"{place}/".startswith(f"{task.workspace}/") or task.workspace.startswith(f"{place}/"):
            raise UserError(f"{where}: the agent could change {place} from {task.workspace}; move either")


def _statement(instance: Row) -> str:
    queries = fields.texts(instance, "queries", required=False)
    if len(queries) > 1:
        raise UserError(f"{instance.origin} has several 'queries', which need a simulated user; drop the row")
    return queries[0] if queries else fields.text(instance, "problem_statement")


def _usual_manifest(folder: Path) -> dict[str, Any]:
    """Returns the manifest that a folder without one stands for."""

    def present(names: tuple[str, ...], place: str, container: str) -> list[dict[str, str]]:
        found = (name for name in names if (folder / name).exists())
        return [{"source": name, "target": f"{place}/{name}", "container": container} for name in found]

    tools = (path for path in (folder / "tools").glob("[!_]*.py") if path.name != "tools_test.py")
    ports = enumerate(sorted(path.stem for path in tools), _FIRST_PORT)
    servers = [{"name": name, "url": f"http://127.0.0.1:{port}/mcp"} for port, name in ports]
    uploads = present(("workspace",), WORK, "main") + present(("system", "tools"), WORK, "sidecar")
    uploads += present(("sidecar_entrypoint.py", "mcp_http.py"), "/installed-agent", "sidecar")
    start = "python3 /installed-agent/sidecar_entrypoint.py --start-and-detach"
    return {
        "uploads": uploads,
        "setup": {"command": start} if servers else {},
        "mcp_servers": servers,
        "verifier": {"uploads": present(_VERIFIER_FILES, WORK, "sidecar")},
    }


def _files_of(upload: Fields, folder: Path) -> Iterator[tuple[str, Path]]:
    source, target = folder / upload.get("source", str), _place(upload, "target")
    if not os.path.exists(source):
        raise UserError(f"{upload.where} needs {source}, which is not there; download the whole folder")
    pending = [(target, source)]
    for place, path in pending:
        if (real := _within(folder, path, upload.where)).is_file():
            yield place, real
        elif real.is_dir() and (path is source or not path.is_symlink()):
            with storage.explained("read", real):
                pending += [(f"{place}/{each.name}", each) for each in sorted(real.iterdir())]
        else:
            raise UserError(f"{upload.where}: {path} is neither a file nor a real folder; replace it by one")


def _within(folder: Path, path: Path, where: str) -> Path:
    """Follows links. A stranger may have written the folder, so none may lead out of it."""
    if not (real := Path(os.path.realpath(path))).is_relative_to(folder):
        raise UserError(f"{where}: {path} leads out of the task's folder; copy it there instead")
    return real


def _place(values: Fields, key: str, *default: str) -> str:
    place = posixpath.normpath(values.get(key, str, *default))
    if not (xiaomi.is_place(place) and place.count("/") > 1):
        raise UserError(f"{values.where}: {key!r} is {place!r:.60}; give a path such as {WORK}/name")
    return place


def _step(step: Fields, command: str, seconds: float) -> Step:
    if step.get("container", str, "sidecar") != "sidecar":
        raise UserError(f"{step.where} must run in the container 'sidecar', out of the agent's reach")
    words = step.get("command", (str, list), command)
    return Step(
        command=words if isinstance(words, str) else shlex.join(map(str, words)),
        seconds=fields.seconds(Row(step.values, step.where), "timeout_sec") or seconds,
        variables={name: str(value) for name, value in step.get("env", dict, {}).items()},
    )


def _server(server: Fields) -> dict[str, Any]:
    name, url = server.get("name", str), server.get("url", str, "")
    if (transport := server.get("transport", str, "http")) not in ("http", "streamable-http"):
        raise UserError(f"{server.where}: {name!r} uses {transport}; serve it by streamable-http instead")
    local = re.fullmatch(r"http://(?:127\.0\.0\.1|localhost):(\d{4,5})(/.*)?", url)
    if not (local and 1024 <= int(local[1]) < 65536):
        raise UserError(
            f"{server.where}: {name!r} needs the service {url!r:.100}, and a sandbox has no network;"
            " start it in the manifest's setup, on 127.0.0.1 and a port from 1024, or drop the row"
        )
    return {"url": url, "headers": {key: str(x) for key, x in server.get("headers", dict, {}).items()}}


def _json_in(path: Path, instance: Row) -> dict[str, Any]:
    """Returns the object in a file, or an empty one if there is no such file."""
    try:
        values = json.loads(_read(_within(path.parent, path, instance.origin))) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise UserError(f"{instance.origin}: {path} is not valid JSON ({error}); mend it") from None
    return Fields(values, f"{instance.origin}: {path}", None).values


def _scripts(files: Uploads) -> Iterator[str]:
    return (_read(path).decode(errors="replace") for place, path in files.items() if place.endswith(".py"))


def _read(path: Path) -> bytes:
    with storage.explained("read", path):
        return path.read_bytes()
