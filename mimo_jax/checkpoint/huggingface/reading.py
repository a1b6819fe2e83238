"""Reads safetensors weights into the backbone's parameter tree."""

import contextlib
import dataclasses
import logging
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors
from etils import epath
from flax import traverse_util  # Its JAX also teaches NumPy bfloat16, which safetensors asks for by name.
from numpy.typing import DTypeLike

from mimo_jax import storage
from mimo_jax.checkpoint.huggingface import tensor_names
from mimo_jax.checkpoint.huggingface.tensor_names import EMBEDDING, HEAD, Tensor
from mimo_jax.data import model_files
from mimo_jax.errors import UserError
from mimo_jax.model.config import ModelConfig

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_FLOATS = ("BF16", "F16", "F32", "F64")
# Multi-token prediction layers, and the RoPE tables that old versions of transformers saved.
_HARMLESS = re.compile(r"^(model\.)?mtp\.|\.rotary_emb\.")


@dataclasses.dataclass(frozen=True)
class _Stored:
    """A tensor in an open file, or the `part` of a fused tensor that is one expert's matrix."""

    file: Any
    name: str
    shape: tuple[int, ...]
    dtype: str
    part: tuple[slice, slice] | None = None

    def read(self) -> np.ndarray:
        if self.part is None:
            return self.file.get_tensor(self.name)
        return self.file.get_slice(self.name)[self.part][0]


def read_params(folder: epath.PathLike, config: ModelConfig, dtype: DTypeLike = np.float32) -> dict[str, Any]:
    """The parameter tree, as NumPy arrays. The router stays in float32.

    Every name and shape is checked first. Tensors are then copied one at a time into their stacks.
    """
    folder = epath.Path(folder)
    expected = tensor_names.tensors(config)
    with contextlib.ExitStack() as open_files:
        stored = {
            name: tensor
            for path in _weight_paths(folder)
            for name, tensor in _contents(_open(path, open_files))
        }
        if config.tie_embeddings and HEAD in stored:
            head = stored.pop(HEAD)
            if not np.array_equal(stored.setdefault(EMBEDDING, head).read(), head.read()):
                raise UserError(
                    f"{folder}: {HEAD} differs from the embedding: "
                    "set tie_word_embeddings to false in config.json"
                )
        _check(folder, expected, stored)
        leaves: dict[str, np.ndarray] = {}
        for tensor in expected:
            if tensor.path not in leaves:
                leaves[tensor.path] = np.empty(
                    tensor.leaf_shape, np.float32 if tensor.always_float32 else dtype
                )
            value = stored[tensor.name].read()
            leaves[tensor.path][tensor.index] = value.T if tensor.transposed else value
    return traverse_util.unflatten_dict(leaves, sep="/")


def weight_files(folder: epath.Path) -> list[str]:
    """The names of the files that should hold the weights."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    files = model_files.read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(
        isinstance(name, str) and name == os.path.basename(name) for name in files.values()
    ):
        raise UserError(
            f"{folder / INDEX}: weight_map must give each tensor the name of a file in its folder"
        )
    return sorted(set(files.values()))


def _weight_paths(folder: epath.Path) -> list[epath.Path]:
    paths = [folder / name for name in weight_files(folder)]
    missing = [path.name for path in paths if not path.exists()]
    if missing == [WEIGHTS]:
        if any(folder.glob("*.safetensors")):
            raise UserError(f"{folder} has neither {WEIGHTS} nor {INDEX}: download the model again")
        raise UserError(
            f"{folder} has no safetensors weights, and .bin, .pt and GGUF files are not read: "
            "load the model in transformers, and write it with save_pretrained"
        )
    if missing:
        raise UserError(f"{folder} lacks {_some(missing)}, which {INDEX} lists: download the model again")
    return paths


def _open(path: epath.Path, open_files: contextlib.ExitStack) -> Any:
    with storage.explained("read", path):
        with path.open("rb") as file:
            model_files.refuse_lfs_pointer(file.read(64), path)
        local = path
        if not storage.is_local(path):  # safetensors cannot read from a bucket.
            local = epath.Path(open_files.enter_context(tempfile.TemporaryDirectory())) / path.name
            path.copy(local)
        try:
            return open_files.enter_context(safetensors.safe_open(os.fspath(local), framework="numpy"))
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is cut off or damaged ({error}): download it again") from error


def _contents(file: Any) -> Iterator[tuple[str, _Stored]]:
    """A file's tensors under Xiaomi's names, also if it was saved in transformers' in-memory layout."""
    for name in file.keys():  # noqa: SIM118 (not a dict)
        header = file.get_slice(name)
        whole = _Stored(file, name, tuple(header.get_shape()), header.get_dtype())
        fused = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
        matrices = fused[2].split("_") if fused else []
        if not fused or len(whole.shape) != 3 or whole.shape[1] % len(matrices):
            yield re.sub(r"\.sinks$", ".attention_sink_bias", name), whole
            continue
        experts, rows, columns = whole.shape
        rows //= len(matrices)
        for expert in range(experts):
            for place, matrix in enumerate(matrices):
                part = (slice(expert, expert + 1), slice(place * rows, (place + 1) * rows))
                piece = dataclasses.replace(whole, shape=(rows, columns), part=part)
                yield f"{fused[1]}.{expert}.{matrix}_proj.weight", piece


def _check(folder: epath.Path, expected: Sequence[Tensor], stored: Mapping[str, _Stored]) -> None:
    remedy = "the weights and config.json must come from the same model"
    names = {tensor.name for tensor in expected}
    skipped = {name for name in stored if _HARMLESS.search(name)}
    for name, found in stored.items():
        if found.dtype not in _FLOATS and name not in skipped:
            raise UserError(
                f"{folder}: {name} is stored as {found.dtype}, and quantised checkpoints are not supported: "
                "use the model's bfloat16, float16 or float32 weights"
            )
    if missing := names - stored.keys():
        raise UserError(f"{folder}: the weights lack {_some(missing)}; {remedy}")
    if unexpected := stored.keys() - names - skipped:
        raise UserError(f"{folder}: the model has no place for {_some(unexpected)}; {remedy}")
    for tensor in expected:
        if (shape := stored[tensor.name].shape) != tensor.shape:
            raise UserError(f"{folder}: {tensor.name} has shape {shape}, not {tensor.shape}; {remedy}")
    if skipped:
        logging.getLogger(__name__).warning("Skipping %s: the backbone does not use them.", _some(skipped))


def _some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
