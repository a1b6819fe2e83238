"""Takes payloads out of samples, and puts them back where they are needed (report, section 6.2)."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import ray

from mimo_jax.data.media.stored import without_files
from mimo_jax.errors import UserError
from mimo_jax.rl import types
from mimo_jax.rollout.pools.on_ray.cluster import worker_options


class Payload(NamedTuple):
    contexts: tuple[types.Context, ...]
    text: str
    reasons: tuple[str, ...]
    prompt: str  # The sample's, with its first sequence.


def _each(
    samples: Iterable[types.Sample], change: Callable[[types.Sequence], types.Sequence]
) -> list[types.Sample]:
    return [dataclasses.replace(each, sequences=tuple(map(change, each.sequences))) for each in samples]


def split(samples: Sequence[types.Sample]) -> tuple[list[types.Sample], list[Payload]]:
    payloads = [
        Payload(s.contexts, s.text, s.reasons, "" if member else sample.prompt)
        for sample in samples
        for member, s in enumerate(sample.sequences)
    ]
    hollow = _each(samples, functools.partial(dataclasses.replace, contexts=(), text="", reasons=()))
    return [dataclasses.replace(sample, prompt="") for sample in _light(hollow)], payloads


def _light(samples: Iterable[types.Sample]) -> list[types.Sample]:
    """The files of a task's media are in its contexts too, and travel only there."""
    return [dataclasses.replace(sample, task=without_files(sample.task)) for sample in samples]


def with_keys(samples: Sequence[types.Sample], keys: Iterable[ray.ObjectRef]) -> list[types.Sample]:
    keys = iter(keys)
    return _each(samples, lambda sequence: dataclasses.replace(sequence, payload=next(keys)))


def only(sample: types.Sample, member: int) -> types.Sample:
    """Its other sequences are hollow, with no way to their payloads."""
    sequences = (
        s if place == member else dataclasses.replace(s, contexts=(), payload=None)
        for place, s in enumerate(sample.sequences)
    )
    return dataclasses.replace(sample, sequences=tuple(sequences))


def whole(samples: Sequence[types.Sample]) -> list[types.Sample]:
    numbered, keys = _numbered(samples)
    return _filled(numbered, fetch(keys))


def call(
    function: Callable[[list[types.Sample]], Any], samples: Sequence[types.Sample], **options: Any
) -> ray.ObjectRef:
    """Starts a task on the whole samples. Ray brings it their payloads, and places it near them."""
    numbered, keys = _numbered(samples)
    return _call.options(**worker_options(), **options).remote(function, _light(numbered), *keys)


def fetch(keys: Any) -> Any:
    """`ray.get`, with a user's mistake as it was raised."""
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
def _call(
    function: Callable[[list[types.Sample]], Any], samples: list[types.Sample], *payloads: Payload
) -> Any:
    return function(_filled(samples, payloads))


def _numbered(samples: Sequence[types.Sample]) -> tuple[list[types.Sample], list[ray.ObjectRef]]:
    """Each key gives way to its place in the list. Replayed and failed sequences have none."""
    keys: list[ray.ObjectRef] = []

    def numbered(sequence: types.Sequence) -> types.Sequence:
        if sequence.payload is None:
            return sequence
        keys.append(sequence.payload)
        return dataclasses.replace(sequence, payload=len(keys) - 1)

    return _each(samples, numbered), keys


def _filled(samples: Sequence[types.Sample], payloads: Sequence[Payload]) -> list[types.Sample]:
    def filled(sequence: types.Sequence) -> types.Sequence:
        if sequence.payload is None:
            return sequence
        contexts, text, reasons, _ = payloads[sequence.payload]
        return dataclasses.replace(sequence, contexts=contexts, text=text, reasons=reasons, payload=None)

    def prompt(sample: types.Sample) -> str:
        first = sample.sequences[0].payload if sample.sequences else None
        return sample.prompt if first is None else payloads[first].prompt

    return _each((dataclasses.replace(sample, prompt=prompt(sample)) for sample in samples), filled)
