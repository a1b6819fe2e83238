"""The one loop: publish the weights, get a stage's examples, accumulate, apply; evaluate and save."""

import dataclasses
import math
import time
from typing import Any, NamedTuple

import jax
from etils import epath

from mimo_jax import optim, progress
from mimo_jax.checkpoint import store
from mimo_jax.data.packing import pack
from mimo_jax.errors import UserError
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.parameters import publish
from mimo_jax.report.metrics import MetricsLog
from mimo_jax.report.rollouts import write_rollouts
from mimo_jax.rollout.dynamic import explain_no_signal
from mimo_jax.rollout.statistics import pass_metrics
from mimo_jax.sampling.programs import Weights
from mimo_jax.training.stages import Purpose, Stage, Work
from mimo_jax.training.step import Trainer, TrainState

_SHOWN = ("reward", "grad_norm", "entropy", "completions/mean_length", "draft/accepted_length", "seconds")


class Handover(NamedTuple):
    """What passes from one stage to the next."""

    masters: Weights
    drafter: DrafterConfig | None
    rows: dict[str, Any]  # Muown's row state for the backbone.


class Loop:
    """Runs one stage. It takes over the masters, whose buffers the updates reuse."""

    def __init__(self, stage: Stage, handover: Handover) -> None:
        self.stage = stage
        self.masters, self.drafter, self._rows = handover
        self.config, self.setup = stage.config, stage.setup
        trained = getattr(self.masters, stage.trains)
        self.trainer = Trainer(
            stage.objective,
            trained,
            stage.build_optimizer,
            stage.optimizer,
            stage.steps,
            self.setup.mesh,
            stage.freeze_router,
        )
        self._rate = jax.jit(optim.learning_rate_schedule(stage.optimizer, stage.steps))
        self.optimizer: Any = None  # Set by `begin` or `restore`.
        self.step = 0
        self.updates = 0  # Steps that changed the weights: the schedule's position.
        self.idle = 0  # Steps in a row that did not.
        self.pass_rate: float | None = None  # If this step was evaluated.
        self._published: dict[str, Any] = {}

    @property
    def finished(self) -> bool:
        early = self.pass_rate is not None and self.stage.good_enough(self.pass_rate)
        return early or self.step >= self.stage.steps

    def begin(self) -> None:
        """A fresh optimizer, with Muown's row state from an earlier stage (report, section 5.1)."""
        self.optimizer = self.trainer.init_optimizer(getattr(self.masters, self.stage.trains))
        if self.stage.trains == "backbone":
            self.optimizer = optim.with_row_state(self.optimizer, self._rows)

    def restore(self, checkpoint: store.Checkpoint, forked: bool = False) -> None:
        """Goes on from a checkpoint of this stage. A fork keeps whatever its new config can use."""
        saved, shapes = checkpoint.state["progress"], self.trainer.abstract_state.optimizer
        self.step, self.updates, stage_state = checkpoint.step, saved["updates"], dict(saved["stage"])
        self.idle, self.pass_rate = 0 if forked else saved["idle"], saved["pass_rate"]
        if forked and not checkpoint.holds("optimizer", shapes):
            progress.say("The optimizer differs from the forked run's, so its state starts afresh.")
            self.begin()
            self.updates = 0
        else:
            self.optimizer = checkpoint.restore("optimizer", shapes)
        if forked and saved["order"] != self._order:
            progress.say("The seed or the data differ from the forked run's, so the data starts afresh.")
            del stage_state["stream"]
        self.stage.restore(stage_state)

    def handover(self) -> Handover:
        rows = optim.row_state(self.optimizer) if self.stage.trains == "backbone" else self._rows
        return Handover(self.masters, self.drafter, rows)

    @property
    def _order(self) -> list[Any]:
        """What decides the order of the tasks."""
        return [self.config.seed, self.setup.hashes["data.train"], len(self.setup.train)]

    def save(self, workdir: epath.Path) -> None:
        items = {
            "policy": self.masters.backbone,
            "drafter": self.masters.drafter,
            "optimizer": self.optimizer,
            "rows": self.handover().rows,
        }
        saved = {
            "updates": self.updates,
            "idle": self.idle,
            "pass_rate": self.pass_rate,
            "order": self._order,
            "stage": self.stage.state(),
            "drafter": self.drafter and dataclasses.asdict(self.drafter),
        }
        store.Checkpoint(store.absolute(workdir), self.stage.name, self.step).save(items, saved)
        store.prune(workdir, self.config.checkpoint.keep, self.config.checkpoint.keep_every)

    def run(self, workdir: epath.Path, log: MetricsLog) -> None:
        stage, evaluates = self.stage, bool(self.setup.held_out) and self.stage.eval_every is not None

        def due(every: int | None) -> bool:
            return self.finished or bool(every and self.step % every == 0)

        if evaluates and self.step == 0 and stage.name == "rl":
            log.write(self.evaluate())
        with progress.bar(stage.name, stage.steps, self.step) as advance:
            while not self.finished:
                work, row = self.train_step()
                log.write(row)
                if work.samples is not None:
                    write_rollouts(workdir, self.step, work.samples, self.config.log.replay)
                shown = [name for name in (_SHOWN if work.samples else ("loss", *_SHOWN)) if name in row]
                advance("  ".join(f"{name.rpartition('/')[2]} {row[name]:.3g}" for name in shown))
                stuck = self._why_stuck(work)
                if evaluates and not stuck and due(stage.eval_every):
                    log.write(row := self.evaluate())
                    self.pass_rate = row["eval/pass_rate"]
                if self.updates > 0 if stuck else due(self.config.checkpoint.every):
                    log.sync()  # A checkpoint vouches for the rows up to its step.
                    self.save(workdir)
                if stuck:
                    raise UserError(stuck)

    def weights(self) -> Weights:
        """The compute weights of the current masters, which the engine then holds too."""
        for name, masters in self.masters._asdict().items():
            if name not in self._published:
                self._published[name] = masters and publish(
                    masters, self.config.model.precision, self.setup.execution
                )
        weights = Weights(**self._published)
        self.stage.engine.load(
            weights if self.stage.engine.spec.drafter else Weights(weights.backbone), self.step
        )
        return weights

    def train_step(self) -> tuple[Work, dict[str, Any]]:
        stage, start = self.stage, time.perf_counter()
        work = stage.work(self.step + 1, self.weights())
        metrics: dict[str, Any] = {"grad_norm": 0.0, "skipped": True}
        if work.samples is not None:
            metrics["logprob_gap"] = math.nan
        if work.examples:
            train_start = time.perf_counter()
            metrics = self._update(work) | {"time/train": time.perf_counter() - train_start}
        self.step, self.pass_rate = self.step + 1, None
        self.idle = self.idle + 1 if metrics["skipped"] else 0
        self.updates += not metrics["skipped"]
        row = {"stage": stage.name, "step": self.step, "seconds": time.perf_counter() - start}
        return work, row | dict(work.metrics) | metrics | {"skipped": int(metrics["skipped"])}

    def _update(self, work: Work) -> dict[str, Any]:
        name = self.stage.trains
        grads, stats = self.trainer.gradient(
            self._published[name], work.fixed, pack(work.examples, self.stage.shape)
        )
        self.stage.engine.load(None)
        del self._published[name]  # Freed before the update needs its memory.
        state, outcome = self.trainer.apply(TrainState(getattr(self.masters, name), self.optimizer), grads)
        self.masters, self.optimizer = self.masters._replace(**{name: state.masters}), state.optimizer
        outcome = {key: value.item() for key, value in outcome.items()}
        return (
            self.stage.summarize(work, stats) | outcome | {"learning_rate": float(self._rate(self.updates))}
        )

    def _why_stuck(self, work: Work) -> str | None:
        """Reports a skipped update. Returns the reason to stop, if the run must."""
        if not self.idle:
            return None
        where = f"{self.stage.name} step {self.step}"
        if work.examples:
            cause = "the gradient is not finite; check the scale of the rewards, and lower the learning rate"
        else:
            cause = f"no group carries signal: {explain_no_signal(work.samples or [])}"
        if self.idle >= self.config.rollout.patience:
            limit = f"{self.idle} steps in a row without an update (rollout.patience)"
            return f"{where}: stopped after {limit}; {cause}"
        if self.step == self.stage.steps and not self.updates and not work.examples:
            return f"{where}: the run ended without a single update; {cause}"
        progress.say(f"{where}: skipped the update, since {cause}")
        return None

    def evaluate(self) -> dict[str, Any]:
        """Held-out tasks under the rollouts' own limits and filters, with the same randomness every time."""
        options = self.config.eval
        self.weights()
        sampling = dataclasses.replace(self.config.rollout.sampling, temperature=options.temperature)
        seed = (self.config.seed, Purpose.EVALUATION)
        prompts = list(enumerate(self.setup.held_out))
        with progress.bar("eval", len(prompts), transient=True) as advance:
            samples = self.stage.sampler(prompts, options.n, sampling, seed, self.step, advance, replay=False)
        metrics = pass_metrics(samples, options.pass_reward)
        progress.say(
            f"{self.stage.name} step {self.step}: held-out pass rate {metrics['pass_rate']:.1%}"
            f" ({metrics['pass_rate_low']:.1%} to {metrics['pass_rate_high']:.1%})"
        )
        return {
            "stage": self.stage.name,
            "step": self.step,
            **{f"eval/{name}": x for name, x in metrics.items()},
        }
