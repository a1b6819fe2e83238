"""Hashes of a run's data, with which a resume checks that the data is unchanged."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from mimo_jax.data.columns import Columns
from mimo_jax.data.data_files import suffix_of
from mimo_jax.data.row_options import RowOptions
from mimo_jax.data.rows import Row, fold
from mimo_jax.rl.types import Task

_RELEASED_COLUMNS = {
    "prompt": "prompt question problem query instruction messages conversation input",
    "answer": "reward_model.ground_truth answer ground_truth final_answer expected_answer solution target"
    " label completion response output",
}


def digest_of(rows: Iterable[list[Any]], prints_bytes: bool = False) -> str:
    """With `prints_bytes`, bytes count as Python prints them, which is how the first release hashed them."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):  # Parquet spells an absent field as null.
            return {str(key): plain(item) for key, item in value.items() if item is not None}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, bytes) and not prints_bytes:
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, set):
            return sorted(map(repr, value))
        return value.tolist() if hasattr(value, "tolist") else value

    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(plain(row), sort_keys=True, default=str).encode() + b"\n")
    return digest.hexdigest()


def released_fingerprint(tasks: Iterable[Task], options: RowOptions) -> str | None:
    """What the first release stored for these rows, or None if it could not have read them.

    That release made each prompt from one column. Repeating its hash lets its workdirs resume, even where
    a prompt now joins several columns.
    """
    try:
        return digest_of((_as_released(task, options) for task in tasks), prints_bytes=True)
    except (AttributeError, LookupError, TypeError):
        return None


def _as_released(task: Task, options: RowOptions) -> list[Any]:
    values = dict(task.columns)
    if suffix_of(task.origin.rpartition(" line ")[0]) in (".csv", ".tsv"):  # It stripped every cell.
        values = {key: x.strip() if isinstance(x, str) else x for key, x in values.items()}
    columns = Columns(Row({k: x for k, x in values.items() if x is not None}, ""), {}, {})

    def first(role: str) -> tuple[str, Any]:
        names = [options.columns[role]] if role in options.columns else _RELEASED_COLUMNS[role].split()
        return next(((name, x) for name in names if (x := columns.get(name)) is not None), ("", None))

    (column, prompt), (_, answer) = first("prompt"), first("answer")
    if isinstance(answer, list) and answer and isinstance(answer[-1], Mapping) and "role" in answer[-1]:
        answer = _released_message(answer[-1])["content"]
    if isinstance(prompt, str):
        if column == "instruction" and columns.get("input") is not None:
            prompt = f"{prompt}\n\n{columns.get('input')}"
        is_raw = options.prompt_format == "auto" and fold(column) == "prompt" and not options.system_prompt
        if not (is_raw or options.prompt_format == "text"):
            prompt = [{"role": "user", "content": prompt}]
    else:
        prompt = [*map(_released_message, prompt)]
        if fold(column) != "prompt" and prompt[-1]["role"] == "assistant":
            last = prompt.pop()
            answer = answer if "answer" in options.columns else last["content"]
    if options.system_prompt and not isinstance(prompt, str):
        has_own = prompt[0]["role"] == "system" and len(prompt) > 1
        prompt = [{"role": "system", "content": options.system_prompt}, *prompt[has_own:]]
    return [prompt, answer, values]


def _released_message(item: Mapping[str, Any]) -> dict[str, Any]:
    message = {fold(key): value for key, value in item.items() if value is not None}
    content = message.get("content", "")
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    return message | {"role": message["role"].strip().lower(), "content": text}
