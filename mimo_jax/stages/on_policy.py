"""What RL and MOPD2 share: each step collects groups of the policy's rollouts, and trains on them."""

import abc
import dataclasses
import functools
import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from mimo_jax import progress
from mimo_jax.data.packing import Examples, HeldExamples
from mimo_jax.data.prompts import Prompt
from mimo_jax.loaded.devices import Score
from mimo_jax.losses.drafts import draft_examples
from mimo_jax.losses.policy import policy_examples
from mimo_jax.losses.targets import Objective, target_logprobs
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.rl import entropy_control
from mimo_jax.rl.entropy_control import ClipConfig
from mimo_jax.rl.objectives import moved_weight
from mimo_jax.rl.types import Sample, Sequence, Task
from mimo_jax.rollout import statistics
from mimo_jax.rollout.advantages import assign_advantages, explain_no_signal
from mimo_jax.rollout.batches import Collected, Collector
from mimo_jax.rollout.host import Lot
from mimo_jax.rollout.mixer import Mixer, Ranks, SourceTerms
from mimo_jax.rollout.penalties import strategies
from mimo_jax.rollout.rewards import Progress
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.sampling.capacity import Capacity
from mimo_jax.sampling.engine import Counts
from mimo_jax.stages import replay
from mimo_jax.stages.base import Options, Stage
from mimo_jax.stages.draft import Draft
from mimo_jax.stages.feed import Feed, Lengths, Models, Purpose, StepBatch
from mimo_jax.stages.goals import Goal, tiny_context
from mimo_jax.stages.inputs import RunInputs
from mimo_jax.stages.reference_scores import ReferenceScores

_FAILING_SHARE = 0.5  # A step counts as failing if a larger share of its rollouts fail.
_BOUNDS = ("clip_ratio/positive_", "clip_ratio/negative_")


class OnPolicy(Stage[Options]):
    on_policy, supervised = True, False

    @abc.abstractmethod
    def loss(self, backbone: Backbone) -> Objective: ...

    @property
    @abc.abstractmethod
    def clip(self) -> ClipConfig: ...

    def goal(self, backbone: Backbone, drafter: DrafterConfig | None) -> Goal:
        replays, model, number = self.config.replay, backbone.config, np.zeros(1, np.float32)
        routes = None
        if model.moe and model.moe_layers:
            routes = np.zeros((2, model.moe_layers, model.moe.top_k), np.int16)
        context = tiny_context(routes, with_candidates=self.rollout.sampling.filtered)
        rollout = Sequence((context,), "", reference_logprobs=number if self.references() else None)
        sample = Sample(0, Task("", None, {}, ""), "", (rollout,))
        (example,) = policy_examples(sample, 0, number, 0, replays.routes, replays.candidates)
        return Goal(
            self.loss(backbone), example, fixed=lambda _, shift: entropy_control.clip_bounds(shift, self.clip)
        )

    def score(self, backbone: Backbone) -> Score:
        return functools.partial(target_logprobs, backbone, temperature=self.config.rollout.temperature)

    def usual_tokens(self, lengths: Lengths) -> tuple[int, int]:
        rollout = self.rollout
        group = lengths.usual + rollout.group_size * rollout.max_new_tokens
        return group, rollout.prompts * group


class RolloutFeed(Feed):
    """The defaults are RL's."""

    purpose = Purpose.ROLLOUT

    def __init__(self, stage: OnPolicy[Any], run: RunInputs) -> None:
        super().__init__(run, stage.lengths_at_limits())
        config = self.config
        self._stage, self._clip, self._rollout = stage, stage.clip, stage.rollout
        self._prompts = {name: self._pool(name) for name in run.sources}
        self._aggregation = run.plugins["aggregation"]
        self._minibatches, self._epochs = config.minibatches, config.epochs
        self._references: ReferenceScores | None = None
        self._penalties = {name: source.config.penalties for name, source in run.sources.items()}
        # A snapshot from the last step's end, since the collector goes on while the trainer works.
        self._state: dict[str, Any] = {**super().state(), "mixer": None, "shift": 0.0}
        self._state |= {"failing": 0, "failures": {}}
        self._stored: list[Sample] = []  # For Sample Replay.
        self._running: tuple[GroupSampler, Collector] | None = None
        self._totals: dict[str, float] = {}

    def _pool(self, name: str) -> list[Prompt]:
        return self.run.train[name]

    @property
    def rows(self) -> dict[str, int]:
        return {name: len(prompts) for name, prompts in self._prompts.items()}

    def batch(self, step: int, models: Models) -> StepBatch:
        shift, sampler, replayed = self.clip_shift, models.sampler, 0
        if self._running is None:
            self._running = sampler, self._start(step - 1, models)
            self._totals = sampler.call(sampler.pool.usage())
            replayed = self._replay(step - 1, self._running[1])
        counted = models.policy.engine.counts
        start, lent = time.perf_counter(), sampler.driver.lent_seconds
        collected = self._running[1].collect(last=step == self._stage.steps)
        waited = time.perf_counter() - start - (sampler.driver.lent_seconds - lent)
        sampler.report_failures(collected.samples)
        for name, missing in collected.short.items():
            if len(self.run.sources) > 1:
                own = [sample for sample in collected.samples if sample.source == name]
                where, why = f"{self._stage.name} step {step}", explain_no_signal(own)
                progress.say(f"{where}: the source {name} is {missing} groups short, since {why}")

        samples = collected.samples
        samples, of_scoring = self._references.take(samples) if self._references else (samples, {})
        samples, updates, metrics = self._updates_of(samples, step - 1, sampler)
        of_step, stop_reason = self.end_step(collected, samples, step - 1, sampler)
        metrics |= of_scoring | of_step | self._costs(sampler, waited, counted)
        metrics["groups/replayed"] = replayed
        drafts = self._draft_examples(step, samples, sampler)
        return StepBatch(updates, metrics, samples, shift, drafts, stop_reason)

    def end_step(
        self, collected: Collected, samples: list[Sample], version: int, sampler: GroupSampler
    ) -> tuple[dict[str, float], str | None]:
        """Moves on the state that is saved. Returns the groups' metrics, and any reason to stop the run."""
        config, state = self.config, self._state
        metrics = self._metrics(collected, samples, version, sampler)
        failures, cause = self._failures(samples, metrics)
        failing = state["failing"] + 1 if cause else 0
        shift = entropy_control.update_shift(state["shift"], metrics["entropy"], self._clip)
        self._state = collected.state | {"shift": shift, "failing": failing, "failures": failures}
        stop_reason = None
        if failing >= config.rollout.patience:
            steps = f"{failing} steps in a row (rollout.patience)"
            stop_reason = f"most rollouts have failed in {steps}, most often with: {cause}"
        return metrics, stop_reason

    @property
    def clip_shift(self) -> float:
        """How far entropy control has moved the clip bounds of the step under way."""
        return self._state["shift"]

    def summarize(self, batch: StepBatch, targets: int, stats: dict[str, float]) -> dict[str, float]:
        means = {name.removesuffix("/sum"): x / targets for name, x in stats.items() if name.endswith("/sum")}
        means = {f"loss/{name}" if name in batch.metrics else name: x for name, x in means.items()}
        if masked := [x for name, x in means.items() if name.startswith(_BOUNDS)]:
            means["clip_ratio/region_mean"] = sum(masked)
        gap = stats["gap"] / stats["compared"] if stats["compared"] else math.nan
        kept = {name: stats[name] for name in ("loss", "micro_batches")}
        stale = {"logprob_gap_stale": stats["stale_gap"] / stats["stale"]} if stats["stale"] else {}
        return {**means, **kept, "logprob_gap": gap, "logprob_gap_max": stats["gap_max"], **stale}

    def state(self) -> dict[str, Any]:
        return self._state

    def restore(self, state: Mapping[str, Any]) -> None:
        if self._running is None:
            super().restore(state)
            state = {**state, **super().state()}
        self._state = dict(state)

    def write_extras(self, folder: epath.Path) -> None:
        if self._running and self.config.mixer.recover and (held := self._running[1].held()):
            self._running[0].pool.call(functools.partial(replay.write_held, folder), held)

    def read_extras(self, folder: epath.Path) -> None:
        if self.config.mixer.recover:
            self._stored = replay.read_held(folder)

    def _start(self, version: int, models: Models) -> Collector:
        config, rollout, sampler = self.config, self._rollout, models.sampler
        capacity = models.policy.engine.capacity
        if names := self._stage.references():
            self._references = ReferenceScores(models, names, config.replay.candidates)
        terms = []
        for name, source in self.run.sources.items():
            own, prompts = source.config, self._prompts[name]
            most = max(own.agent.concurrency // rollout.group_size, 1) if source.agents else None
            tokens = np.mean([len(prompt.tokens) for prompt in prompts]) + rollout.max_new_tokens
            terms.append(SourceTerms(name, own.share, own.staleness, rollout.group_size, most, float(tokens)))
        mixer = Mixer(terms, rollout.prompts, rollout.max_rounds, config.mixer, _ranks(capacity), version)
        if self._state["mixer"] is not None:
            mixer.restore(self._state["mixer"])
        apart = rollout.devices > 0
        return Collector(sampler, mixer, self._prompts, self.ledgers, self.lot, self._accept, apart)

    def _replay(self, version: int, collector: Collector) -> int:
        """Hands the stored groups to the collector, and returns how many it took."""
        stored, self._stored = self._stored, []
        if not version and self.config.mixer.replay:
            stored = replay.read_first(self.config.mixer.replay, self.run, self.ledgers)
        if replayed := collector.adopt(replay.usable(stored, self.run, self.ledgers)):
            progress.say(f"Replaying {replayed} stored groups.")
        return replayed

    def lot(self, name: str, prompts: list[tuple[int, Prompt]], version: int) -> Lot:
        config, rollout = self.config, self._rollout
        so_far, seed = self.progress(name, prompts[0][0], version), self.purpose.seed(config.seed, name)
        return Lot(name, prompts, rollout.group_size, rollout.sampling, seed, progress=so_far)

    def progress(self, name: str, position: int, version: int) -> Progress:
        return Progress(version, self._stage.steps, position / len(self._prompts[name]))

    def _accept(self, sample: Sample) -> Sample:
        sample = self.judged(sample)
        if self._references and sample.rejection is None:
            self._references.offer(sample)
        return sample

    def judged(self, sample: Sample) -> Sample:
        plugins, own = self.run.plugins, self.run.sources[sample.source].config
        sample = assign_advantages(sample, plugins["rollout.filter"], plugins["advantage"], own.grading)
        return strategies.shape_group(sample, own.penalties)

    def _updates_of(
        self, samples: list[Sample], version: int, sampler: GroupSampler
    ) -> tuple[list[Sample], list[Examples], dict[str, float]]:
        """Returns the groups with their final advantages, each update's examples, and metrics."""
        config, accepted = self.config, [sample for sample in samples if sample.rejection is None]
        accepted, weights, metrics = self.weighed(accepted)
        tokens = self._trained_tokens(accepted)
        rng, updates = np.random.default_rng((config.seed, Purpose.MINIBATCHES, version)), []
        for _ in range(self._epochs):
            for part in map(np.sort, np.array_split(rng.permutation(len(accepted)), self._minibatches)):
                if tokens[part].any():
                    own = weights if len(part) == len(tokens) else self._aggregation(tokens[part])
                    updates.append(self.examples([accepted[place] for place in part], own, version, sampler))
        shaped = iter(accepted)
        return [next(shaped) if s.rejection is None else s for s in samples], updates, metrics

    def weighed(self, accepted: list[Sample]) -> tuple[list[Sample], np.ndarray, dict[str, float]]:
        """Returns a batch's groups after Eq. 5, the weights of their tokens in the loss, and metrics."""
        weights = self._aggregation(tokens := self._trained_tokens(accepted))
        accepted, metrics = strategies.rebalance(accepted, weights, self._penalties, self.config.rebalance)
        return accepted, weights, metrics | {"aggregation/moved": moved_weight(tokens, weights)}

    def examples(
        self, groups: list[Sample], weights: np.ndarray, version: int, sampler: GroupSampler
    ) -> Examples:
        """What the gradient is taken on. Tokens that another `version` sampled count as stale."""
        replays = self.config.replay
        make = functools.partial(policy_examples, token_weights=weights, version=version, **vars(replays))
        return sampler.pool.examples(make, groups, replays.routes)

    def _trained_tokens(self, groups: list[Sample]) -> np.ndarray:
        tokens = np.array([[s.trained_tokens for s in sample.sequences] for sample in groups], int)
        return tokens.reshape(-1, self._rollout.group_size)

    def _metrics(
        self, collected: Collected, samples: list[Sample], version: int, sampler: GroupSampler
    ) -> dict[str, float]:
        sources, accepted = self.run.sources, [sample for sample in samples if sample.rejection is None]
        metrics = statistics.rollout_metrics(samples) | statistics.staleness_metrics(accepted, version)
        metrics |= strategies.penalty_metrics(samples, self._penalties) | collected.metrics
        for name in sources:
            metrics |= statistics.source_metrics(samples, name, version)
            metrics[f"source/{name}/short"] = collected.short.get(name, 0)
        if self.config.has_agents:
            metrics |= statistics.agent_metrics([s for s in samples if sources[s.source].agents])
        if moe := self.run.model.card.config.moe:
            metrics |= sampler.pool.expert_metrics(samples, moe.experts)
        excess = entropy_control.excess(metrics["entropy"], self._clip)
        return metrics | {"clip_shift": self._state["shift"], "entropy_excess": excess}

    def _failures(self, samples: list[Sample], metrics: dict[str, float]) -> tuple[dict, str | None]:
        """Returns each source's latest failure ratio and cause, and the main cause if most rollouts fail.

        Sources count by their shares, since the mixer starts few groups of one that always fails.
        """
        latest, sources = dict(self._state["failures"]), self.config.mixture
        for name in sources:
            if not math.isnan(ratio := metrics[f"source/{name}/failure_ratio"]):
                latest[name] = [ratio, statistics.commonest_failure(s for s in samples if s.source == name)]
        weights = {name: own.share * latest[name][0] for name, own in sources.items() if name in latest}
        if sum(weights.values()) <= _FAILING_SHARE * sum(own.share for own in sources.values()):
            return latest, None
        return latest, latest[max(weights, key=weights.__getitem__)][1]

    def _costs(self, sampler: GroupSampler, waited: float, counted: Counts) -> dict[str, float]:
        """The time and the resources that rollouts have used since the last step."""
        before, self._totals = self._totals, sampler.call(sampler.pool.usage())
        costs = {name: total - before.get(name, 0) for name, total in self._totals.items()}
        since = sampler.engine.counts - counted
        costs |= {"time/rollout": waited, "speed/rollout_tokens_per_second": since.emitted / waited}
        if sampler.engine.spec.drafter is not None and since.steps:
            costs["draft/accepted_length"] = since.emitted / since.steps
            costs["draft/proposed_length"] = since.proposed / since.steps
        return costs

    def _draft_examples(self, step: int, samples: list[Sample], sampler: GroupSampler) -> Examples | None:
        """Draws from all of the step's rollouts, since the drafter must also guess the rejected ones."""
        options, drafter = Draft(self.config).options, self.run.drafter
        if drafter is None or not self._stage.trains_drafter_online:
            return None
        rng = np.random.default_rng((self.config.seed, Purpose.ONLINE_DRAFT, step))
        places = [
            (dataclasses.replace(sample, sequences=(sequence,)), context)
            for sample in samples
            for sequence in sample.sequences
            for context in sorted({turn.context for turn in sequence.turns})
        ]
        chosen = [places[i] for i in rng.permutation(len(places))[: self.config.online_draft.batch]]
        whole = sampler.pool.whole([sample for sample, _ in chosen])
        contexts = [s.sequences[0].contexts[context] for s, (_, context) in zip(whole, chosen, strict=True)]
        examples = draft_examples(contexts, drafter, options.anchors, options.decay, rng)
        return HeldExamples(examples) if examples else None


def _ranks(capacity: Capacity) -> Ranks:
    """The devices' pages and the host's cache together hold the rollouts under way."""
    on_host = capacity.host_bytes // capacity.lanes // max(capacity.page_bytes, 1)
    return Ranks(capacity.lanes, capacity.slots, (capacity.pages + on_host) * capacity.page_size)
