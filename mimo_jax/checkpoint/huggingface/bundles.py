"""Maps the model's tensors to the stored ones, which may join several by rows and be quantised."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mimo_jax.checkpoint.huggingface import quantisation
from mimo_jax.checkpoint.huggingface.tensor_files import DTYPES, Entry, Header, header
from mimo_jax.checkpoint.huggingface.tensor_names import Tensor
from mimo_jax.errors import UserError
from pallas_kernels.mxfp4 import BLOCK_SIZE

FP8, MXFP4 = "F8_E4M3", "U8"  # Their stored types, as safetensors names them.
_SLAB_ELEMENTS = 1 << 23
_PART = re.compile(r"\[\w+\]")


@dataclasses.dataclass(frozen=True)
class Bundle:
    """Tensors that are encoded together as one matrix.

    Attributes:
      names: The stored names: one for the whole matrix, or one for each part.
      turns: The number of shards that the parts are interleaved in. Each shard has the next rows of every
        part, and FP8's grid of blocks starts anew in each.
      dtype: The stored type, as safetensors names it.
    """

    names: tuple[str, ...]
    parts: tuple[Tensor, ...]
    turns: int = 1
    dtype: str = "F32"
    block: tuple[int, int] = (128, 128)

    @property
    def _rows(self) -> list[int]:
        """Each part's rows in one shard."""
        return [part.shape[0] // self.turns for part in self.parts]

    @property
    def _stored_rows(self) -> list[int]:
        return self._rows if len(self.names) > 1 else [sum(self._rows)]

    @property
    def _scale_rows(self) -> list[int]:
        """The rows of FP8 scales in one shard of each stored tensor. A scale goes with its first row."""
        ends = [math.ceil(end / self.block[0]) for end in itertools.accumulate(self._stored_rows)]
        return [end - start for start, end in itertools.pairwise([0, *ends])]

    def headers(self) -> dict[str, Header]:
        """Returns the header of each stored tensor, in the order that `encode` gives them."""
        found, rest = {}, self.parts[0].stored_shape[1:]
        for name, each, scale_rows in zip(self.names, self._stored_rows, self._scale_rows, strict=True):
            rows = each * self.turns
            found[name] = header(self.dtype, (rows, *rest))
            if self.dtype == FP8:
                grid = (scale_rows * self.turns, math.ceil(rest[0] / self.block[1]))
                found[f"{name}_scale_inv"] = header("F32", grid)
            elif self.dtype == MXFP4:
                if rest[0] % BLOCK_SIZE:
                    raise UserError(f"{name} has {rest[0]} inputs; MXFP4 needs a multiple of {BLOCK_SIZE}")
                found[name] = header(MXFP4, (rows, rest[0] // 2))
                found[f"{name}_scale"] = header("U8", (rows, rest[0] // BLOCK_SIZE))
        return found

    def read(self, entries: Mapping[str, Entry], part: Tensor, rows: slice = slice(None)) -> np.ndarray:
        """Reads and decodes some rows of one part. Only those rows' bytes and the scales are read."""
        number, (first, last, _) = self.parts.index(part), rows.indices(part.shape[0])
        each, before, apart = self._rows[number], sum(self._rows[:number]), len(self.names) > 1
        name, runs = self.names[number if apart else 0], []
        if self.dtype == FP8:
            grids = [entries[f"{name}_scale_inv"].read() for name in self.names]
            scales = _joined(grids, self.turns).astype(np.float32)
        for turn in range(first // each, math.ceil(last / each)):
            start, stop = max(first - turn * each, 0), min(last - turn * each, each)
            offset = turn * each if apart else turn * sum(self._rows) + before
            stored = slice(offset + start, offset + stop)
            run = entries[name].read(stored)
            if self.dtype == FP8:
                blocks = (before + np.arange(start, stop)) // self.block[0]
                run = quantisation.decode_fp8(run, scales[turn, blocks], self.block[1])
            elif self.dtype == MXFP4:
                run = quantisation.decode_mxfp4(run, entries[f"{name}_scale"].read(stored))
            runs.append(part.from_stored(run))
        return runs[0] if len(runs) == 1 else np.concatenate(runs)

    def encode(self, parts: Sequence[np.ndarray], span: int | None = None) -> list[np.ndarray]:
        """Encodes the parts' float32 values as the stored tensors. `span` is MXFP4's `max_exponent_span`."""
        shards = _joined(parts, self.turns)
        if self.dtype not in (FP8, MXFP4):
            return _split(shards.astype(DTYPES[self.dtype], copy=False), self._stored_rows)
        if not np.isfinite(shards).all():
            raise UserError(f"{self.names[0]} holds NaN or infinity, so it cannot be quantised")
        if self.dtype == MXFP4:
            return [np.asarray(x) for x in quantisation.encode_mxfp4(shards[0], span)]
        codes, scales = zip(*(quantisation.encode_fp8(shard, self.block) for shard in shards), strict=True)
        stored = _split(np.stack(codes), self._stored_rows), _split(np.stack(scales), self._scale_rows)
        return [array for pair in zip(*stored, strict=True) for array in pair]

    def can_be_told_from_separate_grids(self) -> bool:
        """Whether the shapes of the scales show that FP8 parts were quantised together."""
        separate = math.ceil(self.parts[0].shape[0] / self.block[0])
        return all(self._scale_rows) and self._scale_rows[0] * self.turns != separate


def _joined(parts: Sequence[np.ndarray], turns: int) -> np.ndarray:
    """[turns · rows, ...] each → [turns, all rows, ...]."""
    shards = [part.reshape(turns, -1, *part.shape[1:]) for part in parts]
    return shards[0] if len(shards) == 1 else np.concatenate(shards, axis=1)


def _split(shards: np.ndarray, rows: Sequence[int]) -> list[np.ndarray]:
    """Undoes `_joined`."""
    return [x.reshape(-1, *x.shape[2:]) for x in np.split(shards, np.cumsum(rows)[:-1], axis=1)]


def bundled(tensors: Sequence[Tensor], joined: Sequence[Bundle] = ()) -> list[Bundle]:
    """Groups `tensors` by the names that they are stored under, except those that are already `joined`."""
    taken, groups = {part.name: each for each in joined for part in each.parts}, dict[str, list[Tensor]]()
    for tensor in tensors:
        groups.setdefault(_PART.sub("", tensor.name), []).append(tensor)
    found = (taken.get(name) or Bundle((name,), (*parts,), parts[0].turns) for name, parts in groups.items())
    return list(dict.fromkeys(found))


def slabs(tensor: Tensor, rows: slice = slice(None)) -> Iterator[slice]:
    """Splits these rows into slices that are small enough to hold in memory."""
    first, last, _ = rows.indices(tensor.shape[0])
    step = max(_SLAB_ELEMENTS // math.prod(tensor.shape[1:]), 1)
    return (slice(start, min(start + step, last)) for start in range(first, last, step))
