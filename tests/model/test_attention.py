"""Worked examples. test_backbone.py holds whole layers to a reference."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from mimo_jax.model.attention import Attention, causal_attention
from mimo_jax.model.cache import KV
from mimo_jax.model.config import AttentionConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.layers import rotation
from mimo_jax.model.layout import Layout


@functools.partial(jax.jit, static_argnums=(0, 1))
def probabilities(length, window, sinks=None):
    """With equal logits and one-hot values, the output is the matrix of attention weights."""
    zeros, values = np.zeros((1, length, 1, 2), np.float32), np.eye(length, dtype=np.float32)[None, :, None]
    options = {"layout": Layout.causal((1, length)), "window": window, "execution": Execution()}
    return causal_attention(zeros, KV(zeros, values), sinks, **options)[0, :, 0]


@pytest.mark.parametrize(("length", "window"), [(8, 4), (300, 1), (300, 129)])
def test_a_window_counts_the_querys_own_key(length, window):
    distance = np.arange(length)[:, None] - np.arange(length)
    visible = (distance >= 0) & (distance < window)
    np.testing.assert_allclose(probabilities(length, window), visible / visible.sum(1)[:, None], atol=1e-6)


@pytest.mark.parametrize(("sink", "share"), [(np.log(2), 1 / 4), (200.0, 0), (-200.0, 1 / 2)])
def test_a_sink_is_an_extra_logit_without_a_value(sink, share):
    np.testing.assert_allclose(probabilities(2, 4, np.float32([sink]))[1], [share, share], atol=1e-6)


def test_values_are_scaled():
    config = AttentionConfig(heads=1, kv_heads=1, qk_dim=1, v_dim=1, rope_dim=0)
    layout, one = Layout.causal((1, 1)), np.ones((1, 1), np.float32)
    layer = Attention(dataclasses.replace(config, value_scale=0.707), width=1, norm_eps=0, init_std=0)
    mix = functools.partial(causal_attention, layout=layout, window=None, execution=Execution())
    params = {"params": {name: {"kernel": one} for name in "qkvo"}}
    out, _ = jax.jit(lambda x: layer.apply(params, x, rotation(config, layout.positions), mix))(one[None])
    assert out.item() == pytest.approx(0.707)
