"""Where an evaluation's answers go. It is checked first, so that neither work nor another file is lost."""

import os
import uuid

from etils import epath

from mimo_jax import storage
from mimo_jax.errors import UserError
from mimo_jax.report.page import check_out


def answer_files(out: str | os.PathLike[str], compared: bool) -> list[epath.Path]:
    """The model's answers; if it is `compared`, also the other model's, and the page."""
    path = epath.Path(os.path.expanduser(out))
    _check_writable(path)
    if not compared:
        return [path]
    _check_writable(other := path.with_suffix(f".against{path.suffix}"))
    check_out(page := path.with_suffix(".html"))
    return [path, other, page]


def _check_writable(path: epath.Path) -> None:
    if storage.is_local(path) and os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{path} is not a file; name one for the answers, such as answers.jsonl")
    content = storage.read_optional(path)
    first = (content or b"").partition(b"\n")[0]
    if content and not all(key in first for key in (b'"format_version"', b'"member"', b'"completion"')):
        raise UserError(f"{path} holds something other than answers, which would be lost; name another file")
    if path.suffix.lower() not in (".jsonl", ".json", ".ndjson"):  # Readers go by the suffix.
        name = path.stem.removesuffix(".jsonl")
        raise UserError(f"{path} would hold the answers as JSON lines; name it {name}.jsonl")
    storage.write_whole(probe := f"{path}.{uuid.uuid4().hex[:8]}", b"")
    storage.remove(probe)
