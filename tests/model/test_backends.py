import dataclasses
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.models import MIMO, WINDOW, logits, random_params

from mimo_jax.model import backends
from mimo_jax.model.execution import Execution


def on(platform, **settings):
    return type("OnPlatform", (Execution,), {"platform": platform})(**settings)


@pytest.mark.parametrize(
    ("platform", "kernels", "name", "page_size"),
    [
        ("tpu", "auto", "pallas", 128),
        ("tpu", "xla", "xla", 16),
        ("gpu", "auto", "xla", 16),  # Its kernels are for bfloat16,
        ("cpu", "auto", "xla", 16),  # and so are these.
        ("cpu", "interpret", "pallas", 16),
        ("another", "auto", "xla", 16),
    ],
)
def test_the_platform_and_the_setting_choose_the_back_end(platform, kernels, name, page_size):
    execution = on(platform, kernels=kernels)
    assert (execution.backend(jnp.float32).name, execution.tuning.page_size) == (name, page_size)


def test_a_new_back_end_is_one_module_and_one_entry(monkeypatch):
    """Its one kernel serves the window layers by JAX's own attention, and leaves the others to XLA."""
    served = []

    def attention(q, kv, sinks, layout, window, past):
        if window is None:
            return None
        served.append(window)
        return jax.nn.dot_product_attention(q, *kv, is_causal=True, local_window_size=(window - 1, 0))

    module = types.SimpleNamespace(BACKEND=backends.Backend("new", causal_attention=attention))
    monkeypatch.setitem(sys.modules, f"{backends.__name__}.new", module)
    monkeypatch.setitem(backends.PLATFORMS, "new", backends.Platform("new:BACKEND"))
    heads = dataclasses.replace(MIMO.window_attention, sinks=False, v_dim=12)
    config = dataclasses.replace(MIMO, layers=("window_dense", "global_dense"), window_attention=heads)
    inputs = (config, random_params(config), np.arange(20).reshape(2, 10))
    np.testing.assert_allclose(logits(*inputs, on("new")), logits(*inputs), atol=1e-4)
    assert set(served) == {WINDOW}
