"""Whether a command may go on with a run, or fork it; and whether the run has anything left to do."""

from collections.abc import Mapping
from typing import Any

from etils import epath

from mimo_jax import storage
from mimo_jax.checkpoint import store
from mimo_jax.config.root import Config
from mimo_jax.config.stored import changed_keys
from mimo_jax.data.held_rows import is_in_memory
from mimo_jax.errors import UserError
from mimo_jax.report.metrics import read_metrics
from mimo_jax.stages.table import STAGES, stages_from
from mimo_jax.training.setup import Setup

# The keys and sections that may change on resume, besides `steps`. None contradicts the steps taken.
_FREE = (
    "then",
    "mesh",
    "rollout.mesh",
    "memory",
    "micro_batch",
    "rollout.slots",
    "model.expert_capacity",
    "model.kernels",
    "model.remat",
    "model.unroll",
    "log",
    "checkpoint",
    "eval.every",
    "rollout.patience",
    "rollout.devices",
    "mixer",
    "pool",
    "agent.stall_seconds",
    "agent.concurrency",
    "agent.graders",
    "judge.url",
    "judge.concurrency",
    "sandbox.mounts",
)
_OF_THE_MODEL = ("source", "architecture", "alphabet", "merges", "tokenizer", "lora")  # A fork keeps these.


def _refuse(workdir: epath.Path, change: str) -> UserError:
    saved = store.list_checkpoints(workdir)
    fork = f"fork it with --from={workdir}@{saved[-1].place} and" if saved else "start again with"
    return UserError(
        f"{workdir} holds a run that cannot go on, since {change}; only steps, {', '.join(_FREE)} may"
        f" change on resume. Undo the change, or {fork} a new --workdir"
    )


def check_config(workdir: epath.Path, run: Mapping[str, Any], config: Config) -> None:
    saved = store.list_checkpoints(workdir)
    ahead = stages_from(saved[-1].stage if saved else None)
    keys = (*_FREE, *(STAGES[name].key("steps") for name in ahead))
    keys += ("check",)  # `check_setup` compares the function that it resolves to.
    keys += tuple(key for name in STAGES for key in config.stage(name).free_keys)
    changes = [
        f"{key} changed from {old!r} to {new!r}"
        for key, (old, new) in changed_keys(run["config"], config, keys).items()
        # Rows in memory have no name to compare. `check_setup` compares their content.
        if not (old and new and is_in_memory([old, new]))
    ]
    if changes:
        raise _refuse(workdir, " and ".join(changes[:3]))


def check_setup(workdir: epath.Path, run: Mapping[str, Any], setup: Setup) -> None:
    """Refuses data, code or models that have changed. A stage that has just got steps may add new ones."""
    if run.get("started_from") not in (None, setup.started_from):
        raise UserError(
            f"it started from {setup.config.model.source}, which has changed since; move {workdir} elsewhere"
            " to run it again from there, or set it to None to leave it out"
        )
    # A run without a check has no pass rates that a new one could be mixed up with.
    for name, old in run.get("checks", {}).items():
        if old not in (None, new := setup.checks.get(name, old)):
            whose = f"sources.{name}'s" if setup.config.sources else "its"
            raise _refuse(workdir, f"{whose} check changed from {old!r} to {new!r}")
    stored = run.get("hashes", {})
    if changed := [name for name, digest in setup.hashes.items() if stored.get(name, digest) != digest]:
        raise _refuse(workdir, f"the content of {changed[0]} changed")


def check_origin(workdir: epath.Path, run: Mapping[str, Any], fork_from: str | None) -> None:
    """Refuses a `--from` that is not the one which the workdir's run was forked from."""
    origin = run.get("forked_from")
    if fork_from is not None and not (origin and store.could_name(fork_from, origin)):
        held = f"a fork of {origin}" if origin else "a run"
        raise UserError(
            f"{workdir} already holds {held}; give --from a new --workdir, or leave out --from to resume"
        )


def check_fork(start: store.Checkpoint, config: Config) -> None:
    """Refuses the changes that a fork of `start` would have to ignore."""
    passed = config.stages.keys() - stages_from(start.stage)
    kept = tuple(f"model.{key}" for key in _OF_THE_MODEL)
    kept += ("draft.model.",) if config.stage(start.stage).new_drafter else ()
    for key, (old, _) in changed_keys(storage.read_run(start.workdir)["config"], config).items():
        if key.startswith(kept):
            raise UserError(f"a fork keeps the model of {start}, so {key} must stay {old!r}")
        if (stage := key.partition(".")[0]) in passed:
            raise UserError(
                f"{start} is past the {stage} stage, so {key} must stay {old!r}; to run that stage on these"
                f" weights, use --config.model.source={start} in place of --from"
            )


def check_steps(start: store.Checkpoint, config: Config) -> None:
    steps = config.stage(start.stage).steps
    later = set(stages_from(start.stage)[1:]) & set(config.stages)
    if start.step > steps and (steps or not later):
        key = STAGES[start.stage].key("steps")
        raise UserError(
            f"{start} is already past {key}={steps}; steps count from the run's start, so raise it"
        )


def check_metrics(last: store.Checkpoint) -> None:
    """Refuses metrics that end before the checkpoint. They are written first, so no kill can cause that."""
    if not (rows := read_metrics(last.workdir)):  # As in a new fork.
        return
    stage, step = rows[-1]["stage"], rows[-1]["step"]
    if stage not in stages_from(last.stage) or (stage == last.stage and step < last.step):
        raise UserError(
            f"{last.workdir / 'metrics.jsonl'} is cut off: it ends at {stage}:{step}, before the checkpoint"
            f" {last.place}; restore it from a copy, or move it elsewhere to go on without its rows"
        )


def has_ended(workdir: epath.Path, config: Config) -> bool:
    """Whether `train` would have nothing to do, apart from `then`. It refuses the same changes of keys."""
    if not (saved := store.list_checkpoints(workdir)):
        return False
    check_config(workdir, storage.read_run(workdir), config)
    check_steps(last := saved[-1], config)
    check_metrics(last)
    reached = last.state["progress"]
    return (
        last.stage == [*config.stages][-1]
        and config.stage(last.stage).has_ended(last.step, reached["pass_rate"])
        and not reached["unevaluated"]
    )
