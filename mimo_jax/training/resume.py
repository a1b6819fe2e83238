"""Whether a command may go on with a run, or fork it; and whether the run has anything left to do."""

from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict

from mimo_jax import storage
from mimo_jax.checkpoint import store
from mimo_jax.errors import UserError
from mimo_jax.report.metrics import read_metrics
from mimo_jax.training.config import Config, steps_key, unsourced
from mimo_jax.training.config_files import to_json, with_newer_fields
from mimo_jax.training.setup import Setup

# Keys, and whole sections, that may change on resume: none of them contradicts the steps taken.
_FREE = (
    "steps",  # Of the stage under way, and of later ones.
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


def changed_keys(
    stored: Mapping[str, Any], config: Config, free: Sequence[str] = ()
) -> dict[str, tuple[Any, Any]]:
    """With their old and new values, apart from the keys and sections that are `free`."""
    if architecture := stored.get("model", {}).get("architecture"):
        stored = {**stored, "model": stored["model"] | {"architecture": with_newer_fields(architecture)}}
    trees = stored, to_json(config), to_json(Config())
    old, new, defaults = (flatten_dict(tree, sep=".") for tree in trees)
    # A key that is newer than the run had its default then, also where a source inherits it.
    old = {key: defaults[top] for key in new if (top := unsourced(key)) in defaults} | old
    bound = (key for key in old | new if not any(f"{unsourced(key)}.".startswith(f"{x}.") for x in free))
    return {key: (old.get(key), new.get(key)) for key in bound if old.get(key) != new.get(key)}


def _refuse(workdir: epath.Path, change: str) -> UserError:
    saved = store.list_checkpoints(workdir)
    fork = f"fork it with --from={workdir}@{saved[-1].place} and" if saved else "start again with"
    return UserError(
        f"{workdir} holds a run that cannot go on, since {change}; only {', '.join(_FREE)} may"
        f" change on resume. Undo the change, or {fork} a new --workdir"
    )


def check_config(workdir: epath.Path, run: Mapping[str, Any], config: Config) -> None:
    saved = store.list_checkpoints(workdir)
    ahead = store.stages_from(saved[-1] if saved else None)
    keys = (*_FREE[1:], *(steps_key(stage) for stage in ahead))
    keys += ("check",)  # What it comes to is compared once the reward is loaded.
    keys += tuple(f"{stage}.eval_every" for stage in store.STAGES if stage != "sft")
    changes = [
        f"{key} changed from {old!r} to {new!r}"
        for key, (old, new) in changed_keys(run["config"], config, keys).items()
    ]
    if changes:
        raise _refuse(workdir, " and ".join(changes[:3]))


def check_setup(workdir: epath.Path, run: Mapping[str, Any], setup: Setup) -> None:
    """What the keys lead to must stay too. A stage that has just been given steps brings new hashes."""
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
    """A fork resumes with its own `--from` or with none."""
    origin = run.get("forked_from")
    if fork_from is not None and not (origin and store.could_name(fork_from, origin)):
        held = f"a fork of {origin}" if origin else "a run"
        raise UserError(
            f"{workdir} already holds {held}; give --from a new --workdir, or leave out --from to resume"
        )


def check_fork(start: store.Checkpoint, config: Config) -> None:
    """Refuses the changes that a fork of `start` would have to ignore."""
    passed = config.stages.keys() - store.stages_from(start)
    drafter = ["draft.model."] if config.trains_new_drafter(start.stage) else []
    for key, (old, _) in changed_keys(storage.read_run(start.workdir)["config"], config).items():
        if key.startswith(
            (
                "model.source",
                "model.architecture",
                "model.alphabet",
                "model.merges",
                "model.tokenizer",
                "model.lora",
                *drafter,
            )
        ):
            raise UserError(f"a fork keeps the model of {start}, so {key} must stay {old!r}")
        if (stage := key.partition(".")[0]) in passed:
            raise UserError(
                f"{start} is past the {stage} stage, so {key} must stay {old!r}; to run that stage on these"
                f" weights, use --config.model.source={start} in place of --from"
            )


def check_steps(start: store.Checkpoint, config: Config) -> None:
    steps = config.stages.get(start.stage, 0)
    later = set(store.stages_from(start)[1:]) & set(config.stages)
    if start.step > steps and (steps or not later):
        key = steps_key(start.stage)
        raise UserError(
            f"{start} is already past {key}={steps}; steps count from the run's start, so raise it"
        )


def check_metrics(last: store.Checkpoint) -> None:
    """Rows are durable before their checkpoint is, so no kill leaves them ending earlier."""
    if not (rows := read_metrics(last.workdir)):  # As in a new fork.
        return
    stage, step = rows[-1]["stage"], rows[-1]["step"]
    if stage not in store.stages_from(last) or (stage == last.stage and step < last.step):
        raise UserError(
            f"{last.workdir / 'metrics.jsonl'} is cut off: it ends at {stage}:{step}, before the checkpoint"
            f" {last.place}; restore it from a copy, or move it elsewhere to go on without its rows"
        )


def stage_has_ended(config: Config, stage: str, step: int, pass_rate: float | None) -> bool:
    """`pass_rate` is that of this step's evaluation, if it had one."""
    enough = config.sft.until_pass_rate if stage == "sft" else None
    early = enough is not None and pass_rate is not None and pass_rate >= enough
    return early or step >= config.stages[stage]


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
        and stage_has_ended(config, last.stage, last.step, reached["pass_rate"])
        and not reached["unevaluated"]
    )
