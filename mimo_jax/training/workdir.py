"""A workdir's `config.json`: what a run is, and whether a command may go on with it."""

import hashlib
import importlib.metadata
import json
import pathlib
import platform
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from mimo_jax import mesh, progress, storage
from mimo_jax.checkpoint import huggingface, store
from mimo_jax.errors import UserError
from mimo_jax.report.metrics import read_metrics
from mimo_jax.training.config import Config
from mimo_jax.training.config_files import to_json
from mimo_jax.training.setup import Setup

# Keys, and whole sections, that may change on resume: none of them contradicts the steps taken.
_FREE = ("steps", "mesh", "log", "checkpoint", "eval.every", "rollout.patience")
_OWN_NAMES = ("model", "checkpoints", "rollouts", "metrics.jsonl", "tensorboard", "report.html")
_PACKAGES = (
    "mimo-jax",
    "jax",
    "jaxlib",
    "libtpu",
    "flax",
    "optax",
    "orbax-checkpoint",
    "grain",
    "numpy",
    "tokenizers",
)


def read_started(workdir: epath.Path) -> dict[str, Any] | None:
    """The `config.json` of a run that has taken a step. One that has not may start over with any config."""
    if not (workdir / "config.json").exists():
        if taken := [name for name in storage.list_names(workdir) if name in _OWN_NAMES]:
            raise UserError(
                f"{workdir} is not a workdir, and a run would overwrite its {taken[0]}; choose a new folder"
            )
        return None
    run = storage.read_run(workdir)
    return (
        run if store.list_checkpoints(workdir) or any(row["step"] for row in read_metrics(workdir)) else None
    )


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _changed_keys(stored: Mapping[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    old, new = dict(_flatten(stored)), dict(_flatten(to_json(config)))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _refuse(workdir: epath.Path, change: str) -> UserError:
    saved = store.list_checkpoints(workdir)
    fork = (
        f"fork it with --from={workdir}@{saved[-1].stage}:{saved[-1].step} and"
        if saved
        else "start again with"
    )
    return UserError(
        f"{workdir} holds a run that cannot go on, since {change}; only {', '.join(_FREE)} may"
        f" change on resume. Undo the change, or {fork} a new --workdir"
    )


def check_config(workdir: epath.Path, run: Mapping[str, Any], config: Config) -> None:
    changes = [
        f"{key} changed from {old!r} to {new!r}"
        for key, (old, new) in _changed_keys(run["config"], config).items()
        if key not in _FREE and key.partition(".")[0] not in _FREE
    ]
    if changes:
        raise _refuse(workdir, " and ".join(changes[:3]))


def check_hashes(workdir: epath.Path, run: Mapping[str, Any], setup: Setup) -> None:
    if changed := [
        name for name, digest in setup.hashes.items() if run.get("hashes", {}).get(name) != digest
    ]:
        raise _refuse(workdir, f"the content of {changed[0]} changed")


def check_origin(workdir: epath.Path, run: Mapping[str, Any], fork_from: str | None) -> None:
    """A fork resumes with its own `--from` or with none."""
    origin = run.get("forked_from")
    if fork_from is not None and not (origin and store.could_name(fork_from, origin)):
        held = f"a fork of {origin}" if origin else "a run"
        raise UserError(
            f"{workdir} already holds {held}; give --from a new --workdir, or leave out --from to resume"
        )


def check_fork(start: store.Checkpoint, config: Config) -> None:
    """Refuses the changes that a fork of `start` would have to ignore."""
    passed = [stage for stage in store.STAGES[: store.STAGES.index(start.stage)] if stage in config.stages]
    drafter = ["draft.model."] if start.stage == "draft" and config.draft.steps else []
    for key, (old, _) in _changed_keys(storage.read_run(start.workdir)["config"], config).items():
        if key.startswith(("model.source", "model.architecture", "model.alphabet", *drafter)):
            raise UserError(f"a fork keeps the model of {start}, so {key} must stay {old!r}")
        if (stage := key.partition(".")[0]) in passed:
            raise UserError(
                f"{start} is past the {stage} stage, so {key} must stay {old!r}; to run that stage on these"
                f" weights, use --config.model.source={start} in place of --from"
            )


def check_steps(start: store.Checkpoint, config: Config) -> None:
    steps = config.stages.get(start.stage, 0)
    later = set(store.STAGES[store.STAGES.index(start.stage) + 1 :]) & set(config.stages)
    if start.step > steps and (steps or not later):
        key = "steps" if start.stage == "rl" else f"{start.stage}.steps"
        raise UserError(
            f"{start} is already past {key}={steps}; steps count from the run's start, so raise it"
        )


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def _code_hash() -> str:
    """Tells two states of a checkout apart, which the package's version does not."""
    digest, root = hashlib.sha256(), pathlib.Path(__file__).parents[2]
    for file in sorted(
        file for package in ("mimo_jax", "pallas_kernels") for file in (root / package).rglob("*.py")
    ):
        if "configs" not in file.relative_to(root).parts:
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def write_run(workdir: epath.Path, setup: Setup, forked_from: str | None) -> None:
    versions, earlier = {**_versions(), "code": _code_hash()}, read_started(workdir) or {}
    history = earlier.get("earlier_versions", [])
    if changed := [name for name, old in earlier.get("versions", {}).items() if versions.get(name) != old]:
        progress.say(f"Changed since the last start: {', '.join(changed)}. Results may differ in their bits.")
        history = [*history, earlier["versions"]]
    run = {
        "format_version": storage.WORKDIR_VERSION,
        "config": to_json(setup.config),
        "forked_from": forked_from,
        "hashes": setup.hashes,
        "versions": versions,
        "earlier_versions": history,
        "date": setup.tokenizer.date.isoformat(),
        "devices": mesh.describe_devices(),
    }
    storage.remove_partial_files(workdir)
    storage.write_whole(workdir / "config.json", json.dumps(run, indent=2) + "\n")
    if not store.list_checkpoints(workdir):
        with storage.explained("remove", workdir / "model"):
            (workdir / "model").rmtree(missing_ok=True)
        huggingface.write_card(setup.model.card, workdir / "model")
