"""Runs a config's stages in order in a workdir, going on from wherever an earlier run stopped."""

import functools
import os
from typing import Any, NamedTuple

import jax
from etils import epath

from mimo_jax import lock, optim, progress, runtime, storage
from mimo_jax.checkpoint import huggingface, sources, store
from mimo_jax.errors import UserError
from mimo_jax.model.backbone import init_params
from mimo_jax.model.drafter import init_drafter
from mimo_jax.plugins import describe_error
from mimo_jax.report.html import write_report
from mimo_jax.report.metrics import MetricsLog, read_metrics
from mimo_jax.report.rollouts import drop_rollouts_after
from mimo_jax.sampling.programs import Weights
from mimo_jax.training import workdir as workdir_lib
from mimo_jax.training.config import Config
from mimo_jax.training.config_files import ConfigSource, load_config, to_json
from mimo_jax.training.loop import Handover, Loop
from mimo_jax.training.setup import Setup, prepare
from mimo_jax.training.stages import STAGES, Stage


class _Plan(NamedTuple):
    """A run that has passed every check, with nothing written yet."""

    setup: Setup
    weights: Handover
    start: store.Checkpoint | None  # The workdir's newest checkpoint, or else the forked one.
    forked_from: str | None

    def forks(self, folder: epath.Path) -> bool:
        return self.start is not None and self.start.workdir != store.absolute(folder)


def train(
    config: ConfigSource, workdir: str | os.PathLike[str], *, fork_from: str | None = None
) -> list[dict[str, Any]]:
    """Trains, or resumes the run that `workdir` holds. Returns the rows of its `metrics.jsonl`.

    Args:
      config: What `load_config` returns, or anything that it takes.
      workdir: Where metrics, checkpoints, rollouts and the report go.
      fork_from: `DIR@STEP` of another run, whose full state this one starts from.
    """
    runtime.start()
    config, folder = load_config(config), epath.Path(os.path.expanduser(workdir))
    # A new run is checked before its folder is made, and an old one only under the lock.
    plan = None if _taken(folder) else _plan(config, folder, fork_from)
    with lock.exclusive(folder):
        if plan is None or _taken(folder):
            plan = _plan(config, folder, fork_from)
        workdir_lib.write_run(folder, plan.setup, plan.forked_from)
        try:
            with MetricsLog(folder, config.log.tensorboard) as log:
                _run_stages(plan, folder, log)
        except (UserError, KeyboardInterrupt):
            if read_metrics(folder):
                write_report([folder])  # The rollouts so far usually show what went wrong.
            raise
        progress.say(f"Report: {write_report([folder])}")
        return read_metrics(folder)


def dry_run(config: ConfigSource) -> dict[str, Any]:
    """Checks all that a new run would. Returns the resolved config, a rendered prompt and its reward."""
    runtime.start()
    config = load_config(config)
    setup = prepare(config)
    _check_stages(setup)
    completion, score = setup.try_reward()
    if setup.model.folder is not None:
        huggingface.read_params(setup.model.folder, setup.model.card.config)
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


def _taken(folder: epath.Path) -> bool:
    with storage.explained("read", folder):
        return (folder / "config.json").exists()


def _check_stages(setup: Setup) -> None:
    """A stage refuses the rows that it cannot pack, and allocates nothing until it runs."""
    for name in setup.config.stages:
        stage = STAGES[name](setup, None)
        if stage.optimizer.name not in optim.OPTIMIZERS:
            _try_optimizer(stage)


def _try_optimizer(stage: Stage) -> None:
    """Traces one update of the user's optimizer, on shapes alone."""
    model = stage.setup.model.card.config
    inits = (
        functools.partial(init_params, model),
        functools.partial(init_drafter, stage.config.draft.model, model),
    )
    shapes = Weights(*(sources.abstract_params(init, stage.setup.mesh) for init in inits))
    try:
        trainer = Loop(stage, Handover(shapes, None, {})).trainer
        jax.eval_shape(trainer.apply, trainer.abstract_state, trainer.abstract_state.masters)
    except Exception as error:
        raise UserError(
            f"optimizer {stage.optimizer.name} must return a working optax.GradientTransformation:"
            f" {describe_error(error)}"
        ) from error


def _plan(config: Config, folder: epath.Path, fork_from: str | None) -> _Plan:
    run = workdir_lib.read_started(folder)
    if run is not None:
        workdir_lib.check_config(folder, run, config)
        workdir_lib.check_origin(folder, run, fork_from)
        fork_from = run.get("forked_from")
    own = store.list_checkpoints(folder)
    start = own[-1] if own else None
    if start is None and fork_from is not None:
        start = store.find_checkpoint(fork_from)
        fork_from = str(start)
        workdir_lib.check_fork(start, config)
    if start is not None:
        workdir_lib.check_steps(start, config)
    earlier = run or (storage.read_run(start.workdir) if start else {})
    setup = prepare(config, None if start is None else sources.from_checkpoint(start), earlier.get("date"))
    if run is not None:
        workdir_lib.check_hashes(folder, run, setup)
    if not own:
        _check_stages(setup)
        if config.steps or setup.held_out:
            setup.try_reward()
    return _Plan(setup, initial_weights(setup), start, fork_from)


def _run_stages(plan: _Plan, folder: epath.Path, log: MetricsLog) -> None:
    setup, handover, start, _ = plan
    config, forked = setup.config, plan.forks(folder)
    stage, step = (store.STAGES[0], -1) if start is None or forked else (start.stage, start.step)
    log.rewind(store.STAGES, stage, step)
    drop_rollouts_after(folder, step if stage == "rl" else 0)
    if start is not None:
        progress.say(f"{'Forking' if forked else 'Resuming'} from {start}")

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
            # Only now that the newest checkpoint has been read may older ones go.
            store.prune(folder, config.checkpoint.keep, config.checkpoint.keep_every)
            if loop.finished and name == [*config.stages][-1]:
                progress.say("The run has no step left; raise steps to go on.")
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
