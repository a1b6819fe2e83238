"""The one loop: publish the weights, get a stage's examples, accumulate, apply; evaluate and save.

Only the leader runs it. Whatever touches a device is a call of the worker.
"""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from mimo_jax import optim, progress
from mimo_jax.checkpoint import store
from mimo_jax.cluster import preemption
from mimo_jax.cluster.roles import Stream
from mimo_jax.data.packing import Batch, Examples
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import Diverged, InfrastructureError, UserError
from mimo_jax.losses.forward import batch_shardings
from mimo_jax.report.metrics import MetricsLog
from mimo_jax.report.rollouts import prune_rollouts, write_rollouts
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.advantages import explain_no_signal
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.sampling.engine import Engine
from mimo_jax.training.evaluation import evaluate
from mimo_jax.training.profiling import training_speed
from mimo_jax.training.resume import stage_has_ended
from mimo_jax.training.scoring import Scorer
from mimo_jax.training.setup import Setup
from mimo_jax.training.stages import Stage, Work
from mimo_jax.training.workdir import note_saved, rollouts_folder
from mimo_jax.training.worker import Worker

_SHOWN = (
    "reward",
    "reverse_kl",
    "grad_norm",
    "entropy",
    "completions/mean_length",
    "draft/accepted_length",
    "seconds",
)


class _Replica:
    """The worker's sampler, with a safe point before each of its calls."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self.spec, self.capacity = worker, worker.replica.spec, worker.replica.capacity

    def __getattr__(self, call: str) -> Any:
        preemption.check()
        return functools.partial(self._worker.sample, call)


def open_sampler(worker: Worker, tokenizer: Tokenizer, setup: Setup) -> GroupSampler:
    """On the replica of the worker's stage."""
    replica: Any = _Replica(worker)
    engine = Engine(replica, setup.config.rollout.tune_draft_block)
    return GroupSampler(engine, tokenizer, setup.sources, setup.config.pool)


class Loop:
    """Runs one stage on a worker, which keeps the weights from one stage to the next."""

    def __init__(self, stage: Stage, worker: Worker) -> None:
        self.stage, self.worker, self.config, self.setup = stage, worker, stage.config, stage.setup
        worker.start_stage(stage.name, stage.lengths, self.setup.teachers_in(stage.name))
        self.programs = stage.programs = worker.programs
        stage.scorer = Scorer(worker)
        self.sampler = open_sampler(worker, self.setup.tokenizer, self.setup)
        self._rate = jax.jit(optim.learning_rate_schedule(self.programs.optimizer, self.programs.updates))
        self.step = 0
        self.updates = 0  # Those that changed the weights: the schedule's position.
        self.idle = 0  # Steps in a row without one.
        self.pass_rate: float | None = None  # If this step was evaluated.
        self._unevaluated = False  # Whether this step's evaluation is due, and not done.
        self._saved = 0  # The step that a new start would go on from.
        self._pruned = False
        self._harmless: Exception | None = None  # An error that left the weights as the last step did.

    @property
    def finished(self) -> bool:
        return stage_has_ended(self.config, self.stage.name, self.step, self.pass_rate)

    def close(self) -> None:
        self.sampler.close()

    def begin(self) -> None:
        self.worker.new_optimizer()
        self.worker.start_online_optimizer(None)
        self.worker.start_reference(None)

    def restore(self, checkpoint: store.Checkpoint, forked: bool = False) -> None:
        """Goes on from a checkpoint of this stage. A fork keeps whatever its new config can use."""
        saved, shapes = checkpoint.state["progress"], self.programs.trainer.abstract_state.optimizer
        self.step, self.updates, stage_state = checkpoint.step, saved["updates"], dict(saved["stage"])
        self.idle, self.pass_rate = 0 if forked else saved["idle"], saved["pass_rate"]
        self._saved, self._unevaluated = self.step, saved["unevaluated"]
        if forked and not checkpoint.holds("optimizer", shapes):
            progress.say("The optimizer differs from the forked run's, so its state starts afresh.")
            self.worker.new_optimizer()
            self.updates = 0
        else:
            self.worker.restore_optimizer(checkpoint)
        self.worker.start_online_optimizer(checkpoint)
        self.worker.start_reference(checkpoint)
        same = [name for name, order in self.stage.order.items() if saved["order"].get(name) == order]
        if forked and len(same) < len(self.stage.order):
            progress.say("The seed or the data differ from the forked run's, so the data starts afresh.")
        if forked:
            stage_state["ledgers"] = {name: stage_state["ledgers"][name] for name in same}
        self.stage.restore(stage_state)
        if not forked:  # A fork may grade otherwise.
            checkpoint.check_files("rollouts")
            self.stage.recover(checkpoint.folder)

    def save(self, workdir: epath.Path) -> None:
        lora, model = self.config.model.lora, self.programs.model
        saved = {
            "updates": self.updates,
            "idle": self.idle,
            "pass_rate": self.pass_rate,
            "unevaluated": self._unevaluated,
            "order": self.stage.order,
            "stage": self.stage.state(),
            "drafter": self.worker.drafter and dataclasses.asdict(self.worker.drafter),
            "lora": dataclasses.asdict(lora) if lora.rank else None,
            "context": {
                "rope_theta": model.global_attention.rope_theta,
                "max_positions": model.max_positions,
            },
        }
        checkpoint = store.Checkpoint(store.absolute(workdir), self.stage.name, self.step)
        checkpoint.save(self._write, saved)
        store.prune(workdir, self.config.checkpoint.keep, self.config.checkpoint.keep_every)
        note_saved(checkpoint)
        self._saved = self.step

    def _write(self, checkpoint: store.Checkpoint) -> Mapping[str, Any]:
        shapes = self.worker.save(checkpoint)
        self.stage.keep(checkpoint.folder)
        return shapes

    def run(self, workdir: epath.Path, log: MetricsLog) -> None:
        """On a signal, or if rollouts fail, drops the step under way, saves the last, and raises."""
        try:
            self._run(workdir, log)
        except BaseException as error:
            if self._between_steps(error) and self.step > self._saved:
                log.sync()
                self.save(workdir)
            raise

    def _between_steps(self, error: BaseException) -> bool:
        return isinstance(error, preemption.Preempted) or error is self._harmless

    @contextlib.contextmanager
    def _rolling_out(self) -> Iterator[None]:
        """Around work that changes no weights, so that the run can be saved if it fails."""
        try:
            yield
        except (UserError, InfrastructureError) as error:
            if not self.sampler.driver.failure:  # Of the devices.
                self._harmless = error
                preemption.check()  # A signal to the process group also ends the processes of rewards.
            raise

    def _run(self, workdir: epath.Path, log: MetricsLog) -> None:
        stage = self.stage
        evaluates = stage.eval_every is not None and (stage.plays_held_out or stage.scores_held_out)

        def due(every: int | None) -> bool:
            return self.finished or bool(every and self.step % every == 0)

        def record_evaluation() -> None:
            self._unevaluated = True
            log.write(row := self.evaluate())
            self.pass_rate, self._unevaluated = row.get("eval/pass_rate"), False

        if not self.finished:
            self.worker.check_memory((evaluates and stage.plays_held_out) or stage.samples)
        owed = self._unevaluated
        if evaluates and (owed or (self.step == 0 and (self.programs.on_policy or stage.scores_held_out))):
            record_evaluation()
        if owed:  # The stage may end here, with no further save.
            log.sync()
            saved = store.Checkpoint(store.absolute(workdir), stage.name, self.step)
            saved.amend(unevaluated=False, pass_rate=self.pass_rate)
        self._unevaluated = False
        with progress.bar(stage.name, self.programs.steps, self.step) as advance:
            while not self.finished:
                preemption.check()
                with self._traced(workdir, self.step + 1):
                    work, row = self.train_step()
                log.write(row)
                if work.samples is not None:
                    self._store_rollouts(workdir, work.samples)
                shown = [name for name in (_SHOWN if work.samples else ("loss", *_SHOWN)) if name in row]
                shown = [name for name in shown if name != "reward" or not math.isnan(row[name])]
                advance("  ".join(f"{name.rpartition('/')[2]} {row[name]:.3g}" for name in shown))
                stuck = self._why_stuck(work)
                self._unevaluated = evaluates and due(stage.eval_every)  # If stuck, the next start's to do.
                if self._unevaluated and not stuck:
                    record_evaluation()
                if self.updates > 0 if stuck else due(self.config.checkpoint.every):
                    log.sync()  # A checkpoint vouches for the rows up to its step.
                    self.save(workdir)
                if stuck:
                    raise stuck

    def _store_rollouts(self, workdir: epath.Path, samples: list[Sample]) -> None:
        folder, log = rollouts_folder(store.absolute(workdir), self.stage.name), self.config.log
        self.sampler.pool.call(
            functools.partial(write_rollouts, folder, self.step, replay=log.replay), samples
        )
        first = self.config.steps_under_way  # For `mixer.replay`.
        if log.keep_rollouts and prune_rollouts(folder, log.keep_rollouts, first) and not self._pruned:
            progress.say("Thinning out the rollouts of old steps; log.keep_rollouts=None keeps them all.")
            self._pruned = True

    @contextlib.contextmanager
    def _traced(self, workdir: epath.Path, step: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if step in self.config.log.profile:
                self.worker.start_trace(store.absolute(workdir), step)
                stack.callback(self.worker.stop_trace)
            yield

    def _publish(self, to_sampler: bool = True) -> None:
        self.worker.publish(to_sampler)
        if not ((engine := self.sampler.engine).busy and engine.version == self.step):
            engine.restart(self.step)

    def train_step(self) -> tuple[Work, dict[str, Any]]:
        stage, start, before = self.stage, time.perf_counter(), self.stage.state()
        metrics: dict[str, Any] = {"grad_norm": 0.0, "skipped": True}
        try:
            self._publish(stage.samples)
            with self._rolling_out():
                work = stage.work(self.step + 1, self.sampler)
            if work.samples is not None:
                metrics["logprob_gap"] = math.nan
            with self._beside_sampling(), self._drafters_update(work.draft_examples) as of_drafter:
                if work.examples:
                    metrics = self._updates(work)
            metrics |= of_drafter
        except BaseException as error:
            if self._between_steps(error):
                stage.restore(before)
            raise
        self.step, self.pass_rate = self.step + 1, None
        self.idle = self.idle + 1 if metrics["skipped"] else 0
        row = {"stage": stage.name, "step": self.step, "seconds": time.perf_counter() - start}
        return work, row | dict(work.metrics) | metrics | {"skipped": int(metrics["skipped"])}

    def _beside_sampling(self) -> contextlib.AbstractContextManager:
        apart = self.config.rollout.devices and self.programs.on_policy
        return self.sampler.meanwhile() if apart else contextlib.nullcontext()

    def _gradient(
        self, examples: Examples, clip_shift: float = 0.0, online: bool = False, may_stop: bool = True
    ) -> tuple[dict[str, float], int]:
        """The statistics, and how many tokens were computed. A step that has changed the weights must end."""
        programs, computed = (self.programs.online if online else None) or self.programs, 0

        def batches() -> Iterator[Batch]:
            nonlocal computed
            for batch in examples.pack(programs.shape):
                computed += int(np.count_nonzero(batch.layout.positions >= 0))
                yield batch
                if may_stop and preemption.requested():
                    return  # Raising here would leave the followers inside the call.

        stream = Stream(batches(), functools.partial(batch_shardings, programs.mesh))
        stats = self.worker.gradient(stream, clip_shift, online)
        if may_stop:
            preemption.check()
        return stats, computed

    @contextlib.contextmanager
    def _drafters_update(self, examples: Examples | None) -> Iterator[dict[str, float]]:
        """Around the policy's: it reads the weights that sampled, and a step makes both or neither."""
        if not examples:
            yield {}
            return
        start = time.perf_counter()
        metrics = {"draft/loss": self._gradient(examples, online=True)[0]["loss"]}
        seconds = time.perf_counter() - start
        yield metrics
        start = time.perf_counter()
        metrics["draft/grad_norm"] = self.worker.apply(True)["grad_norm"]
        metrics["time/draft"] = seconds + time.perf_counter() - start

    def _updates(self, work: Work) -> dict[str, Any]:
        """Means over the step's updates. The gap is the first's, whose weights are those that sampled."""
        rows = [self._update(work)]
        for examples in work.later:
            self.worker.publish(False)
            rows.append(self._update(work._replace(examples=examples), may_stop=False))
        if not work.later:
            return rows[0]
        means = {name: float(np.mean([row[name] for row in rows if name in row])) for name in rows[0]}
        sums = {name: sum(row[name] for row in rows) for name in ("time/train", "micro_batches")}
        gaps = {name: x for name, x in rows[0].items() if name.startswith("logprob_gap")}
        return means | sums | gaps | {"skipped": all(row["skipped"] for row in rows)}

    def _update(self, work: Work, may_stop: bool = True) -> dict[str, Any]:
        assert work.examples is not None
        start = time.perf_counter()
        stats, computed = self._gradient(work.examples, work.clip_shift, may_stop=may_stop)
        metrics = self.stage.summarize(work, stats) | self.worker.apply()
        seconds = time.perf_counter() - start
        metrics |= {"learning_rate": float(self._rate(self.updates)), "time/train": seconds}
        self.updates += not metrics["skipped"]
        return metrics | training_speed(self.programs, work.examples, computed, seconds)

    def _why_stuck(self, work: Work) -> UserError | None:
        """Reports a skipped update. Returns the reason to stop, if the run must."""
        where = f"{self.stage.name} step {self.step}"
        if work.complaint:
            return UserError(f"{where}: stopped, since {work.complaint}")
        if not self.idle:
            return None
        if work.examples:
            cause = "the gradient is not finite; check the scale of the rewards, and lower the learning rate"
        else:
            cause = f"no group carries signal: {explain_no_signal(work.samples or [])}"
        if self.idle >= self.config.rollout.patience:
            limit = f"{self.idle} steps in a row without an update (rollout.patience)"
            return (Diverged if work.examples else UserError)(f"{where}: stopped after {limit}; {cause}")
        if self.step == self.programs.steps and not self.updates and not work.examples:
            return UserError(f"{where}: the run ended without a single update; {cause}")
        progress.say(f"{where}: skipped the update, since {cause}")
        return None

    def evaluate(self) -> dict[str, Any]:
        self._publish(self.stage.plays_held_out)
        with self._rolling_out():
            return evaluate(self.stage, self.sampler, self.step)
