"""Tiny models whose every parameter matters."""

import functools

import jax
import numpy as np

from mimo_jax.model.backbone import Backbone, head_matrix, init_params
from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout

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


def randomized(shapes, seed=0):
    """Values large enough for a fault to show, in norms, sinks and biases too."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        noise = rng.normal(size=leaf.shape).astype(np.float32)
        return {"scale": 1 + 0.2 * noise, "sinks": noise}.get(path[-1].key, 0.25 * noise)

    return jax.tree.map_with_path(draw, shapes)


def random_params(config, seed=0):
    return randomized(jax.eval_shape(functools.partial(init_params, config), jax.random.key(0)), seed)


@functools.partial(jax.jit, static_argnums=(0, 3))
def logits(config, params, tokens, execution=Execution()):  # noqa: B008
    """The plain forward pass over unpacked rows."""
    out = Backbone(config, execution).apply({"params": params}, tokens, Layout.causal(tokens.shape))
    return out.hidden @ head_matrix(params).T
