"""Writes rows as JSONL, atomically. An existing file is replaced only if the user asks for that."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from mimo_jax import storage
from mimo_jax.errors import UserError

_OTHER_FORMATS = (".parquet", ".csv", ".tsv", ".gz")


def check_destination(path: str | os.PathLike[str], overwrite: bool = False) -> epath.Path:
    """Raises the errors that `write_tasks` would, so that they come before any long work."""
    target = epath.Path(os.path.expanduser(path))
    if target.suffix.lower() in _OTHER_FORMATS:
        raise UserError(f"{path}: rows are written as JSONL, so end the name in .jsonl")
    if storage.is_local(target):
        target = epath.Path(os.path.realpath(target))  # Write through a link, and keep it.
    with storage.explained("write", path):
        if target.is_dir():
            raise UserError(f"{path} is a folder; name a file, such as {os.path.join(path, 'tasks.jsonl')}")
        if target.exists() and not overwrite:
            raise UserError(f"{path} exists; choose another name, or replace it with --overwrite")
        if storage.is_local(target):
            if target.exists() and not os.path.isfile(target):
                raise UserError(f"{path} is not a regular file; leave out --out to print the rows")
            folder = next(parent for parent in target.parents if parent.exists())
            if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
                raise UserError(f"cannot write {path}: {folder} is not a folder that you may write to")
    return target


def json_line(row: Mapping[str, Any], name: str = "a row") -> str:
    """Returns a row as strict JSON, without the newline."""
    try:
        text = json.dumps(dict(row), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} cannot be written as JSON ({error}); mend or drop that value") from None
    return text.encode(errors="backslashreplace").decode()  # Half a surrogate pair becomes JSON's escape.


def write_tasks(
    path: str | os.PathLike[str], rows: Iterable[Mapping[str, Any]], overwrite: bool = False
) -> int:
    """Writes one JSON line for each row, and returns the count. Replacing a file needs `overwrite`."""
    lines = [json_line(row, f"row {number} of {path}") + "\n" for number, row in enumerate(rows, 1)]
    if not lines:
        raise UserError(f"there are no rows to write, so {path} is left as it was")
    storage.write_whole(check_destination(path, overwrite), "".join(lines))  # The rows may have taken hours.
    return len(lines)
