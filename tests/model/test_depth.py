import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.models import LLAMA, MIMO, random_params
from support.programs import OnGpu

from mimo_jax.model.backbone import Backbone, init_params
from mimo_jax.model.block import Block
from mimo_jax.model.depth import run_layers
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout

ACTIVATIONS = {"a": jnp.tanh, "b": jnp.sin, "c": jax.nn.sigmoid}


def toy_layer(kind, params, x, index, shared):
    x = x + ACTIVATIONS[kind](x @ params["w"].astype(jnp.float32) + shared * index)
    return x, x.sum()


@pytest.mark.parametrize(
    ("pattern", "dtype"), [("a", "float32"), ("abbcbbbcaacb", "float32"), ("cbabca", "bfloat16")]
)
def test_rolled_layers_equal_unrolled_ones(pattern, dtype):
    rng = np.random.default_rng(0)
    stacks = {
        kind: {"w": (0.3 * rng.normal(size=(pattern.count(kind), 3, 3))).astype(jnp.dtype(dtype))}
        for kind in pattern
    }

    def loss(unroll, stacks, x):
        x, outputs = run_layers(
            toy_layer, tuple(pattern), stacks, x, jnp.arange(3.0), Execution(unroll=unroll)
        )
        return jnp.sum(x**2), outputs

    run = jax.jit(jax.value_and_grad(loss, argnums=(1, 2), has_aux=True), static_argnums=0)
    rolled, unrolled = (run(unroll, stacks, np.ones((2, 3), np.float32)) for unroll in (False, True))
    for ours, expected in zip(jax.tree.leaves(rolled), jax.tree.leaves(unrolled), strict=True):
        assert ours.dtype == expected.dtype
        np.testing.assert_allclose(np.float32(ours), np.float32(expected), rtol=1e-4, atol=1e-5)


def shapes(config):
    return init_params.eval_shape(config, jax.random.key(0))


def summed_output(config, execution, params):
    tokens = jnp.zeros((1, 3), jnp.int32)
    return Backbone(config, execution).apply({"params": params}, tokens, Layout.causal((1, 3))).hidden.sum()


def test_the_program_does_not_grow_with_depth():
    def matrix_products(depth):
        layers = ["global_dense" if d in (0, 5, 11, 17, 24, 47) else "window_moe" for d in range(depth)]
        config = dataclasses.replace(MIMO, layers=tuple(layers))
        gradient = jax.jit(jax.grad(functools.partial(summed_output, config, Execution())))
        text = gradient.lower(shapes(config)).as_text()
        return text.count("stablehlo.dot_general"), text.count("call @")

    shallow = matrix_products(6)
    assert shallow[0] > 0 and matrix_products(48) == shallow


def test_the_backward_pass_keeps_no_second_copy_of_the_weights():
    """With few tokens and wide layers, activations are small beside any of the weights."""
    moe = dataclasses.replace(MIMO.moe, width=512)
    config = dataclasses.replace(MIMO, layers=("window_moe",) * 3, width=512, moe=moe)
    params = shapes(config)
    weights = sum(x.size for x in jax.tree.leaves(params["layers"]))

    def kept_beside_the_weights(remat):
        loss = functools.partial(summed_output, config, Execution(remat=remat))
        program = jax.make_jaxpr(lambda params: jax.vjp(loss, params)[1])(params).jaxpr
        return sum(kept.aval.size for kept in program.outvars if not any(kept is x for x in program.invars))

    assert 0 < kept_beside_the_weights("full") < kept_beside_the_weights("matmuls") < weights / 20


def test_the_gradient_does_not_rest_on_jaxs_cache_of_traces(monkeypatch):
    """Clearing that cache instead would slow down every later test."""
    traced = []

    def counted(kind, *arguments):
        traced.append(kind)
        return toy_layer(kind, *arguments)

    def forgetful_jit(function, static_argnums):
        function.eval_shape = lambda kind, *arrays: jax.eval_shape(functools.partial(function, kind), *arrays)
        return function

    def loss(w, layer):
        stacks = {"a": {"w": w}, "b": {"w": -w}}
        x, _ = run_layers(layer, tuple("abab"), stacks, jnp.ones((2, 3)), jnp.arange(3.0), Execution())
        return x.sum()

    gradient, w = jax.jit(jax.grad(loss), static_argnums=1), np.full((2, 3, 3), 0.1, np.float32)
    expected = gradient(w, toy_layer)
    monkeypatch.setattr(jax, "jit", forgetful_jit)
    np.testing.assert_array_equal(gradient(w, counted), expected)
    assert sorted(traced) == list("aabb")


def test_programs_that_run_equal_layers_on_equal_shapes_share_their_trace(monkeypatch):
    config = dataclasses.replace(MIMO, layers=("window_dense",), ffn_width=7)  # No other test's.
    params, traced, call = shapes(config), [], Block.__call__
    monkeypatch.setattr(Block, "__call__", lambda *arguments: traced.append(1) or call(*arguments))
    for function in (jnp.sin, jnp.cos):
        jax.eval_shape(jax.grad(lambda x, f=function: f(summed_output(config, Execution(), x))), params)
    assert len(traced) == 1


def test_a_gpu_keeps_dense_layers_inputs_in_bfloat16_at_next_to_no_cost_in_accuracy():
    config, rng = dataclasses.replace(LLAMA, layers=("global_dense",) * 6), np.random.default_rng(0)
    weights = jax.tree.map(lambda x: x.astype(jnp.bfloat16), random_params(config))
    tokens, slopes = rng.integers(43, size=(4, 16)), rng.normal(size=(4, 16, 32)).astype(np.float32)

    def hidden(config, execution, weights):
        model = Backbone(config, execution)
        return model.apply({"params": weights}, tokens, Layout.causal(tokens.shape)).hidden

    def kept(config, execution, weights):
        pullback = jax.eval_shape(
            lambda w: jax.vjp(functools.partial(hidden, config, execution), w)[1], weights
        )
        return {len(x): str(x.dtype) for x in jax.tree.leaves(pullback) if x.shape[1:] == slopes.shape}

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(execution, weights):
        out, pullback = jax.vjp(functools.partial(hidden, config, execution), weights)
        return out, jnp.concatenate([x.ravel() for x in jax.tree.leaves(pullback(slopes))]).astype(
            jnp.float32
        )

    full = OnGpu(kernels="xla", remat="full")
    widened = jax.tree.map(np.float32, weights)
    assert (kept(config, full, weights), kept(config, full, widened)) == ({6: "bfloat16"}, {6: "float32"})
    mixed = dataclasses.replace(MIMO, layers=("global_dense", "window_moe", "window_moe"))
    of_mixed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), shapes(mixed))
    assert kept(mixed, full, of_mixed) == {1: "bfloat16", 2: "float32"}

    _, exact = both_passes(full, widened)
    (out, narrow), (same, wide) = (both_passes(x, weights) for x in (full, Execution(None, "xla", "full")))
    np.testing.assert_array_equal(out, same)
    assert np.linalg.norm(narrow - exact) < 1.2 * np.linalg.norm(wide - exact)


def test_a_gpus_projections_write_no_float32_array():
    weights = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), shapes(LLAMA))

    def written(execution):
        text = jax.jit(jax.grad(functools.partial(summed_output, LLAMA, execution))).lower(weights).as_text()
        return set(re.findall(rf"dot_general.*-> tensor<3x{LLAMA.ffn_width}x(\w+)>", text))

    assert (written(OnGpu(kernels="xla")), written(Execution(kernels="xla"))) == ({"bf16"}, {"f32"})
