"""The log-probabilities that a teacher, or the KL term's reference, gives to the policy's rollouts."""

import dataclasses
import functools
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent import futures

import numpy as np

from mimo_jax.loaded.model import LoadedModel
from mimo_jax.losses.policy import scoring_examples
from mimo_jax.rl.types import Sample
from mimo_jax.rollout.sampler import GroupSampler
from mimo_jax.stages.feed import Models

Logprobs = list[np.ndarray]  # Of a group: for each rollout, those of its tokens that take loss.


def rollout_logprobs(
    model: LoadedModel, samples: Sequence[Sample], sampler: GroupSampler, candidates: bool
) -> list[Logprobs]:
    """With `candidates`, they are normalised over the sampler's candidate sets."""
    starts = np.cumsum([0, *(s.trained_tokens for sample in samples for s in sample.sequences)])
    flat = np.zeros(starts[-1], np.float32)
    if flat.size:
        make = functools.partial(scoring_examples, candidates=candidates)
        for values, logprobs in model.score(sampler.pool.examples(make, samples)):
            flat[starts[values["sequence_ids"]] + values["places"]] = logprobs
    parts = iter(np.split(flat, starts[1:-1]))
    return [[next(parts) for _ in sample.sequences] for sample in samples]


def with_reference(sample: Sample, logprobs: Logprobs) -> Sample:
    pairs = zip(sample.sequences, logprobs, strict=True)
    sequences = tuple(dataclasses.replace(s, reference_logprobs=own) for s, own in pairs)
    return dataclasses.replace(sample, sequences=sequences)


class ReferenceScores:
    """Scores groups as they end, between the sampler's ticks, so that an update seldom waits (section 6.2).

    Whenever a micro-batch's worth waits for one model, the engine's thread scores it. That fills the time in
    which rollouts wait for their tools; with `rollout.devices`, it also goes on during updates.
    """

    def __init__(self, models: Models, names: Mapping[str, str], candidates: bool) -> None:
        """`names` gives each source's reference."""
        self._references, self._sampler = models.references, models.sampler
        self._names, self._candidates = names, candidates
        # The tokens of each model's micro-batch.
        self._capacity = {
            name: m.shape.rows * m.shape.tokens for name, m in self._references.items() if m.shape
        }
        self._lock = threading.Lock()  # It guards the next three attributes.
        self._waiting: dict[str, dict[tuple[str, int], Sample]] = {model: {} for model in self._capacity}
        self._tokens = dict.fromkeys(self._capacity, 0)
        self._lent: dict[str, futures.Future] = {}
        self._done: dict[tuple[str, int], Logprobs] = {}
        self._failure: Exception | None = None
        self._seconds = 0.0

    def offer(self, sample: Sample) -> None:
        """Queues a group for scoring. Any thread may call it, and it does not wait."""
        model = self._names[sample.source]
        with self._lock:
            self._waiting[model][sample.source, sample.index] = sample
            self._tokens[model] += sum(sequence.tokens for sequence in sample.sequences)
            # A synchronous round ends all at once: nothing would be gained, and timing would decide the bits.
            early = self._sampler.sources[sample.source].config.groups_run_alone
            if early and self._tokens[model] >= self._capacity[model] and model not in self._lent:
                self._lent[model] = self._sampler.driver.lend(lambda: self._ahead(model), on_devices=True)

    def take(self, samples: Sequence[Sample]) -> tuple[list[Sample], dict[str, float]]:
        """Adds their scores to a step's accepted groups. No other thread may be driving the engine."""
        if self._failure:
            raise self._failure
        ahead, keys = self._seconds, [(sample.source, sample.index) for sample in samples]
        wanted = {key for key, sample in zip(keys, samples, strict=True) if sample.rejection is None}
        early = len(wanted & self._done.keys()) / max(len(wanted), 1)
        for model in self._waiting:
            with self._lock:  # Only these, so that how the groups are packed depends less on timing.
                own = {key: self._waiting[model].pop(key) for key in keys if key in self._waiting[model]}
                self._tokens[model] -= sum(s.tokens for sample in own.values() for s in sample.sequences)
            self._score(model, {key: sample for key, sample in own.items() if key in wanted})
        scored = []
        for key, sample in zip(keys, samples, strict=True):
            if (logprobs := self._done.pop(key, None)) is not None and key in wanted:
                sample = with_reference(sample, logprobs)
            scored.append(sample)
        metrics = {"time/reference": self._seconds, "time/reference_wait": self._seconds - ahead}
        self._seconds = 0.0
        return scored, metrics | {"groups/scored_ahead": early}

    def _ahead(self, model: str) -> None:
        with self._lock:
            waiting, self._waiting[model], self._tokens[model] = self._waiting[model], {}, 0
            del self._lent[model]
        try:
            self._score(model, waiting)
        except Exception as error:
            self._failure = error

    def _score(self, model: str, samples: Mapping[tuple[str, int], Sample]) -> None:
        start, keys = time.perf_counter(), sorted(samples)
        found = rollout_logprobs(
            self._references[model], [samples[key] for key in keys], self._sampler, self._candidates
        )
        self._done |= zip(keys, found, strict=True)
        self._seconds += time.perf_counter() - start
