"""A workdir's own names, and its `config.json`, which says what the run is."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict

from mimo_jax import mesh, progress, storage
from mimo_jax.checkpoint import huggingface, store
from mimo_jax.config.root import Config
from mimo_jax.data.held_rows import is_in_memory
from mimo_jax.errors import UserError
from mimo_jax.report.metrics import read_metrics
from mimo_jax.sections import plain, to_json
from mimo_jax.stages.table import STAGES
from mimo_jax.training.models import LATER_RUNS
from mimo_jax.training.setup import Setup
from mimo_jax.training.versions import versions

TRANSCRIPTS = "transcripts"
_OWN_NAMES = {"model", "checkpoints", "rollouts", "metrics.jsonl", "tensorboard", "profile", "report.html"}
_OWN_NAMES |= {TRANSCRIPTS, LATER_RUNS, *(name for name, x in STAGES.items() if x.on_policy and x.section)}


def read_started(workdir: epath.Path) -> dict[str, Any] | None:
    """The `config.json` of a run that has taken a step. One that has not may start over with any config."""
    if not (workdir / "config.json").exists():
        if taken := [name for name in storage.list_names(workdir) if name in _OWN_NAMES]:
            raise UserError(
                f"{workdir} is not a workdir, and a run would overwrite its {taken[0]}; choose a new folder"
            )
        return None
    run = storage.read_run(workdir)
    if store.list_checkpoints(workdir):
        return run
    stepped = any(row["step"] for row in read_metrics(workdir))
    if stepped and (place := run.get("last_saved")):
        raise UserError(
            f"{workdir} had the checkpoint {place} and now has none, so starting again would drop its metrics"
            f" and rollouts; restore {workdir / 'checkpoints'}, or move {workdir} elsewhere"
        )
    return run if stepped or storage.list_names(workdir / TRANSCRIPTS) else None


def note_saved(checkpoint: store.Checkpoint) -> None:
    _write(checkpoint.workdir, storage.read_run(checkpoint.workdir) | {"last_saved": checkpoint.place})


def object_keys(config: Any) -> list[str]:
    """The keys whose values `config.json` cannot hold."""
    return [".".join(map(str, path)) for path, x in flatten_dict(plain(config)).items() if _is_object(x)]


def _is_object(value: Any) -> bool:
    """Whether JSON holds only its name, as for a function or for rows."""
    if isinstance(value, list | tuple | dict):
        return any(map(_is_object, value.values() if isinstance(value, dict) else value))
    return is_in_memory(value) or not isinstance(value, str | int | float | None)


def _write(workdir: epath.Path, run: dict[str, Any]) -> None:
    storage.write_whole(workdir / "config.json", json.dumps(run, indent=2) + "\n")


def write_run(
    workdir: epath.Path,
    setup: Setup,
    later_runs: Mapping[str, Config],
    forked_from: str | None,
    start: store.Checkpoint | None,
) -> None:
    present, earlier = versions(), read_started(workdir) or {}
    history = earlier.get("earlier_versions", [])
    if changed := [name for name, old in earlier.get("versions", {}).items() if present.get(name) != old]:
        progress.say(f"Changed since the last start: {', '.join(changed)}. Results may differ in their bits.")
        history = [*history, earlier["versions"]]
    restarts = earlier.get("restarts", [])
    if earlier:
        restarts = [*restarts, {"stage": start and start.stage, "step": start.step if start else 0}]
    saved = store.list_checkpoints(workdir)
    run = {
        "format_version": storage.WORKDIR_VERSION,
        "id": earlier.get("id") or uuid.uuid4().hex,
        "config": to_json(setup.config),
        "later_runs": to_json(later_runs),
        "from_python": object_keys(plain(setup.config) | {"then": later_runs}),
        "stages": [*STAGES],
        "forked_from": forked_from,
        "hashes": setup.hashes,
        "checks": setup.checks,
        "started_from": setup.started_from,
        "last_saved": saved[-1].place if saved else None,
        "prompt_formats": setup.trained_formats,
        "versions": present,
        "earlier_versions": history,
        "restarts": restarts,
        "date": setup.tokenizer.date.isoformat(),
        "devices": mesh.describe_devices(),
    }
    storage.remove_partial_files(workdir)
    _write(workdir, run)
    if not saved:
        with storage.explained("remove", workdir / "model"):
            (workdir / "model").rmtree(missing_ok=True)
        huggingface.write_card(setup.model.card, workdir / "model")
