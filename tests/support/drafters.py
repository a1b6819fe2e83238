"""MTP in plain float64 NumPy, and random drafters."""

import jax
import numpy as np
from support import reference
from support.models import randomized

from mimo_jax.model.drafter import init_drafter


def random_drafter(config, backbone, seed=1, tokens=None):
    params = randomized(init_drafter.eval_shape(config, backbone, jax.random.key(0)), seed)
    if config.vocabulary:
        spread = np.linspace(1, backbone.vocab_size - 1, config.vocabulary).round()
        params["tokens"] = np.float32(spread if tokens is None else tokens)
    return params


def mtp_hidden(config, backbone, params, depth, embedded, states):
    """One depth's output at each token of one context. `states` are the backbone's last residuals."""

    def norm(x, weights):
        return weights["scale"] * x / np.sqrt((x * x).mean(-1, keepdims=True) + backbone.norm_eps)

    own = jax.tree.map(lambda x: np.asarray(x, np.float64), params[f"depths_{depth}"])
    block = own["block"]
    earlier = np.concatenate([np.zeros((depth + 1, backbone.width)), states])[: len(embedded)]
    pair = np.concatenate([norm(embedded, own["embedding_norm"]), norm(earlier, own["hidden_norm"])], -1)
    x = pair @ own["fuse"]["kernel"]
    x = x + reference._attention(
        norm(x, block["attention_norm"]), block["attention"], config.attention(backbone)
    )
    ffn = {name: linear["kernel"] for name, linear in block["ffn"].items()}
    return norm(x + reference.swiglu(norm(x, block["ffn_norm"]), **ffn), own["final_norm"])
