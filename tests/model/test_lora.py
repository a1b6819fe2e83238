import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from support.models import MIMO, random_params, randomized

from mimo_jax.data.packing import BatchShape, pack
from mimo_jax.errors import UserError
from mimo_jax.losses.supervised import SupervisedLoss, supervised_examples
from mimo_jax.losses.targets import AdaptedLoss
from mimo_jax.mesh import MeshConfig, make_mesh
from mimo_jax.model import grouped, lora
from mimo_jax.model.backbone import Backbone
from mimo_jax.model.config import AttentionConfig, ModelConfig, MoEConfig
from mimo_jax.model.execution import Execution
from mimo_jax.model.parameters import Precision, publish
from mimo_jax.rl.types import Context, Segment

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


# No count of tokens equals a side of a matrix here, so a product's shape tells whether it is a weight's.
ODD = ModelConfig(
    vocab_size=43,
    width=40,
    ffn_width=56,
    layers=("global_dense", "global_moe"),
    global_attention=AttentionConfig(2, 2, 22, 22, 22),
    moe=MoEConfig(experts=2, top_k=2, width=72),  # No rounding can change the experts chosen.
)
SIDES = {44, 56, 72, 22, 28, 36, 43, 64}  # Whole and halved; and the vocabulary, whole and as a chunk.
CASES = {
    "xla": ("float32", "xla", {}, ("attention", "ffn", "experts")),
    "native": ("bfloat16", "auto", {}, ("attention", "ffn", "experts")),
    "mesh": ("float32", "xla", {"fsdp": 2, "expert": 2, "tensor": 2}, ("attention", "ffn", "experts")),
    "pallas": ("float32", "interpret", {}, ("experts",)),
}


def batch_for(execution):
    tokens = np.random.default_rng(0).integers(ODD.vocab_size, size=(4, 10), dtype=np.int32)
    examples = supervised_examples([Context((Segment(row[:2]), Segment(row[2:], True))) for row in tokens])
    (batch,) = pack(examples, BatchShape(4, 12, 12, ODD.vocab_size, False, execution.shards("targets")))
    return batch


def weight_sized_products(compiled):
    shapes = re.findall(r"= \w+\[(?:\d+,)*(\d+),(\d+)\]\S* (?:dot|custom-call)\(", compiled.as_text())
    return {pair for pair in shapes if any({*map(int, pair)} == {ODD.width, side} for side in SIDES)}


@functools.cache
def through_the_sum():
    """The base, an adapter, its gradient by way of the full matrices', and the program that made that."""
    shapes = jax.eval_shape(lambda: lora.init_adapter(lora.LoraConfig(rank=3), ODD, jax.random.key(0)))
    params, adapter = random_params(ODD), jax.tree.map(lambda x: x / 2, randomized(shapes))
    loss, batch = SupervisedLoss(Backbone(ODD)), batch_for(Execution())
    gradient = jax.grad(
        lambda adapter, params, batch: loss(lora.merged(params, adapter, 3.0), None, batch)[0]
    )
    compiled = jax.jit(gradient).lower(adapter, params, batch).compile()
    return params, adapter, flatten_dict(jax.device_get(compiled(adapter, params, batch))), compiled


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_that_of_the_sum_and_no_product_has_a_frozen_matrixs_shape(case, monkeypatch):
    monkeypatch.setattr(grouped, "_COPIED_WEIGHTS", 1)  # XLA's path then loops over the tiles, as at scale.
    dtype, kernels, sizes, targets = CASES[case]
    params, adapter, expected, plain = through_the_sum()
    assert weight_sized_products(plain)
    execution = Execution(make_mesh(MeshConfig(**sizes)), kernels)
    weights = publish(lora.merged(params, adapter, 3.0), Precision(dtype), execution)
    options = lora.LoraConfig(rank=3, targets=targets)
    trained = flatten_dict(jax.eval_shape(lambda: lora.init_adapter(options, ODD, jax.random.key(0))))
    own = unflatten_dict({path: flatten_dict(adapter)[path] for path in trained})
    inputs = own, (weights, None), batch_for(execution)
    loss = AdaptedLoss(SupervisedLoss(Backbone(ODD, execution)), 3.0)
    compiled = jax.jit(jax.grad(loss, has_aux=True)).lower(*inputs).compile()
    assert not weight_sized_products(compiled)
    for path, ours in flatten_dict(jax.device_get(compiled(*inputs)[0])).items():
        error = np.linalg.norm(ours - expected[path]) / np.linalg.norm(expected[path])
        assert error < (1e-5 if dtype == "float32" else 0.1), path
