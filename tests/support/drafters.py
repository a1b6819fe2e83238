"""MTP and the pointer in plain float64 NumPy, and random drafters."""

import functools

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


def _norm(x, weights, backbone):
    return weights["scale"] * x / np.sqrt((x * x).mean(-1, keepdims=True) + backbone.norm_eps)


def pointer_probs(config, backbone, weights, tokens, anchor):
    """The distribution of the draft after `tokens`, of which those past the index `anchor` are drafts."""
    norm, tokens = functools.partial(_norm, backbone=backbone), list(tokens)
    own = jax.tree.map(lambda x: np.asarray(x, np.float64), weights.drafter)
    table, state = np.asarray(weights.backbone["embedding"], np.float64), np.zeros(backbone.width)
    if anchor:
        taps = reference.forward(backbone, weights.backbone, tokens).streams[anchor - 1, [*config.tap_layers]]
        state = np.mean([norm(tap, own[f"tap_norms_{i}"]) for i, tap in enumerate(taps)], axis=0)
    ffn = {name: linear["kernel"] for name, linear in own["ffn"].items()}
    for token in tokens[anchor:]:
        x = np.concatenate([state, norm(table[token], own["embedding_norm"])]) @ own["fuse"]["kernel"]
        state = norm(x + reference.swiglu(norm(x, own["ffn_norm"]), **ffn), own["final_norm"])
    odds = np.zeros(backbone.vocab_size)
    odds[own["tokens"].astype(int)] = np.exp(own["head"] @ state)
    by_repeat = own["repeat_bias"] + state @ own["repeat_gate"]
    for place in range(max(anchor - config.window, 0), anchor):
        repeat = max(
            n for n in range(min(place, 5) + 1) if tokens[place - n : place] == tokens[len(tokens) - n :]
        )
        odds[tokens[place]] += np.exp(table[tokens[place]] @ (state * own["copy_scale"]) + by_repeat[repeat])
    return odds / odds.sum()


def mtp_hidden(config, backbone, params, depth, embedded, states):
    """One depth's output at each token of one context. `states` are the backbone's last residuals."""
    norm = functools.partial(_norm, backbone=backbone)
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
