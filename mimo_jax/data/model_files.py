"""The small files of a model folder, and the usual ways in which they arrive broken."""

import json
from typing import Any

from etils import epath

from mimo_jax import storage
from mimo_jax.data.rows import check_value, too_deep
from mimo_jax.errors import UserError


def refuse_lfs_pointer(start: bytes, path: epath.PathLike) -> None:
    """A clone made without Git LFS holds short text files in place of the large ones."""
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder")


def read_bytes(path: epath.Path) -> bytes:
    """A text file's content in plain UTF-8, however an editor has saved it."""
    content = storage.read_bytes(path)
    refuse_lfs_pointer(content, path)
    if path.suffix == ".model":  # SentencePiece's is binary, and is only carried along.
        return content
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError as error:
        raise UserError(
            f"{path} is not UTF-8 text ({error}): save it as UTF-8, or download it again"
        ) from None


def parse_json(content: bytes, path: epath.PathLike) -> dict[str, Any]:
    try:
        return storage.parse_json(content, path, "download it again")
    except RecursionError:
        raise too_deep(str(path)) from None


def read_json(path: epath.Path) -> dict[str, Any]:
    return check_value(parse_json(read_bytes(path), path), str(path))


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def write_json(path: epath.Path, value: Any) -> None:
    storage.write_whole(path, json_bytes(value))
