"""Takes payloads out of samples, and puts them back where they are needed (report, section 6.2).

A payload is fetched only to go to the trainer or to disk. All that a step needs to know about it before then
is worked out by the actor that made it, and kept in its `Key` and its group's `Summary`.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import ray

from mimo_jax.data.media.stored import without_files
from mimo_jax.data.placement import Outline
from mimo_jax.errors import UserError
from mimo_jax.rl import types
from mimo_jax.rl.media import identities
from mimo_jax.rollout.pools.on_ray.cluster import worker_options
from mimo_jax.rollout.statistics import expert_loads


class Payload(NamedTuple):
    contexts: tuple[types.Context, ...]
    text: str
    reasons: tuple[str, ...]
    prompt: str  # Only the first sequence of a group carries it.


class Summary(NamedTuple):
    """A group's tokens without their records, to find shared prefixes, and its counts of expert loads."""

    outlines: list[list[Outline]]  # By sequence, then by context.
    loads: np.ndarray | None


class Key(NamedTuple):
    """What the driver keeps in `Sequence.payload`."""

    lengths: tuple[int, ...]  # Of the sequence's contexts.
    payload: Any = None  # References into Ray's store, once the driver has them.
    summary: Any = None


def _each(
    samples: Iterable[types.Sample], change: Callable[[types.Sequence], types.Sequence]
) -> list[types.Sample]:
    return [dataclasses.replace(each, sequences=tuple(map(change, each.sequences))) for each in samples]


def split(samples: Sequence[types.Sample]) -> tuple[list[types.Sample], list[Summary | Payload]]:
    """Returns the samples' metadata, and the objects to store: each group's summary, then its payloads."""
    stored: list[Summary | Payload] = []
    for sample in samples:
        stored.append(_summary(sample))
        for member, s in enumerate(sample.sequences):
            stored.append(Payload(s.contexts, s.text, s.reasons, "" if member else sample.prompt))
    bare = _each(
        samples, lambda s: dataclasses.replace(s, contexts=(), text="", reasons=(), payload=key_of(s))
    )
    return [dataclasses.replace(sample, prompt="") for sample in _light(bare)], stored


def key_of(sequence: types.Sequence) -> Key:
    return sequence.payload or Key(tuple(len(context.tokens) for context in sequence.contexts))


def _summary(sample: types.Sample) -> Summary:
    return Summary([[*map(_outline, s.contexts)] for s in sample.sequences], expert_loads(sample))


def _outline(context: types.Context) -> Outline:
    """Each token's routes are hashed to 64 bits, as their dot product with fixed random numbers."""
    tokens, digests = context.tokens[:-1], None
    if context.routes is not None:
        flat = context.routes.reshape(len(context.routes), -1)[:-1]
        digests = np.einsum("te,e->t", flat, np.random.default_rng(0).integers(2**63, size=flat.shape[1]) | 1)
    return Outline(len(tokens), 0, identities(tokens, context.media), digests)


def _light(samples: Iterable[types.Sample]) -> list[types.Sample]:
    """Drops the task's media files, which the payloads already hold."""
    return [dataclasses.replace(sample, task=without_files(sample.task)) for sample in samples]


def with_keys(samples: Sequence[types.Sample], references: Iterable[ray.ObjectRef]) -> list[types.Sample]:
    """Completes the samples' keys. `references` are to the objects of `split`, in their order."""
    references = iter(references)

    def completed(sample: types.Sample) -> types.Sample:
        summary = next(references)
        sequences = (
            dataclasses.replace(s, payload=Key(s.payload.lengths, next(references), summary))
            for s in sample.sequences
        )
        return dataclasses.replace(sample, sequences=tuple(sequences))

    return [*map(completed, samples)]


def only(sample: types.Sample, member: int) -> types.Sample:
    """Returns the group with the payload of this one sequence only."""
    sequences = (
        s if place == member else dataclasses.replace(s, contexts=(), payload=None)
        for place, s in enumerate(sample.sequences)
    )
    return dataclasses.replace(sample, sequences=tuple(sequences))


def whole(samples: Sequence[types.Sample]) -> list[types.Sample]:
    return _filled(samples, fetch(_references(samples)))


def call(
    function: Callable[[list[types.Sample]], Any], samples: Sequence[types.Sample], **options: Any
) -> ray.ObjectRef:
    """Starts a Ray task that calls `function` on the samples with their payloads. Ray runs it near them."""
    bare = _light(_each(samples, lambda s: dataclasses.replace(s, payload=s.payload and Key(()))))
    task = _task.options(**worker_options(), **options)
    return task.remote(lambda fetched: function(_filled(bare, fetched)), *_references(samples))


def from_summaries(function: Callable[[Sequence[Summary]], Any], samples: Sequence[types.Sample]) -> Any:
    """Calls `function` on the groups' summaries in a Ray task, so that they stay out of the driver."""
    summaries = (
        key.summary if (key := sample.sequences and sample.sequences[0].payload) else _summary(sample)
        for sample in samples
    )
    return fetch(_task.options(**worker_options()).remote(function, *summaries))


def fetch(keys: Any) -> Any:
    """Calls `ray.get`, and raises a `UserError` from another process without Ray's wrapping."""
    try:
        return ray.get(keys)
    except ray.exceptions.RayError as error:
        raise plain(error) from None


def plain(error: ray.exceptions.RayError) -> BaseException:
    cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
    if isinstance(cause, UserError | OSError):
        return cause
    if isinstance(cause, ray.exceptions.RayError):
        return UserError(
            f"Ray has lost stored rollouts or their packer ({type(cause).__name__});"
            " start the run again, and it resumes from its last checkpoint"
        )
    return RuntimeError(str(error))  # With the other process's traceback.


@ray.remote
def _task(function: Callable[[Sequence[Any]], Any], *objects: Any) -> Any:
    """Ray fetches an object only if its reference is an argument by itself."""
    return function(objects)


def _references(samples: Sequence[types.Sample]) -> list[ray.ObjectRef]:
    """Replayed and lost sequences have no stored payload."""
    return [s.payload.payload for sample in samples for s in sample.sequences if s.payload]


def _filled(samples: Sequence[types.Sample], fetched: Iterable[Payload]) -> list[types.Sample]:
    """Puts the payloads back. They come in the order of `_references`."""
    payloads, filled = iter(fetched), []
    for sample in samples:
        prompt, sequences = sample.prompt, []
        for s in sample.sequences:
            if s.payload:
                contexts, text, reasons, own_prompt = next(payloads)
                s = dataclasses.replace(s, contexts=contexts, text=text, reasons=reasons, payload=None)
                prompt = prompt or own_prompt
            sequences.append(s)
        filled.append(dataclasses.replace(sample, prompt=prompt, sequences=tuple(sequences)))
    return filled
