"""Packs whole contexts end to end into rows of one fixed shape.

With sharing on, a context that starts like the one before it in its row (the same prompt, system
prompt or first sampled tokens) reuses those tokens instead of repeating them. Every token still sees
exactly its own context, so losses and gradients are those of the unshared rows.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt8

from mimo_jax.model.layout import Layout
from mimo_jax.model.moe import NO_ROUTE
from mimo_jax.rl.types import CandidateSets
from mimo_jax.shapes import AnyArray, round_up

_VOCABULARY_CHUNK = 1024
_OPEN_ROWS = 64  # Earlier rows are closed, so that packing takes linear time.


def vocabulary_chunk(vocab_size: int) -> int:
    """How many of the head's rows the loss reads at a time."""
    return min(_VOCABULARY_CHUNK, round_up(vocab_size, 8))


@dataclasses.dataclass(frozen=True)
class Example:
    """One context, and what the loss needs at the places where it looks."""

    tokens: Int[np.ndarray, "length"]  # Those fed to the model.
    index: Int[np.ndarray, "targets"]  # The tokens whose hidden states the loss reads.
    values: Mapping[str, np.ndarray]  # Each with a leading axis over targets.
    routes: Int[np.ndarray, "length moe_layers k"] | None = None
    candidates: CandidateSets | None = None


class Candidates(NamedTuple):
    """A row's candidate sets, over the ids that occur in any of them: usually few of the vocabulary."""

    ids: Int[AnyArray, "B U"]  # In rising order, then the vocabulary's size as padding.
    members: UInt8[AnyArray, "B N bytes"]  # For each target, a bitmap over `ids`, lowest bit first.


class Batch(NamedTuple):
    """A micro-batch: B rows of T tokens, and up to N targets in each."""

    tokens: Int[AnyArray, "B T"]
    layout: Layout
    routes: Int[AnyArray, "B T moe_layers k"] | None
    index: Int[AnyArray, "B N"]  # type: ignore[assignment]  # Hides tuple.index.
    mask: Bool[AnyArray, "B N"]
    values: dict[str, AnyArray]  # [B N ...], zero off the mask.
    candidates: Candidates | None


@dataclasses.dataclass(frozen=True)
class BatchShape:
    rows: int
    tokens: int
    targets: int
    vocab_size: int
    share_prefixes: bool


@dataclasses.dataclass
class _Row:
    # Each example, with the place in the row of each of its tokens.
    placed: list[tuple[Example, np.ndarray]] = dataclasses.field(default_factory=list)
    tokens: int = 0
    targets: int = 0

    def try_add(self, example: Example, shape: BatchShape) -> bool:
        reused = np.zeros(0, int)
        if shape.share_prefixes and self.placed:
            previous, places = self.placed[-1]
            reused = places[: _common_prefix(previous, example)]
        end = self.tokens + len(example.tokens) - len(reused)
        if end > shape.tokens or self.targets + len(example.index) > shape.targets:
            return False
        self.placed.append((example, np.concatenate([reused, np.arange(self.tokens, end)])))
        self.tokens, self.targets = end, self.targets + len(example.index)
        return True


def _common_prefix(a: Example, b: Example) -> int:
    length = min(len(a.tokens), len(b.tokens))
    same = a.tokens[:length] == b.tokens[:length]
    if a.routes is not None and b.routes is not None:
        same &= (a.routes[:length] == b.routes[:length]).all(axis=(1, 2))
    return length if same.all() else int(same.argmin())


def _fill_rows(examples: Sequence[Example], shape: BatchShape) -> list[_Row]:
    if shape.share_prefixes:  # Sorted as words are, neighbours have the most in common.
        ordered = sorted(examples, key=lambda example: example.tokens.astype(">u4").tobytes())
    else:
        ordered = sorted(examples, key=lambda example: -len(example.tokens))
    rows: list[_Row] = []
    for example in ordered:
        if rows and rows[-1].try_add(example, shape):
            continue
        roomy = (row for row in rows[-_OPEN_ROWS:-1] if row.tokens + len(example.tokens) <= shape.tokens)
        if not any(row.try_add(example, shape) for row in roomy):
            rows.append(_Row())
            if not rows[-1].try_add(example, shape):
                raise ValueError(f"a context of {len(example.tokens)} tokens does not fit {shape}")
    return rows


def pack(examples: Sequence[Example], shape: BatchShape) -> Iterator[Batch]:
    """Micro-batches that hold each example once. Each is built only when it is asked for."""
    rows = _fill_rows(examples, shape)
    for start in range(0, len(rows), shape.rows):
        yield _assemble(rows[start : start + shape.rows], shape)


def _assemble(rows: list[_Row], shape: BatchShape) -> Batch:
    first = rows[0].placed[0][0]
    by_token, by_target = (shape.rows, shape.tokens), (shape.rows, shape.targets)
    tokens, positions = np.zeros(by_token, np.int32), np.full(by_token, -1, np.int32)
    reach = np.zeros(by_token, np.int32)
    routes = None if first.routes is None else np.full(by_token + first.routes.shape[1:], NO_ROUTE, np.int16)
    index, mask = np.zeros(by_target, np.int32), np.zeros(by_target, bool)
    values = {name: np.zeros(by_target + x.shape[1:], x.dtype) for name, x in first.values.items()}
    for r, row in enumerate(rows):
        for example, places in row.placed:
            tokens[r, places], positions[r, places] = example.tokens, np.arange(len(places))
            reach[r, places] = np.maximum(reach[r, places], places[-1] + 1)
            if routes is not None and example.routes is not None:
                routes[r, places] = example.routes
        mask[r, : row.targets] = True
        index[r, : row.targets] = np.concatenate([places[example.index] for example, places in row.placed])
        for name, array in values.items():
            array[r, : row.targets] = np.concatenate([example.values[name] for example, _ in row.placed])
    reach[positions < 0] = shape.tokens  # Padding is a context of its own.
    candidates = None if first.candidates is None else _candidates(rows, shape)
    layout = Layout(positions, reach, shape.share_prefixes)
    return Batch(tokens, layout, routes, index, mask, values, candidates)


def _candidates(rows: list[_Row], shape: BatchShape) -> Candidates:
    width = round_up(shape.vocab_size, vocabulary_chunk(shape.vocab_size))
    ids = np.full((shape.rows, width), shape.vocab_size, np.int32)
    members = np.zeros((shape.rows, shape.targets, width // 8), np.uint8)
    for r, row in enumerate(rows):
        sets = CandidateSets.join([example.candidates for example, _ in row.placed if example.candidates])
        occurs = np.bincount(sets.ids) > 0
        ids[r, : occurs.sum()] = np.flatnonzero(occurs)
        bits = np.repeat(np.arange(row.targets), sets.sizes) * width + (np.cumsum(occurs) - 1)[sets.ids]
        np.add.at(members[r].reshape(-1), bits >> 3, (1 << (bits & 7)).astype(np.uint8))
    return Candidates(ids, members)
