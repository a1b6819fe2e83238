"""The one shape of a stage's micro-batches, from its config, its mesh and the lengths of its data."""

import math
from typing import NamedTuple, Self

from mimo_jax import mesh as mesh_lib
from mimo_jax.data.media.items import Encoders
from mimo_jax.data.packing import BatchShape
from mimo_jax.errors import UserError
from mimo_jax.limits import MAX_DEVICE_TOKENS
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.execution import Execution
from mimo_jax.shapes import ceil_div, round_up
from mimo_jax.training.config import Config
from mimo_jax.training.stage_configs import SUPERVISED_STAGES, TEXT_STAGES

_LEAST_ROW_TOKENS = 512  # Shorter rows starve the matrix units,
_MOST_ROW_TOKENS = 1024  # and in longer ones attention dominates.


class Lengths(NamedTuple):
    """All that the programs' shapes take from the data, in tokens."""

    prompt: int  # The longest to sample from.
    context: int  # The longest to train on.
    usual: int  # Of a prompt; where answers are learnt, of a prompt and its answer.

    @classmethod
    def at_limits(cls, config: Config, stage: str) -> Self:
        prompt = config.rollout.max_prompt_tokens
        context = prompt + config.rollout.max_new_tokens
        return cls(prompt, context, context if stage in SUPERVISED_STAGES else prompt)


def batch_shape(
    config: Config, stage: str, model: Backbone, drafter: DrafterConfig | None, lengths: Lengths
) -> BatchShape:
    """`drafter` is the one that the stage trains."""
    execution = model.execution
    rows = config.micro_batch.rows * execution.shards("batch")
    pieces, parts = execution.shards("targets"), execution.shards("sequence")
    tokens = targets = _row_tokens(config, stage, execution, lengths, rows)
    _check_device_tokens(config, tokens // parts)
    aligned = parts > 1 or stage == "audio_tokenizer"
    if drafter and stage == "draft" and not aligned:
        # Each anchor brings a block of rows, so there is room only for those of the usual contexts.
        anchors = config.draft.anchors * ceil_div(tokens, lengths.context)
        targets = min(round_up(max(anchors, 2 * tokens // drafter.block), pieces), tokens)
    in_one_piece = aligned or stage in TEXT_STAGES or _needs_whole_contexts(model, drafter, tokens)
    return BatchShape(
        rows,
        tokens,
        targets,
        model.config.vocab_size,
        share_prefixes=config.micro_batch.share_prefixes and not in_one_piece,
        pieces=pieces,
        aligned=aligned,
        windows=parts,
        encoders=Encoders.of(model.config),
        devices=execution.shards("devices"),
    )


def _check_device_tokens(config: Config, of_a_row: int) -> None:
    """Even compiling a larger step takes minutes, only to find that it does not fit."""
    if (tokens := config.micro_batch.rows * of_a_row) > MAX_DEVICE_TOKENS:
        raise UserError(
            f"a micro-batch puts {tokens:,} tokens on each device, too many for its memory (the limit is"
            f" {MAX_DEVICE_TOKENS:,}); lower micro_batch.tokens or micro_batch.rows, or raise mesh.context"
        )


def _needs_whole_contexts(model: Backbone, drafter: DrafterConfig | None, tokens: int) -> bool:
    """DeltaNet and MTP read a token's neighbours in its row. So does window attention in linear time."""
    has_windows = model.config.window_attention is not None
    banded = has_windows and (model.execution.pallas or tokens > _MOST_ROW_TOKENS)
    return banded or model.config.recurrent or (drafter is not None and drafter.kind == "mtp")


def _row_tokens(config: Config, stage: str, execution: Execution, lengths: Lengths, rows: int) -> int:
    shards = execution.shards("sequence")
    halves = 2 * shards if shards > 1 else 1  # A global layer swaps half of each shard's queries.
    unit = math.lcm(halves, execution.shards("targets"))
    if (tokens := config.micro_batch.tokens) is None:
        wanted = max(lengths.context, _efficient_row_tokens(config, stage, lengths, rows))
        tile = 128 * halves if execution.platform == "tpu" else 64
        return round_up(wanted, math.lcm(tile, unit))
    if tokens % unit:
        assert execution.mesh is not None
        raise UserError(
            f"micro_batch.tokens={tokens} cannot be split by"
            f" {mesh_lib.splitting_keys(execution.mesh, 'targets')}; choose a multiple of {unit}"
        )
    has_own_length = stage in ("audio_tokenizer", *TEXT_STAGES)
    return round_up(lengths.context, tokens) if has_own_length else tokens


def _efficient_row_tokens(config: Config, stage: str, lengths: Lengths, rows: int) -> int:
    """About one group, which can then share its prompt; but no more than the step's batch would fill."""
    if stage in SUPERVISED_STAGES or (stage == "draft" and config.draft.text == "answers"):
        group, batch = 0, config.options(stage).batch * lengths.usual
    elif stage == "draft":
        group = lengths.usual + config.rollout.max_new_tokens
        batch = config.draft.batch * group
    else:
        rollout = config.rollout_in(stage)
        group = lengths.usual + rollout.group_size * rollout.max_new_tokens
        batch = rollout.prompts * group
    return min(max(group, _LEAST_ROW_TOKENS), _MOST_ROW_TOKENS, batch // rows)
