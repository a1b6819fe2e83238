"""Scores given tokens, packed tightly into passes of a few widths."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mimo_jax import progress
from mimo_jax.data.inputs import Inputs, read_inputs
from mimo_jax.data.media.items import Encoders
from mimo_jax.data.packing import BatchShape, Example, HeldExamples
from mimo_jax.inference.opened import Opened
from mimo_jax.inference.signatures import with_options_of
from mimo_jax.loaded.model import LoadedModel
from mimo_jax.model.config import ModelConfig
from mimo_jax.model.execution import Execution
from mimo_jax.rl.types import Segment
from mimo_jax.sizes import ceil_div, round_up

_SCORE_WIDTH = 1024  # Shorter rows are scored side by side, in passes of so many tokens.
_GROUP_TOKENS = 8 * _SCORE_WIDTH


@with_options_of(Opened.row_options)
def scores(model: Opened, inputs: Inputs, **prompting: Any) -> Iterator[dict[str, Any]]:
    config, tokenizer, options = model.card.config, model.card.tokenizer, model.row_options(**prompting)
    rows = read_inputs(inputs, tokenizer, config.vocab_size, config.max_positions, options, with_replies=True)
    execution, loaded = model.spec.execution, model.scorer()
    in_each_row = ceil_div(sum(len(row.tokens) - 1 for row in rows), execution.shards("batch"))
    narrowest = _score_width(min(in_each_row, _SCORE_WIDTH))
    with progress.bar("score", len(rows)) as advance:
        for group in _in_groups(rows, _GROUP_TOKENS * execution.shards("batch")):
            for logprobs in _score_group(loaded, execution, group, narrowest):
                advance()
                yield {"logprobs": logprobs.tolist()}


def _in_groups(rows: list[Segment], most: int) -> Iterator[list[Segment]]:
    """Groups enough neighbouring rows to pack them tightly, and few enough that results keep coming."""
    group, tokens = list[Segment](), 0
    for row in rows:
        if group and tokens + len(row.tokens) > most:
            yield group
            group, tokens = [], 0
        group.append(row)
        tokens += len(row.tokens)
    yield group


def _score_group(
    loaded: LoadedModel, execution: Execution, rows: list[Segment], narrowest: int
) -> list[np.ndarray]:
    """All rows that fit `narrowest` are packed at that width, so that they share one program."""
    config, starts = loaded.card.config, np.cumsum([0, *(len(row.tokens) - 1 for row in rows)])
    logprobs, by_width = np.zeros(starts[-1], np.float32), dict[int, list[Example]]()
    for row, start in zip(rows, starts, strict=False):
        if fed := len(row.tokens) - 1:
            by_width.setdefault(max(narrowest, _score_width(fed)), []).append(_to_score(row, start))
    for width, examples in by_width.items():
        shape = _shape(config, execution, width)
        for values, scores in loaded.score(HeldExamples(examples), shape):
            logprobs[values["places"]] = scores
    return np.split(logprobs, starts[1:-1])


def _shape(config: ModelConfig, execution: Execution, width: int) -> BatchShape:
    """A row for each shard of the batch, which the devices that share it can split evenly."""
    pieces, parts = execution.shards("targets"), execution.shards("sequence")
    width = round_up(width, math.lcm(2 * parts, pieces))  # A global layer swaps half of each part's queries.
    return BatchShape(
        execution.shards("batch"),
        width,
        width,
        config.vocab_size,
        share_prefixes=False,
        pieces=pieces,
        aligned=parts > 1,
        windows=parts,
        encoders=Encoders.of(config),
        devices=execution.shards("devices"),
    )


def _to_score(row: Segment, start: int) -> Example:
    """Makes a row's example. Its log-probabilities go to the `places` from `start` on."""
    index = np.arange(len(row.tokens) - 1)
    values = {"targets": row.tokens[1:], "places": (start + index).astype(np.int32)}
    return Example(row.tokens[:-1], index, values, media=row.media)


def _score_width(tokens: int) -> int:
    """Each width is a program to compile, so there are few: powers of two, and then steps of up to 2,048."""
    power = max(64, 1 << (tokens - 1).bit_length())
    return power if power <= _SCORE_WIDTH else round_up(tokens, min(power // 4, 2048))
