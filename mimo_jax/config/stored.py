"""Reads a run's stored config: how another differs from it, and how the run prompted its model."""

import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict

from mimo_jax import storage
from mimo_jax.checkpoint.store import Checkpoint
from mimo_jax.config.root import Config
from mimo_jax.data.readers import file_rows
from mimo_jax.data.row_options import RowOptions, checked_variables
from mimo_jax.data.tasks import tasks_of
from mimo_jax.errors import UserError, suggest
from mimo_jax.progress import say
from mimo_jax.report.rollouts import rollout_steps
from mimo_jax.rl.types import ONLY_SOURCE
from mimo_jax.rollout.config import DataConfig
from mimo_jax.sections import as_stored, to_json
from mimo_jax.stages.shared_config import unsourced

_LINES_READ = 256


def stored_config(checkpoint: Checkpoint) -> Config:
    """The config of the checkpoint's run. Keys that are newer than the run take their defaults."""
    return as_stored(Config, storage.read_run(checkpoint.workdir)["config"])


def with_stored_dtype(config: Config, stored: Mapping[str, Any]) -> Config:
    """Has "auto" stand for the type of the run that goes on, whatever is faster here."""
    dtype = stored.get("model", {}).get("dtype")
    return config.changed("model", dtype=dtype) if dtype and config.model.dtype == "auto" else config


def changed_keys(
    stored: Mapping[str, Any], config: Config, free: Sequence[str] = ()
) -> dict[str, tuple[Any, Any]]:
    """The old and new values of the keys that have changed, except the `free` keys and sections."""
    # The stored dict adds any key that this release does not know.
    trees = stored, to_json(as_stored(Config, stored)), to_json(with_stored_dtype(config, stored))
    unknown, known, new = (flatten_dict(tree, sep=".") for tree in trees)
    inherited = {key: known[top] for key in new if (top := unsourced(key)) in known}  # For a new source.
    old = inherited | unknown | known
    changed = (key for key in old | new if old.get(key) != new.get(key))
    bound = (key for key in changed if not any(f"{unsourced(key)}.".startswith(f"{x}.") for x in free))
    return {key: (old.get(key), new.get(key)) for key in bound}


def as_trained(checkpoint: Checkpoint | None, source: str | None = None) -> RowOptions:
    """How the run made prompts of its `source`'s rows. A mixture needs none named if its sources agree."""
    config = stored_config(checkpoint) if checkpoint else Config()
    sources = {name: own.data for name, own in config.sources.items() if own} or {ONLY_SOURCE: config.data}
    if source is not None and source not in sources:
        raise UserError(f"the model was not trained on a source {source!r}; {suggest(source, sources)}")
    if checkpoint is None:
        return RowOptions()
    formats = _formats(checkpoint, config)
    first, *others = (
        dataclasses.replace(data.row_options, trained_format=formats.get(name))
        for name, data in sources.items()
        if source in (None, name)
    )
    if all(other == first for other in others):
        return first
    say(f"The sources {', '.join(sources)} were prompted in different ways; choose one with --source.")
    agreed = (key for key, x in vars(first).items() if all(getattr(other, key) == x for other in others))
    return RowOptions.of({key: getattr(first, key) for key in agreed})


def overridden(options: RowOptions, **given: Any) -> RowOptions:
    """Applies the arguments that are not None. The chat template's variables are merged one by one."""
    given = {key: value for key, value in given.items() if value is not None}
    if "prompt_format" in given:
        given["trained_format"] = None
    if given.get("prompt_format") == "text":
        given.setdefault("system_prompt", None)
    variables = checked_variables(given.pop("chat_template_kwargs", {}), "chat_template_kwargs")
    return dataclasses.replace(
        options, chat_template_kwargs={**options.chat_template_kwargs, **variables}, **given
    )


def _formats(checkpoint: Checkpoint, config: Config) -> Mapping[str, str]:
    """By source, "text" or "chat"."""
    if config.stage(checkpoint.stage).documents_only and not config.model.source:
        return dict.fromkeys(config.sources or [ONLY_SOURCE], "text")
    if (stored := storage.read_run(checkpoint.workdir).get("prompt_formats")) is not None:
        return stored
    # The first release did not store it. Its rollouts show it, and so do its rows if they are still there.
    kinds = _raw_in_rollouts(checkpoint.workdir) or _raw_in_rows(config.data)
    return {ONLY_SOURCE: "text" if True in kinds else "chat"} if len(kinds) == 1 else {}


def _raw_in_rollouts(workdir: epath.Path) -> set[bool]:
    with contextlib.suppress(IndexError, OSError, ValueError):
        with (workdir / "rollouts" / f"{rollout_steps(workdir)[0]:06d}.jsonl").open("rb") as file:
            tasks = [json.loads(line).get("task") for line in itertools.islice(file, _LINES_READ)]
        return {isinstance(json.loads(task)["prompt"], str) for task in tasks if task}
    return set()


def _raw_in_rows(data: DataConfig) -> set[bool]:
    """Only a local file is read, since opening a model should download no data set."""
    if not os.path.isfile(file := os.path.expanduser(data.train or "")):
        return set()
    with contextlib.suppress(UserError):
        rows = [*itertools.islice(file_rows(file, epath.Path(file)), _LINES_READ)]
        return {isinstance(task.prompt, str) for task in tasks_of(rows, data.row_options)}
    return set()
