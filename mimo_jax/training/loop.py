"""The loop that `train` runs for every stage: publish, get a batch, update; evaluate and save when due."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from etils import epath

from mimo_jax import progress
from mimo_jax.cluster import preemption
from mimo_jax.data.packing import Examples
from mimo_jax.errors import Diverged, InfrastructureError, UserError
from mimo_jax.rollout.advantages import explain_no_signal
from mimo_jax.stages.feed import StepBatch
from mimo_jax.training.callbacks import RunLog, StopTraining
from mimo_jax.training.learner import Learner, headline


class Loop:
    """Takes a learner to the end of its stage. A `workdir` is an absolute path."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self._stage, self._config = learner, learner.stage, learner.config
        self._harmless: Exception | None = None  # An error after which the weights can still be saved.

    def run(self, workdir: epath.Path, log: RunLog) -> None:
        """On a signal, or if rollouts fail, drops the step under way, saves the last, and raises."""
        try:
            self._run(workdir, log)
        except BaseException as error:
            if self._between_steps(error) and self.learner.unsaved:
                self.learner.save(workdir, log)
            raise

    def _between_steps(self, error: BaseException) -> bool:
        return isinstance(error, preemption.Preempted) or error is self._harmless

    @contextlib.contextmanager
    def _rolling_out(self) -> Iterator[None]:
        """Wraps work that changes no weights, so that the last step can be saved if that work fails."""
        try:
            yield
        except (UserError, InfrastructureError) as error:
            if not self.learner.sampler.driver.failure:  # After a device's failure, nothing can be saved.
                self._harmless = error
                preemption.check()  # A signal to the process group also ends the processes of rewards.
            raise

    def _run(self, workdir: epath.Path, log: RunLog) -> None:
        learner, stage, feed, callbacks = self.learner, self._stage, self.learner.feed, log.callbacks
        evaluates = stage.eval_every is not None and (feed.plays_held_out or feed.scores_held_out)

        def due(every: int | None) -> bool:
            return learner.finished or bool(every and learner.step % every == 0)

        def evaluate() -> None:
            with self._rolling_out():
                row = learner.evaluate(workdir)
            log.write(row)
            learner.note_evaluated(row, workdir, log)

        if not learner.finished:
            progress.say(f"Compiling the {stage.name} stage.")
            learner.worker.check_memory((evaluates and feed.plays_held_out) or feed.samples)
        at_start = learner.step == 0 and (stage.on_policy or feed.scores_held_out)
        if evaluates and (learner.unevaluated or at_start):
            evaluate()
        elif learner.unevaluated:  # This is a fork, which has no held-out data.
            learner.note_evaluated({}, workdir, log)
        callbacks.check()
        with progress.bar(stage.name, stage.steps, learner.step) as advance:
            while not learner.finished:
                preemption.check()
                with self._traced(workdir, learner.step + 1):
                    batch, row = self.train_step()
                log.write(row)
                if batch.samples is not None:
                    learner.store_rollouts(workdir, batch.samples)
                advance(headline(row, bool(batch.samples)))
                stuck = self._why_stuck(batch)
                learner.unevaluated = evaluates and due(stage.eval_every)  # After a stop, a resume evaluates.
                if learner.unevaluated and not (stuck or callbacks.raised):
                    evaluate()
                saves = callbacks.raised or due(self._config.checkpoint.every)
                if learner.updates > 0 if stuck else saves:
                    learner.save(workdir, log)
                elif learner.leads(workdir):
                    learner.save(workdir, log, only_as_best=True)
                if stuck and isinstance(callbacks.raised, StopTraining | None):
                    raise stuck
                callbacks.check()

    @contextlib.contextmanager
    def _traced(self, workdir: epath.Path, step: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if step in self._config.log.profile:
                self.learner.worker.start_trace(workdir, step)
                stack.callback(self.learner.worker.stop_trace)
            yield

    def train_step(self) -> tuple[StepBatch, dict[str, Any]]:
        learner, feed = self.learner, self.learner.feed
        start, before = time.perf_counter(), feed.state()
        updates: list[dict[str, Any]] = []
        try:
            learner.publish(to_sampler=feed.samples)
            with self._rolling_out():
                batch = feed.batch(learner.step + 1, learner.models)
            apart = self._config.rollout.devices and self._stage.on_policy
            beside_sampling = learner.sampler.meanwhile() if apart else contextlib.nullcontext()
            with beside_sampling, self._drafters_update(batch.draft_examples) as of_drafter:
                for examples in batch.updates:
                    gradient = learner.gradient(examples, batch.clip_shift, may_stop=not updates)
                    updates.append(learner.update(batch, gradient))
        except BaseException as error:
            if self._between_steps(error):
                feed.restore(before)
            raise
        return batch, learner.end_step(batch, updates, time.perf_counter() - start) | of_drafter

    @contextlib.contextmanager
    def _drafters_update(self, examples: Examples | None) -> Iterator[dict[str, float]]:
        """Wraps the policy's update. The gradient is taken before it, at the weights that sampled.

        The drafter is updated only after it, so that a step that is stopped changes neither model.
        """
        if not examples:
            yield {}
            return
        gradient = self.learner.gradient(examples, online=True)
        metrics = {"draft/loss": gradient.stats["loss"]}
        yield metrics
        start = time.perf_counter()
        metrics["draft/grad_norm"] = self.learner.worker.apply(True)["grad_norm"]
        metrics["time/draft"] = gradient.seconds + time.perf_counter() - start

    def _why_stuck(self, batch: StepBatch) -> UserError | None:
        """Reports a skipped update. Returns the reason to stop, if the run must."""
        learner = self.learner
        where = f"{self._stage.name} step {learner.step}"
        if batch.stop_reason:
            return UserError(f"{where}: stopped, since {batch.stop_reason}")
        if not learner.idle:
            return None
        if batch.updates:
            cause = "the gradient is not finite; check the scale of the rewards, and lower the learning rate"
        else:
            cause = f"no group carries signal: {explain_no_signal(batch.samples or [])}"
        if learner.idle >= self._config.rollout.patience:
            limit = f"{learner.idle} steps in a row without an update (rollout.patience)"
            return (Diverged if batch.updates else UserError)(f"{where}: stopped after {limit}; {cause}")
        if learner.step == self._stage.steps and not learner.updates and not batch.updates:
            return UserError(f"{where}: the run ended without a single update; {cause}")
        progress.say(f"{where}: skipped the update, since {cause}")
        return None
