"""cuDNN's attention on a machine without it: plain JAX behind the primitives that JAX binds for it.

It keeps to what cuDNN documents, and is no kinder. The backward pass knows only the output and the
log-sum-exp that it is handed, nothing has a gradient of its own, and a query that sees no key gets NaN.
"""

import dataclasses
import types

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused

from mimo_jax.model.backends import gpu

REAL = jax.default_backend() == "gpu"


def _logits(q, k, v, bias, unused, scale, variadic_args, mask_type, layout, **others):
    """Also returns the keys and values of each query head, in float32."""
    assert layout == fused.AttentionLayout.BNTH.value and not any(x.size for x in unused)
    assert not others["dropout_rate"] and others["sliding_window_length"] is None
    assert {x.dtype for x in (q, k, v, bias)} == {jnp.dtype("bfloat16")}
    assert q.shape[3] % 8 == 0 and (q.shape[3] == v.shape[3] or (q.shape[3], v.shape[3]) == (192, 128))
    assert q.shape[2] % 2 == k.shape[2] % 2 == 0
    k, v = (x.astype("float32").repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    logits = scale * q.astype("float32") @ k.mT
    if variadic_args[0]:
        assert bias.shape == (len(q), 1, *logits.shape[2:])
        logits += bias
    if mask_type == fused.MaskType.CAUSAL:
        logits = jnp.where(jnp.tri(*logits.shape[2:], dtype=bool), logits, -jnp.inf)
    return logits, k, v


def forward(q, k, v, bias, *unused, is_training, **options):
    logits, _, v = _logits(q, k, v, bias, unused, **options)
    logits = jnp.where(logits.max(-1, keepdims=True) < -1e9, jnp.nan, logits)
    out = jax.nn.softmax(logits).astype(q.dtype).astype("float32") @ v
    return jax.lax.stop_gradient([out.astype(q.dtype), jax.nn.logsumexp(logits, -1)])


def backward(q, k, v, bias, *rest, **options):
    *unused, logsumexp, out, cotangent = rest
    assert (logsumexp.dtype, out.dtype, cotangent.dtype) == ("float32", q.dtype, q.dtype)
    logits, keys, values = _logits(q, k, v, bias, unused, **options)
    weights, cotangent = jnp.exp(logits - logsumexp[..., None]), cotangent.astype("float32")
    grad_logits = (
        options["scale"] * weights * (cotangent @ values.mT - (cotangent * out).sum(-1, keepdims=True))
    )
    by_head = (grad_logits.mT @ q.astype("float32"), weights.mT @ cotangent)
    grad_k, grad_v = (x.reshape(*k.shape[:2], -1, *x.shape[2:]).sum(2) for x in by_head)
    return [x.astype(q.dtype) for x in (grad_logits @ keys, grad_k, grad_v)]


def stand_in(monkeypatch, forward=forward, backward=backward):
    for name, function in (("fwd", forward), ("bwd", backward)):
        for suffix in ("", "_wrapper"):
            primitive = types.SimpleNamespace(bind=function)
            monkeypatch.setattr(fused, f"_dot_product_attention_{name}_p{suffix}", primitive)


def change_tiles(monkeypatch, **changes):
    tiles = dataclasses.replace(gpu.BACKEND.attention_tiles, **changes)
    monkeypatch.setattr(gpu, "BACKEND", dataclasses.replace(gpu.BACKEND, attention_tiles=tiles))
