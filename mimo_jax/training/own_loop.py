"""The parts of `train`'s RL step, for a loop of the user's own (docs/own_loop.md).

Each method checks its arguments and the order of calls, and hands the work to the learner or its feed.
"""

import contextlib
import dataclasses
import functools
import math
import numbers
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import jax
import numpy as np
from etils import epath

from mimo_jax import progress, runtime
from mimo_jax.checkpoint import store
from mimo_jax.cluster import preemption
from mimo_jax.cluster.roles import Follower
from mimo_jax.cluster.start import role
from mimo_jax.config.files import ConfigSource, load_config, overridden_keys
from mimo_jax.config.root import Config
from mimo_jax.data.prompts import Prompt, encode_tasks
from mimo_jax.errors import UserError, suggest
from mimo_jax.limits import MAX_STEP_ROLLOUTS, require_product
from mimo_jax.report.metrics import read_metrics
from mimo_jax.rl.types import Sample, Task
from mimo_jax.rollout import statistics
from mimo_jax.rollout.advantages import explain_no_signal
from mimo_jax.rollout.batches import Collected
from mimo_jax.rollout.config import SourceConfig
from mimo_jax.rollout.groups import UNJUDGED, UNREWARDED, Groups, reopened
from mimo_jax.rollout.host import Host
from mimo_jax.rollout.penalties.strategies import shape_group
from mimo_jax.rollout.tasks import read_tasks
from mimo_jax.stages.base import Need
from mimo_jax.stages.feed import StepBatch
from mimo_jax.stages.on_policy import RolloutFeed
from mimo_jax.stages.reference_scores import rollout_logprobs, with_reference
from mimo_jax.stages.replay import has_records
from mimo_jax.stages.rl import STARTING_POLICY, Rl
from mimo_jax.training.callbacks import CallbackSink
from mimo_jax.training.learner import Gradient, Learner, headline
from mimo_jax.training.loop import Loop
from mimo_jax.training.recipe import Opened, opened

_NO_VERSION = -1  # No token has it, so all count as stale.


class _OwnLoopConfig(Config):
    """It needs no reward, since the loop may compute its own."""

    def needs(self, source: SourceConfig, first: str | None = None) -> Need:
        return super().needs(source, first) & ~Need.OUTCOMES


@contextlib.contextmanager
def open_run(
    config: ConfigSource, workdir: str | os.PathLike[str], *, fork_from: str | None = None
) -> Iterator["Run | None"]:
    """Opens or resumes a run as `train` does, and yields the parts of its RL stage, for your own loop.

    Any earlier stages run first. When the block ends, the last step is saved and the report is written.
    After `connect`, every process must call this; all but process 0 get None, once that one's block ends.

    Args:
      config: What `load_config` returns, or anything that it takes. Its `reward` may be None.
      workdir: Where metrics, checkpoints, rollouts and the report go.
      fork_from: `DIR@STEP` of another run, whose full state this one starts from.

    Raises:
      UserError: If the config, the data or the workdir cannot be used, or a part is misused.
    """
    runtime.start()
    if isinstance(mine := role(), Follower):
        mine.run()
        yield None
        return
    with mine.run():
        config, folder = load_config(config), epath.Path(os.path.expanduser(workdir))
        _check_config(config)
        own = _OwnLoopConfig(**{each.name: getattr(config, each.name) for each in dataclasses.fields(config)})
        named, unheard = overridden_keys(config), CallbackSink(())
        with opened(mine, own, named, folder, unheard, fork_from, own_loop=True) as run:
            while (learner := next(run.learners)).stage.name != Rl.name:
                Loop(learner).run(run.workdir, run.log)
            with _parts(learner, run) as parts:
                yield parts


def _check_config(config: Config) -> None:
    if not config.steps:
        raise UserError(
            "steps is 0; set it to the length of your loop, which the learning rate's schedule has"
        )
    if (last := [*config.stages.values()][-1]).name != Rl.name:
        raise UserError(f"no stage can follow a loop of your own; set {last.key('steps')} to 0")
    if config.later_runs:
        raise UserError("no run can follow a loop of your own; set then to {}")
    if config.pool.backend != "embedded":
        raise UserError("a loop of your own holds its rollouts in this process; set pool.backend=embedded")


@contextlib.contextmanager
def _parts(learner: Learner, run: Opened) -> Iterator["Run"]:
    learner.own_loop = True
    if not learner.finished:
        progress.say(f"Compiling the {Rl.name} stage.")
    learner.worker.check_memory(True)
    with progress.bar(Rl.name, learner.stage.steps, learner.step) as advance:
        parts = Run(learner, run, advance)
        try:
            yield parts
        except BaseException as error:
            parts._close(error)
            raise
        parts._close(None)


class Run:
    """What `open_run` yields. A step is whatever happens up to a call of `end_step`.

    Attributes:
      config: The checked config.
    """

    def __init__(self, learner: Learner, run: Opened, advance: Callable[[str], None]) -> None:
        self.config, self._setup, self._workdir, self._log = learner.config, run.setup, run.workdir, run.log
        self._learner, self._feed, self._advance = learner, cast(RolloutFeed, learner.feed), advance
        self._gradients: list[Gradient] = []  # Since the last update.
        self._batch = StepBatch(())  # That of the last gradient.
        self._updates: list[dict[str, Any]] = []  # Of the step under way.
        self._trained: list[Sample] = []  # The groups that this step gave to `gradient`.
        self._began: float | None = None
        self._costs = {"time/rollout": 0.0, "time/reward": 0.0}
        self._unpublished = False  # Whether an update has not reached the sampler.
        self._sampler_step: int | None = None  # When the sampler got its weights, if it has any.
        self._closed = self._reminded = False
        self._on_devices: str | None = None  # The part that works there, or that failed there.
        self._evaluation = next((x for x in read_metrics(run.workdir)[-1:] if "seconds" not in x), {})

    @property
    def step(self) -> int:
        """The number of steps that have ended, those before a resume included."""
        return self._learner.step

    def tasks(self, source: str | None = None) -> list[Task]:
        """The training tasks, in the order of their rows. A config with several sources needs one named."""
        return [prompt.task for prompt in self._setup.train[self._source(source)]]

    def sample(self, tasks: int | Iterable[Any], source: str | None = None) -> Groups:
        """Samples `rollout.group_size` rollouts of each task, with new random numbers at every call.

        Args:
          tasks: How many to take next from the shuffled training rows. Or else your choice: a list of
            `Task`s, new rows or plain prompts, or a table of rows.
          source: The source whose rows, environment and reward apply, if the config has several.
        """
        self._begin()
        name = self._source(source)
        if self._unpublished:
            raise UserError("the sampler does not have the last update's weights; call publish() first")
        if self._updates and not self._reminded:
            self._say("samples again after an update; if the step is over, call end_step(groups) first")
            self._reminded = True
        chosen = None if isinstance(tasks, numbers.Integral) else self._prompts(tasks, name)
        if (count := cast(int, tasks) if chosen is None else len(chosen)) < 1:
            raise UserError(f"sample needs at least one task; got {count}")
        factors = {"tasks": count, "rollout.group_size": self.config.rollout.group_size}
        require_product(MAX_STEP_ROLLOUTS, "rollouts at once", factors)
        if self._sampler_step != self.step:
            self.publish()
        # Chosen tasks take places in the stream too, since a group's random numbers come from its place.
        ledger, prompts = self._feed.ledgers[name], []
        for each in range(count):
            position, row = ledger.take()
            ledger.close(position)
            prompts.append((position, chosen[each] if chosen else self._setup.train[name][row]))
        of_agents = self._setup.sources[name].agents is not None  # Their environments reward as they play.
        lot = dataclasses.replace(self._feed.lot(name, prompts, self.step), scored=of_agents)
        with self._timed("time/rollout"):
            groups = self._learner.sampler([lot])
        return Groups(self._fresh(group, of_agents) for group in groups)

    def reward(self, groups: Iterable[Sample]) -> Groups:
        """Rewards and grades the groups as the config says. Those of agents come with their rewards."""
        self._begin()
        scored, sampler = list(self._checked(groups, "reward")), self._learner.sampler
        for name, source in self._setup.sources.items():
            places = [place for place, group in enumerate(scored) if group.source == name]
            if source.agents or not (own := Groups(scored)[places]):
                continue
            if not source.reward.functions:
                raise UserError("the config has no reward; set one, or give yours to groups.with_rewards")
            if not np.isnan(own.rewards).all():
                raise UserError("these groups have rewards already; change them with groups.with_rewards")
            source.reward.check(own.tasks)
            so_far = self._feed.progress(name, own[0].index, self.step)
            with self._timed("time/reward"):
                results = sampler.drive(cast(Host, sampler.pool).score(own, so_far))
            for place, group in zip(places, results, strict=True):
                scored[place] = reopened(group, UNJUDGED)
        return Groups(scored)

    def advantage(self, groups: Iterable[Sample]) -> Groups:
        """Sets advantages from the rewards, or rejects a group, as the config says."""
        self._begin()
        groups = self._checked(groups, "advantage")
        if any(group.rejection == UNREWARDED for group in groups):
            raise UserError("some groups have no rewards; call reward() or groups.with_rewards first")
        return Groups(x if x.rejection else self._feed.judged(x) for x in map(reopened, groups))

    def gradient(self, groups: Iterable[Sample], weight: float = 1.0) -> None:
        """Adds `weight` times the gradient of the accepted groups' loss to what the next update applies."""
        self._begin()
        groups, learner = self._checked(groups, "gradient"), self._learner
        if any(group.rejection in (UNREWARDED, UNJUDGED) for group in groups):
            raise UserError(
                "some groups have no advantages; call advantage() or groups.with_advantages first"
            )
        if not (isinstance(weight, numbers.Real) and math.isfinite(weight)):
            raise UserError(f"weight is {weight!r:.60}; give one finite number")
        shaped = [shape_group(group, self._setup.sources[group.source].config.penalties) for group in groups]
        accepted = [group for group in shaped if group.rejection is None]
        if not any(s.trained_tokens for group in accepted for s in group.sequences):
            raise UserError(
                f"gradient has nothing to learn from, since {shaped[0].rejection or 'every rollout failed'};"
                " skip it and the update unless groups.accepted.any()"
            )
        if not all(has_records(group, self._setup) for group in accepted):
            raise UserError(
                "some groups lack the routes or candidate sets that this run's loss needs; store them with"
                " log.replay, under the same top_p and top_k, and read them with replay=True"
            )
        accepted, weights, _ = self._feed.weighed(accepted)
        version, shift = _NO_VERSION if self._updates else self.step, self._feed.clip_shift
        with self._using_devices("gradient"):
            examples = self._feed.examples(
                self._referenced(accepted), weights * weight, version, learner.sampler
            )
            self._sampler_step = None
            self._gradients.append(learner.gradient(examples, shift, may_stop=not self._updates))
        self._batch = StepBatch([examples], statistics.rollout_metrics(groups))
        self._trained += groups

    def update(self) -> dict[str, Any]:
        """Takes one optimizer step with the gradients since the last. Returns the update's metrics."""
        self._begin()
        if not self._gradients:
            raise UserError("there is no gradient to apply; call gradient(groups) before each update()")
        stage = self._learner.stage
        if stage.optimizer.schedule != "constant" and self._learner.updates >= stage.updates:
            raise UserError(
                f"the learning rate is 0, since its {stage.optimizer.schedule} schedule ended with update"
                f" {stage.updates}; the product of steps, minibatches and epochs must count your updates"
            )
        with self._using_devices("update"):
            self._updates.append(metrics := self._learner.update(self._batch, *self._gradients))
        self._gradients, self._unpublished, self._sampler_step = [], True, None
        if metrics["skipped"]:
            self._say("skipped an update, whose gradient is not finite")
        return dict(metrics)

    def publish(self) -> None:
        """Hands the newest weights to the sampler."""
        self._check_open()
        with self._using_devices("publish"):
            self._learner.publish()
        self._unpublished, self._sampler_step = False, self.step

    def end_step(self, groups: Iterable[Sample], metrics: Mapping[str, float] = {}) -> dict[str, Any]:
        """Stores the step's groups, rejected ones too, and logs its row with your `metrics`. Returns it."""
        self._begin()
        groups, own = self._checked(groups, "end_step"), _checked_metrics(metrics)
        if self._gradients:
            raise UserError("a gradient has not been applied; call update() before end_step()")
        if not self._updates and any(reopened(group).rejection is None for group in groups):
            self._say("made no update")
        elif not self._updates:
            self._say(f"made no update, since no group carries signal: {explain_no_signal(groups)}")
        return self._end_step(list(groups), own)

    def _end_step(self, samples: list[Sample], own: dict[str, float]) -> dict[str, Any]:
        began, learner = cast(float, self._began), self._learner
        ledgers = {name: ledger.state() for name, ledger in self._feed.ledgers.items()}
        collected = Collected(samples, {}, self._costs, self._feed.state() | {"ledgers": ledgers})
        of_groups, _ = self._feed.end_step(collected, samples, self.step, learner.sampler)
        batch = StepBatch((), of_groups, samples)
        row = learner.end_step(batch, self._updates, time.perf_counter() - began) | own
        self._updates, self._trained, self._began, self._costs = [], [], None, dict.fromkeys(self._costs, 0.0)
        self._log.write(row)
        learner.store_rollouts(self._workdir, samples)
        self._advance(headline(row, has_rollouts=True))
        return row

    def evaluate(self) -> dict[str, Any]:
        """Plays the held-out tasks, once for each step, and logs and returns the row. A new best is saved."""
        self._check_between_steps("evaluate")
        learner = self._learner
        if not self._feed.plays_held_out:
            raise UserError("there is nothing to evaluate on; set data.eval")
        if (self._evaluation.get("stage"), self._evaluation.get("step")) != (Rl.name, self.step):
            self.publish()
            self._evaluation = learner.evaluate(self._workdir)
            self._log.write(self._evaluation)
            learner.note_evaluated(self._evaluation, self._workdir, self._log)
            if learner.unsaved and learner.leads(self._workdir):
                with self._using_devices("save"):
                    learner.save(self._workdir, self._log, only_as_best=True)
        return dict(self._evaluation)

    def save(self) -> str:
        """Saves a checkpoint, and returns its name, which `load_model`, `export` and `fork_from` take."""
        self._check_between_steps("save")
        checkpoint = store.Checkpoint(self._workdir, Rl.name, self.step)
        if self._learner.saved != self.step:
            with self._using_devices("save"):
                self._learner.save(self._workdir, self._log)
        elif checkpoint.state["progress"].get("only_as_best"):
            checkpoint.amend(only_as_best=False)
        return str(checkpoint)

    def _close(self, error: BaseException | None) -> None:
        """Saves the last step. One that has made an update is ended first, as the older weights are gone."""
        learner, self._closed = self._learner, True
        if isinstance(error, KeyboardInterrupt) and preemption.requested():
            return  # A second Ctrl-C leaves at once. The first arrives as `Preempted`.
        # A gradient that fails leaves the weights whole, but other processes may be inside its call.
        harmless = self._on_devices is None or (self._on_devices == "gradient" and jax.process_count() == 1)
        if not harmless or learner.sampler.driver.failure:
            return
        if self._gradients and error is None:
            self._say("the last gradient was never applied; call update() after gradient()")
        if count := len(self._updates):
            self._say(f"end_step was not reached, so it ends here, with {count} update{'s' * (count > 1)}")
            once = {(group.source, group.index): group for group in self._trained}
            self._end_step([*once.values()], {"unfinished": 1})
        if learner.unsaved:
            learner.save(self._workdir, self._log)

    def _say(self, message: str) -> None:
        progress.say(f"{Rl.name} step {self.step + 1}: {message}")

    def _check_open(self) -> None:
        if self._closed:
            raise UserError("the run is closed; call its parts inside the block of `with open_run(...)`")
        if self._on_devices:
            raise UserError(f"{self._on_devices}() has failed; open the run again to resume")
        if not self._updates:  # After an update, a signal lets the step end, so that it can be saved.
            preemption.check()

    def _check_between_steps(self, part: str) -> None:
        self._check_open()
        if self._updates or self._gradients:
            raise UserError(f"the step has not ended; call update() and end_step(groups) before {part}()")

    def _begin(self) -> float:
        """Returns when the step under way began."""
        self._check_open()
        self._began = self._began or time.perf_counter()
        return self._began

    @contextlib.contextmanager
    def _using_devices(self, part: str) -> Iterator[None]:
        """After any error but a signal's, the arrays may be half updated, so the mark stays."""
        self._on_devices = part
        try:
            yield
        except preemption.Preempted:
            self._on_devices = None
            raise
        self._on_devices = None

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._costs[name] += time.perf_counter() - start

    def _source(self, name: str | None) -> str:
        if name is None and len(names := [*self._setup.train]) == 1:
            return names[0]
        if name not in self._setup.train:
            raise UserError(f"source is {name!r}; {suggest(str(name), self._setup.train)}")
        return name

    def _prompts(self, chosen: Any, name: str) -> list[Prompt]:
        source = self._setup.sources[name]
        read = functools.partial(
            read_tasks, split="train", agents=source.agents, options=source.config.data.row_options
        )
        if hasattr(chosen, "columns") or hasattr(chosen, "column_names"):  # A table iterates over columns.
            tasks = read(chosen)
        elif isinstance(chosen, str | Mapping) or not isinstance(chosen, Iterable):
            raise UserError(f"tasks is {chosen!r:.60}; give a count, or a list of tasks, rows or prompts")
        else:
            chosen = list(chosen)
            rows = [{"question": x} if isinstance(x, str) else x for x in chosen if not isinstance(x, Task)]
            new = iter(read(rows) if rows else ())
            tasks = [x if isinstance(x, Task) else next(new) for x in chosen]
        limit = self._feed.lengths.context - self.config.rollout.max_new_tokens
        remedy = "the programs are compiled for the longest prompt of data.train, so add one as long to it"
        return encode_tasks(tasks, self._setup.tokenizer, limit, remedy)

    def _fresh(self, group: Sample, scored: bool) -> Sample:
        if scored:
            return dataclasses.replace(group, rejection=UNJUDGED, version=self.step)
        rollouts = tuple(dataclasses.replace(rollout, passed=None) for rollout in group.sequences)
        return dataclasses.replace(group, sequences=rollouts, rejection=UNREWARDED, version=self.step)

    def _referenced(self, groups: list[Sample]) -> list[Sample]:
        """Adds the log-probabilities that the KL term compares with, if there is one."""
        models = self._learner.models
        if (reference := models.references.get(STARTING_POLICY)) is None:
            return groups
        found = rollout_logprobs(reference, groups, models.sampler, self.config.replay.candidates)
        return [*map(with_reference, groups, found)]

    def _checked(self, groups: Any, part: str) -> Groups:
        size = self.config.rollout.group_size
        groups = Groups(groups if isinstance(groups, Iterable) else [groups])
        if not groups:
            raise UserError(f"{part} was given no groups; give it some from sample()")
        for group in groups:
            if not isinstance(group, Sample):
                raise UserError(f"{part} takes the groups from sample(), not a {type(group).__name__}")
            if len(group.sequences) != size or group.source not in self._setup.sources:
                raise UserError(
                    f"{part} takes groups of rollout.group_size={size} from this config's sources"
                )
        return groups


def _checked_metrics(metrics: Any) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise UserError(f"metrics is {metrics!r:.60}; give a dict of names and numbers")
    for name, value in metrics.items():
        if not isinstance(name, str) or name in ("stage", "step", "seconds") or name.startswith("eval/"):
            raise UserError(f"a metric cannot be called {name!r}; choose another name")
        if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
            raise UserError(f"the metric {name} is {value!r:.60}; give one number")
    return {name: float(value) for name, value in metrics.items()}
