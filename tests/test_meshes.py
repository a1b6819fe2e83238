"""Each axis of the mesh, and mixtures, against one device."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest
from support.drafters import random_drafter
from support.examples import policy_examples
from support.models import MIMO, QWEN3_5, engine_for, random_params

from mimo_jax.data.packing import BatchShape, pack
from mimo_jax.losses.drafts import DraftLoss, JointLoss, draft_examples, joined, next_token_examples
from mimo_jax.losses.forward import batch_shardings
from mimo_jax.losses.policy import PolicyLoss
from mimo_jax.losses.supervised import SupervisedLoss, supervised_examples
from mimo_jax.mesh import MeshConfig, SamplerMeshConfig, make_mesh, sampler_mesh
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.drafter import DrafterConfig, make_drafter
from mimo_jax.model.execution import Execution, from_storage
from mimo_jax.model.parameters import Precision, check_fits, parameter_shardings, publish
from mimo_jax.rl.entropy_control import ClipConfig, clip_bounds
from mimo_jax.rl.objectives import LOSSES
from mimo_jax.rl.types import Sample, Sequence
from mimo_jax.sampling.requests import Request, Sampling
from mimo_jax.sampling.state import Spec, Weights

pytestmark = pytest.mark.slow

# A row of 32 on eight shards leaves each 4 tokens, under a window of 10. Eight devices share a KV head.
MODEL = dataclasses.replace(
    MIMO,
    layers=("global_dense", "window_moe", "window_moe"),
    global_attention=dataclasses.replace(
        MIMO.global_attention, heads=8, qk_dim=8, qkv_bias=True, output_bias=True, qk_norm=True
    ),
    window_attention=dataclasses.replace(MIMO.window_attention, heads=8, window=10),
)
# With one layer, no draft would depend on the oldest token of the drafter's halo.
DRAFTER = DrafterConfig(layers=2, block=3, window=7, taps=2)
POINTER = DrafterConfig("pointer", block=3, window=7, taps=2, vocabulary=20)
MTP = DrafterConfig("mtp", block=4, window=7, vocabulary=20)
ROWS, TOKENS = 8, 32
PROMPTS = [np.random.default_rng(n).integers(MODEL.vocab_size, size=n) for n in (1, 3, 6, 11, 19)]

ALONE = [{axis: 8} for axis in ("data", "fsdp", "expert", "context", "tensor")]
MIXED = [
    {"data": 2, "fsdp": 2, "expert": 2},
    {"expert": 2, "context": 2, "tensor": 2},
    {"fsdp": 2, "context": 2, "tensor": 2},
]
KERNELS = {"expert": 2, "context": 2, "tensor": 2, "kernels": "interpret"}


def named(layout):
    return ",".join(f"{key}={value}" for key, value in layout.items())


def execution_of(layout):
    settings = {key: layout[key] for key in ("kernels", "remat") if key in layout}
    mesh = make_mesh(MeshConfig(**{key: size for key, size in layout.items() if key not in settings}))
    check_fits(MODEL, Precision(), mesh)
    return Execution(mesh, **settings)


def weights_of(skewed, drafter=DRAFTER):
    """With `skewed`, every token chooses the last two experts: one rank's, or on eight ranks two."""
    backbone = random_params(MODEL)
    backbone["layers"]["window_moe"]["ffn"]["router"]["bias"][:, -2:] += 10 * skewed
    return Weights(backbone, random_drafter(drafter, MODEL))


def placed(params, mesh):
    return jax.device_put(params, parameter_shardings(params, mesh))


def generate(spec, weights, sampling, n):
    engine = engine_for(spec, 8, 19, 12)
    engine.replica.load(weights)
    requests = [Request(prompt, sampling, n, (i,)) for i, prompt in enumerate(PROMPTS)]
    return list(engine.generate(requests))


@functools.cache
def rollouts(skewed, sampling=Sampling(12, top_p=0.9)):  # noqa: B008
    groups = generate(Spec(MODEL, Execution()), weights_of(skewed), sampling, 2)
    assert not skewed or all(set(context.routes[:-1].flat) == {6, 7} for g in groups for context in g)
    return groups


def gradient(objective, execution, params, fixed, examples, share=False):
    aligned = execution.shards("sequence") > 1
    shape = BatchShape(ROWS, TOKENS, TOKENS, MODEL.vocab_size, share, execution.shards("targets"), aligned)
    (batch,) = pack(examples, shape)
    positions = batch.layout.positions
    assert ((np.diff(positions) < 0) & (positions[:, 1:] >= 0)).any(), "some row holds several contexts"
    batch = jax.device_put(batch, batch_shardings(execution.mesh, batch))
    (loss, _), grads = objective(placed(params, execution.mesh), fixed, batch)
    return jax.device_get((loss, grads))


@functools.cache
def policy_objective(execution):
    loss = PolicyLoss(Backbone(MODEL, execution), LOSSES["grpo"], temperature=1.0)
    return jax.jit(jax.value_and_grad(loss, has_aux=True))


@functools.cache
def policy_gradient(execution, skewed):
    samples = [
        Sample(
            i, None, "", tuple(Sequence((c,), "", advantage=a) for c, a in zip(group, (1, -0.5), strict=True))
        )
        for i, group in enumerate(rollouts(skewed))
    ]
    examples = policy_examples(samples, np.full(len(samples), 0.01))
    bounds = clip_bounds(0, ClipConfig())
    return gradient(policy_objective(execution), execution, weights_of(skewed).backbone, bounds, examples)


def assert_same(ours, expected):
    """To 1e-5 of each array's largest entry. A gradient that is 0 but for rounding has no scale."""

    def check(path, a, b):
        scale = max(np.abs(b).max(), 1e-2)
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * scale, err_msg=jax.tree_util.keystr(path))

    jax.tree.map_with_path(check, ours, expected)


@pytest.mark.parametrize(
    "layout", [*ALONE, *MIXED, {"fsdp": 2, "expert": 4, "remat": "none"}, KERNELS], ids=named
)
def test_loss_and_gradients_are_one_devices(layout):
    for skewed in (False, True):
        expected = policy_gradient(execution_of({}), skewed)
        assert np.abs(expected[1]["layers"]["window_moe"]["ffn"]["experts"]["down"]).max() > 1e-2
        assert_same(policy_gradient(execution_of(layout), skewed), expected)


@functools.cache
def draft_gradient(execution, config=DRAFTER):
    contexts = [context for group in rollouts(False) for context in group]
    examples = draft_examples(contexts, config, 12, 7.0, np.random.default_rng(0))
    loss = DraftLoss(Backbone(MODEL, execution), make_drafter(config, MODEL, execution))
    backbone, drafter = weights_of(False, config)
    objective = jax.jit(jax.value_and_grad(loss, has_aux=True))
    return gradient(objective, execution, drafter, placed(backbone, execution.mesh), examples)


def test_the_drafters_loss_and_gradients_are_one_devices():
    assert_same(draft_gradient(execution_of({"context": 4, "tensor": 2})), draft_gradient(execution_of({})))


def test_a_pointers_loss_and_gradients_are_one_devices():
    many, one = execution_of({"fsdp": 2, "context": 2, "tensor": 2}), execution_of({})
    assert_same(draft_gradient(many, POINTER), draft_gradient(one, POINTER))


def test_sft_with_mtp_has_one_devices_loss_and_gradients():
    model = dataclasses.replace(MODEL, layers=("global_dense",))
    examples = next_token_examples([context for group in rollouts(False) for context in group], MTP, 7.0)
    params = joined(Weights(random_params(model), random_drafter(MTP, model)))

    def gradient_on(layout):
        execution = execution_of(layout)
        loss = JointLoss(Backbone(model, execution), make_drafter(MTP, model, execution), 0.3)
        return gradient(jax.jit(jax.value_and_grad(loss, has_aux=True)), execution, params, None, examples)

    assert_same(gradient_on({"context": 4, "tensor": 2}), gradient_on({}))


def test_the_balance_loss_and_the_counted_loads_are_one_devices():
    contexts = [dataclasses.replace(context, routes=None) for group in rollouts(False) for context in group]
    model = dataclasses.replace(MODEL, layers=("window_moe",))

    def gradient_on(layout):
        execution = execution_of(layout)
        loss = jax.value_and_grad(SupervisedLoss(Backbone(model, execution), 0.5), has_aux=True)
        return gradient(jax.jit(loss), execution, random_params(model), None, supervised_examples(contexts))

    assert_same(gradient_on({"expert": 2, "context": 2, "tensor": 2}), gradient_on({}))


def test_deltanets_loss_and_gradients_are_one_devices():
    """With more devices along `tensor` than the gated attention has KV heads."""
    delta = dataclasses.replace(QWEN3_5.delta, key_heads=4, value_heads=8)
    model = dataclasses.replace(QWEN3_5, delta=delta)
    examples = supervised_examples(
        [dataclasses.replace(context, routes=None) for group in rollouts(False) for context in group]
    )

    def gradient_on(layout):
        execution = execution_of(layout)
        check_fits(model, Precision(), execution.mesh)
        objective = jax.jit(jax.value_and_grad(SupervisedLoss(Backbone(model, execution)), has_aux=True))
        return gradient(objective, execution, random_params(model), None, examples)

    expected = gradient_on({})
    for layout in ({"data": 2, "fsdp": 2, "tensor": 2}, {"fsdp": 2, "tensor": 4, "remat": "none"}):
        assert_same(gradient_on(layout), expected)


def test_weights_arrive_split_where_the_trainers_mesh_cannot_express_the_samplers_layout():
    trainer = execution_of({"fsdp": 8})
    spec = Spec(MODEL, Execution(sampler_mesh(SamplerMeshConfig(data=2, expert=2, tensor=2), trainer.mesh)))
    replica, weights = engine_for(spec, 8, 19, 12).replica, placed(weights_of(False).backbone, trainer.mesh)
    layouts = replica.lower(Weights(weights))["for_sampler"].compile().output_shardings.backbone
    expected = parameter_shardings(weights, spec.execution.mesh)
    assert jax.tree.all(
        jax.tree.map(lambda a, b, x: a.is_equivalent_to(b, x.ndim), layouts, expected, weights)
    )


def test_a_dense_tied_model_with_shared_prefixes_has_one_devices_gradients():
    config = dataclasses.replace(MODEL, layers=("global_dense",), tie_embeddings=True)
    examples = supervised_examples([context for group in rollouts(False) for context in group])

    def gradient_on(layout, share):
        execution = execution_of(layout)
        objective = jax.value_and_grad(SupervisedLoss(Backbone(config, execution)), has_aux=True)
        return gradient(jax.jit(objective), execution, random_params(config), None, examples, share)

    assert_same(gradient_on({"fsdp": 2, "expert": 2, "tensor": 2}, True), gradient_on({}, False))


def assert_same_samples(groups, expected):
    for ours, theirs in zip(itertools.chain(*groups), itertools.chain(*expected), strict=True):
        np.testing.assert_array_equal(ours.tokens, theirs.tokens)
        np.testing.assert_array_equal(ours.routes, theirs.routes)
        np.testing.assert_allclose(ours.segments[1].logprobs, theirs.segments[1].logprobs, atol=1e-4)


GREEDY = Sampling(12, temperature=0)


@pytest.mark.parametrize("layout", [*ALONE, *MIXED, KERNELS], ids=named)
def test_greedy_samples_are_one_devices(layout):
    execution = execution_of(layout)
    spec = Spec(MODEL, execution)
    drafter = MTP if layout == MIXED[2] else DRAFTER
    if layout in MIXED[1:]:  # Speculation changes no greedy token.
        spec = dataclasses.replace(spec, drafter=drafter, block=drafter.block)
    for skewed in (False, True):
        weights = Weights(*(placed(params, execution.mesh) for params in weights_of(skewed, drafter)))
        if drafter is MTP:
            weights = weights._replace(drafter=publish(weights.drafter, Precision(fp8=True), execution))
        assert_same_samples(generate(spec, weights, GREEDY, 2), rollouts(skewed, GREEDY))


def test_a_pointers_samples_are_one_devices():
    """They are not greedy, so they depend on the drafts. The rows take other slots on the mesh."""

    def samples(execution):
        weights = Weights(*(placed(params, execution.mesh) for params in weights_of(False, POINTER)))
        return generate(Spec(MODEL, execution, (), POINTER, POINTER.block), weights, Sampling(12), 2)

    assert_same_samples(samples(execution_of(MIXED[2])), samples(execution_of({})))


@pytest.mark.parametrize("kernels", ["auto", "interpret"])
def test_a_sampler_on_another_layout_holds_packed_experts_and_samples_the_same(kernels):
    precision, trainer = Precision(mxfp4=True), execution_of({"fsdp": 4, "tensor": 2, "kernels": kernels})
    published = Weights(publish(placed(weights_of(False).backbone, trainer.mesh), precision, trainer))
    mesh = sampler_mesh(SamplerMeshConfig(data=-1, expert=4), trainer.mesh)
    spec = Spec(MODEL, Execution(mesh, kernels), precision=precision)

    held = engine_for(spec, 8, 19, 12).replica.abstract_weights(published)
    experts = jax.tree.leaves(held.backbone["layers"]["window_moe"]["ffn"]["experts"])
    bits = sum(8 * np.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in experts)
    assert bits == 4.25 * (2 * 3 * 8 * 32 * 32) / 4

    rounded = Weights(from_storage(jax.device_get(published.backbone)))
    nucleus = Sampling(12, top_p=0.9)
    assert_same_samples(
        generate(spec, published, nucleus, 3), generate(Spec(MODEL, Execution()), rounded, nucleus, 3)
    )
