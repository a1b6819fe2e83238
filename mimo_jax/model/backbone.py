"""The one model: MiMo's backbone, of which Llama and Qwen are configurations (report, section 2).

Pre-norm blocks with RMSNorm; window or global attention, from a stored pattern; SwiGLU, dense or as
experts; a float32 residual stream. It computes in the type of the weights that it is given.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mimo_jax.model.attention import Attention, Mix, causal_attention
from mimo_jax.model.cache import KV, Caches, Cursor
from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig
from mimo_jax.model.depth import run_layers
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import PROJECTION, FeedForward, RMSNorm, Rotation, rotation
from mimo_jax.model.layout import Layout
from mimo_jax.model.matmul import take_rows
from mimo_jax.model.moe import MixtureOfExperts

Params = dict[str, Any]


class Block(nn.Module):
    """x += Attention(RMSNorm(x)), then x += FFN(RMSNorm(x))."""

    config: ModelConfig
    heads: AttentionConfig
    ffn_config: MoEConfig | int  # Experts, or the width of a dense layer.
    execution: Execution

    def setup(self) -> None:
        config = self.config
        self.attention_norm, self.ffn_norm = RMSNorm(config.norm_eps), RMSNorm(config.norm_eps)
        self.attention = Attention(self.heads, config.width, config.norm_eps, config.init_std)
        self.ffn = (
            MixtureOfExperts(self.ffn_config, config.init_std, self.execution)
            if isinstance(self.ffn_config, MoEConfig)
            else FeedForward(self.ffn_config, config.init_std)
        )

    def __call__(
        self,
        x: Float[Array, "B T D"],
        rotation: Rotation,
        mix: Mix,
        real: Bool[Array, "B T"] | None = None,
        replay: Int[Array, "B T k"] | None = None,
    ) -> tuple[Float[Array, "B T D"], KV, Int[Array, "B T k"] | None]:
        attended, kv = self.attention(self.attention_norm(x), rotation, mix)
        x = self.execution.constrain(x + attended, "batch")
        if isinstance(self.ffn, MixtureOfExperts):
            assert real is not None
            y, routes = self.ffn(self.ffn_norm(x), real, replay)
        else:
            y, routes = self.ffn(self.ffn_norm(x)), None
        return self.execution.constrain(x + y, "batch"), kv, routes


class Output(NamedTuple):
    hidden: Float[Array, "B T D"]  # After the final norm; logits are hidden @ head_matrix(params).T.
    routes: Int[Array, "B T moe_layers k"] | None
    kv: dict[str, KV] | None  # [layers B T K D] by kind, to commit; only with a cache.
    taps: Float[Array, "B T taps D"] | None  # The residual stream after the tapped layers.


class _Shared(NamedTuple):
    """What every layer reads."""

    layout: Layout
    rotations: dict[str, Rotation]
    routes: Int[Array, "B T moe_layers k"] | None
    past: tuple[Caches, Cursor] | None


class Backbone(nn.Module):
    config: ModelConfig
    execution: Execution = Execution()

    @nn.compact
    def __call__(
        self,
        tokens: Int[Array, "B T"],
        layout: Layout,
        *,
        routes: Int[Array, "B T moe_layers k"] | None = None,
        past: tuple[Caches, Cursor] | None = None,
        taps: tuple[int, ...] = (),
    ) -> Output:
        """Runs packed rows. `routes` replays the sampler's experts; `past` holds the tokens before."""
        config = self.config
        table = (nn.initializers.normal(config.init_std), (config.vocab_size, config.width))
        embedding = self.param("embedding", *table)
        if not config.tie_embeddings:
            self.param("head", *table)
        stacks = self.variable("params", "layers", self._init_stacks).value

        x = self.execution.constrain(take_rows(embedding, tokens).astype(jnp.float32), "batch")
        tapped = jnp.zeros((*tokens.shape, len(taps), config.width)) if taps else None
        rotations = {kind: rotation(config.attention(kind), layout.positions) for kind in config.kinds}
        layer = functools.partial(_layer, config, self.execution, taps)
        shared = _Shared(layout, rotations, routes, past)
        (x, tapped), outputs = run_layers(layer, config.layers, stacks, (x, tapped), shared, self.execution)
        return Output(
            hidden=RMSNorm(config.norm_eps, name="final_norm")(x),
            routes=_routes_by_depth(config, {kind: chosen for kind, (_, chosen) in outputs.items()}),
            kv=None if past is None else {kind: kv for kind, (kv, _) in outputs.items()},
            taps=tapped,
        )

    def _init_stacks(self) -> Params:
        config = self.config
        x, layout = jnp.zeros((1, 1, config.width)), Layout.causal((1, 1))

        def init_layer(kind: str, key: Array) -> Params:
            mix = functools.partial(causal_attention, layout=layout, window=None, execution=Execution())
            inputs = (x, rotation(config.attention(kind), layout.positions), mix, layout.real)
            return _block(config, kind, Execution(kernels="xla")).init(key, *inputs)["params"]

        keys = {
            kind: jax.random.split(self.make_rng("params"), len(config.depths(kind))) for kind in config.kinds
        }
        return {kind: jax.vmap(functools.partial(init_layer, kind))(keys[kind]) for kind in config.kinds}


def _block(config: ModelConfig, kind: str, execution: Execution) -> Block:
    ffn = config.moe if config.moe and kind.endswith("moe") else config.ffn_width
    return Block(config, config.attention(kind), ffn, execution, parent=None)


def _moe_slots(config: ModelConfig, kind: str) -> np.ndarray:
    """Where the layers of one stack stand among all MoE layers."""
    return np.flatnonzero([other == kind for other in config.layers if other.endswith("moe")])


def _routes_by_depth(config: ModelConfig, routes: dict[str, Array | None]) -> Array | None:
    stacks = {kind: stack for kind, stack in routes.items() if stack is not None}
    if not stacks:
        return None
    order = np.argsort(np.concatenate([_moe_slots(config, kind) for kind in stacks]))
    return jnp.moveaxis(jnp.concatenate(list(stacks.values()))[order], 0, 2)


def _layer(
    config: ModelConfig,
    execution: Execution,
    taps: tuple[int, ...],
    kind: str,
    params: Params,
    carry: tuple[Array, Array | None],
    index: Array,
    shared: _Shared,
) -> tuple[tuple[Array, Array | None], tuple[KV | None, Array | None]]:
    """One layer, as `run_layers` calls it."""
    past = None if shared.past is None else (shared.past[0][kind], index, shared.past[1])
    window = config.attention(kind).window
    mix = functools.partial(
        causal_attention, layout=shared.layout, window=window, execution=execution, past=past
    )
    replay = None
    if shared.routes is not None and kind.endswith("moe"):
        replay = shared.routes[:, :, jnp.asarray(_moe_slots(config, kind))[index]]

    def apply(params: Params, x: Array) -> Any:
        inputs = (x, shared.rotations[kind], mix, shared.layout.real, replay)
        return _block(config, kind, execution).apply({"params": params}, *inputs)

    if execution.remat != "none" and past is None:
        kept = (PROJECTION,) if execution.remat == "matmuls" else ()
        policy = jax.checkpoint_policies.save_only_these_names(*kept)
        apply = jax.checkpoint(apply, policy=policy, prevent_cse=execution.unroll)
    x, tapped = carry
    x, kv, routes = apply(params, x)
    if tapped is not None:
        here = jnp.asarray(taps) == jnp.asarray(config.depths(kind))[index]
        tapped = jnp.where(here[:, None], x[:, :, None], tapped)
    return (x, tapped), (None if past is None else kv, routes)


@functools.partial(jax.jit, static_argnums=0)
def init_params(config: ModelConfig, key: Array) -> Params:
    """Random float32 parameters."""
    tokens = jnp.zeros((1, 1), jnp.int32)
    return Backbone(config, Execution(kernels="xla")).init(key, tokens, Layout.causal(tokens.shape))["params"]


def head_matrix(params: Params) -> Float[Array, "V D"]:
    return params["head" if "head" in params else "embedding"]
