"""Runs a config's stages in order in a workdir, going on from wherever an earlier run stopped."""

import contextlib
import dataclasses
import functools
import os
import signal
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import jax
from etils import epath

from mimo_jax import lock, progress, runtime, storage
from mimo_jax.checkpoint import sources, store
from mimo_jax.cluster import preemption
from mimo_jax.cluster.roles import Follower, Leader
from mimo_jax.cluster.start import role
from mimo_jax.config.files import ConfigSource, load_config, overridden_keys
from mimo_jax.config.root import Config
from mimo_jax.config.stored import with_stored_dtype
from mimo_jax.errors import UserError, about
from mimo_jax.report.evals import drop_evals_after
from mimo_jax.report.html import write_report
from mimo_jax.report.metrics import read_metrics
from mimo_jax.report.page import framed
from mimo_jax.report.rollouts import drop_rollouts_after
from mimo_jax.stages.base import Need
from mimo_jax.stages.table import STAGES, stages_from
from mimo_jax.training import resume, retention
from mimo_jax.training import workdir as workdir_lib
from mimo_jax.training.callbacks import Callback, CallbackSink, RunLog, StopTraining, checked_callbacks
from mimo_jax.training.cell_code import CellCode
from mimo_jax.training.config_plugins import check_device_code, device_code
from mimo_jax.training.learner import Learner
from mimo_jax.training.loop import Loop
from mimo_jax.training.models import LATER_RUNS
from mimo_jax.training.preflight import check_later_runs, check_stages
from mimo_jax.training.setup import Setup, prepare
from mimo_jax.training.teacher_transcripts import sources_to_transcribe, transcribe
from mimo_jax.training.worker import Worker


class _Plan(NamedTuple):
    """A run that has passed every check, with nothing written yet."""

    setup: Setup
    worker: Callable[[], Worker]  # Loads the weights, once.
    start: store.Checkpoint | None  # The workdir's newest checkpoint, or else the forked one.
    forked_from: str | None
    cell_code: CellCode


class Opened(NamedTuple):
    """A locked workdir, whose stages are ready to go on."""

    learners: Iterator[Learner]  # One for each stage that is left. Asking for the next closes the last.
    setup: Setup
    workdir: epath.Path  # It is absolute.
    log: RunLog


def train(
    config: ConfigSource,
    workdir: str | os.PathLike[str],
    *,
    fork_from: str | None = None,
    callbacks: Iterable[Callback] = (),
) -> list[dict[str, Any]]:
    """Runs the config's stages, or resumes the run that `workdir` holds.

    The runs under the config's `then` follow, each in a workdir `then/NAME` inside this one. After `connect`,
    every process must call this; only process 0 uses the arguments and returns rows.

    Args:
      config: What `load_config` returns, or anything that it takes.
      workdir: Where metrics, checkpoints, rollouts and the report go.
      fork_from: `DIR@STEP` of another run, whose full state this one starts from.
      callbacks: Each is called with a copy of each new row of metrics. One may raise `StopTraining` to end
        the run. Whatever else it raises is raised here. Either way, the last step is saved first.

    Returns:
      The rows of the workdir's `metrics.jsonl`.

    Raises:
      UserError: If the config, the data or the workdir cannot be used, or if training cannot go on.
      InfrastructureError: If a sandbox, a judge or another service keeps failing.
      KeyboardInterrupt: On Ctrl-C, after saving the last step.
      SystemExit: On SIGTERM, after saving the last step.
    """
    runtime.start()
    mine = role()
    if isinstance(mine, Follower):
        mine.run()
        return []
    with mine.run():
        config, folder = load_config(config), epath.Path(os.path.expanduser(workdir))
        callbacks = checked_callbacks(callbacks)
        check_later_runs(config)
        named = overridden_keys(config)
        heard = CallbackSink(callbacks)
        with opened(mine, config, named, folder, heard, fork_from) as first:
            _run_stages(first)
        for name, run in config.later_runs.items():
            if heard.raised:
                break
            progress.say(f"Then {name}.")
            own, heard = retention.named_for_later_run(config, name, named), CallbackSink(callbacks, name)
            place = folder / LATER_RUNS / name
            with about(f"then.{name}"), opened(mine, run, own, place, heard, None, folder) as later:
                _run_stages(later)
    return read_metrics(folder)


def _run_stages(run: Opened) -> None:
    for learner in run.learners:
        Loop(learner).run(run.workdir, run.log)


@contextlib.contextmanager
def opened(
    leader: Leader,
    config: Config,
    named: Collection[str],
    folder: epath.Path,
    callbacks: CallbackSink,
    fork_from: str | None,
    first: epath.Path | None = None,
    own_loop: bool = False,
) -> Iterator[Opened]:
    """Spans one run, from its checks to its report.

    `named` has the overridden keys, and `first` is the recipe's first workdir.
    """
    later_runs, config = config.later_runs, dataclasses.replace(config, then={})
    store.check_place(folder)
    # A new run is checked before its folder is made, and an old one only under the lock.
    plan = None if _taken(folder) else _plan(leader, config, folder, fork_from, first)
    with lock.exclusive(folder):
        leader.ask_followers(lock.check_shared, store.absolute(folder), lock.token(folder))
        if plan is None or _taken(folder):
            if not own_loop:
                _refuse_own_loop(folder)
            if run := workdir_lib.read_started(folder):
                config = retention.with_own_retention(config, run["config"], named)
            plan = _plan(leader, config, folder, fork_from, first)
        workdir_lib.write_run(folder, setup := plan.setup, later_runs, plan.forked_from, plan.start)
        try:
            with contextlib.closing(setup), plan.cell_code, RunLog(folder, config.log, callbacks) as log:
                for name in sources_to_transcribe(setup, plan.start):
                    setup.taught[name] = transcribe(leader, setup, folder, name)
                try:
                    with _released(plan.worker()), contextlib.closing(_learners(plan, folder, log)) as left:
                        yield Opened(left, setup, store.absolute(folder), log)
                except StopTraining:
                    _say_stopped("a callback", folder)
        except preemption.Preempted:
            cause = "Ctrl-C" if preemption.requested() == signal.SIGINT else "SIGTERM"
            _say_stopped(cause, folder)
            if cause == "Ctrl-C":  # After SIGTERM, a kill is soon to come.
                _report_so_far(folder)
            raise
        except UserError:
            _report_so_far(folder)  # The rollouts usually show what went wrong.
            raise
        progress.say(f"Report: {(report := write_report([folder]))}")
        if progress.in_notebook():
            progress.show(framed(report))


def _refuse_own_loop(folder: epath.Path) -> None:
    if (saved := store.list_checkpoints(folder)) and saved[-1].state["progress"].get("own_loop"):
        raise UserError(
            f"{folder} was trained by a loop of your own, through open_run; run that again to resume, or fork"
            f" it with --from={folder} and a new --workdir"
        )


@contextlib.contextmanager
def _released(worker: Worker) -> Iterator[None]:
    """Frees the devices, even after an error, since a notebook keeps its traceback and all that holds."""
    try:
        yield
    except BaseException as error:
        if jax.process_count() == 1 or isinstance(error, StopTraining):  # Followers may be inside a call.
            worker.release()
        raise
    worker.release()


def _say_stopped(cause: str, folder: epath.Path) -> None:
    saved = store.list_checkpoints(folder)
    progress.say(f"Stopped by {cause}. The same command goes on from {saved[-1] if saved else 'the start'}.")


def _report_so_far(folder: epath.Path) -> None:
    with contextlib.suppress(UserError):  # Such as a full disk, which must not hide the first error.
        if read_metrics(folder):
            write_report([folder])


def _taken(folder: epath.Path) -> bool:
    with storage.explained("read", folder):
        return (folder / "config.json").exists()


def _plan(
    leader: Leader, config: Config, folder: epath.Path, fork_from: str | None, first: epath.Path | None
) -> _Plan:
    run = workdir_lib.read_started(folder)
    if run is not None:
        resume.check_config(folder, run, config)
        resume.check_origin(folder, run, fork_from)
        fork_from = run.get("forked_from")
    own = store.list_checkpoints(folder)
    if start := own[-1] if own else None:
        resume.check_metrics(start)
    if start is None and fork_from is not None:
        start = store.find_checkpoint(fork_from)
        fork_from = str(start)
        resume.check_fork(start, config)
    if start is not None:
        resume.check_steps(start, config)
    earlier = run or (storage.read_run(start.workdir) if start else {})
    config = with_stored_dtype(config, earlier.get("config", {}))
    with preemption.interruptible():  # Downloads and large files take long, and there is nothing to save yet.
        setup = prepare(config, sources.from_checkpoint(start) if start else None, earlier.get("date"), first)
        setup.keep_hashes(earlier.get("hashes", {}))
        cell_code = CellCode([each for source in setup.sources.values() for each in source.reward.functions])
        setup.hashes.update(cell_code.hashes)
        if run is not None:
            resume.check_setup(folder, run, setup)
        for name in setup.train:
            rewarded = Need.REWARDS in config.needs(setup.sources[name].config) or setup.held_out
            if setup.sources[name].agents or (rewarded and not own):
                setup.try_reward(name)
    check_stages(setup, start)  # Also on resume, which may be on a smaller mesh.
    leader.ask_followers(check_device_code, setup.config, device_code(config))
    arguments = (setup.config, setup.model.for_weights(), setup.draft_tokens(), start is not None)
    worker = functools.cache(lambda: leader.create(Worker, *arguments))
    if not sources_to_transcribe(setup, start):  # Otherwise a teacher needs the devices first.
        worker()
    return _Plan(setup, worker, start, fork_from, cell_code)


def _learners(plan: _Plan, folder: epath.Path, log: RunLog) -> Generator[Learner, None, None]:
    setup, worker, start = plan.setup, plan.worker(), plan.start
    config, workdir = setup.config, store.absolute(folder)
    forked = start is not None and start.workdir != workdir
    stage, step = (next(iter(STAGES)), -1) if start is None or forked else (start.stage, start.step)
    unevaluated = start is not None and start.state["progress"].get("unevaluated", False)
    log.rewind([*STAGES], stage, step, evaluation=not unevaluated)
    drop_evals_after(folder, [*STAGES], stage, step)
    for name in stages_from(stage):
        if STAGES[name].on_policy:
            drop_rollouts_after(STAGES[name].rollouts_folder(folder), step if name == stage else 0)
    if start is not None:
        progress.say(f"{'Forking' if forked else 'Resuming'} from {start}")

    for name in config.stages_from(start.stage if start else None):
        with contextlib.closing(Learner(name, setup, worker)) as learner:
            if start is not None and name == start.stage:
                learner.restore(start, forked)
                if forked:
                    learner.save(workdir, log)  # From here on the fork does not need the other run.
                # Only now that the newest checkpoint has been read may older ones go.
                store.prune(folder, config.checkpoint)
                if learner.finished and name == [*config.stages][-1]:
                    progress.say(f"The run has no step left; raise {learner.stage.key('steps')} to go on.")
            else:
                worker.start_state()
            yield learner
