"""The one shape of a stage's micro-batches, from its config, its mesh and the lengths of its data."""

import math
from typing import Any

import jax.numpy as jnp

from mimo_jax import mesh as mesh_lib
from mimo_jax.data.media.items import Encoders
from mimo_jax.data.packing import BatchShape
from mimo_jax.errors import UserError
from mimo_jax.limits import MAX_DEVICE_TOKENS
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.drafter import DrafterConfig
from mimo_jax.model.execution import Execution
from mimo_jax.sizes import round_up
from mimo_jax.stages.base import Stage
from mimo_jax.stages.feed import Lengths
from mimo_jax.stages.shared_config import MicroBatchConfig

_LEAST_ROW_TOKENS = 512  # Shorter rows starve the matrix units,
_MOST_ROW_TOKENS = 1024  # and in longer ones attention dominates.


def batch_shape(
    stage: Stage[Any], model: Backbone, drafter: DrafterConfig | None, lengths: Lengths
) -> BatchShape:
    """`drafter` is the one that the stage trains."""
    options, execution = stage.config.micro_batch, model.execution
    rows = options.rows * execution.shards("batch")
    pieces, parts = execution.shards("targets"), execution.shards("sequence")
    tokens = _row_tokens(stage, execution, lengths, rows)
    _check_device_tokens(options, tokens // parts)
    aligned = parts > 1 or stage.aligned_targets
    targets = tokens if aligned else min(round_up(stage.targets_in_row(tokens, lengths), pieces), tokens)
    in_one_piece = aligned or stage.fixed_length or _needs_whole_contexts(model, drafter, tokens)
    return BatchShape(
        rows,
        tokens,
        targets,
        model.config.vocab_size,
        share_prefixes=options.share_prefixes and not in_one_piece,
        pieces=pieces,
        aligned=aligned,
        windows=parts,
        encoders=Encoders.of(model.config),
        devices=execution.shards("devices"),
    )


def _check_device_tokens(options: MicroBatchConfig, of_a_row: int) -> None:
    """Refuses a huge micro-batch at once. The compiler would take minutes to find that it does not fit."""
    if (tokens := options.rows * of_a_row) > MAX_DEVICE_TOKENS:
        raise UserError(
            f"a micro-batch puts {tokens:,} tokens on each device, too many for its memory (the limit is"
            f" {MAX_DEVICE_TOKENS:,}); lower micro_batch.tokens or micro_batch.rows, or raise mesh.context"
        )


def _needs_whole_contexts(model: Backbone, drafter: DrafterConfig | None, tokens: int) -> bool:
    """DeltaNet and drafting in turn read a token's neighbours in its row, as does banded attention."""
    has_windows = model.config.window_attention is not None
    banded = has_windows and (
        model.execution.backend(jnp.float32).window_attention is not None or tokens > _MOST_ROW_TOKENS
    )
    return banded or model.config.recurrent or (drafter is not None and drafter.in_turn)


def _row_tokens(stage: Stage[Any], execution: Execution, lengths: Lengths, rows: int) -> int:
    shards = execution.shards("sequence")
    halves = 2 * shards if shards > 1 else 1  # A global layer swaps half of each shard's queries.
    unit = math.lcm(halves, execution.shards("targets"))
    if (tokens := stage.config.micro_batch.tokens) is None:
        # About one group, which can then share its prompt; but no more than the step's batch would fill.
        group, batch = stage.usual_tokens(lengths)
        wanted = max(lengths.context, min(max(group, _LEAST_ROW_TOKENS), _MOST_ROW_TOKENS, batch // rows))
        tile = execution.tuning.row_tile * halves if execution.tuning.row_tile else 64
        return round_up(wanted, math.lcm(tile, unit))
    if tokens % unit:
        assert execution.mesh is not None
        raise UserError(
            f"micro_batch.tokens={tokens} cannot be split by"
            f" {mesh_lib.splitting_keys(execution.mesh, 'targets')}; choose a multiple of {unit}"
        )
    return round_up(lengths.context, tokens) if stage.fixed_length else tokens
