"""What a tick is told about each slot, and what it reports."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8, UInt32

from mimo_jax.model.cache import Cursor
from mimo_jax.sampling.filters import Filters
from mimo_jax.shapes import AnyArray

TICK_STEPS = 16
MAX_ALTERNATIVES = 20


class Slots(NamedTuple):
    anchors: Int[AnyArray, "S"]  # The newest token of each sequence, not yet fed to the model.
    cursor: Cursor
    budgets: Int[AnyArray, "S"]  # Tokens that may still be emitted; 0 marks an idle slot.
    keys: UInt32[AnyArray, "S 2"]
    filters: Filters
    wants_candidates: Bool[AnyArray, "S"]  # Candidate sets are computed only if some slot wants them.
    wants_alternatives: Bool[AnyArray, "S"]

    @classmethod
    def idle(cls, count: int, table_width: int) -> Self:
        return cls(
            anchors=np.zeros(count, np.int32),
            cursor=Cursor(np.zeros(count, np.int32), np.zeros((count, table_width), np.int32)),
            budgets=np.zeros(count, np.int32),
            keys=np.zeros((count, 2), np.uint32),
            filters=Filters(
                np.ones(count, np.float32), np.zeros(count, np.int32), np.ones(count, np.float32)
            ),
            wants_candidates=np.zeros(count, bool),
            wants_alternatives=np.zeros(count, bool),
        )


class Alternatives(NamedTuple):
    """The most likely tokens at a position, best first. Those that a filter removed have logprob −inf."""

    ids: Int[AnyArray, "*B k"]
    logprobs: Float[AnyArray, "*B k"]


class Emitted(NamedTuple):
    """One step's records. Only the first `counts` of each slot's block are real."""

    counts: Int[AnyArray, "S"]
    tokens: Int[AnyArray, "S block"]
    logprobs: Float[AnyArray, "S block"]
    entropy: Float[AnyArray, "S block"]
    candidates: UInt8[AnyArray, "S block bytes"]
    routes: Int[AnyArray, "S block moe_layers k"] | None  # Of the tokens fed: the anchor, then the drafts.
    alternatives: Alternatives
