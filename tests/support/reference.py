"""The backbone and the sampler's filters in plain float64 NumPy: one context at a time, nothing compiled."""

from typing import NamedTuple

import jax
import numpy as np


class Forward(NamedTuple):
    hidden: np.ndarray  # [T D]
    logits: np.ndarray  # [T V]
    routes: np.ndarray  # [T moe_layers k], best expert first.
    streams: np.ndarray  # [T layers D], the residual stream after each layer.


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(logits):
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def swiglu(x, gate, up, down):
    return (x @ gate * sigmoid(x @ gate) * (x @ up)) @ down


def _rotated(x, config):
    half = config.rope_dim // 2
    turn = np.exp(1j * np.arange(len(x))[:, None, None] * config.rope_theta ** (-np.arange(half) / half))
    pairs = (x[..., :half] + 1j * x[..., half : 2 * half]) * turn
    return np.concatenate([pairs.real, pairs.imag, x[..., 2 * half :]], -1)


def _attention(x, params, config):
    assert not (config.qk_norm or config.qkv_bias or config.output_bias or config.rope_scaling)
    length, group = len(x), config.heads // config.kv_heads
    q = (x @ params["q"]["kernel"]).reshape(length, config.heads, -1)
    k, v = ((x @ params[n]["kernel"]).reshape(length, config.kv_heads, -1).repeat(group, 1) for n in "kv")
    logits = _rotated(q, config).transpose(1, 0, 2) @ _rotated(k, config).transpose(1, 2, 0)
    distance = np.arange(length)[:, None] - np.arange(length)
    visible = (distance >= 0) & (distance < (config.window or length))
    weights = np.exp(logits / np.sqrt(config.qk_dim)) * visible
    sink = np.exp(params["sinks"])[:, None, None] if config.sinks else 0
    mixed = weights / (sink + weights.sum(-1, keepdims=True)) @ (config.value_scale * v.swapaxes(0, 1))
    return mixed.swapaxes(0, 1).reshape(length, -1) @ params["o"]["kernel"]


def _experts(x, params, config, chosen):
    """Every expert runs on every token."""
    scores = sigmoid(x @ params["router"]["kernel"])
    if chosen is None:
        chosen = np.argsort(-(scores + params["router"]["bias"]))[:, : config.top_k]
    gates = scores * np.eye(config.experts)[chosen].sum(1)
    gates /= gates.sum(-1, keepdims=True)
    return np.einsum("te,etd->td", gates, swiglu(x, **params["experts"])), chosen


def forward(config, params, tokens, routes=None):
    def norm(x, weights):
        return weights["scale"] * x / np.sqrt((x * x).mean(-1, keepdims=True) + config.norm_eps)

    params = jax.tree.map(lambda x: np.asarray(x, np.float64), params)
    x, taken, streams = params["embedding"][np.asarray(tokens)], [], []
    for depth, kind in enumerate(config.layers):
        index = config.layers[:depth].count(kind)
        layer = jax.tree.map(lambda stack, index=index: stack[index], params["layers"][kind])
        x = x + _attention(norm(x, layer["attention_norm"]), layer["attention"], config.attention(kind))
        normed = norm(x, layer["ffn_norm"])
        if kind.endswith("moe"):
            replayed = None if routes is None else routes[:, len(taken)]
            y, chosen = _experts(normed, layer["ffn"], config.moe, replayed)
            taken.append(chosen)
        else:
            y = swiglu(normed, **{name: linear["kernel"] for name, linear in layer["ffn"].items()})
        x = x + y
        streams.append(x)
    hidden = norm(x, params["final_norm"])
    logits = hidden @ params.get("head", params["embedding"]).T
    return Forward(hidden, logits, np.stack(taken, 1) if taken else None, np.stack(streams, 1))


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0):
    """One token's distribution, by sorting. Tokens that tie with the last one kept are kept too."""
    probs = softmax(np.asarray(logits, np.float64) / temperature)
    if 0 < top_k < len(probs):
        probs[probs < np.sort(probs)[-top_k]] = 0
    ordered = np.sort(probs)[::-1] / probs.sum()
    kept = np.count_nonzero(np.cumsum(ordered) - ordered < top_p) if top_p < 1 else len(probs)
    probs[probs < np.sort(probs)[-kept]] = 0
    return probs / probs.sum()
