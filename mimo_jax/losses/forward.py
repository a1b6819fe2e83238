"""Runs the model on a packed batch, and hands each device the hidden states of its own targets."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float

from mimo_jax.data.packing import Batch
from mimo_jax.mesh import partition_spec
from mimo_jax.model.backbone import Backbone, Output, embed, head_matrix
from mimo_jax.model.drafter import Drafter
from mimo_jax.model.encoders.embedding import EMBEDDED_SPECS, ROUND_SPECS, Embedded, embed_round, encoders_of
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import Params, gathered, parameter_specs
from mimo_jax.sampling.state import Weights, weight_specs

# (hidden states [B N ... D], the whole head [V D], the batch) → arrays [B N ...]; all of one device.
Read = Callable[[Any, Float[Array, "V D"], Batch], Any]

_BY_TOKEN, _BY_TARGET = partition_spec("batch", "sequence"), partition_spec("batch", "targets")


def _batch_specs(batch: Batch) -> Batch:
    by_token = ("tokens", "layout", "routes")
    specs = Batch._make(_BY_TOKEN if name in by_token else _BY_TARGET for name in Batch._fields)
    of_media: Any = {
        "media": (ROUND_SPECS,) * len(batch.media),
        "embedded": batch.embedded and EMBEDDED_SPECS,
    }
    return jax.tree.broadcast(specs._replace(**of_media), batch)


def batch_shardings(mesh: Mesh, batch: Batch) -> Batch:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), _batch_specs(batch))


def embedded(model: Backbone, weights: Params, batch: Batch) -> Batch:
    """Encodes the batch's media. Rounds run as separate programs, so the backbone's keeps one shape."""
    total = None
    for round in batch.media:
        own = embed_round(model.config, model.execution, encoders_of(weights), round)
        total = own if total is None else Embedded(total.values + own.values, total.mask | own.mask)
    return batch._replace(media=(), embedded=total)


def _forward(model: Backbone, weights: Params, batch: Batch, **options: Any) -> Output:
    assert not batch.media, "they must be `embedded` first"
    inputs: Any = {"routes": batch.routes, "media": batch.embedded}
    out: Any = model.apply({"params": weights}, batch.tokens, batch.layout, **inputs, **options)
    return out


def _whole_head(weights: Params, execution: Execution) -> Float[Array, "V D"]:
    with jax.named_scope("head"):
        return execution.gather(head_matrix(weights), "table_width", 1)


def _at_own_targets(hidden: Float[Array, "B T D"], batch: Batch, execution: Execution) -> Array:
    if execution.shards("sequence") > 1:  # Then each target has the same index as its token.
        return execution.own(hidden, "width", 1)
    return jnp.take_along_axis(hidden, batch.index[..., None], axis=1)


def _read(out: Output, head: Array, batch: Batch, read: Read, execution: Execution) -> Any:
    result = read(_at_own_targets(out.hidden, batch, execution), head, batch)
    if out.balance is None:
        return result
    return result, jax.tree.map(
        lambda x: _at_own_targets(x[..., None], batch, execution)[..., 0], out.balance
    )


def at_targets(model: Backbone, weights: Params, batch: Batch, read: Read, balance: bool = False) -> Any:
    """Runs the backbone, and returns `read` of its hidden states at the batch's targets.

    With `balance`, it returns a pair: that result, and the `Balance` at the targets.
    """
    execution = model.execution

    def run(weights: Params, batch: Batch) -> Any:
        out = _forward(model, weights, batch, balance=balance)
        return _read(out, _whole_head(weights, execution), batch, read, execution)

    specs = (parameter_specs(weights), _batch_specs(batch))
    return execution.per_device(run, specs, _BY_TARGET)(weights, batch)


def rerouted(model: Backbone, weights: Params, batch: Batch) -> Float[Array, "B N"]:
    """At each target, the share of layers in which the model would choose other experts than the batch's."""
    execution = model.execution

    def run(weights: Params, batch: Batch) -> Array:
        own = _forward(model, weights, batch._replace(routes=None)).routes
        assert own is not None and batch.routes is not None
        differs = (jnp.sort(own) != jnp.sort(batch.routes)).any(axis=-1)
        return _at_own_targets(differs.mean(axis=-1, keepdims=True), batch, execution)[..., 0]

    specs = (parameter_specs(weights), _batch_specs(batch))
    return execution.per_device(run, specs, _BY_TARGET)(*jax.lax.stop_gradient((weights, batch)))


def at_drafts(
    model: Backbone,
    drafter: Drafter,
    weights: Weights,
    batch: Batch,
    read: Read,
    read_backbone: Read | None = None,
    balance: bool = False,
) -> tuple[Any, Any]:
    """Returns `read` of the drafts [B N block-1 D], and `at_targets` for `read_backbone` if it is given."""
    execution = model.execution

    def run(weights: Weights, batch: Batch) -> Any:
        out = _forward(
            model, weights.backbone, batch, taps=drafter.config.tapped(model.config), balance=balance
        )
        # The devices that split a layer's width must all draft for the same targets.
        targets = (
            execution.gather(batch.index, "width", 1) - execution.index("sequence") * batch.tokens.shape[1]
        )
        embedded = embed(weights.backbone["embedding"], batch.tokens, execution)
        inputs = (batch.tokens, embedded, targets, out.taps, batch.layout)
        hidden: Any = drafter.apply(
            {"params": gathered(weights.drafter, execution)}, *inputs, method="over_packed_rows"
        )
        head = _whole_head(weights.backbone, execution)
        own_head = _whole_head(weights.drafter, execution) if drafter.config.vocabulary else head
        drafts = read(jax.tree.map(lambda x: execution.own(x, "width", 1), hidden), own_head, batch)
        if read_backbone is None:
            return drafts, None
        return drafts, _read(out, head, batch, read_backbone, execution)

    specs = (weight_specs(weights), _batch_specs(batch))
    return execution.per_device(run, specs, _BY_TARGET)(weights, batch)
