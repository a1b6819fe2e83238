"""Safetensors files, read and written a few rows at a time, on a disk or in a bucket.

The format: eight bytes that give the length of a JSON header, that header, then the tensors' bytes. The
library is not used: it maps whole local files, writes a file from memory, and gives NumPy no FP8.
"""

import dataclasses
import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from mimo_jax import storage
from mimo_jax.data import model_files
from mimo_jax.errors import UserError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MTP_WEIGHTS = "model_mtp.safetensors"

FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
DTYPES = {code: jnp.dtype(name) for code, name in (FLOATS | {"F8_E4M3": "float8_e4m3fn", "U8": "u1"}).items()}
_MAX_HEADER_BYTES = 10**8  # The format's own limit.
_CHUNK_BYTES = 1 << 25
_BAND = 32  # The columns of a transposed matrix that are copied at a time.


@dataclasses.dataclass(frozen=True)
class Header:
    dtype: str
    shape: tuple[int, ...]
    size: int  # In bytes.


def header(dtype: str, shape: tuple[int, ...]) -> Header:
    return Header(dtype, shape, math.prod(shape) * DTYPES[dtype].itemsize)


@dataclasses.dataclass(frozen=True)
class Entry(Header):
    """A tensor in a file."""

    path: epath.Path
    start: int

    def read(self, rows: slice = slice(None)) -> np.ndarray:
        first, last, _ = rows.indices(self.shape[0])
        stride = self.size // self.shape[0]
        data = self._bytes(first * stride, (last - first) * stride)
        return np.frombuffer(data, DTYPES[self.dtype]).reshape(last - first, *self.shape[1:])

    def chunks(self) -> Iterator[bytes]:
        for first in range(0, self.size, _CHUNK_BYTES):
            yield self._bytes(first, min(_CHUNK_BYTES, self.size - first))

    def _bytes(self, first: int, count: int) -> bytes:
        with storage.explained("read", self.path), self.path.open("rb") as file:
            file.seek(self.start + first)
            data: Any = file.read(count)
        if len(data) != count:
            raise UserError(f"{self.path} was cut off while it was read: download it again")
        return data


def read_entries(path: epath.Path) -> dict[str, Entry]:
    """Lists a file's tensors by name, from its header alone."""
    file: Any
    with storage.explained("read", path), path.open("rb") as file:
        model_files.refuse_lfs_pointer(start := file.read(64), path)
        try:
            length, size = int.from_bytes(start[:8], "little"), path.stat().length
            if length > min(_MAX_HEADER_BYTES, size - 8):
                raise ValueError("its header does not fit in it")
            file.seek(8)
            listed = json.loads(file.read(length))
            listed.pop("__metadata__", None)
            return {name: _entry(name, fields, path, 8 + length, size) for name, fields in listed.items()}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"{path} is cut off or damaged ({error}): download it again") from error


def _entry(name: str, fields: Mapping[str, Any], path: epath.Path, data: int, size: int) -> Entry:
    (start, stop), shape, dtype = fields["data_offsets"], tuple(fields["shape"]), fields["dtype"]
    counts = all(type(number) is int and number >= 0 for number in (start, stop - start, *shape))
    if not counts or (dtype in DTYPES and header(dtype, shape).size != stop - start):
        raise ValueError(f"the shape of {name} does not fit its bytes")
    if data + stop > size:
        raise ValueError(f"{name} ends after the file does")
    return Entry(dtype, shape, stop - start, path, data + start)


def write_file(path: epath.Path, headers: Mapping[str, Header], contents: Iterable[Any]) -> None:
    """Writes a file. `contents` yields the tensors' data as bytes or arrays, in the order of `headers`."""
    listed: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in headers.items():
        listed[name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": [end, end + tensor.size],
        }
        end += tensor.size
    text = json.dumps(listed, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with storage.streamed(path) as write:
        write(len(text).to_bytes(8, "little") + text)
        for content in contents:
            data = content if isinstance(content, bytes) else _bytes_of(content)
            end -= len(data)
            write(data)
    assert end == 0, f"{path}: the data does not fit the header"


def _bytes_of(array: np.ndarray) -> bytes:
    if not array.flags.c_contiguous:
        copy_into(ordered := np.empty(array.shape, array.dtype), array)
        array = ordered
    return array.tobytes()


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    """`target[...] = source`. NumPy itself would transpose with a cache miss for each value."""
    if source.strides[-1] == source.itemsize:
        target[...] = source
        return
    for start in range(0, source.shape[-1], _BAND):
        target[..., start : start + _BAND] = source[..., start : start + _BAND]


def read_index(folder: epath.Path) -> dict[str, Any]:
    """Returns the folder's index, or {} if it has none or has a single weights file."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return {}
    index = model_files.read_json(folder / INDEX)
    files = index.get("weight_map")
    if not isinstance(files, dict) or not all(
        isinstance(name, str) and name == os.path.basename(name) for name in files.values()
    ):
        raise UserError(
            f"{folder / INDEX}: weight_map must give each tensor the name of a file in its folder"
        )
    return index


def weight_files(folder: epath.Path, prefixes: tuple[str, ...] = ("",)) -> list[str]:
    """Returns the names of the files that should hold the tensors with these name prefixes."""
    index = read_index(folder)
    listed = {WEIGHTS} if prefixes else set()
    if index:
        listed = {file for name, file in index["weight_map"].items() if name.startswith(prefixes)}
    return sorted(listed | ({MTP_WEIGHTS} if (folder / MTP_WEIGHTS).exists() else set()))


def stored_names(folder: epath.Path) -> set[str]:
    """Returns the names of a folder's tensors, as far as they are known without its shards."""
    names = set(read_index(folder).get("weight_map", ()))
    present = (folder / name for name in (WEIGHTS, MTP_WEIGHTS) if (folder / name).exists())
    return names.union(*map(read_entries, present))


def folder_entries(folder: epath.Path, prefixes: tuple[str, ...] = ("",)) -> dict[str, Entry]:
    """Lists a folder's tensors with these name prefixes. Only their files need to be present."""
    entries: dict[str, Entry] = {}
    for path in _weight_paths(folder, prefixes):
        found = read_entries(path)
        if twice := found.keys() & entries.keys():
            raise UserError(
                f"{folder}: {min(twice)} is in both {entries[min(twice)].path.name} and {path.name}: "
                "download the model again"
            )
        entries |= found
    return {name: entry for name, entry in entries.items() if name.startswith(prefixes)}


def _weight_paths(folder: epath.Path, prefixes: tuple[str, ...]) -> list[epath.Path]:
    paths = [folder / name for name in weight_files(folder, prefixes)]
    missing = [path.name for path in paths if not path.exists()]
    if missing == [WEIGHTS]:
        if any(folder.glob("*.safetensors")):
            raise UserError(f"{folder} has neither {WEIGHTS} nor {INDEX}: download the model again")
        raise UserError(
            f"{folder} has no safetensors weights, and .bin, .pt and GGUF files are not read: "
            "load the model in transformers, and write it with save_pretrained"
        )
    if missing:
        raise UserError(f"{folder} lacks {some(missing)}, which {INDEX} lists: download the model again")
    return paths


def some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
