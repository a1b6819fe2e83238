"""The parts that a step is made of: publish, gradient, update; evaluate and save.

`train`'s loop calls them, and so does a loop of the user's own. Only the leading process has a learner.
Everything that touches a device is a call of the worker.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from mimo_jax import optim, progress
from mimo_jax.checkpoint import store
from mimo_jax.checkpoint.huggingface import ModelCard
from mimo_jax.cluster import preemption
from mimo_jax.cluster.roles import Stream
from mimo_jax.data.packing import Batch, Examples
from mimo_jax.loaded.model import LoadedModel
from mimo_jax.losses.forward import batch_shardings
from mimo_jax.report.metrics import MetricsLog
from mimo_jax.report.rollouts import prune_rollouts, write_rollouts
from mimo_jax.report.strict_json import finite
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.stages.feed import Models, StepBatch
from mimo_jax.training.evaluation import evaluate
from mimo_jax.training.profiling import training_speed
from mimo_jax.training.programs import Programs
from mimo_jax.training.setup import Setup
from mimo_jax.training.step import combined_stats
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


class Gradient(NamedTuple):
    """What the host knows of a gradient. The worker keeps the arrays."""

    examples: Examples
    stats: dict[str, float]  # The loss's sums.
    computed: int  # Tokens, of which a shared prefix counts once.
    seconds: float


class Learner:
    """One stage's model and progress. The worker keeps the weights between stages.

    A `workdir` is an absolute path.
    """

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
        self.models = Models(self.policy, references, self.sampler, programs.trained_drafter)
        self._rate = jax.jit(optim.learning_rate_schedule(self.stage.optimizer, self.stage.updates))
        self.step = 0
        self.updates = 0  # The updates that changed the weights, which is the schedule's position.
        self.idle = 0  # Steps in a row without an update.
        self.pass_rate: float | None = None  # It is None unless this step was evaluated.
        self.loss: float | None = None  # Likewise the held-out loss, if that may choose the best checkpoint.
        self.unevaluated = False  # Whether this step's evaluation is due, and not done.
        self.saved: int | None = None  # The step of this stage's newest checkpoint.
        self.own_loop = False  # Whether the user's loop takes the steps, which `train` must not go on with.
        self._pruned = False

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
        self.saved, self.unevaluated = self.step, saved["unevaluated"]
        # A fork's reward or data may differ, so it measures where it starts.
        self.unevaluated |= forked and self.stage.on_policy and not self.finished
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

    def save(self, workdir: epath.Path, log: MetricsLog, only_as_best: bool = False) -> None:
        log.sync()  # The metrics must be on disk before the checkpoint of their step is.
        lora, model = self.config.model.lora, self.policy.card.config
        saved = {
            "updates": self.updates,
            "idle": self.idle,
            "pass_rate": self.pass_rate,
            "held_out_loss": self.loss,
            "unevaluated": self.unevaluated,
            "order": self.feed.order,
            "stage": self.feed.state(),
            "drafter": self.worker.drafter and dataclasses.asdict(self.worker.drafter),
            "lora": dataclasses.asdict(lora) if lora.rank else None,
            "rounds_experts": self.stage.rounds_experts,
            "context": {
                "rope_theta": model.global_attention.rope_theta,
                "max_positions": model.max_positions,
            },
            **({"own_loop": True} if self.own_loop else {}),
            **({"only_as_best": True} if only_as_best else {}),
        }
        checkpoint = store.Checkpoint(workdir, self.stage.name, self.step)
        checkpoint.save(self._write, saved)
        store.prune(workdir, self.config.checkpoint)
        note_saved(checkpoint)
        self.saved = self.step

    def _write(self, checkpoint: store.Checkpoint) -> Mapping[str, Any]:
        shapes = self.worker.save(checkpoint)
        self.feed.write_extras(checkpoint.folder)
        return shapes

    @property
    def unsaved(self) -> bool:
        """Whether a new start would lose a step."""
        return self.step > (self.saved or 0)

    def leads(self, workdir: epath.Path) -> bool:
        """Whether this step's held-out pass rate, or else its loss, beats that of every checkpoint."""
        if self.pass_rate is not None and self.config.checkpoint.keep_best:
            return all(self.pass_rate > rate for rate in store.pass_rates(workdir).values())
        if self.loss is not None:
            return all(self.loss < loss for loss in store.losses(workdir, self.stage.name).values())
        return False

    def publish(self, to_sampler: bool = True) -> None:
        """Makes the compute weights from the masters. Sampled tokens record the step as their version."""
        self.policy.refresh(self.step, to_sampler)

    def gradient(
        self, examples: Examples, clip_shift: float = 0.0, online: bool = False, may_stop: bool = True
    ) -> Gradient:
        """Adds the examples' gradient to those since the last update. With `online` it is the drafter's.

        `may_stop` is False once the step has changed the weights, since a signal must then let it finish.
        """
        programs, computed, start = self.programs.of_update(online), 0, time.perf_counter()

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
        return Gradient(examples, stats, computed, time.perf_counter() - start)

    def update(self, batch: StepBatch, *gradients: Gradient) -> dict[str, Any]:
        """Applies the optimizer to the sum of all `gradients` since the last update. Returns its metrics."""
        start, examples = time.perf_counter(), [each.examples for each in gradients]
        targets, stats = sum(x.targets for x in examples), combined_stats([x.stats for x in gradients])
        stats["micro_batches"] = int(stats["micro_batches"])
        metrics = self.feed.summarize(batch, targets, stats) | self.worker.apply()
        seconds = time.perf_counter() - start + sum(each.seconds for each in gradients)
        metrics |= {"learning_rate": float(self._rate(self.updates)), "time/train": seconds}
        self.updates += not metrics["skipped"]
        lengths, computed = np.concatenate([x.lengths for x in examples]), sum(x.computed for x in gradients)
        return metrics | training_speed(self.programs, lengths, targets, computed, seconds)

    def end_step(self, batch: StepBatch, updates: list[dict[str, Any]], seconds: float) -> dict[str, Any]:
        """Counts the step, and returns its row of metrics. `updates` are the results of `update`."""
        metrics: dict[str, Any] = {"grad_norm": 0.0, "skipped": True}
        if batch.samples is not None:
            metrics["logprob_gap"] = math.nan
        metrics = _merged(updates) if updates else metrics
        self.step, self.pass_rate, self.loss, self.unevaluated = self.step + 1, None, None, False
        self.idle = self.idle + 1 if metrics["skipped"] else 0
        row = {"stage": self.stage.name, "step": self.step, "seconds": seconds}
        return row | dict(batch.metrics) | metrics | {"skipped": int(metrics["skipped"])}

    def store_rollouts(self, workdir: epath.Path, samples: list[Sample]) -> None:
        folder, log = self.stage.rollouts_folder(workdir), self.config.log
        write = functools.partial(write_rollouts, folder, self.step, replay=log.replay)
        self.sampler.pool.call(write, samples)
        first = self.config.steps_under_way  # The first steps are kept, for `mixer.replay`.
        if log.keep_rollouts and prune_rollouts(folder, log.keep_rollouts, first) and not self._pruned:
            progress.say("Thinning out the rollouts of old steps; log.keep_rollouts=None keeps them all.")
            self._pruned = True

    def evaluate(self, workdir: epath.Path) -> dict[str, Any]:
        """Returns the evaluation's row. It counts as owed until `note_evaluated`."""
        self.unevaluated = True
        self.publish(to_sampler=self.feed.plays_held_out)
        return evaluate(self.stage, self.feed, self.models, self.step, workdir)

    def note_evaluated(self, row: Mapping[str, Any], workdir: epath.Path, log: MetricsLog) -> None:
        self.pass_rate, self.unevaluated = row.get("eval/pass_rate"), False
        by_loss = self.stage.best_by_loss and self.config.checkpoint.keep_best
        self.loss = finite(row.get("eval/loss")) if by_loss else None
        if self.saved == self.step:  # The stage may end here, with no further save.
            log.sync()
            saved = store.Checkpoint(workdir, self.stage.name, self.step)
            saved.amend(unevaluated=False, pass_rate=self.pass_rate, held_out_loss=self.loss)


def _merged(updates: list[dict[str, Any]]) -> dict[str, Any]:
    """Averages the metrics of a step's updates.

    The log-probability gap is that of the first update, the only one at the weights that sampled.
    """
    if len(updates) == 1:
        return updates[0]
    means = {name: float(np.mean([row[name] for row in updates if name in row])) for name in updates[0]}
    sums = {name: sum(row[name] for row in updates) for name in ("time/train", "micro_batches")}
    gaps = {name: x for name, x in updates[0].items() if name.startswith("logprob_gap")}
    return means | sums | gaps | {"skipped": all(row["skipped"] for row in updates)}


def headline(row: Mapping[str, Any], has_rollouts: bool) -> str:
    """A step's main figures, for the progress bar."""
    shown = [name for name in (_SHOWN if has_rollouts else ("loss", *_SHOWN)) if name in row]
    shown = [name for name in shown if name != "reward" or not math.isnan(row[name])]
    return "  ".join(f"{name.rpartition('/')[2]} {row[name]:.3g}" for name in shown)
