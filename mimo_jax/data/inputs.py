"""The rows that `sample` and `score` take: each holds `tokens`, or a prompt to tokenize."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from mimo_jax.data.media.parts import Supply
from mimo_jax.data.prompts import encode_tasks
from mimo_jax.data.readers import read_rows
from mimo_jax.data.rows import Row
from mimo_jax.data.tasks import task_from_row
from mimo_jax.data.tokenizer import Tokenizer
from mimo_jax.errors import UserError
from mimo_jax.rl.types import Segment

Inputs = str | os.PathLike[str] | Sequence[Mapping[str, Any]]
_TOO_LONG = "shorten it to fit the model's positions"


def read_inputs(
    inputs: Inputs,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    limit: int,
    prompt_format: Any = "auto",
    system_prompt: str | None = None,
) -> list[Segment]:
    """Each row's tokens and media. Prompts are read as in training, except that a `question` for a model
    without a chat template is plain text."""
    if isinstance(inputs, str | os.PathLike):
        rows = read_rows(inputs)
    else:
        rows = [_row(values, f"input {number}") for number, values in enumerate(inputs, 1)]
    if not rows:
        raise UserError("there are no inputs")
    encoded = []
    for row in rows:
        if row.get("tokens") not in (None, ""):
            if Supply.of(row).columns:
                raise UserError(f"{row.origin} has media, which `tokens` have no place for; give a `prompt`")
            encoded.append(Segment(_token_ids(row, vocab_size, limit)))
            continue
        if tokenizer is None:
            raise UserError(f"{row.origin} has no `tokens`, and the model has no tokenizer.json to make them")
        plain = (
            prompt_format == "auto"
            and not tokenizer.has_chat_template
            and isinstance(row.get("question"), str)
        )
        task = task_from_row(
            row, system_prompt=system_prompt, prompt_format="text" if plain else prompt_format
        )
        (prompt,) = encode_tasks([task], tokenizer, limit, _TOO_LONG)
        encoded.append(Segment(prompt.tokens, media=prompt.media))
    return encoded


def _row(values: Any, origin: str) -> Row:
    if not isinstance(values, Mapping):
        raise UserError(f'{origin} is {values!r:.40}; write it as {{"prompt": …}} or {{"tokens": […]}}')
    return Row({key: x.tolist() if hasattr(x, "tolist") else x for key, x in values.items()}, origin)


def _token_ids(row: Row, vocab_size: int, limit: int) -> Int[np.ndarray, "length"]:
    ids = row.get("tokens")
    if isinstance(ids, str):  # A CSV cell.
        with contextlib.suppress(ValueError, RecursionError):
            ids = json.loads(ids)
    if not isinstance(ids, list | tuple) or not ids:
        raise UserError(f"{row.origin}: `tokens` must be a list of one or more token ids")
    if len(ids) > limit:
        raise UserError(f"{row.origin} has {len(ids)} tokens, over the limit of {limit}; {_TOO_LONG}")
    for token in ids:
        number = isinstance(token, int | float | np.integer) and not isinstance(token, bool)
        if not number or not 0 <= token < vocab_size or token != int(token):
            raise UserError(
                f"{row.origin}: token {token!r} is unknown; this model's ids run from 0 to {vocab_size - 1}"
            )
    return np.array(ids, np.int32)
