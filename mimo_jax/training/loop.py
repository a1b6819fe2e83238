"""The one training loop: refresh the policy, get a batch, compute the gradient, update; evaluate and save.

Only the leading process runs it. Everything that touches a device is a call of the worker.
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
from mimo_jax.checkpoint.huggingface import ModelCard
from mimo_jax.cluster import preemption
from mimo_jax.cluster.roles import Stream
from mimo_jax.data.packing import Batch, Examples
from mimo_jax.errors import Diverged, InfrastructureError, UserError
from mimo_jax.loaded.model import LoadedModel
from mimo_jax.losses.forward import batch_shardings
from mimo_jax.report.rollouts import prune_rollouts, write_rollouts
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.advantages import explain_no_signal
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.stages.feed import Models, StepBatch
from mimo_jax.training.callbacks import RunLog
from mimo_jax.training.evaluation import evaluate
from mimo_jax.training.profiling import training_speed
from mimo_jax.training.programs import Programs
from mimo_jax.training.setup import Setup
from mimo_jax.training.workdir import note_saved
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


class Loop:
    """Runs one stage on a worker, which keeps the weights between stages. A `workdir` is an absolute path."""

    def __init__(self, name: str, setup: Setup, worker: Worker) -> None:
        self.stage, self.config, self.worker = setup.config.stage(name), setup.config, worker
        self.feed = self.stage.feed(setup)
        worker.start_stage(name, self.feed.lengths, setup.teachers_in(self.stage))
        self.programs = programs = worker.programs
        self.policy = self._load(None, setup.model.card, programs)
        references = {
            name: self._load(name, setup.teachers.get(name, setup.model).card, own)
            for name, own in programs.references.items()
        }
        self.sampler = GroupSampler(self.policy.engine, setup.tokenizer, setup.sources, self.config.pool)
        self._models = Models(self.policy, references, self.sampler, programs.trained_drafter)
        self._rate = jax.jit(optim.learning_rate_schedule(self.stage.optimizer, self.stage.updates))
        self.step = 0
        self.updates = 0  # The updates that changed the weights, which is the schedule's position.
        self.idle = 0  # Steps in a row without an update.
        self.pass_rate: float | None = None  # It is None unless this step was evaluated.
        self._unevaluated = False  # Whether this step's evaluation is due, and not done.
        self._saved = 0  # The step that a new start would go on from.
        self._pruned = False
        self._harmless: Exception | None = None  # An error after which the weights can still be saved.

    def _load(self, name: str | None, card: ModelCard, programs: Programs) -> LoadedModel:
        card, tune = dataclasses.replace(card, config=programs.model), self.config.rollout.tune_draft_block
        return LoadedModel(
            card, self.worker.models[name], programs.shape, tune, before_sampling=preemption.check
        )

    @property
    def finished(self) -> bool:
        return self.stage.has_ended(self.step, self.pass_rate)

    def close(self) -> None:
        self.sampler.close()

    def restore(self, checkpoint: store.Checkpoint, forked: bool = False) -> None:
        """Goes on from a checkpoint of this stage. A fork keeps whatever its new config can use."""
        saved, shapes = checkpoint.state["progress"], self.programs.trainer.abstract_state.optimizer
        self.step, self.updates, stage_state = checkpoint.step, saved["updates"], dict(saved["stage"])
        self.idle, self.pass_rate = 0 if forked else saved["idle"], saved["pass_rate"]
        self._saved, self._unevaluated = self.step, saved["unevaluated"]
        if new_optimizer := forked and not checkpoint.holds("optimizer", shapes):
            progress.say("The optimizer differs from the forked run's, so its state starts afresh.")
            self.updates = 0
        self.worker.start_state(checkpoint, new_optimizer)
        same = [name for name, order in self.feed.order.items() if saved["order"].get(name) == order]
        if forked and len(same) < len(self.feed.order):
            progress.say("The seed or the data differ from the forked run's, so the data starts afresh.")
        if forked:
            stage_state["ledgers"] = {name: stage_state["ledgers"][name] for name in same}
        self.feed.restore(stage_state)
        if not forked:  # A fork's config may grade differently, so it takes no stored groups.
            checkpoint.check_files("rollouts")
            self.feed.read_extras(checkpoint.folder)

    def save(self, workdir: epath.Path) -> None:
        lora, model = self.config.model.lora, self.policy.card.config
        saved = {
            "updates": self.updates,
            "idle": self.idle,
            "pass_rate": self.pass_rate,
            "unevaluated": self._unevaluated,
            "order": self.feed.order,
            "stage": self.feed.state(),
            "drafter": self.worker.drafter and dataclasses.asdict(self.worker.drafter),
            "lora": dataclasses.asdict(lora) if lora.rank else None,
            "rounds_experts": self.stage.rounds_experts,
            "context": {
                "rope_theta": model.global_attention.rope_theta,
                "max_positions": model.max_positions,
            },
        }
        checkpoint = store.Checkpoint(workdir, self.stage.name, self.step)
        checkpoint.save(self._write, saved)
        store.prune(workdir, self.config.checkpoint)
        note_saved(checkpoint)
        self._saved = self.step

    def _write(self, checkpoint: store.Checkpoint) -> Mapping[str, Any]:
        shapes = self.worker.save(checkpoint)
        self.feed.write_extras(checkpoint.folder)
        return shapes

    def run(self, workdir: epath.Path, log: RunLog) -> None:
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
        """Wraps work that changes no weights, so that the last step can be saved if that work fails."""
        try:
            yield
        except (UserError, InfrastructureError) as error:
            if not self.sampler.driver.failure:  # After a device's failure, nothing can be saved.
                self._harmless = error
                preemption.check()  # A signal to the process group also ends the processes of rewards.
            raise

    def _run(self, workdir: epath.Path, log: RunLog) -> None:
        stage, feed = self.stage, self.feed
        evaluates = stage.eval_every is not None and (feed.plays_held_out or feed.scores_held_out)

        def due(every: int | None) -> bool:
            return self.finished or bool(every and self.step % every == 0)

        def record_evaluation() -> None:
            self._unevaluated = True
            log.write(row := self.evaluate(workdir))
            self.pass_rate, self._unevaluated = row.get("eval/pass_rate"), False

        if not self.finished:
            progress.say(f"Compiling the {stage.name} stage.")
            self.worker.check_memory((evaluates and feed.plays_held_out) or feed.samples)
        owed = self._unevaluated
        if evaluates and (owed or (self.step == 0 and (self.stage.on_policy or feed.scores_held_out))):
            record_evaluation()
        if owed:  # The stage may end here, with no further save.
            log.sync()
            saved = store.Checkpoint(workdir, stage.name, self.step)
            saved.amend(unevaluated=False, pass_rate=self.pass_rate)
        self._unevaluated = False
        log.callbacks.check()
        with progress.bar(stage.name, self.stage.steps, self.step) as advance:
            while not self.finished:
                preemption.check()
                with self._traced(workdir, self.step + 1):
                    batch, row = self.train_step()
                log.write(row)
                if batch.samples is not None:
                    self._store_rollouts(workdir, batch.samples)
                shown = [name for name in (_SHOWN if batch.samples else ("loss", *_SHOWN)) if name in row]
                shown = [name for name in shown if name != "reward" or not math.isnan(row[name])]
                advance("  ".join(f"{name.rpartition('/')[2]} {row[name]:.3g}" for name in shown))
                stuck = self._why_stuck(batch)
                self._unevaluated = evaluates and due(stage.eval_every)  # If stuck, a resume evaluates.
                if self._unevaluated and not (stuck or log.callbacks.raised):
                    record_evaluation()
                saves = log.callbacks.raised or due(self.config.checkpoint.every) or self._leads(workdir)
                if self.updates > 0 if stuck else saves:
                    log.sync()  # The metrics must be on disk before the checkpoint of their step is.
                    self.save(workdir)
                if stuck:
                    raise stuck
                log.callbacks.check()

    def _leads(self, workdir: epath.Path) -> bool:
        """Whether this step's held-out pass rate is above that of every checkpoint."""
        if self.pass_rate is None or not self.config.checkpoint.keep_best:
            return False
        rates = store.pass_rates(workdir)
        return all(self.pass_rate > rate for rate in rates.values())

    def _store_rollouts(self, workdir: epath.Path, samples: list[Sample]) -> None:
        folder, log = self.stage.rollouts_folder(workdir), self.config.log
        write = functools.partial(write_rollouts, folder, self.step, replay=log.replay)
        self.sampler.pool.call(write, samples)
        first = self.config.steps_under_way  # The first steps are kept, for `mixer.replay`.
        if log.keep_rollouts and prune_rollouts(folder, log.keep_rollouts, first) and not self._pruned:
            progress.say("Thinning out the rollouts of old steps; log.keep_rollouts=None keeps them all.")
            self._pruned = True

    @contextlib.contextmanager
    def _traced(self, workdir: epath.Path, step: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if step in self.config.log.profile:
                self.worker.start_trace(workdir, step)
                stack.callback(self.worker.stop_trace)
            yield

    def train_step(self) -> tuple[StepBatch, dict[str, Any]]:
        stage, start, before = self.stage, time.perf_counter(), self.feed.state()
        metrics: dict[str, Any] = {"grad_norm": 0.0, "skipped": True}
        try:
            self.policy.refresh(self.step, to_sampler=self.feed.samples)
            with self._rolling_out():
                batch = self.feed.batch(self.step + 1, self._models)
            if batch.samples is not None:
                metrics["logprob_gap"] = math.nan
            apart = self.config.rollout.devices and stage.on_policy
            beside_sampling = self.sampler.meanwhile() if apart else contextlib.nullcontext()
            with beside_sampling, self._drafters_update(batch.draft_examples) as of_drafter:
                if batch.updates:
                    metrics = self._updates(batch)
            metrics |= of_drafter
        except BaseException as error:
            if self._between_steps(error):
                self.feed.restore(before)
            raise
        self.step, self.pass_rate = self.step + 1, None
        self.idle = self.idle + 1 if metrics["skipped"] else 0
        row = {"stage": stage.name, "step": self.step, "seconds": time.perf_counter() - start}
        return batch, row | dict(batch.metrics) | metrics | {"skipped": int(metrics["skipped"])}

    def _gradient(
        self, examples: Examples, clip_shift: float = 0.0, online: bool = False, may_stop: bool = True
    ) -> tuple[dict[str, float], int]:
        """Returns the loss's statistics, and the number of tokens computed.

        `may_stop` is False once the step has changed the weights, since a signal must then let it finish.
        """
        programs, computed = self.programs.of_update(online), 0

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
        """Wraps the policy's update. The gradient is taken before it, at the weights that sampled.

        The drafter is updated only after it, so that a step that is stopped changes neither model.
        """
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

    def _updates(self, batch: StepBatch) -> dict[str, Any]:
        """Makes the step's updates, and averages their metrics.

        The log-probability gap is that of the first update, the only one at the weights that sampled.
        """
        rows = [self._update(batch, own, may_stop=not place) for place, own in enumerate(batch.updates)]
        if len(rows) == 1:
            return rows[0]
        means = {name: float(np.mean([row[name] for row in rows if name in row])) for name in rows[0]}
        sums = {name: sum(row[name] for row in rows) for name in ("time/train", "micro_batches")}
        gaps = {name: x for name, x in rows[0].items() if name.startswith("logprob_gap")}
        return means | sums | gaps | {"skipped": all(row["skipped"] for row in rows)}

    def _update(self, batch: StepBatch, examples: Examples, may_stop: bool) -> dict[str, Any]:
        start = time.perf_counter()
        stats, computed = self._gradient(examples, batch.clip_shift, may_stop=may_stop)
        metrics = self.feed.summarize(batch, examples.targets, stats) | self.worker.apply()
        seconds = time.perf_counter() - start
        metrics |= {"learning_rate": float(self._rate(self.updates)), "time/train": seconds}
        self.updates += not metrics["skipped"]
        return metrics | training_speed(self.programs, examples, computed, seconds)

    def _why_stuck(self, batch: StepBatch) -> UserError | None:
        """Reports a skipped update. Returns the reason to stop, if the run must."""
        where = f"{self.stage.name} step {self.step}"
        if batch.stop_reason:
            return UserError(f"{where}: stopped, since {batch.stop_reason}")
        if not self.idle:
            return None
        if batch.updates:
            cause = "the gradient is not finite; check the scale of the rewards, and lower the learning rate"
        else:
            cause = f"no group carries signal: {explain_no_signal(batch.samples or [])}"
        if self.idle >= self.config.rollout.patience:
            limit = f"{self.idle} steps in a row without an update (rollout.patience)"
            return (Diverged if batch.updates else UserError)(f"{where}: stopped after {limit}; {cause}")
        if self.step == self.stage.steps and not self.updates and not batch.updates:
            return UserError(f"{where}: the run ended without a single update; {cause}")
        progress.say(f"{where}: skipped the update, since {cause}")
        return None

    def evaluate(self, workdir: epath.Path) -> dict[str, Any]:
        self.policy.refresh(self.step, to_sampler=self.feed.plays_held_out)
        with self._rolling_out():
            return evaluate(self.stage, self.feed, self._models, self.step, workdir)
