"""DFlash's mask vector, which Xiaomi ships as a file of `torch.save`: a zip of a pickle and raw values.

The pickle is never loaded. Its opcodes are only listed, to find the type of the one tensor beside it.
"""

import io
import pickle
import pickletools
import zipfile
import zlib

import jax.numpy as jnp
import numpy as np
from etils import epath

from mimo_jax import storage
from mimo_jax.data import model_files
from mimo_jax.errors import UserError

_STORAGES = {"bfloat16": "BFloat16Storage", "float16": "HalfStorage", "float32": "FloatStorage"}
_TYPES = {f"torch {name}": jnp.dtype(dtype) for dtype, name in _STORAGES.items()}
_BUILDERS = {"torch._utils _rebuild_tensor_v2", "torch._utils _rebuild_parameter", "collections OrderedDict"}
_MAX_BYTES = 1 << 22


def read_mask(path: epath.Path, width: int) -> np.ndarray:
    remedy = "download it again, or save {'embedding': vector.clone()} with torch.save"
    with storage.explained("read", path):
        if not path.exists():
            raise UserError(f"{path}, the drafter's mask vector, is missing: download the model again")
        if path.stat().length > _MAX_BYTES:
            raise UserError(f"{path} is too large to be one vector: {remedy}")
    model_files.refuse_lfs_pointer(content := storage.read_bytes(path), path)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                raise ValueError("it is too large")
            files = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
        return _vector(files, width)
    except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, RuntimeError, EOFError) as error:
        raise UserError(f"{path} is not one vector of {width} floats ({error}): {remedy}") from error


def _vector(files: dict[str, bytes], width: int) -> np.ndarray:
    opcodes = pickletools.genops(files["data.pkl"])
    named = {str(argument) for op, argument, _ in opcodes if op.name in ("GLOBAL", "STACK_GLOBAL", "INST")}
    if others := named - _BUILDERS - _TYPES.keys():
        raise ValueError(f"it holds an object of {min(others)!r}")
    data = [content for name, content in files.items() if name.startswith("data/")]
    if len(data) != 1 or len(named - _BUILDERS) != 1:
        raise ValueError(f"it holds {len(data)} tensors")
    if files.get("byteorder", b"little") != b"little":
        raise ValueError("it is big-endian")
    vector = np.frombuffer(data[0], _TYPES[min(named - _BUILDERS)])
    if len(vector) != width:
        raise ValueError(f"it holds {len(vector)}")
    return vector


def write_mask(path: epath.Path, vector: np.ndarray, token: int) -> None:
    """Writes the file that `torch.save({"embedding": vector, "mask_token_id": token}, path)` would."""

    def text(value: str) -> bytes:
        return pickle.BINUNICODE + len(value).to_bytes(4, "little") + value.encode()

    def whole(value: int) -> bytes:
        return pickle.BININT + value.to_bytes(4, "little")

    def named(module: str, name: str) -> bytes:
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()

    def row(*items: bytes) -> bytes:
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    size, kind = whole(len(vector)), named("torch", _STORAGES[vector.dtype.name])
    values = row(text("storage"), kind, text("0"), text("cpu"), size) + pickle.BINPERSID
    hooks = named("collections", "OrderedDict") + row() + pickle.REDUCE
    offset, shape, stride = whole(0), row(size), row(whole(1))
    arguments = row(values, offset, shape, stride, pickle.NEWFALSE, hooks)
    tensor = named("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE
    items = pickle.MARK + text("embedding") + tensor + text("mask_token_id") + whole(token) + pickle.SETITEMS
    files = {
        "data.pkl": pickle.PROTO + b"\x02" + pickle.EMPTY_DICT + items + pickle.STOP,
        "byteorder": b"little",
        "data/0": vector.tobytes(),
        "version": b"3\n",
    }
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(f"{path.stem}/{name}"), data)
    storage.write_whole(path, content.getvalue())
