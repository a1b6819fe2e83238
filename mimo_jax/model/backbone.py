"""The one model: MiMo's backbone, of which Llama and Qwen are configurations (report, section 2).

Pre-norm blocks with RMSNorm; window attention, global attention or DeltaNet, from a stored pattern; SwiGLU,
dense or as experts; a float32 residual stream. It computes in the type of the weights that it is given.

On a mesh this is the code of one device: it runs under `Execution.per_device`, on that device's rows,
tokens and shards of the weights. Between layers, each holds its own piece of the residual's width.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mimo_jax.model import in_place
from mimo_jax.model.attention import Mix, causal_attention
from mimo_jax.model.balance import Balance, layer_balance
from mimo_jax.model.block import Block, norm_of
from mimo_jax.model.cache import KV, Caches, Cursor, Memory, Writes
from mimo_jax.model.config import DELTA, ModelConfig
from mimo_jax.model.delta_net import Recurrence
from mimo_jax.model.depth import init_stacks, rematerialized, run_layers
from mimo_jax.model.encoders.embedding import Embedded, init_encoders
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import Rotation, matrix_param, rotation
from mimo_jax.model.layout import Layout
from mimo_jax.model.matmul import take_rows
from mimo_jax.model.moe import expert_scores
from mimo_jax.model.parameters import Params, gathered


class Output(NamedTuple):
    hidden: Float[Array, "B T D"]  # After the final norm; logits are hidden @ head_matrix(params).T.
    routes: Int[Array, "B T moe_layers k"] | None
    kv: dict[str, Any] | None  # With a cache: each kind's new `KV` [layers B T K D] or `Writes`.
    taps: Float[Array, "B T taps D"] | None  # The residual stream after the tapped layers.
    balance: Balance | None


class _Carry(NamedTuple):
    x: Float[Array, "B T D"]
    tapped: Float[Array, "taps+1 B T D"] | None
    balance: Balance | None


class _Shared(NamedTuple):
    """The inputs that are the same for every layer."""

    layout: Layout
    rotations: dict[str, Rotation]
    routes: Int[Array, "B T moe_layers k"] | None
    past: tuple[Caches, Cursor] | None
    in_place: dict[str, in_place.Matrices]  # By kind.


class Backbone(nn.Module):
    config: ModelConfig
    execution: Execution = Execution()
    # Whether to read weights as a cached pass does, so that the sampler's repacked ones serve. No gradient.
    reads_in_place: bool = False

    @nn.compact
    def __call__(
        self,
        tokens: Int[Array, "B T"],
        layout: Layout,
        *,
        routes: Int[Array, "B T moe_layers k"] | None = None,
        past: tuple[Caches, Cursor] | None = None,
        taps: tuple[int, ...] = (),
        balance: bool = False,
        media: Embedded | None = None,
    ) -> Output:
        """Runs the model on packed rows.

        Args:
          routes: The experts that the sampler chose, to be used instead of the routers' choice.
          past: The caches, which hold the tokens before these, and each row's place in them.
          taps: The depths of the layers whose outputs a drafter needs.
          balance: Whether to compute the terms that balance the experts. The rows must not share prefixes.
          media: Embeddings that replace those of the placeholder tokens.
        """
        config, execution = self.config, self.execution
        width = config.width // execution.shards("table_width")
        embedding = self.param(
            "embedding", nn.initializers.normal(config.init_std), (config.vocab_size, width)
        )
        if not config.tie_embeddings:
            matrix_param(self, "head", (config.vocab_size, width), config.init_std)
        stacks = self.variable("params", "layers", self._init_stacks).value
        final_norm = norm_of(config, "final_norm")
        if self.is_initializing():  # Running the layers would declare nothing more.
            return Output(final_norm(jnp.zeros(config.width)), None, None, None, None)
        apart: dict[str, in_place.Matrices] = {}
        if past is not None or self.reads_in_place:
            stacks, apart = in_place.split(stacks, embedding.dtype, execution)

        x = embed(embedding, tokens, execution).astype(jnp.float32)
        if media is not None:
            x = jnp.where(media.mask[..., None], media.values, x)
        if execution.backend(embedding.dtype).skips_zero_rows:  # Zeros stay zeros in every layer.
            x = jnp.where(layout.real[..., None], x, 0)
        # The rest of the carry is made from x, so that its types do not change in the loop.
        tapped = jnp.stack([jnp.zeros_like(x)] * (len(taps) + 1)) if taps else None
        layer = _Layer(config, execution, taps)
        shared = _Shared(layout, _rotations(config, layout), routes, past, apart)
        carry = _Carry(x, tapped, Balance(*[jnp.zeros_like(x[..., 0])] * 2) if balance else None)
        narrow = _narrow_kinds(config, embedding.dtype, execution)
        carry, outputs = run_layers(layer, config.layers, stacks, carry, shared, execution, narrow)
        x, tapped, terms = carry
        return Output(
            hidden=final_norm(execution.gather(x, "width", -1)),
            routes=_routes_by_depth(config, {kind: chosen for kind, (_, chosen) in outputs.items()}),
            kv=None if past is None else {kind: kv for kind, (kv, _) in outputs.items()},
            taps=None if tapped is None else execution.gather(jnp.moveaxis(tapped[:-1], 0, 2), "width", -1),
            balance=terms,
        )

    def _init_stacks(self) -> Params:
        config = self.config
        x, layout = jnp.zeros((1, 1, config.width)), Layout.causal((1, 1))

        def init_layer(kind: str, key: Array) -> Params:
            mix = _mix(config, kind, layout, Execution(kernels="xla"))
            inputs = (x, _rotations(config, layout).get(kind), mix, layout.real)
            return _block(config, kind, Execution(kernels="xla")).init(key, *inputs)["params"]

        counts = {kind: config.layers.count(kind) for kind in config.kinds}
        return init_stacks(init_layer, counts, lambda: self.make_rng("params"))


def embed(table: Float[Array, "V shard"], tokens: Int[Array, "*B"], execution: Execution) -> Array:
    """This device's piece of the width of each token's embedding."""
    with jax.named_scope("embedding"):
        return take_rows(execution.gather(table, "embed", 1), tokens, execution)


def _narrow_kinds(config: ModelConfig, dtype: Any, execution: Execution) -> tuple[str, ...]:
    """The kinds of layer that are computed again from a bfloat16 copy of their input.

    That adds an error like the one that their products make by rounding. An expert layer is left out, since
    from a rounded input it might choose other experts than the forward pass did.
    """
    allowed = execution.tuning.narrow_inputs and execution.remat == "full" and dtype == jnp.bfloat16
    return tuple(kind for kind in config.kinds if allowed and kind.endswith("dense"))


def _block(config: ModelConfig, kind: str, execution: Execution) -> Block:
    ffn = config.moe if config.moe and kind.endswith("moe") else config.ffn_width
    return Block(config, config.mixer(kind), ffn, execution, parent=None)


def _rotations(config: ModelConfig, layout: Layout) -> dict[str, Rotation]:
    return {kind: rotation(config.attention(kind), layout.positions) for kind in config.attention_kinds}


def _mix(
    config: ModelConfig, kind: str, layout: Layout, execution: Execution, past: Any = None
) -> Mix | Recurrence:
    """The layer's attention function, or the inputs of DeltaNet's recurrence. `past` is a `cache.Past`."""
    if kind != DELTA:
        window = config.attention(kind).window
        return functools.partial(
            causal_attention, layout=layout, window=window, execution=execution, past=past
        )
    assert not layout.shared and execution.shards("sequence") == 1, "a state needs its context in one piece"
    positions = jnp.asarray(layout.positions)
    return Recurrence(positions, past and Memory.read(past[0], past[1], len(positions)))


def _moe_slots(config: ModelConfig, kind: str) -> np.ndarray:
    """The indices of this kind's layers among all MoE layers."""
    return np.flatnonzero([other == kind for other in config.layers if other.endswith("moe")])


def _routes_by_depth(config: ModelConfig, routes: dict[str, Array | None]) -> Array | None:
    stacks = {kind: stack for kind, stack in routes.items() if stack is not None}
    if not stacks:
        return None
    order = np.argsort(np.concatenate([_moe_slots(config, kind) for kind in stacks]))
    return jnp.moveaxis(jnp.concatenate(list(stacks.values()))[order], 0, 2)


@dataclasses.dataclass(frozen=True)
class _Layer:
    """One layer, as `run_layers` calls it."""

    config: ModelConfig
    execution: Execution
    taps: tuple[int, ...]

    def __call__(
        self, kind: str, params: Params, carry: _Carry, index: Array, shared: _Shared
    ) -> tuple[_Carry, tuple[KV | Writes | None, Array | None]]:
        config, execution, taps = self.config, self.execution, self.taps
        past = None if shared.past is None else (shared.past[0][kind], index, shared.past[1])
        mix = _mix(config, kind, shared.layout, execution, past)
        replay = None
        if shared.routes is not None and kind.endswith("moe"):
            replay = shared.routes[:, :, jnp.asarray(_moe_slots(config, kind))[index]]

        def apply(params: Params, x: Array, balance: Balance | None) -> Any:
            with jax.named_scope("weights"):
                params = gathered(params, execution)
                if kind in shared.in_place:
                    params = in_place.joined(params, shared.in_place[kind], index, execution)
            inputs = (x, shared.rotations.get(kind), mix, shared.layout.real, replay)
            block = _block(config, kind, execution)
            if balance is None or config.moe is None or not kind.endswith("moe"):
                return block.apply({"params": params}, *inputs), balance
            result, sown = block.apply({"params": params}, *inputs, mutable="intermediates")
            (logits,) = sown["intermediates"]["ffn"]["router"]["logits"]
            scores, bias = expert_scores(logits, config.moe), params["ffn"]["router"].get("bias")
            own = layer_balance(scores, result[2], bias, shared.layout, execution)
            return result, jax.tree.map(jnp.add, balance, own)

        if past is None:
            apply = rematerialized(apply, execution)
        x, tapped, balance = carry
        with jax.named_scope(kind):
            (x, kv, routes), balance = apply(params, x, balance)
        if tapped is not None:
            # An untapped layer writes to a spare row, so that every layer updates one row and not all.
            places = [taps.index(depth) if depth in taps else len(taps) for depth in config.depths(kind)]
            tapped = jax.lax.dynamic_update_index_in_dim(tapped, x, jnp.asarray(places)[index], 0)
        return _Carry(x, tapped, balance), (None if past is None else kv, routes)


@functools.partial(jax.jit, static_argnums=0)
def init_params(config: ModelConfig, key: Array) -> Params:
    """Random float32 parameters, with those of the model's encoders."""
    tokens = jnp.zeros((1, 1), jnp.int32)
    own = Backbone(config, Execution(kernels="xla")).init(key, tokens, Layout.causal(tokens.shape))["params"]
    return {**own, **init_encoders(config, key)}


def head_matrix(params: Params) -> Float[Array, "V D"]:
    return params["head" if "head" in params else "embedding"]
