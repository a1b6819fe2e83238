"""The arithmetic that a backbone needs, counted by hand: matrix products only, a multiply-add as two.

These are the model's FLOPs, as MFU means them. Padding, masked-out scores and rematerialisation are left out.
"""

import numpy as np
from jax.typing import ArrayLike

from mimo_jax.model.config import DeltaConfig, ModelConfig


def layer_weights(config: ModelConfig, kind: str) -> int:
    """The weights that multiply one token in one layer: projections, router and the chosen experts."""
    heads = config.mixer(kind)
    if isinstance(heads, DeltaConfig):
        attention = heads.channels + 2 * heads.value_heads * (heads.value_dim + 1)
    else:
        attention = (heads.heads + heads.kv_heads) * (heads.qk_dim + heads.v_dim)
        attention += heads.heads * heads.v_dim if heads.gated else 0
    if config.moe is not None and kind.endswith("moe"):
        return config.width * (attention + config.moe.experts + 3 * config.moe.top_k * config.moe.width)
    return config.width * (attention + 3 * config.ffn_width)


def forward_flops(config: ModelConfig, lengths: ArrayLike, targets: float, cached: ArrayLike = 0) -> float:
    """One forward pass over separate contexts.

    Args:
        config: The backbone.
        lengths: The tokens of each context.
        targets: At how many positions, in all, the head is applied.
        cached: For each context, how many leading tokens are attended to but not computed: a shared
            prompt, or all but the last token in a decode step.
    """
    stops, starts = np.broadcast_arrays(np.asarray(lengths, np.float64), np.asarray(cached, np.float64))
    products = targets * config.width * config.vocab_size
    for kind in config.kinds:
        heads, tokens = config.mixer(kind), np.sum(stops - starts)
        if isinstance(heads, DeltaConfig):  # The recurrent form reads the state twice, and writes it once.
            mixing = 3 * tokens * heads.value_heads * heads.key_dim * heads.value_dim
        else:
            pairs = np.sum(_visible_pairs(stops, heads.window) - _visible_pairs(starts, heads.window))
            mixing = pairs * heads.heads * (heads.qk_dim + heads.v_dim)
        products += config.layers.count(kind) * (tokens * layer_weights(config, kind) + mixing)
    return 2 * float(products)


def training_flops(config: ModelConfig, lengths: ArrayLike, targets: float) -> float:
    """Forward and backward: each product has two more in the gradient."""
    return 3 * forward_flops(config, lengths, targets)


def weight_gradient_flops(config: ModelConfig, tokens: float, targets: float) -> float:
    """The part of `training_flops` that LoRA saves. Its own thin products are not counted."""
    layers = sum(layer_weights(config, kind) for kind in config.layers)
    return 2 * float(tokens * layers + targets * config.width * config.vocab_size)


def _visible_pairs(lengths: np.ndarray, window: int | None) -> np.ndarray:
    """Σ min(i, window) over the queries i = 1 … length."""
    growing = lengths if window is None else np.minimum(lengths, window)
    return growing * (growing + 1) / 2 + (lengths - growing) * growing
