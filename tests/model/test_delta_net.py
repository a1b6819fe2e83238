"""The delta rule against its definition, and the backbone's DeltaNet layers under packing."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.models import QWEN3_5, logits, random_params

from mimo_jax.errors import UserError
from mimo_jax.mesh import MeshConfig, make_mesh
from mimo_jax.model import delta_net, delta_rule
from mimo_jax.model.backbone import Backbone, head_matrix, init_params
from mimo_jax.model.config import DELTA
from mimo_jax.model.convolution import convolve, convolve_plainly
from mimo_jax.model.execution import Execution
from mimo_jax.model.layout import Layout
from mimo_jax.model.parameters import Precision, check_fits

HEADS, KEY, VALUE = 3, 8, 5


def random_tokens(length, repeated=False):
    """With `repeated`, every key is the same and nothing decays: the worst case for a chunk's inverse."""
    rng = np.random.default_rng(length)
    q, k, v = (rng.normal(size=(HEADS, length, size)) for size in (KEY, KEY, VALUE))
    g, beta = -np.exp(rng.normal(-3, 3, (HEADS, length))), rng.uniform(size=(HEADS, length))
    g[0, length // 2] = delta_rule.FORGET
    if repeated:
        k, g, beta = k[:, :1] + 0 * k, 0 * g, 1 - beta / 100
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    arrays = rng.normal(size=(HEADS, KEY, VALUE)), delta_rule.Tokens(q, k, v, g, beta)
    return jax.tree.map(np.float32, arrays)


def by_definition(state, tokens):
    state, outputs = state.astype(np.float64), np.zeros(tokens.v.shape)
    for head, step in np.ndindex(tokens.g.shape):
        q, k, v, g, beta = (x[head, step] for x in tokens)
        erase = np.eye(KEY) - beta * np.outer(k, k)
        state[head] = np.exp(g) * erase @ state[head] + beta * np.outer(k, v)
        outputs[head, step] = q @ state[head]
    return state, outputs


@pytest.mark.parametrize("rule", [delta_rule.recurrent, delta_rule.chunked])
@pytest.mark.parametrize(("length", "repeated"), [(1, False), (11, False), (150, False), (150, True)])
def test_both_forms_follow_the_definition(rule, length, repeated):
    start, tokens = random_tokens(length, repeated)
    expected_state, expected = by_definition(start, tokens)
    state, (outputs, u) = jax.jit(rule)(start, tokens)
    np.testing.assert_allclose(outputs, expected, atol=2e-5)
    for found in (state, jax.jit(delta_rule.advanced)(start, tokens.k, u, tokens.g)):
        np.testing.assert_allclose(found, expected_state, atol=2e-5)


def test_both_forms_have_the_same_gradients():
    def gradients(rule):
        def loss(*inputs):
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(rule(*inputs)))

        return jax.jit(jax.grad(loss, argnums=(0, 1)))(*random_tokens(150))

    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
    jax.tree.map(close, gradients(delta_rule.chunked), gradients(delta_rule.recurrent))


@pytest.mark.parametrize("taps", [1, 4])
def test_the_convolutions_gradient_is_its_twins(taps):
    rng, positions = np.random.default_rng(0), np.array([[0, 1, 0, 1, 2, 3, 4, -1], [2, 3, 4, 0, 0, 1, 2, 3]])
    inputs = rng.normal(size=(2, taps + 7, 3)), rng.normal(size=(taps, 3))
    ours, twin = (
        jax.jit(jax.grad(lambda *x, f=f: jnp.sin(f(*x, positions)).sum(), argnums=(0, 1)))(*inputs)
        for f in (convolve, convolve_plainly)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), ours, twin)


def gradient_of(config, execution):
    def loss(params, tokens, layout, weights):
        out = Backbone(config, execution).apply({"params": params}, tokens, layout)
        found = out.hidden @ head_matrix(params).T
        return (found * weights).sum(), found

    return jax.jit(jax.grad(loss, has_aux=True))


def test_packed_contexts_in_several_spans_equal_each_alone(monkeypatch):
    """Contexts begin within a chunk, on its edge and just before a span's; two are shorter than the taps."""
    config = dataclasses.replace(QWEN3_5, layers=(DELTA, DELTA))
    lengths, row = np.array([5, 1, 2, 56, 63, 140]), 300
    rng, params, ends = np.random.default_rng(0), random_params(config), np.cumsum(lengths)
    tokens = rng.integers(config.vocab_size, size=(len(lengths), lengths.max()))
    real = np.arange(lengths.max()) < lengths[:, None]
    weights = (rng.normal(size=(*real.shape, config.vocab_size)) * real[..., None]).astype(np.float32)
    alone = Layout(np.indices(tokens.shape)[1], np.full(tokens.shape, tokens.shape[1]))
    expected_grads, expected = jax.device_get(
        gradient_of(config, Execution())(params, tokens, alone, weights)
    )

    def packed(x, fill=0):
        x = np.broadcast_to(x, real.shape + x.shape[2:])[real]
        return np.concatenate([x, np.full((row - len(x), *x.shape[1:]), fill, x.dtype)])[None]

    monkeypatch.setattr(delta_net, "SPAN", 128)
    layout = Layout(packed(np.arange(lengths.max()), -1), packed(ends[:, None], row))
    in_spans = gradient_of(config, Execution(remat="full"))
    grads, found = jax.device_get(in_spans(params, packed(tokens), layout, packed(weights)))
    np.testing.assert_allclose(found[0, : ends[-1]], expected[real], atol=1e-4)
    for grad, wanted in zip(*map(jax.tree.leaves, (grads, expected_grads)), strict=True):
        assert np.abs(grad - wanted).max() < 1e-4 * np.abs(wanted).max()


@pytest.mark.slow
def test_a_long_rows_backward_pass_keeps_little_but_the_projections():
    """A token's projections take 3 KiB here. Without spans, it would need twenty times that."""
    delta = dataclasses.replace(QWEN3_5.delta, key_heads=1, value_heads=2, key_dim=128, value_dim=128)
    config = dataclasses.replace(QWEN3_5, layers=(DELTA,), delta=delta)

    def temporaries(length):
        tokens, weights = np.zeros((1, length), np.int32), np.float32(1)
        arguments = (random_params(config), tokens, Layout.causal(tokens.shape), weights)
        compiled = gradient_of(config, Execution(remat="full")).lower(*arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    a_token = (temporaries(16_384) - temporaries(8192)) / 8192
    assert a_token < 4 * 3072


def test_a_new_model_starts_with_norms_of_one():
    config = dataclasses.replace(QWEN3_5, layers=(DELTA,), norm_eps=1e-6)
    params = jax.device_get(init_params(config, jax.random.key(0)))
    assert not params["final_norm"]["scale"].any()
    assert (params["layers"][DELTA]["attention"]["scale"] == 1).all()
    found = np.asarray(logits(config, params, np.arange(9)[None]))
    assert np.std(found) == pytest.approx(QWEN3_5.init_std * QWEN3_5.width**0.5, rel=0.2)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ({"context": 2}, "mesh.context=2 would split rows, and this model's DeltaNet layers"),
        ({"tensor": 4}, "mesh.tensor=4 does not divide the model's number of DeltaNet key heads of 2"),
    ],
)
def test_meshes_that_would_cut_a_state_are_refused(mesh, message):
    with pytest.raises(UserError, match=message):
        check_fits(QWEN3_5, Precision(), make_mesh(MeshConfig(**mesh)))
