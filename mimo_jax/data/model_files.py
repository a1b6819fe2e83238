"""The small files of a model folder, and the usual ways in which they arrive broken."""

import codecs
import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath

from mimo_jax import storage
from mimo_jax.errors import UserError


def refuse_lfs_pointer(start: bytes, path: epath.PathLike) -> None:
    """A clone made without Git LFS holds short text files in place of the large ones."""
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder")


def read_bytes(path: epath.Path) -> bytes:
    """A file's content, without the byte-order mark that some editors add."""
    content = storage.read_bytes(path)
    refuse_lfs_pointer(content, path)
    return content.removeprefix(codecs.BOM_UTF8)


def parse_json(content: bytes, path: epath.PathLike) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}): mend it or download it again") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


def read_json(path: epath.Path) -> dict[str, Any]:
    return parse_json(read_bytes(path), path)


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def write_json(path: epath.Path, value: Any) -> None:
    storage.write_whole(path, json_bytes(value))


@contextlib.contextmanager
def streamed(path: epath.Path) -> Iterator[Callable[[bytes], Any]]:
    """A function that appends to a new file, which is durable at the end. A kill leaves it cut off."""
    file: Any
    with storage.explained("write", path):
        if storage.is_local(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            yield file.write
            if storage.is_local(path):
                file.flush()
                os.fsync(file.fileno())
