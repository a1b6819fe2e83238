"""Rebuilds a run's config from its workdir, which may be a stranger's and so must run no code by itself."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from mimo_jax import storage
from mimo_jax.config.files import load_config
from mimo_jax.config.root import Config
from mimo_jax.errors import UserError
from mimo_jax.stages.table import STAGES

_Path = tuple[str, ...]  # Not dotted text, since a name that the user chose may hold a dot.
_Keys = dict[_Path, Any]
# A colon marks a plug-in or an address, except in these keys. So a new kind of plug-in is caught too.
_INERT = re.compile(
    r"(data|model|teacher|grading|env\.options|sandbox\.variables)\..*|sandbox\.image|judge\.model"
    r"|\w+\.(text|sounds|column)|penalties\.[\w-]+\.criterion"
)
_ALWAYS_NAMED = {"agent.command", "judge.url", "judge.key_variable", "pool.address", "log.wandb"}
_ALWAYS_NAMED |= {"sandbox.mounts", "env.options.chromium"}  # These show the host's files in a sandbox.
# A later run does not inherit these from the first.
_OWN = tuple(f"{stage.key('steps')}." for stage in STAGES.values())
_OWN += tuple(f"model.{key}." for key in ("source", "architecture", "alphabet", "merges", "tokenizer"))


def workdir_config(
    workdir: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, *, flags: Sequence[str] = ()
) -> Config:
    """Returns the config that a run was trained with, for `train` to resume or to fork it.

    Args:
      workdir: The run's folder.
      overrides: As for `load_config`. They must name again each key that holds a plug-in, a command, a
        service's address or a Python object.
      flags: Those of `mimo-jax train` for the command that an error gives. By default it resumes `workdir`.

    Raises:
      UserError: If the folder is no workdir, or if such a key is not named.
    """
    overrides, run = dict(overrides or {}), storage.read_run(os.path.expanduser(workdir))
    keys = _as_written(run)
    # This is no dict by dotted key, in which one path could hide another that is spelt alike.
    stored = [(".".join(path), path) for path in keys]
    unnamed = [
        (key, path) for key, path in stored if not f"{key}.".startswith(tuple(f"{x}." for x in overrides))
    ]
    if objects := [key for key, _ in unnamed if key in run.get("from_python", ())]:
        given = ", ".join(f"{key!r}: …" for key in objects)
        raise UserError(
            f"{workdir} does not store the Python objects that were its {' and '.join(objects)}; run that"
            f" program again, or train with mimo_jax.workdir_config(DIR, {{{given}}})"
        )
    if acting := {key: keys[path] for key, path in unnamed if _acts(path, keys[path])}:
        named = [f"--config.{key}={_flag_text(value)}" for key, value in (acting | overrides).items()]
        command = shlex.join(["mimo-jax", "train", *(flags or [f"--workdir={workdir}"]), *named])
        remedy = f"run: {command}"
        if not command.isprintable():  # A line break would not survive, and an escape could hide a part.
            remedy = f"read its config.json, and give --config, or a flag for each of {[*acting]}"
        raise UserError(f"{workdir} names code or a service, which only your command may; {remedy}")
    return load_config(unflatten_dict(keys), overrides)


def _as_written(run: Mapping[str, Any]) -> _Keys:
    """Leaves out what sources and later runs inherit, so that an override reaches them as from a file."""
    keys = first = _not_inherited(run["config"], {})
    for name, later in run.get("later_runs", {}).items():
        keys = keys | {("then", name, *path): x for path, x in _not_inherited(later, first).items()}
    return keys


def _not_inherited(config: Mapping[str, Any], first: _Keys) -> _Keys:
    keys = flatten_dict(config)

    def inherited(path: _Path) -> bool:
        if path in first:
            return first[path] == keys[path] and not f"{'.'.join(path)}.".startswith(_OWN)
        top = ("rollout", "staleness") if path[2:] == ("staleness",) else path[2:]
        return path[0] == "sources" and top in keys and keys[top] == keys[path]

    return {path: value for path, value in keys.items() if not inherited(path)}


def _acts(path: _Path, value: Any) -> bool:
    """Whether the value makes a run execute code, show it the host's files, or reach another machine."""
    for section in ("then", "sources"):
        path = path[2:] if path[:1] == (section,) else path
    key = ".".join(path)
    if key == "sandbox.name" and str(value).strip() == "unsafe_host":
        return True
    return bool(value) and (key in _ALWAYS_NAMED or (":" in _flag_text(value) and not _INERT.fullmatch(key)))


def _flag_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=lambda _: "…")
