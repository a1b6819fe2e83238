import dataclasses
import functools

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from support.models import MIMO, random_params

from mimo_jax.errors import UserError
from mimo_jax.model import lora
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.layout import Layout

MODEL = dataclasses.replace(MIMO, layers=("global_dense", "window_moe"))


@functools.partial(jax.jit, static_argnames="targets")
def adapter_of(**options):
    return lora.init_adapter(lora.LoraConfig(rank=2, **options), MODEL, jax.random.key(0))


def test_it_starts_as_the_model_and_adapts_only_its_targets():
    params = random_params(MODEL)
    jax.tree.map(np.testing.assert_array_equal, lora.merged(params, adapter_of(), 4.0), params)
    paths = {"/".join(path[1:-1]) for path in flatten_dict(adapter_of.eval_shape(targets=("experts", "ffn")))}
    names = ("gate", "up", "down")
    assert paths == {
        p for n in names for p in (f"global_dense/ffn/{n}/kernel", f"window_moe/ffn/experts/{n}")
    }
    with pytest.raises(UserError, match="the model has none"):
        adapter_of(targets=())


def test_the_passed_on_gradient_is_that_of_the_sum():
    params, rng = random_params(MODEL), np.random.default_rng(0)
    adapter = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape) / 10), jax.eval_shape(adapter_of))
    tokens, weights = rng.integers(MODEL.vocab_size, size=(1, 9)), lora.merged(params, adapter, 3.0)

    def loss(weights):
        return Backbone(MODEL).apply({"params": weights}, tokens, Layout.causal((1, 9))).hidden[..., 0].sum()

    @jax.jit
    def gradients(adapter, params, weights):
        ours = jax.grad(lambda adapter: loss(lora.attached(weights, adapter, 3.0)))(adapter)
        return ours, jax.grad(lambda adapter: loss(lora.merged(params, adapter, 3.0)))(adapter)

    both = jax.device_get(gradients(adapter, params, weights))
    for ours, expected in zip(*map(jax.tree.leaves, both), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5 * np.abs(expected).max())
        assert np.abs(expected).max() > 0
