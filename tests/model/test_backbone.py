"""However rows are packed and the model is run, each context gets what it would get alone."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import reference
from support.models import LLAMA, MIMO, random_params

from mimo_jax.data.packing import BatchShape, Example, pack
from mimo_jax.model import attention, flash
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.execution import Execution, from_storage
from mimo_jax.model.layout import Layout
from mimo_jax.model.moe import NO_ROUTE
from mimo_jax.model.parameters import Precision, publish

ONE_KIND = dataclasses.replace(MIMO, layers=("window_moe",) * 2)
DENSE = dataclasses.replace(MIMO, layers=("window_dense", "global_dense"))


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(config, execution, params, batch):
    """The output at the targets, and the gradient of its product with each target's probe."""

    def loss(params):
        out = Backbone(config, execution).apply(
            {"params": params}, batch.tokens, batch.layout, routes=batch.routes, taps=(0, 1)
        )
        hidden = jnp.take_along_axis(out.hidden, batch.index[..., None], axis=1)
        return jnp.sum(hidden * batch.values["probe"]), out

    grads, out = jax.grad(loss, has_aux=True)(params)
    return out, grads


def branching(config, prompt, rests, replay=False):
    """Contexts that continue one prompt by `rests` tokens, and a short one that stands apart."""
    rng = np.random.default_rng(0)
    start = rng.integers(config.vocab_size, size=prompt)
    contexts = [np.append(start, rng.integers(config.vocab_size, size=rest)) for rest in rests]
    examples = []
    for number, tokens in enumerate([*contexts, np.array([3, 1])]):
        index, routes = np.arange(len(tokens)), None
        if config.moe_layers:
            routes = np.full((len(tokens), config.moe_layers, config.moe.top_k), NO_ROUTE)
        if replay:  # By position and layer, so that the contexts still share their prompt.
            routes = (index[:, None, None] + np.arange(config.moe_layers)[:, None] + [0, 3]) % 8
        probe = rng.normal(size=(len(tokens), config.width)).astype(np.float32)
        examples.append(Example(tokens, index, {"probe": probe, "owner": 0 * index + number}, routes))
    return examples


def packed(examples, rows, tokens, share):
    (batch,) = pack(examples, BatchShape(rows, tokens, 2 * tokens, MIMO.vocab_size, share))
    return batch


def assert_equals_each_context_alone(config, execution, examples, batch, params=None):
    params = random_params(config) if params is None else params
    out, grads = jax.device_get(run(config, execution, params, batch))
    params, routes = jax.device_get(params), []
    for number, example in enumerate(examples):
        rows, places = np.nonzero(batch.mask & (batch.values["owner"] == number))
        here = (rows, batch.index[rows, places])
        replayed = None if example.routes is None or example.routes.min() < 0 else example.routes
        alone = reference.forward(config, params, example.tokens, replayed)
        np.testing.assert_allclose(out.hidden[here], alone.hidden, atol=1e-4)
        np.testing.assert_allclose(out.taps[here], alone.streams[:, :2], atol=1e-4)
        np.testing.assert_array_equal(None if out.routes is None else out.routes[here], alone.routes)
        routes.append(alone.routes)

    def loss_at(direction, step):
        moved = jax.tree.map(lambda x, d: x + step * d, params, direction)
        return sum(
            np.sum(reference.forward(config, moved, example.tokens, chosen).hidden * example.values["probe"])
            for example, chosen in zip(examples, routes, strict=True)
        )

    rng = np.random.default_rng(1)
    for _ in range(3):  # Each leaf's direction is scaled so that a small gradient counts as much as any.
        direction = jax.tree.map(lambda g: rng.normal(size=g.shape) / (np.linalg.norm(g) or 1), grads)
        slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, grads, direction)))
        assert slope == pytest.approx((loss_at(direction, 1e-6) - loss_at(direction, -1e-6)) / 2e-6, abs=1e-3)


@pytest.mark.parametrize("replay", [False, True], ids=["own_routes", "replayed_routes"])
@pytest.mark.parametrize("share", [False, True], ids=["apart", "shared"])
def test_packed_rows(share, replay):
    examples = branching(MIMO, 6, (0, 3, 7, 7), replay)
    batch = packed(examples, 2, 32, share)
    assert batch.layout.real.sum() == (25 if share else 43)
    # The flag only rules out fast paths. Setting it throughout lets these cases share one program.
    batch = batch._replace(layout=batch.layout.replace(shared=True))
    assert_equals_each_context_alone(MIMO, Execution(), examples, batch)


def test_padding_changes_nothing_and_takes_no_expert():
    batch, params = packed(branching(MIMO, 2, (0, 7)), 2, 32, share=True), random_params(MIMO)
    real = batch.layout.real
    (out, grads), (other, other_grads) = (
        jax.device_get(run(MIMO, Execution(), params, batch._replace(tokens=tokens.astype(np.int32))))
        for tokens in (batch.tokens, np.where(real, batch.tokens, 17))
    )
    assert not real[1].any() and np.isfinite(out.hidden).all()
    np.testing.assert_array_equal(out.hidden[real], other.hidden[real])
    jax.tree.map(np.testing.assert_array_equal, grads, other_grads)
    assert (out.routes[~real] == NO_ROUTE).all() and (out.routes[real] >= 0).all()


def test_every_sink_is_used_and_the_routers_bias_takes_no_gradient():
    batch = packed(branching(MIMO, 2, (0, 7)), 2, 32, share=True)
    layer = jax.device_get(run(MIMO, Execution(), random_params(MIMO), batch))[1]["layers"]["window_moe"]
    assert np.all(layer["attention"]["sinks"]) and layer["attention"]["sinks"].shape == (3, 4)
    assert not np.any(layer["ffn"]["router"]["bias"])


@pytest.mark.parametrize(
    "execution", [Execution(remat="none"), Execution(remat="full", unroll=True)], ids=["kept", "unrolled"]
)
def test_execution_settings_change_nothing(execution):
    examples = branching(ONE_KIND, 6, (0, 3))
    assert_equals_each_context_alone(ONE_KIND, execution, examples, packed(examples, 1, 20, False))


@pytest.mark.parametrize("share", [False, True], ids=["apart", "shared"])
def test_long_rows_take_one_block_of_logits_at_a_time(share, monkeypatch):
    monkeypatch.setattr(attention, "_SHORT_ROW", 16)
    monkeypatch.setattr(flash, "PLAIN", dataclasses.replace(flash.PLAIN, queries=5, keys=7))
    examples = branching(LLAMA, 11, (1, 5, 20) if share else (1, 9))
    batch = packed(examples, 1, 47, share)
    assert "47,47]" not in str(run.trace(LLAMA, Execution(), random_params(LLAMA), batch).jaxpr)
    assert_equals_each_context_alone(LLAMA, Execution(), examples, batch)


@pytest.mark.parametrize("share", [False, True], ids=["apart", "shared"])
def test_rows_of_several_attention_blocks(share):
    """Contexts, and a shared prompt's reach, cross the edges of blocks; the last block is ragged."""
    examples = branching(DENSE, 126, (1, 5, 140) if share else (5, 14))
    batch = packed(examples, 1, 280, share)
    assert batch.layout.real.sum() > 270
    assert_equals_each_context_alone(DENSE, Execution(), examples, batch)


@pytest.mark.parametrize(("share", "kernel"), [(False, "splash_mha"), (True, "span_attention")])
def test_global_layers_with_the_kernels(share, kernel):
    execution, examples = Execution(kernels="interpret"), branching(LLAMA, 6, (0, 3, 7, 20))
    batch = packed(examples, 2, 40, share)
    assert kernel in str(run.trace(LLAMA, execution, random_params(LLAMA), batch).jaxpr)
    assert_equals_each_context_alone(LLAMA, execution, examples, batch)


def test_bfloat16_gradients_add_up_when_a_token_and_its_experts_come_often():
    """Equal rows have equal gradients, whose sum would stall if it were kept in bfloat16."""
    config, rows = dataclasses.replace(MIMO, layers=("window_moe",)), 32_768
    weights = jax.jit(from_storage)(publish(random_params(config), Precision("bfloat16"), Execution()))

    @jax.jit
    @jax.grad
    def gradient(weights, shares):
        out = Backbone(config).apply({"params": weights}, jnp.ones((rows, 1), int), Layout.causal((rows, 1)))
        return out.hidden.sum(axis=(1, 2)) @ shares

    spread, first = np.full(rows, 1 / rows, np.float32), np.float32(np.arange(rows) == 0)
    for summed, single in zip(*(jax.tree.leaves(gradient(weights, x)) for x in (spread, first)), strict=True):
        summed, single = np.float32(summed), np.float32(single)
        assert np.linalg.norm(summed - single) <= 0.01 * np.linalg.norm(single) + 1e-4
