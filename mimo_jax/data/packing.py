"""Packs whole contexts end to end into rows of one fixed shape.

With sharing on, a context that starts like the one before it in its row (the same prompt, system
prompt or first sampled tokens) reuses those tokens instead of repeating them. Every token still sees
exactly its own context, so losses and gradients are those of the unshared rows.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int, UInt8

from mimo_jax.model.layout import Layout
from mimo_jax.model.moe import NO_ROUTE
from mimo_jax.rl.types import CandidateSets
from mimo_jax.shapes import ceil_div

PAIRS_PER_TARGET = 8  # Sets average under five tokens at the report's top-p (section 6.4).
_SMALL_VOCABULARY = 256  # Up to here, the whole vocabulary costs less than gathering pairs.


@dataclasses.dataclass(frozen=True)
class Example:
    """One context, and what the loss needs at the places where it looks."""

    tokens: Int[np.ndarray, "length"]  # Those fed to the model.
    index: Int[np.ndarray, "targets"]  # The tokens whose hidden states the loss reads.
    values: Mapping[str, np.ndarray]  # Each with a leading axis over targets.
    routes: Int[np.ndarray, "length moe_layers k"] | None = None
    candidates: CandidateSets | None = None


class Pairs(NamedTuple):
    """Small candidate sets, as (target, token id) pairs. Padding names the target past the last."""

    targets: Int[Array, "B pairs"]
    ids: Int[Array, "B pairs"]


Candidates = Pairs | UInt8[Array, "B N bytes"] | None  # Large sets come as bitmaps.


class Batch(NamedTuple):
    """A micro-batch: B rows of T tokens, and up to N targets in each."""

    tokens: Int[Array, "B T"]
    layout: Layout
    routes: Int[Array, "B T moe_layers k"] | None
    index: Int[Array, "B N"]
    mask: Bool[Array, "B N"]
    values: dict[str, Array]  # [B N ...], zero off the mask.
    candidates: Candidates


@dataclasses.dataclass(frozen=True)
class BatchShape:
    rows: int
    tokens: int
    targets: int
    vocab_size: int
    share_prefixes: bool

    @property
    def pairs(self) -> int:
        """How many pairs a row can hold; a micro-batch with more uses bitmaps."""
        return 0 if self.vocab_size <= _SMALL_VOCABULARY else PAIRS_PER_TARGET * self.targets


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
        roomy = (row for row in rows[:-1] if row.tokens + len(example.tokens) <= shape.tokens)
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
            if routes is not None:
                routes[r, places] = example.routes
        mask[r, : row.targets] = True
        index[r, : row.targets] = np.concatenate([places[example.index] for example, places in row.placed])
        for name, array in values.items():
            array[r, : row.targets] = np.concatenate([example.values[name] for example, _ in row.placed])
    reach[positions < 0] = shape.tokens  # Padding is a context of its own.
    candidates = None if first.candidates is None else _candidates(rows, shape)
    fields: Any = (
        tokens,
        Layout(positions, reach, shape.share_prefixes),
        routes,
        index,
        mask,
        values,
        candidates,
    )
    return Batch(*fields)


def empty_candidates(shape: BatchShape) -> list[Any]:
    """The forms that candidate sets can take at this shape, with no set in them: bitmaps, then pairs."""
    bitmaps = np.zeros((shape.rows, shape.targets, ceil_div(shape.vocab_size, 8)), np.uint8)
    arrays: Any = (np.full((shape.rows, shape.pairs), fill, np.int32) for fill in (shape.targets, 0))
    return [bitmaps, Pairs(*arrays)] if shape.pairs else [bitmaps]


def _candidates(rows: list[_Row], shape: BatchShape) -> Any:
    by_row = [[example.candidates for example, _ in row.placed if example.candidates] for row in rows]
    sparse = max(sum(len(sets.ids) for sets in row) for row in by_row) <= shape.pairs
    out = empty_candidates(shape)[-1 if sparse else 0]
    for r, row in enumerate(by_row):
        ids = np.concatenate([sets.ids for sets in row])
        targets = np.repeat(np.arange(rows[r].targets), np.concatenate([sets.sizes for sets in row]))
        if sparse:
            out.targets[r, : len(ids)], out.ids[r, : len(ids)] = targets, ids
        else:
            np.add.at(
                out[r].reshape(-1), targets * out.shape[2] + (ids >> 3), (1 << (ids & 7)).astype(np.uint8)
            )
    return out
