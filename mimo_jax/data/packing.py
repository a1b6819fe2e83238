"""Packs whole contexts end to end into rows of one fixed shape.

With sharing on, a context that starts like the one before it in its row (the same prompt, system
prompt or first sampled tokens) reuses those tokens instead of repeating them. Every token still sees
exactly its own context, so losses and gradients are those of the unshared rows.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Bool, Int

from mimo_jax.data.candidates import Candidates, CandidateShape, join_pieces, pack_piece
from mimo_jax.data.media.items import Encoders
from mimo_jax.data.media.rounds import Run, rounds_of
from mimo_jax.data.placement import Outline, Placed, place_in_rows
from mimo_jax.model.encoders.embedding import Embedded, Round
from mimo_jax.model.layout import Layout
from mimo_jax.model.moe import NO_ROUTE
from mimo_jax.rl.media import Insets, identities, shifted, within
from mimo_jax.rl.types import CandidateSets
from mimo_jax.shapes import AnyArray
from mimo_jax.sizes import ceil_div


@dataclasses.dataclass(frozen=True)
class Example:
    """One token sequence to train on, with the loss's inputs at each of its target positions."""

    tokens: Int[np.ndarray, "length"]  # Those fed to the model.
    index: Int[np.ndarray, "targets"]  # The tokens whose hidden states the loss reads, in rising order.
    values: Mapping[str, np.ndarray]  # Each with a leading axis over targets.
    routes: Int[np.ndarray, "length moe_layers k"] | None = None
    candidates: CandidateSets | None = None
    media: Insets = ()

    @property
    def outline(self) -> Outline:
        return Outline(len(self.tokens), len(self.index), identities(self.tokens, self.media), self.routes)

    def cut(self, start: int, stop: int) -> "Example":
        """The tokens from `start` to `stop`, and the targets among them."""
        low, high = np.searchsorted(self.index, [start, stop])
        values, sets = {name: x[low:high] for name, x in self.values.items()}, self.candidates
        if sets is not None:
            offsets = sets.offsets[low : high + 1]
            sets = CandidateSets(sets.ids[offsets[0] : offsets[-1]], offsets - offsets[0])
        routes = None if self.routes is None else self.routes[start:stop]
        media = within(self.media, start, stop)
        return Example(self.tokens[start:stop], self.index[low:high] - start, values, routes, sets, media)


class Batch(NamedTuple):
    """A micro-batch: B rows of T tokens, and up to N targets in each."""

    tokens: Int[AnyArray, "B T"]
    layout: Layout
    routes: Int[AnyArray, "B T moe_layers k"] | None
    index: Int[AnyArray, "B N"]  # type: ignore[assignment]  # Hides tuple.index.
    mask: Bool[AnyArray, "B N"]
    values: dict[str, AnyArray]  # [B N ...], zero off the mask.
    candidates: Candidates | None
    media: tuple[Round, ...] = ()  # The inputs of the media encoders.
    embedded: Embedded | None = None  # Their outputs, which are filled in on the devices.


@dataclasses.dataclass(frozen=True)
class BatchShape:
    """The sizes of every micro-batch. Only its candidate sets come in a few sizes.

    Attributes:
      pieces: Every per-target array splits on its second axis into this many equal, self-contained parts,
        one for each device that shares a row.
      aligned: Whether a target stands at the column of the token that it reads, and so on that token's
        device under context parallelism. Otherwise a row's targets are spread evenly over its pieces.
      windows: The context-parallel parts of an aligned row. Each can be packed apart.
      devices: The number of devices among which the media are divided for the `encoders`.
    """

    rows: int
    tokens: int
    targets: int
    vocab_size: int
    share_prefixes: bool
    pieces: int = 1
    aligned: bool = False
    windows: int = 1
    encoders: Encoders = dataclasses.field(default_factory=Encoders)
    devices: int = 1

    def __post_init__(self) -> None:
        if self.targets % self.pieces:
            raise ValueError(f"the targets of {self} do not split into its pieces")
        if self.pieces % self.windows or (self.windows > 1 and not self.aligned):
            raise ValueError(f"the pieces of {self} do not split into aligned windows")
        if self.aligned and (self.share_prefixes or self.targets != self.tokens):
            raise ValueError(
                f"{self} is aligned, so it needs a target for each token, and no shared prefixes"
            )

    @property
    def candidates(self) -> CandidateShape:
        return CandidateShape(self.rows, self.pieces, self.targets // self.pieces, self.vocab_size)


class Window(NamedTuple):
    """A part of one row, with the fields of a `Batch`."""

    by_token: dict[str, np.ndarray]
    by_target: dict[str, np.ndarray]
    values: dict[str, np.ndarray]
    candidates: list[Candidates] | None  # Of each piece.
    media: list[Run]  # In row 0, and not yet decoded.


# By (row, window), the examples that reach into it. Windows that none reaches are left out.
Plan = dict[tuple[int, int], list[Placed]]


def plan_batches(outlines: Sequence[Outline], shape: BatchShape) -> Iterator[Plan]:
    """Micro-batches that hold each example once."""
    rows = place_in_rows(outlines, shape.tokens, shape.targets, shape.share_prefixes)
    width = shape.tokens // shape.windows
    for first in range(0, len(rows), shape.rows):
        plan: Plan = {}
        for number, row in enumerate(rows[first : first + shape.rows]):
            for placed in row:
                last = (placed.stop - 1) // width
                for window in range(min(placed.start // width, last), last + 1):
                    plan.setdefault((number, window), []).append(placed)
        yield plan


def pack(examples: Sequence[Example], shape: BatchShape) -> Iterator[Batch]:
    """Packs the examples into micro-batches, building each only when it is asked for."""
    for plan in plan_batches([example.outline for example in examples], shape):
        windows = {
            place: pack_window([(each, examples[each.example]) for each in placed], place[1], shape)
            for place, placed in plan.items()
        }
        yield join_windows(windows, shape)


class Examples(Protocol):
    """A step's examples, which may be held in this process or by remote workers."""

    @property
    def lengths(self) -> Int[np.ndarray, "examples"]: ...
    @property
    def targets(self) -> int: ...
    def pack(self, shape: BatchShape) -> Iterator[Batch]: ...


class HeldExamples:
    """Examples that are held in this process."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._examples = examples
        self.lengths = np.array([len(example.tokens) for example in examples], int)
        self.targets = sum(len(example.index) for example in examples)

    def pack(self, shape: BatchShape) -> Iterator[Batch]:
        return pack(self._examples, shape)


def abstract_batch(shape: BatchShape, example: Example) -> Batch:
    """The largest arrays that `pack` yields for examples with the fields of this one. Allocates nothing."""

    def array(length: int, like: np.ndarray | None = None, dtype: type = np.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((shape.rows, length, *(() if like is None else like.shape[1:])), dtype)

    by_token, candidates = array(shape.tokens), None
    routes = None if example.routes is None else array(shape.tokens, example.routes, np.int16)
    values = {name: array(shape.targets, x, x.dtype.type) for name, x in example.values.items()}
    if example.candidates is not None:
        candidates = shape.candidates.abstract(shape.candidates.capacities[-1])
    layout = Layout(by_token, by_token, shape.share_prefixes)
    index, mask = array(shape.targets), array(shape.targets, dtype=np.bool_)
    return Batch(by_token, layout, routes, index, mask, values, candidates)


def pack_window(examples: Sequence[tuple[Placed, Example]], window: int, shape: BatchShape) -> Window:
    width = shape.tokens // shape.windows
    left, routes = window * width, examples[0][1].routes
    by_token = _padding(shape, (width,), routes)
    parts, indices, places, runs = [], [], np.zeros(0, int), []
    for placed, example in examples:
        start, stop = max(placed.start, left), min(placed.stop, left + width)
        places = np.concatenate([places[: placed.shared], np.arange(start, stop) - left])
        skipped = start - placed.start
        parts.append(part := example.cut(skipped, skipped + len(places)))
        indices.append(places[part.index])
        for inset in shifted(within(part.media, placed.shared, len(places)), start):  # Shared ones are there.
            runs.append(Run(0, inset, max(inset.start, start), min(inset.stop, stop)))
        by_token["tokens"][places] = part.tokens
        by_token["positions"][places] = skipped + np.arange(len(places))
        if routes is not None:
            by_token["routes"][places] = part.routes
        end, reach = left + places[-1] + 1 + placed.stop - stop, by_token["reach"]
        reach[places[: placed.shared]] = np.maximum(reach[places[: placed.shared]], end)
        reach[places[placed.shared :]] = end

    index, length = np.concatenate(indices), shape.targets // shape.windows
    columns = index if shape.aligned else _spread(len(index), shape)

    def by_target(values: Any) -> np.ndarray:
        array = np.zeros((length, *values.shape[1:]), values.dtype)
        array[columns] = values
        return array

    return Window(
        by_token,
        {"index": by_target(left + index), "mask": by_target(np.ones(len(index), bool))},
        {name: by_target(np.concatenate([part.values[name] for part in parts])) for name in parts[0].values},
        None if parts[0].candidates is None else _pieces(parts, columns, shape),
        runs,
    )


def join_windows(windows: Mapping[tuple[int, int], Window], shape: BatchShape) -> Batch:
    """Assembles one micro-batch from its windows, which are keyed by (row, window)."""
    first, by_target = windows[0, 0], (shape.rows, shape.targets)
    tokens = _padding(shape, (shape.rows, shape.tokens), first.by_token.get("routes"))
    targets: dict[str, Any] = {"index": np.zeros(by_target, np.int32), "mask": np.zeros(by_target, bool)}
    values: Any = {name: np.zeros(by_target + x.shape[1:], x.dtype) for name, x in first.values.items()}
    pieces = {}
    for (row, number), window in windows.items():
        for whole, part in zip((tokens, targets, values), window[:3], strict=True):
            for name, array in part.items():
                whole[name][row, number * len(array) : (number + 1) * len(array)] = array
        for piece, sets in enumerate(window.candidates or (), number * shape.pieces // shape.windows):
            pieces[row, piece] = sets
    if shape.aligned:
        targets["index"][:] = np.arange(shape.tokens)
    layout = Layout(tokens["positions"], tokens["reach"], shape.share_prefixes)
    candidates = join_pieces(pieces, shape.candidates) if pieces else None
    index, mask = targets.values()
    runs = [run._replace(row=row) for (row, _), window in windows.items() for run in window.media]
    media = tuple(rounds_of(runs, (shape.rows, shape.tokens), shape.encoders, shape.devices))
    return Batch(tokens["tokens"], layout, tokens.get("routes"), index, mask, values, candidates, media)


def _padding(shape: BatchShape, size: tuple[int, ...], routes: np.ndarray | None) -> dict[str, np.ndarray]:
    """Padding is a context of its own, which reaches to the end of the row."""
    fills = {"tokens": 0, "positions": -1, "reach": shape.tokens}
    arrays: dict[str, np.ndarray] = {name: np.full(size, fill, np.int32) for name, fill in fills.items()}
    if routes is not None:
        arrays["routes"] = np.full(size + routes.shape[1:], NO_ROUTE, np.int16)
    return arrays


def _spread(count: int, shape: BatchShape) -> Int[np.ndarray, "count"]:
    """Ascending columns for a row's targets, spread evenly over its pieces."""
    piece, place = np.divmod(np.arange(count), max(1, ceil_div(count, shape.pieces)))
    return piece * (shape.targets // shape.pieces) + place


def _pieces(parts: list[Example], columns: np.ndarray, shape: BatchShape) -> list[Candidates]:
    sets = CandidateSets.join([part.candidates for part in parts if part.candidates])
    length, pieces = shape.candidates.targets, []
    bounds = np.searchsorted(columns, length * np.arange(shape.pieces // shape.windows + 1))
    for start, end in itertools.pairwise(bounds):
        targets = np.repeat(columns[start:end] % length, np.diff(sets.offsets[start : end + 1]))
        ids = sets.ids[sets.offsets[start] : sets.offsets[end]]
        pieces.append(pack_piece(ids, targets, shape.candidates))
    return pieces
