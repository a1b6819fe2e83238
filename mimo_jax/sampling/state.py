"""What the sampler's programs take and return, and how it is sharded."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp

from mimo_jax.errors import UserError
from mimo_jax.mesh import partition_spec
from mimo_jax.model.attention import local_heads
from mimo_jax.model.backbone import Params
from mimo_jax.model.cache import Memory, Pages, Ring
from mimo_jax.model.config import DELTA, ModelConfig
from mimo_jax.model.delta_net import local_delta
from mimo_jax.model.drafter import DrafterConfig, Tail
from mimo_jax.model.drafter.pointer import MATCHED
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import Precision, parameter_specs

DRAFT = "draft"  # The key of the drafter's ring in `State.rings`.
TAIL = "tail"  # The key there of the hidden states that MTP or a pointer remembers.
SEEN = "seen"  # And that of the tokens which a pointer may copy.


@dataclasses.dataclass(frozen=True)
class Spec:
    """The static settings for which the sampler's programs are compiled."""

    model: ModelConfig
    execution: Execution
    stop_tokens: tuple[int, ...] = ()
    drafter: DrafterConfig | None = None
    block: int = 1  # Tokens verified in each step: the anchor and the drafts. 1 without a drafter.
    precision: Precision = dataclasses.field(default_factory=Precision)  # Of the weights and the caches.

    def __post_init__(self) -> None:
        if self.model.recurrent and (self.drafter is not None or self.block > 1):
            raise UserError(
                "speculative decoding is not supported for a model with DeltaNet layers; sample without a"
                " drafter (leave out --draft, or set rollout.draft_block=0)"
            )


class Weights(NamedTuple):
    backbone: Params
    drafter: Any = None  # Params, or None.


class State(NamedTuple):
    """The caches of a batch of rows. Prompts and slots have rings of their own and share the pages."""

    pages: dict[str, Pages]
    rings: dict[str, Any]  # Whatever has a fixed size for each row: a Ring, a Memory or a Tail.


def _empty(spec: Spec, rows: int, pages: int, max_tokens: int) -> State:
    model, dtype, execution = spec.model, jnp.dtype(spec.precision.dtype), spec.execution
    kinds = {kind: (model.attention(kind), len(model.depths(kind))) for kind in model.attention_kinds}
    if spec.drafter is not None and spec.drafter.kind != "pointer":
        kinds[DRAFT] = (spec.drafter.attention(model), spec.drafter.cached_layers)
    state = State({}, {})
    for kind, (attention, layers) in kinds.items():
        heads = local_heads(attention, execution)
        if heads.window is None:
            state.pages[kind] = Pages.empty(heads, layers, pages, dtype, execution)
        else:
            state.rings[kind] = Ring.empty(heads, layers, rows, max_tokens, dtype, execution)
    if model.delta and model.recurrent:
        state.rings[DELTA] = Memory.empty(local_delta(model.delta, execution), len(model.depths(DELTA)), rows)
    if spec.drafter is not None and spec.drafter.in_turn:
        width = model.width // execution.shards("width")
        state.rings[TAIL] = Tail(jnp.zeros((spec.drafter.cached_layers, rows, width)))
    if spec.drafter is not None and spec.drafter.kind == "pointer":
        size = min(spec.drafter.window, max_tokens) + MATCHED
        state.rings[SEEN] = Tail(jnp.zeros((size, rows, 1), jnp.int32))
    return state


# Prefixes of the trees, for `per_device`.
_PAGES: Any = partition_spec(None, "batch", "kv_heads", "cached_tokens")
_RINGS: Any = partition_spec(None, "batch", "kv_heads")
STATE_SPECS = State(_PAGES, _RINGS)


def weight_specs(weights: Weights) -> Weights:
    return Weights(*(tree and parameter_specs(tree) for tree in weights))


def allocate(
    spec: Spec, slots: int, prompt_rows: int, pages: int, max_tokens: int
) -> tuple[State, dict[str, Ring]]:
    """The slots' empty caches, and the prompts' rings. The sizes are those of one lane."""

    def empty() -> tuple[State, dict[str, Ring]]:
        return _empty(spec, slots, pages, max_tokens), _empty(spec, prompt_rows, 0, max_tokens).rings

    return spec.execution.per_device(empty, (), (STATE_SPECS, STATE_SPECS.rings))()
