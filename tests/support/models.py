"""Tiny models whose every parameter matters."""

import functools

import jax
import numpy as np

from mimo_jax.model.backbone import Backbone, head_matrix, init_params
from mimo_jax.model.config import AttentionConfig, DeltaConfig, ModelConfig, MoEConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout
from mimo_jax.sampling.capacity import Capacity
from mimo_jax.sampling.engine import Engine
from mimo_jax.sampling.replica import Replica

WINDOW = 4
MIMO = ModelConfig(
    vocab_size=43,
    width=32,
    ffn_width=64,
    layers=("global_dense", "window_moe", "window_moe", "global_moe", "window_moe"),
    global_attention=AttentionConfig(4, 1, 12, 8, 4, rope_theta=1e6, value_scale=0.707),
    window_attention=AttentionConfig(4, 2, 12, 8, 4, window=WINDOW, sinks=True, value_scale=0.707),
    moe=MoEConfig(experts=8, top_k=2, width=32),
)
LLAMA = ModelConfig(
    vocab_size=43,
    width=32,
    ffn_width=64,
    layers=("global_dense",) * 2,
    global_attention=AttentionConfig(4, 2, 8, 8, 8),
    tie_embeddings=True,
)
QWEN3_MOE = ModelConfig(
    vocab_size=43,
    width=32,
    ffn_width=40,
    layers=("global_moe", "global_dense", "global_moe"),
    global_attention=AttentionConfig(4, 2, 12, 12, 12, qk_norm=True),
    moe=MoEConfig(experts=12, top_k=3, width=20, normalize=False, scoring="softmax"),
)
QWEN3_5 = ModelConfig(
    vocab_size=43,
    width=32,
    ffn_width=64,
    layers=("delta_dense", "delta_dense", "global_dense", "delta_dense"),
    global_attention=AttentionConfig(4, 2, 16, 16, 4, qk_norm=True, gated=True),
    delta=DeltaConfig(key_heads=2, value_heads=4, key_dim=8, value_dim=12),
    centered_norms=True,
    norm_eps=1e-2,  # A first token's o is a multiple of q·k. Near 0, its norm would magnify any rounding.
)


def randomized(shapes, seed=0):
    """Values large enough for a fault to show, in norms, sinks and biases too."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        noise = rng.normal(size=leaf.shape).astype(np.float32)
        # At that rate, some of DeltaNet's heads remember for hundreds of tokens.
        special = {"scale": 1 + 0.2 * noise, "sinks": noise, "log_rate": 2 * noise - 3}
        return special.get(path[-1].key, 0.25 * noise)

    return jax.tree.map_with_path(draw, shapes)


def random_params(config, seed=0):
    return randomized(init_params.eval_shape(config, jax.random.key(0)), seed)


@functools.partial(jax.jit, static_argnums=(0, 3))
def logits(config, params, tokens, execution=Execution()):  # noqa: B008
    """The plain forward pass over unpacked rows."""
    out = Backbone(config, execution).apply({"params": params}, tokens, Layout.causal(tokens.shape))
    return out.hidden @ head_matrix(params).T


def engine_for(spec, slots, max_prompt_tokens, max_new_tokens, **capacity):
    return Engine(Replica(spec, Capacity.of(spec, slots, max_prompt_tokens, max_new_tokens, **capacity)))
