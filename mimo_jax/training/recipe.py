"""Runs a config's stages in order in a workdir, going on from wherever an earlier run stopped."""

import functools
import os
from typing import Any

from etils import epath

from mimo_jax import lock, progress, runtime
from mimo_jax.checkpoint import sources, store
from mimo_jax.errors import UserError
from mimo_jax.model.drafter import init_drafter
from mimo_jax.report.html import write_report
from mimo_jax.report.metrics import MetricsLog, read_metrics
from mimo_jax.report.rollouts import drop_rollouts_after
from mimo_jax.sampling.programs import Weights
from mimo_jax.training import workdir as workdir_lib
from mimo_jax.training.config import Config
from mimo_jax.training.config_files import to_json
from mimo_jax.training.loop import Handover, Loop
from mimo_jax.training.setup import Setup, prepare
from mimo_jax.training.stages import STAGES


def train(
    config: Config, workdir: str | os.PathLike[str], *, fork_from: str | None = None
) -> list[dict[str, Any]]:
    """Trains, or resumes the run that `workdir` holds. Returns the rows of its `metrics.jsonl`.

    Args:
      config: From `load_config`.
      workdir: Where metrics, checkpoints, rollouts and the report go.
      fork_from: `DIR@STEP` of another run, whose full state this one starts from.
    """
    runtime.start()
    folder = epath.Path(os.path.expanduser(workdir))
    # A new run is checked before its folder is made, and an old one only under the lock.
    fresh = None if (folder / "config.json").exists() else _plan(config, folder, fork_from)
    with lock.exclusive(folder):
        setup, start = (
            fresh if fresh and not (folder / "config.json").exists() else _plan(config, folder, fork_from)
        )
        forked = start is not None and start.workdir != folder.resolve()
        stored = workdir_lib.read_started(folder) or {}
        workdir_lib.write_run(folder, setup, str(start) if forked else stored.get("forked_from"))
        try:
            with MetricsLog(folder, config.log.tensorboard) as log:
                _run_stages(setup, folder, log, start, forked)
        except (UserError, KeyboardInterrupt):
            if read_metrics(folder):
                write_report([folder])  # The rollouts so far usually show what went wrong.
            raise
        progress.say(f"Report: {write_report([folder])}")
        return read_metrics(folder)


def dry_run(config: Config) -> dict[str, Any]:
    """Makes every check that `train` makes. Returns the resolved config, a rendered prompt and its reward."""
    runtime.start()
    setup = prepare(config)
    completion, score = setup.try_reward()
    first = setup.train[0]
    return {
        "config": to_json(config),
        "rows": {"train": len(setup.train), "eval": len(setup.held_out)},
        "prompt": setup.tokenizer.render(first.task.prompt),
        "prompt_tokens": len(first.tokens),
        "completion": completion,
        "reward": score.reward,
        "scores": score.scores,
    }


def _plan(config: Config, folder: epath.Path, fork_from: str | None) -> tuple[Setup, store.Checkpoint | None]:
    """The checked setup, and the checkpoint to go on from: the workdir's own, or else the forked one."""
    run = workdir_lib.read_started(folder)
    if run is not None:
        workdir_lib.check_config(folder, run, config)
        if fork_from is not None and run["forked_from"] is None:
            raise UserError(f"{folder} already holds a run; give --from a new --workdir")
    own = store.list_checkpoints(folder)
    start = own[-1] if own else None
    if start is None and fork_from is not None:
        start = store.find_checkpoint(os.path.expanduser(fork_from))
    model = start and sources.from_checkpoint(start)
    if model is not None and not own:
        changed = workdir_lib.changed_keys(model.run_config, config)
        fixed = (
            "model.source",
            "model.architecture",
            "model.alphabet",
            *(("draft.model",) if model.drafter else ()),
        )
        if keys := [key for key in changed if key.startswith(fixed)]:
            raise UserError(
                f"a fork keeps the model of {start}, so {keys[0]} must stay {changed[keys[0]][0]!r}"
            )
    if start is not None and start.step > config.stages.get(start.stage, start.step):
        key = "steps" if start.stage == "rl" else f"{start.stage}.steps"
        raise UserError(
            f"{start} is already past {key}={config.stages[start.stage]}; steps count from the run's start, so raise it"
        )
    setup = prepare(config, model)
    if run is not None:
        workdir_lib.check_hashes(folder, run, setup)
    if start is None and (config.steps or setup.held_out):
        setup.try_reward()
    return setup, start


def _run_stages(
    setup: Setup, folder: epath.Path, log: MetricsLog, start: store.Checkpoint | None, forked: bool
) -> None:
    config = setup.config
    if start is None or forked:
        log.rewind(store.STAGES, store.STAGES[0], -1)
    else:
        log.rewind(store.STAGES, start.stage, start.step)
    drop_rollouts_after(folder, start.step if start and start.stage == "rl" and not forked else 0)
    store.prune(folder, config.checkpoint.keep, config.checkpoint.keep_every)
    if start is not None:
        progress.say(f"{'Forking' if forked else 'Resuming'} from {start}")

    handover = initial_weights(setup)
    for name in config.stages:
        if start is not None and store.STAGES.index(name) < store.STAGES.index(start.stage):
            continue
        if name == "draft" and handover.drafter != config.draft.model:
            init = functools.partial(init_drafter, config.draft.model, setup.model.card.config)
            masters = handover.masters._replace(drafter=sources.random_params(init, setup.mesh, config.seed))
            handover = Handover(masters, config.draft.model, handover.rows)
        loop = Loop(STAGES[name](setup, handover.drafter), handover)
        if start is not None and name == start.stage:
            loop.restore(start, forked)
            if forked:
                loop.save(folder)  # From here on the fork does not need the other run.
        else:
            loop.begin()
        loop.run(folder, log)
        handover = loop.handover()
        del loop  # Frees its optimizer before the next is made.


def initial_weights(setup: Setup) -> Handover:
    model, mesh = setup.model, setup.mesh
    return Handover(
        Weights(model.masters(mesh), model.drafter_masters(mesh)), model.drafter, model.rows(mesh)
    )
