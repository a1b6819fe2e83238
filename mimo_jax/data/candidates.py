"""Packs candidate sets (the tokens that top-k and top-p left to the sampler) into sparse arrays for the loss.

The ids that occur in the sets of one piece of a row are listed by falling frequency, and the list is cut into
chunks. A target *visits* the chunks that hold one of its candidates, with a bitmap over each: often the first
alone, and never more chunks than it has candidates. A chunk's visits are stored in blocks, each of which is
one matrix product to the loss.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, UInt32

from mimo_jax.shapes import AnyArray
from mimo_jax.sizes import ceil_div, round_up
from pallas_kernels.fused_loss import WORD

_VOCABULARY_CHUNK = 1024
_VISITS = (8, 32)  # Chunk visits per target in the smaller capacities. Each capacity is one more compilation.
_SMALL_BYTES = 32 * 2**20  # If even the largest capacity takes less than this, it is the only one used.


def vocabulary_chunk(vocab_size: int) -> int:
    """How many of the head's rows the loss reads at a time."""
    return min(_VOCABULARY_CHUNK, round_up(vocab_size, WORD))


class Candidates(NamedTuple):
    """The sets of P pieces in each of B rows. Ids and visitors ascend, and padding is out of range."""

    ids: Int[AnyArray, "B P chunks C"]
    starts: Int[AnyArray, "B P chunks+1"]  # Chunk c has the blocks from starts[c] to starts[c + 1].
    visitors: Int[AnyArray, "B P blocks n"]  # Targets, counted within the piece.
    members: UInt32[AnyArray, "B P blocks n words"]  # Each visitor's bitmap over the chunk, lowest bit first.


@dataclasses.dataclass(frozen=True)
class CandidateShape:
    rows: int
    pieces: int
    targets: int  # In a piece.
    vocab_size: int

    @property
    def chunk(self) -> int:
        return vocabulary_chunk(self.vocab_size)

    @property
    def chunks(self) -> int:
        return ceil_div(self.vocab_size, self.chunk)

    @property
    def block(self) -> int:
        """Longer blocks feed the matrix units better, but each chunk's last one is partly empty."""
        return min(self.targets, 256 if self.targets <= 4096 else 512)

    @property
    def capacities(self) -> list[int]:
        """The block counts that a piece may be padded to. The last is large enough for any sets."""
        visits = [count for count in _VISITS if 2 * count <= self.chunks]
        if self.rows * self.pieces * self.targets * self.vocab_size // 8 <= _SMALL_BYTES:
            visits = []
        return [count * ceil_div(self.targets, self.block) for count in (*visits, self.chunks)]

    def abstract(self, blocks: int) -> Candidates:
        def array(dtype: type, *shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.rows, self.pieces, *shape), dtype)

        return Candidates(
            array(np.int32, self.chunks, self.chunk),
            array(np.int32, self.chunks + 1),
            array(np.int32, blocks, self.block),
            array(np.uint32, blocks, self.block, self.chunk // WORD),
        )


def join_pieces(pieces: Mapping[tuple[int, int], Candidates], shape: CandidateShape) -> Candidates:
    """Stacks the pieces, which are keyed by (row, piece). A missing piece gets empty sets."""
    needed = max(len(piece.visitors) for piece in pieces.values())
    blocks = next(capacity for capacity in shape.capacities if capacity >= needed)
    packed = Candidates(*(np.zeros(x.shape, x.dtype) for x in shape.abstract(blocks)))
    for place, piece in pieces.items():
        for whole, array in zip(packed, piece, strict=True):
            whole[place][: len(array)] = array
    return packed


def pack_piece(
    candidates: Int[np.ndarray, "pairs"], targets: Int[np.ndarray, "pairs"], shape: CandidateShape
) -> Candidates:
    """Packs each candidate into its target's set. The result has no B and P axes, and no empty blocks."""
    counts = np.bincount(candidates)
    occurring = np.flatnonzero(counts)
    ids = shape.vocab_size + np.arange(shape.chunks * shape.chunk)
    ids[: len(occurring)] = occurring[np.argsort(-counts[occurring], kind="stable")]
    ids = np.sort(ids.reshape(shape.chunks, shape.chunk))
    slots = np.empty(len(counts), np.int32)
    slots[ids.ravel()[: len(occurring)]] = np.arange(len(occurring))
    chunks, bits = np.divmod(slots[candidates], shape.chunk)

    # Tables over chunks × targets, since sorting the pairs is slow when sets are large.
    visited = np.zeros((shape.chunks, shape.targets), bool)
    keys = chunks * np.int64(shape.targets) + targets
    visited.ravel()[keys] = True
    visits = np.count_nonzero(visited, axis=1)
    starts = np.concatenate([[0], np.cumsum(-(-visits // shape.block))])
    found = np.flatnonzero(visited)
    places = np.empty(visited.size, np.int64)
    gaps = starts[:-1] * shape.block - (np.cumsum(visits) - visits)
    places[found] = np.arange(len(found)) + np.repeat(gaps, visits)

    visitors = np.tile(shape.targets + np.arange(shape.block), (starts[-1], 1))
    visitors.ravel()[places[found]] = found % shape.targets
    members = np.zeros((*visitors.shape, shape.chunk // WORD), np.uint32)
    words = places[keys] * members.shape[-1] + bits // WORD
    np.add.at(members.ravel(), words, np.uint32(1) << (bits % WORD).astype(np.uint32))
    return Candidates(ids, starts, visitors, members)
