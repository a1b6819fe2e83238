"""The whole model's gradient through the kernels. tests/sampling covers the sampler's use of them."""

import dataclasses

import jax
import numpy as np
import pytest
from support.models import MIMO, QWEN3_5, random_params

from mimo_jax.data.packing import BatchShape, Example, pack
from mimo_jax.losses.supervised import SupervisedLoss
from mimo_jax.mesh import MeshConfig, make_mesh
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.execution import Execution, from_storage
from mimo_jax.model.parameters import Precision, parameter_shardings, publish
from mimo_jax.native.library import TARGET

BF16 = Precision("bfloat16")
MODEL = dataclasses.replace(
    MIMO,
    layers=("global_dense", "window_moe"),
    global_attention=dataclasses.replace(MIMO.global_attention, qk_norm=True, qkv_bias=True),
)


def batch(model):
    """Two rows with shared prefixes and padding. Routes are replayed, so that rounding changes none."""
    rng = np.random.default_rng(0)
    prompts, examples = rng.integers(MODEL.vocab_size, size=(2, 9)), []
    for number in range(6):
        tokens = np.concatenate([prompts[number % 2], rng.integers(MODEL.vocab_size, size=12)]).astype(
            np.int32
        )
        routes = (tokens[:-1, None, None] + np.array([0, 3])) % MODEL.moe.experts
        values = {"targets": tokens[9:], "weights": np.full(12, 1 / 72, np.float32)}
        examples.append(
            Example(tokens[:-1], np.arange(8, 20), values, routes.astype(np.int16) if model.moe else None)
        )
    [packed] = pack(examples, BatchShape(2, 64, 64, MODEL.vocab_size, not model.recurrent, pieces=2))
    return packed


def in_bfloat16(model):
    return from_storage(jax.device_get(publish(random_params(model), BF16, Execution())))


def gradient(model, weights, execution):
    loss = jax.jit(jax.grad(SupervisedLoss(Backbone(model, execution)), has_aux=True))
    compiled = loss.lower(weights, None, batch(model)).compile()
    grads = jax.tree.map(np.float32, jax.device_get(compiled(weights, None, batch(model))[0]))
    return grads, TARGET in compiled.as_text()


@pytest.fixture(scope="module")
def in_float32():
    return gradient(MODEL, jax.tree.map(np.float32, in_bfloat16(MODEL)), Execution())


@pytest.mark.parametrize("mesh", [None, MeshConfig(data=1, expert=2, tensor=2)], ids=["one device", "mesh"])
def test_gradients_are_those_of_float32(mesh, in_float32):
    weights, (exact, natively) = in_bfloat16(MODEL), in_float32
    assert not natively
    if mesh is not None:
        mesh = make_mesh(mesh, jax.devices()[:4])
        weights = jax.device_put(weights, parameter_shardings(weights, mesh))
    found, natively = gradient(MODEL, weights, Execution(mesh))
    assert natively
    for (path, ours), wanted in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(exact), strict=True):
        assert np.linalg.norm(ours - wanted) <= 0.05 * np.linalg.norm(wanted), path


@pytest.mark.slow
def test_deltanets_gradients_are_those_of_xla_in_bfloat16():
    """Both lie further from float32's than from each other."""
    model = dataclasses.replace(QWEN3_5, layers=("delta_dense", "global_dense"))
    weights = in_bfloat16(model)
    (found, natively), (twin, _) = (gradient(model, weights, Execution(kernels=k)) for k in ("auto", "xla"))
    assert natively
    for (path, ours), wanted in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(twin), strict=True):
        assert np.linalg.norm(ours - wanted) <= 0.05 * np.linalg.norm(wanted), path
