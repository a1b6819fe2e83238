"""Encodes a model's tensors, and streams them into files of a bounded size."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from flax import traverse_util

from mimo_jax.checkpoint.huggingface import quantisation, released, tensor_files
from mimo_jax.checkpoint.huggingface.bundles import FP8, MXFP4, Bundle, slabs
from mimo_jax.checkpoint.huggingface.reading import Weights
from mimo_jax.checkpoint.huggingface.released import Layout
from mimo_jax.checkpoint.huggingface.tensor_files import DTYPES, FLOATS, Entry, Header
from mimo_jax.checkpoint.huggingface.tensor_names import Tensor
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.parameters import Precision

Values = Callable[[Tensor, slice], np.ndarray]  # Some rows of a tensor, in the stored orientation.
_QUANTISED = re.compile(r"\.(qkv|q|k|v|gate|up|down)_proj\.weight$")


class Item(NamedTuple):
    """Stored tensors that share a file, and a function that makes their bytes."""

    headers: Mapping[str, Header]
    contents: Callable[[], Iterable[Any]]


def values_of(params: Mapping[str, Any] | Weights, tensors: Sequence[Tensor]) -> Values:
    """Returns a reader of tensors' rows, from a folder's weights or from a tree of arrays."""
    if isinstance(params, Weights):
        return params
    leaves = traverse_util.flatten_dict(dict(params), sep="/")
    shapes = {(path, tuple(leaf.shape)) for path, leaf in leaves.items()}
    if wrong := shapes ^ {(tensor.path, tensor.leaf_shape) for tensor in tensors}:
        raise ValueError(f"the parameters do not fit the card's config at {sorted(wrong)}")

    def values(tensor: Tensor, rows: slice) -> np.ndarray:
        leaf = leaves[tensor.path]
        if tensor.transposed:
            return np.asarray(leaf[(*tensor.index, ..., rows)]).T
        return np.asarray(leaf[(*tensor.index, rows)])

    return values


def copied(name: str, entry: Entry) -> Item:
    return Item({name: entry}, entry.chunks)


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Chooses each tensor's stored type, and makes its bytes."""

    config: ModelConfig
    layout: Layout | None
    dtype: str  # The type of the tensors that are not quantised.
    trained: Precision = dataclasses.field(default_factory=Precision)
    router_dtype: str = "F32"

    def bundles(self, tensors: Sequence[Tensor]) -> list[Bundle]:
        return [*map(self._typed, released.bundles_in(self.layout, tensors, self.config, self._quantises))]

    def _quantises(self, bundle: Bundle) -> bool:
        if not (self.layout and self.layout.fp8_block):
            return False
        kept = self.layout.unquantised
        return all(_QUANTISED.search(x) and x.removesuffix(".weight") not in kept for x in bundle.names)

    def _typed(self, bundle: Bundle) -> Bundle:
        first = bundle.parts[0]
        if self._quantises(bundle):
            assert self.layout is not None and self.layout.fp8_block is not None
            dtype = MXFP4 if self.layout.mxfp4 and "/experts/" in first.path else FP8
            return dataclasses.replace(bundle, dtype=dtype, block=self.layout.fp8_block)
        if first.path.endswith("router/kernel"):
            return dataclasses.replace(bundle, dtype=self.router_dtype)
        return dataclasses.replace(bundle, dtype="F32" if first.always_float32 else self.dtype)

    def item(self, bundle: Bundle, values: Values, rename: Callable[[str], str] = str) -> Item:
        headers = {rename(name): header for name, header in bundle.headers().items()}
        return Item(headers, functools.partial(self._contents, bundle, values))

    def _contents(self, bundle: Bundle, values: Values) -> Iterator[Any]:
        first, span = bundle.parts[0], self.trained.mxfp4_exponent_span
        rounded = self.trained.mxfp4 and "/experts/" in first.path and bundle.dtype != MXFP4
        if isinstance(values, Weights) and (entries := values.stored_as(bundle)):
            # Other quantisers choose other scales, so encoding again could change the bytes.
            yield from (chunk for entry in entries for chunk in entry.chunks())
        elif bundle.dtype in FLOATS and len(bundle.parts) == 1 and not rounded:
            for rows in slabs(first):
                yield first.to_stored(values(first, rows)).astype(DTYPES[bundle.dtype], copy=False)
        else:
            parts = [values(part, slice(None)).astype(np.float32, copy=False) for part in bundle.parts]
            parts = [np.asarray(quantisation.round_to_mxfp4(parts[0], span))] if rounded else parts
            yield from bundle.encode(parts, span)


def split(items: Sequence[Item], shard_bytes: int) -> list[list[Item]]:
    groups: list[list[Item]] = []
    room = -1
    for item in items:
        size = sum(header.size for header in item.headers.values())
        if size > room:
            groups.append([])
            room = shard_bytes
        groups[-1].append(item)
        room -= size
    return groups


def write(
    folder: epath.Path, files: Mapping[str, Sequence[Item]], advance: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """Writes each file, and returns their index. It calls `advance` after each item."""

    def contents(items: Sequence[Item]) -> Iterator[Any]:
        for item in items:
            yield from item.contents()
            advance()

    weight_map: dict[str, str] = {}
    total = 0
    for name, items in files.items():
        headers = {tensor: header for item in items for tensor, header in item.headers.items()}
        tensor_files.write_file(folder / name, headers, contents(items))
        weight_map |= dict.fromkeys(headers, name)
        total += sum(header.size for header in headers.values())
    return {"metadata": {"total_size": total}, "weight_map": weight_map}
